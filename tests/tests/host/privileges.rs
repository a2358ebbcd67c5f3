//! The daemon and its helper, in a private instance.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use guard_tests::host::{Host, eventually, helper_of, status_field};
use guard_tests::proxy::Running;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{ATTACKER, poisoned, seal};

fn pids(host: &Host) -> Result<[u32; 2]> {
    let daemon = host.pid()?.as_raw_pid().cast_unsigned();
    Ok([daemon, helper_of(daemon)?])
}

fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(pid.cast_signed()).context("no pid")?, signal)?)
}

fn wait_until_gone(pid: u32) -> Result<()> {
    let is_gone = || status_field(pid, "State").map_or(true, |state| state.starts_with('Z'));
    eventually("the process has ended", || Ok(is_gone().then_some(())))
}

fn threads(pid: u32) -> Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse()?)).collect()
}

#[test]
fn no_thread_of_the_daemon_has_a_capability_and_its_memory_is_limited() -> Result<()> {
    let host = Host::start()?;
    let [daemon, helper] = pids(&host)?;
    for thread in threads(daemon)? {
        // A thread of the pool may end meanwhile.
        let Ok(permitted) = status_field(thread, "CapPrm") else { continue };
        assert_eq!(permitted, "0000000000000000");
    }
    assert_eq!(status_field(daemon, "NoNewPrivs")?, "1");
    assert_eq!(status_field(helper, "CapEff")?, status_field(std::process::id(), "CapEff")?);
    let limits = fs::read_to_string(format!("/proc/{daemon}/limits"))?;
    let data = limits.lines().find_map(|line| line.strip_prefix("Max data size"));
    let bytes = (3u64 << 30).to_string();
    assert_eq!(
        Vec::from_iter(data.context("no limit")?.split_whitespace()),
        [&bytes, &bytes, "bytes"]
    );
    assert_eq!(host.json(&["status"])?["warnings"], json!([]));
    Ok(())
}

#[test]
fn the_daemon_and_its_helper_end_together_and_only_the_daemon_takes_signals() -> Result<()> {
    let mut host = Host::start()?;
    let [_, helper] = pids(&host)?;
    [Signal::TERM, Signal::INT, Signal::HUP].into_iter().try_for_each(|it| signal(helper, it))?;
    host.agent("support")?.prompt("s", "Hello")?;
    host.kill();
    wait_until_gone(helper)?;

    host.restart()?;
    let [daemon, helper] = pids(&host)?;
    signal(helper, Signal::KILL)?;
    wait_until_gone(daemon)?;
    assert!(host.log().contains("error: the daemon's helper ended"), "{}", host.log());
    Ok(())
}

#[test]
fn without_the_probes_a_message_does_not_wake_the_helper() -> Result<()> {
    let host = Host::start()?;
    let (mut agent, [_, helper]) = (host.agent("support")?, pids(&host)?);
    let wakings = || {
        let counts =
            threads(helper)?.into_iter().map(|it| status_field(it, "voluntary_ctxt_switches"));
        anyhow::Ok(counts.filter_map(|count| count.ok()?.parse::<i64>().ok()).sum::<i64>())
    };
    agent.prompt("s", "Hello")?;
    let before = wakings()?;
    for id in (0..100).map(|id| id.to_string()) {
        agent.call("s", &id, "read_ticket", json!({}))?;
        agent.result("s", &id, json!("Hello"))?;
    }
    let woken = wakings()? - before;
    assert!(before > 0 && woken < 20, "{before}, then {woken} more");
    Ok(())
}

/// A line to a helper of its own, as a daemon that an attacker controlled would have it.
struct Impostor {
    line: UnixStream,
    _door: UnixStream,
    _helper: Running,
}

impl Impostor {
    fn start(host: &Host) -> Result<Self> {
        let ((door, far_door), (line, far_line)) = (UnixStream::pair()?, UnixStream::pair()?);
        let helper = Running(host.command(["helper"]).stdin(OwnedFd::from(far_door)).spawn()?);
        let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, rights) = (SendAncillaryBuffer::new(&mut space), [far_line.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&rights));
        let empty = frame(&Value::Null);
        sendmsg(&door, &[std::io::IoSlice::new(&empty)], &mut control, SendFlags::empty())?;
        Ok(Self { line, _door: door, _helper: helper })
    }

    fn ask(&mut self, request: Value) -> Result<Value> {
        self.line.write_all(&frame(&request))?;
        let mut length = [0; 4];
        self.line.read_exact(&mut length)?;
        Ok(serde_json::from_reader((&self.line).take(u32::from_ne_bytes(length).into()))?)
    }
}

fn frame(value: &Value) -> Vec<u8> {
    let text = value.to_string();
    [&(text.len() as u32).to_ne_bytes(), text.as_bytes()].concat()
}

#[test]
fn the_helper_does_only_what_the_configuration_and_a_visiting_process_allow() -> Result<()> {
    let host = Host::stopped("")?;
    let findings = host.path("findings.jsonl");
    host.configure(&format!("[export]\nocsf = {findings:?}"))?;
    let mut impostor = Impostor::start(&host)?;
    assert!(impostor.ask(json!("ReadConfiguration"))?["Ok"].is_string());
    assert_eq!(impostor.ask(json!({"AppendFinding": "{}"}))?, json!({"Ok": null}));

    let stranger = json!({"pid": std::process::id(), "agent": 1, "channel": false, "workspace": "/", "has_profile": false});
    for (request, refusal) in [
        (json!({"Enrol": stranger}), "has not connected"),
        (json!("OpenProbes"), "turns the probes off"),
        (json!("ListenForScrapes"), "no address is configured"),
        (json!({"AppendFinding": "{}\n{}"}), "one line"),
    ] {
        let answer = impostor.ask(request)?;
        assert!(answer["Err"].as_str().is_some_and(|it| it.contains(refusal)), "{answer}");
    }
    assert!(impostor.ask(json!({"ReadConfiguration": {"path": findings}})).is_err());
    assert_eq!(fs::read_to_string(findings)?, "{}\n");
    assert!(host.fails(&["helper"])?.contains("only the daemon starts its helper"));
    Ok(())
}

#[test]
fn findings_in_the_daemons_own_folder_are_never_written_by_the_helper() -> Result<()> {
    let mut host = Host::stopped("")?;
    let findings = host.path("var/lib/turnguard/export/findings.jsonl");
    host.configure(&format!("[export]\nocsf = {findings:?}"))?;
    let mut impostor = Impostor::start(&host)?;
    impostor.ask(json!("ReadConfiguration"))?;
    assert!(impostor.ask(json!({"AppendFinding": "{}"}))?["Err"].is_string() && !findings.exists());

    host.restart()?;
    poisoned(&mut seal(&host)?, "s", ATTACKER)?;
    let has_finding = || fs::read_to_string(&findings).is_ok_and(|it| it.contains(ATTACKER));
    eventually("the finding is written", || Ok(has_finding().then_some(())))
}
