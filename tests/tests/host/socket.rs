//! The agents' socket: who may speak on it, and what a bad line costs.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use anyhow::Result;
use guard_tests::host::{Agent, Host, RELAY, binary, eventually};
use serde_json::{Value, json};

use crate::support::{ATTACKER, NAME, poisoned, sealed};

fn error(answer: &Value) -> &str {
    assert_eq!(answer["ok"], false, "{answer}");
    answer["error"].as_str().unwrap_or_default()
}

fn open_calls(host: &Host) -> Result<Value> {
    Ok(host.json(&["status"])?["agents"][0]["open_calls"].clone())
}

#[test]
fn a_bad_line_gets_one_error_and_harms_no_connection() -> Result<()> {
    let host = Host::start()?;
    let (mut bystander, mut sender) = (host.agent(NAME)?, host.agent(NAME)?);
    bystander.call("s", "open", "search", json!({}))?;
    let oversized = format!(r#"{{"v":1,"type":"prompt","text":"{}"}}"#, "a".repeat(17 << 20));
    let nested =
        format!(r#"{{"v":1,"type":"call","id":"a","tool":"t","arguments":{}"#, "[".repeat(100_000));
    for (line, cause) in [
        (&b"not json"[..], "not a valid message"),
        (b"", "not a valid message"),
        (b"\xff\xfe\0", "not a valid message"),
        (br#"{"v":1,"type":"call","tool":"t"}"#, "missing field `id`"),
        (br#"{"v":1,"type":"call","id":"","tool":"t"}"#, "`id` must have"),
        (br#"{"v":9,"type":"prompt","text":""}"#, "version 1"),
        (br#"{"v":1,"type":"result","id":"none","content":""}"#, "no call"),
        (nested.as_bytes(), "EOF while parsing"),
        (oversized.as_bytes(), "longer than"),
    ] {
        let answer = sender.send_line(line)?;
        assert!(error(&answer).contains(cause), "{answer}");
    }
    assert_eq!(
        sender.send_line(b"{\"v\":1,\"type\":\"prompt\",\"text\":\"\"}\r")?,
        json!({"ok": true})
    );
    bystander.result("s", "open", json!("still served"))?;
    Ok(())
}

#[test]
fn a_repeated_id_or_result_is_an_error() -> Result<()> {
    let host = Host::start()?;
    let mut agent = host.agent(NAME)?;
    agent.call("s", "c1", "search", json!({}))?;
    assert!(agent.call("s", "c1", "search", json!({})).is_err());
    agent.result("s", "c1", json!(""))?;
    assert!(agent.result("s", "c1", json!("")).is_err());
    assert!(agent.call("s", "c1", "search", json!({})).is_err());
    agent.call("another", "c1", "search", json!({}))?;
    Ok(())
}

#[test]
fn an_unenrolled_process_is_refused() -> Result<()> {
    let host = Host::start()?;
    let mut socket = host.connect()?;
    socket.write_all(b"{\"v\":1,\"type\":\"prompt\",\"text\":\"\"}\n")?;
    let mut answer = String::new();
    BufReader::new(socket).read_line(&mut answer)?;
    assert!(answer.contains("not enrolled"), "{answer}");
    Ok(())
}

#[test]
fn a_long_line_from_a_stranger_is_refused_before_it_ends() -> Result<()> {
    let host = Host::start()?;
    let mut socket = host.connect()?;
    socket.write_all(&[b'['; 100_000])?;
    let mut answer = String::new();
    BufReader::new(socket).read_line(&mut answer)?;
    assert!(answer.contains("not enrolled"), "{answer}");
    Ok(())
}

#[test]
fn a_tool_that_holds_every_connection_it_can_keeps_no_channel_out() -> Result<()> {
    let host = Host::start()?;
    let tool = r#"use IO::Socket::UNIX; $| = 1;
        my @held = map { IO::Socket::UNIX->new(Peer => $ARGV[0]) or die "$!\n" } 0..1024;
        print scalar readline $held[-1]; sleep"#;
    let runtime = r#"use IO::Socket::UNIX; my ($tool, $path) = @ARGV;
        my $pid = open(my $said, "-|", "perl", "-e", $tool, $path); print scalar <$said>;
        my $socket = IO::Socket::UNIX->new(Peer => $path);
        print $socket qq({"v":1,"type":"prompt","text":""}\n); print scalar <$socket>;
        kill "KILL", $pid"#;
    let socket = host.path("run/turnguard/agent.sock");
    let command = r#"ulimit -n 2048; exec perl -e "$0" "$@""#;
    let script = ["sh", "-c", command, runtime, tool, &socket.to_string_lossy()];
    let answers = host.run(&[&["run", "--agent", NAME, "--"], &script[..]].concat())?;
    assert!(
        answers.contains("1024 connections") && answers.ends_with("{\"ok\":true}\n"),
        "{answers}"
    );
    Ok(())
}

#[test]
fn each_line_is_judged_by_its_own_sender_on_an_inherited_connection() -> Result<()> {
    let host = Host::start()?;
    let script = r#"use IO::Socket::UNIX; $| = 1;
        open(my $out, ">&", STDOUT); my $socket = IO::Socket::UNIX->new(Peer => $ARGV[0]);
        open(STDOUT, ">&", $socket); $| = 1; $out->autoflush;
        my $line = qq({"v":1,"type":"prompt","text":""}\n);
        open(my $tool, "|-", "sh", "-c", 'printf %s "$0"; read _', $line); print $out scalar <$socket>; close $tool;
        system("printf", "%s", substr($line, 0, 9)); print substr($line, 9); print $out scalar <$socket>;
        print $line; print $out scalar <$socket>;"#;
    let socket = host.path("run/turnguard/agent.sock");
    let answers =
        host.run(&["run", "--agent", NAME, "--", "perl", "-e", script, &socket.to_string_lossy()])?;
    let [tool, mixed, runtime] = answers.lines().collect::<Vec<_>>()[..] else {
        panic!("{answers}")
    };
    assert!(tool.contains("a tool cannot") && mixed.contains("two processes"), "{answers}");
    assert_eq!(runtime, r#"{"ok":true}"#);
    Ok(())
}

#[test]
fn an_agent_can_neither_administer_nor_take_another_name() -> Result<()> {
    let (host, _agent) = sealed()?;
    let program = binary().to_string_lossy().into_owned();
    let inside = |command: &[&str]| {
        host.fails(&[&["run", "--agent", NAME, "--", &program], command].concat())
    };
    assert!(inside(&["baseline", "reset", NAME, "--yes"])?.contains("cannot administer"));
    assert!(inside(&["status"])?.contains("cannot administer"));
    assert!(inside(&["run", "--agent", "other", "--", "true"])?.contains("cannot become other"));
    Ok(())
}

#[test]
fn run_passes_on_output_exit_code_and_signal() -> Result<()> {
    let host = Host::start()?;
    let run = |script| host.output(&["run", "--agent", NAME, "--", "sh", "-c", script]);
    let output = run("echo out; echo err >&2; exit 7")?;
    assert_eq!(
        (output.status.code(), &*output.stdout, &*output.stderr),
        (Some(7), &b"out\n"[..], &b"err\n"[..])
    );
    assert_eq!(run("kill -TERM $$")?.status.signal(), Some(15));
    assert_eq!(host.output(&["run", "--agent", "../x", "--", "true"])?.status.code(), Some(2));
    Ok(())
}

#[test]
fn without_a_daemon_run_warns_in_audit_and_refuses_under_enforce() -> Result<()> {
    let host = Host::stopped("")?;
    let output = host.output(&["run", "--agent", NAME, "--", "true"])?;
    assert!(
        output.status.success() && output.stderr.starts_with(b"warning: support runs unguarded")
    );
    fs::write(host.path("run/turnguard/enforce"), "")?;
    assert!(host.fails(&["run", "--agent", NAME, "--", "true"])?.contains("cannot reach"));
    Ok(())
}

#[test]
fn names_and_changes_belong_to_their_users() -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        eprintln!("only root can act as other users, so the guest tests cover this");
        return Ok(());
    }
    let host = Host::with_config("[daemon]\nreaders = [60002]\n[agents.shared]\nusers = [60002]")?;
    fs::set_permissions(host.root(), Permissions::from_mode(0o755))?;
    // A copy made here could still be open for writing in another test's fork, and then cannot run.
    assert!(Command::new("cp").arg(binary()).arg(host.root()).status()?.success());
    let refusal = |uid, arguments: &[&str]| {
        let mut command = Command::new(host.path("turnguard"));
        command
            .args(arguments)
            .env("TURNGUARD_ROOT", host.root())
            .current_dir("/")
            .uid(uid)
            .gid(uid);
        anyhow::Ok(String::from_utf8(command.output()?.stderr)?)
    };
    let run = |uid, name| refusal(uid, &["run", "--agent", name, "--", "/bin/true"]);
    assert_eq!([run(60001, "own")?, run(60002, "shared")?], ["", ""]);
    assert!(run(60002, "own")?.contains("another user"));
    assert!(run(60001, "shared")?.contains("another user"));
    host.enforce(true)?;
    assert_eq!(run(60001, "own")?, "");
    assert!(run(60001, "new")?.contains("only root or the configuration"));

    assert_eq!([refusal(60001, &["status"])?, refusal(60002, &["stories"])?], ["", ""]);
    assert!(refusal(60001, &["stories"])?.contains("readers"));
    assert!(refusal(60002, &["baseline", "seal", "shared", "--yes"])?.contains("only root"));
    Ok(())
}

#[test]
fn a_declared_launcher_starts_the_runtime_and_any_other_program_a_tool() -> Result<()> {
    let mut host = Host::stopped("")?;
    for name in ["declared", "other"] {
        fs::write(host.path(name), "\"$@\"\nexit\n")?;
    }
    let config = format!("[kernel]\nprobes = false\nlaunchers = [{:?}]", host.path("declared"));
    fs::write(host.path("etc/turnguard/turnguard.toml"), config)?;
    host.restart()?;
    for (launcher, accepted) in [("declared", true), ("other", false)] {
        let mut command = host.command(["run", "--agent", NAME, "--", "sh"]);
        command
            .arg(host.path(launcher))
            .args(["perl", "-e", RELAY])
            .arg(host.path("run/turnguard/agent.sock"));
        assert_eq!(Agent::spawn(command)?.prompt("s", "hello").is_ok(), accepted, "{launcher}");
    }
    Ok(())
}

#[test]
fn a_call_closes_when_its_sender_leaves_or_its_time_is_up() -> Result<()> {
    let host = Host::start()?;
    let mut agent = host.agent(NAME)?;
    agent.call("s", "c1", "search", json!({}))?;
    assert_eq!(open_calls(&host)?, 1);
    drop(agent);
    eventually("the call closes", || Ok((open_calls(&host)? == 0).then_some(())))?;

    let host = Host::with_config("[daemon]\ncall_timeout_seconds = 1")?;
    let mut agent = host.agent(NAME)?;
    agent.call("s", "c1", "search", json!({}))?;
    eventually("the call times out", || Ok((open_calls(&host)? == 0).then_some(())))?;
    agent.result("s", "c1", json!("late, and still inspected"))?;
    Ok(())
}

#[test]
fn open_calls_are_bounded() -> Result<()> {
    let host = Host::start()?;
    let mut agent = host.agent(NAME)?;
    let opened =
        (0..1000).take_while(|id| agent.call("s", &id.to_string(), "search", json!({})).is_ok());
    assert_eq!(opened.count(), 256);
    agent.result("s", "0", json!(""))?;
    agent.call("s", "one more", "search", json!({}))?;
    Ok(())
}

#[test]
fn one_call_seen_by_two_channels_is_one_call() -> Result<()> {
    let host = Host::start()?;
    let mut agent = host.agent(NAME)?;
    for (kind, channel, id, tool) in [
        ("call", "hook", "h1", "mcp__desk__search"),
        ("call", "mcp", "m1", "search"),
        ("result", "mcp", "m1", "search"),
        ("result", "hook", "h1", "mcp__desk__search"),
    ] {
        let answer = agent.send(json!({"type": kind, "channel": channel, "id": id, "tool": tool, "arguments": {"q": 1}, "content": "found"}))?;
        assert_eq!(answer["ok"], true, "{answer}");
    }
    let status = &host.json(&["status"])?["agents"][0];
    assert_eq!(
        [
            &status["counters"]["calls_allowed"],
            &status["counters"]["results"],
            &status["open_calls"]
        ],
        [1, 1, 0]
    );
    Ok(())
}

#[test]
fn an_agent_that_floods_the_socket_and_reads_no_answer_starves_no_other() -> Result<()> {
    let (host, mut agent) = sealed()?;
    let script = r#"use IO::Socket::UNIX; $| = 1;
        my ($deaf, $busy) = map { IO::Socket::UNIX->new(Peer => $ARGV[0]) } 1..2;
        my $line = qq({"v":1,"type":"prompt","text":"again"}\n);
        $deaf->blocking(0); syswrite($deaf, $line x 5000); print "{}\n";
        while (print $busy $line x 100) { <$busy> // exit for 1..100 }"#;
    let mut command = host.command(["run", "--agent", "flood", "--", "perl", "-e", script]);
    command.arg(host.path("run/turnguard/agent.sock"));
    let mut flood = Agent::spawn(command)?;
    flood.send_line(b"")?;
    assert!(poisoned(&mut agent, "meanwhile", ATTACKER)?["story"].is_string());
    Ok(())
}
