//! Stories and metrics on their way to other systems.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, eventually};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::incident::{ATTACKER, assert_inert, attack, sealed_agent};

/// Each on a loopback address of its own, so that no other test is given the port meanwhile.
pub fn free_address() -> Result<SocketAddr> {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let address = Ipv4Addr::new(127, 0, 1, NEXT.fetch_add(1, Ordering::Relaxed));
    Ok(TcpListener::bind((address, 0))?.local_addr()?)
}

/// The body at `path`, if a server answers there with 200.
pub fn get(address: SocketAddr, path: &str) -> Option<String> {
    let mut server = TcpStream::connect(address).ok()?;
    server.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    let mut answer = String::new();
    server.read_to_string(&mut answer).ok()?;
    let (head, body) = answer.split_once("\r\n\r\n")?;
    head.contains(" 200 ").then(|| body.to_owned())
}

fn exporting_to(ocsf: &Path) -> Result<Host> {
    Host::with_config(&format!("[export]\nocsf = {ocsf:?}"))
}

/// Feeds `input` to a checker. Returns its complaint, if it has one.
fn complaint(mut checker: Command, input: &str) -> Result<Option<String>> {
    let checker = checker.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut checker = checker.context("cannot start a checker\n  fix: run `cargo xtask test`")?;
    checker.stdin.take().context("no stdin")?.write_all(input.as_bytes())?;
    let output = checker.wait_with_output()?;
    Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into()))
}

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).expect("Prometheus was started");
    }
}

#[test]
fn prometheus_scrapes_the_metrics() -> Result<()> {
    let (metrics, web) = (free_address()?, free_address()?);
    let host = Host::with_config(&format!("[export]\nmetrics = \"{metrics}\""))?;
    attack(&mut sealed_agent(&host)?)?;
    let page = get(metrics, "/metrics").context("no metrics")?;
    assert!(!page.contains("script") && !page.contains(ATTACKER), "{page}");
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]);
    assert_eq!(complaint(promtool, &page)?, None);

    let job = json!({"job_name": "turnguard", "static_configs": [{"targets": [metrics]}]});
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]});
    fs::write(host.path("prometheus.yml"), config.to_string())?;
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]);
    command.arg(format!("--web.listen-address={web}")).current_dir(host.root());
    let _prometheus = Prometheus(command.spawn()?);

    for (query, expected) in [
        ("turnguard_calls_total{agent='support',verdict='deny'}", "2"),
        ("turnguard_stories_total", "2"),
        ("turnguard_agent_sealed", "1"),
        ("turnguard_enforcing", "0"),
        ("turnguard_effects_recorded", "0"),
    ] {
        let value = eventually(&format!("Prometheus has {query}"), || {
            let Some(answer) = get(web, &format!("/api/v1/query?query={query}")) else {
                return Ok(None);
            };
            Ok(serde_json::from_str::<Value>(&answer)?.pointer("/data/result/0/value/1").cloned())
        })?;
        assert_eq!(value, expected, "{query}");
    }
    Ok(())
}

#[test]
fn findings_match_the_published_ocsf_schema() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("new/findings.jsonl");
    let host = exporting_to(&path)?;
    let mut agent = sealed_agent(&host)?;
    attack(&mut agent)?;
    host.enforce(true)?;
    agent.call("<b>session</b>", "c4", "wipe", json!({}))?;
    let lines = eventually("three findings are written", || {
        Ok(fs::read_to_string(&path).ok().filter(|lines| lines.matches('\n').count() == 3))
    })?;
    assert_inert(&lines);

    let findings = lines.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert_eq!([&findings[0]["disposition"], &findings[2]["disposition"]], ["Detected", "Blocked"]);
    assert_eq!(findings[0]["evidences"][0]["data"]["quotes"][0]["span"], ATTACKER);

    let validator = || {
        let mut python = Command::new(env::var_os("TURNGUARD_PYTHON").unwrap_or("python3".into()));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/check_ocsf.py"));
        python
    };
    assert_eq!(complaint(validator(), &lines)?, None);
    let misspelt = complaint(validator(), &lines.replace("first_seen_time", "first_time"))?;
    assert!(misspelt.is_some_and(|complaint| complaint.contains("first_time")));
    Ok(())
}

#[test]
fn stalled_consumers_delay_no_decision() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (pipe, metrics) = (folder.path().join("pipe"), free_address()?);
    mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR)?;
    let host = Host::with_config(&format!("[export]\nocsf = {pipe:?}\nmetrics = \"{metrics}\""))?;
    let _silent = (0..64).map(|_| TcpStream::connect(metrics)).collect::<Result<Vec<_>, _>>()?;

    // Nobody has opened the pipe, so a daemon that waited for it would never answer.
    let mut agent = sealed_agent(&host)?;
    host.enforce(true)?;
    for number in 0..20 {
        let answer = agent.call(
            "usual-0",
            &format!("new{number}"),
            &format!("drop_tool{number}"),
            json!({}),
        )?;
        ensure!(answer["story"].is_string(), "{answer}");
    }
    let lines = BufReader::new(fs::File::open(pipe)?).lines().take(20);
    assert!(lines.collect::<Result<Vec<_>, _>>()?[19].contains("tool19"), "the backlog is kept");
    Ok(())
}

#[test]
fn a_story_is_one_journal_entry_with_fields_that_no_attacker_adds_to() -> Result<()> {
    let mut host = Host::stopped("")?;
    fs::create_dir_all(host.path("run/systemd/journal"))?;
    let journal = UnixDatagram::bind(host.path("run/systemd/journal/socket"))?;
    journal.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut daemon = host.command(["daemon"]);
    daemon.env("JOURNAL_STREAM", "0:0");
    host.restart_as(daemon)?;
    attack(&mut sealed_agent(&host)?)?;

    for id in ["1", "2"] {
        let mut entry = vec![0; 1 << 16];
        let length = journal.recv(&mut entry)?;
        let entry = str::from_utf8(&entry[..length])?;
        assert_inert(entry);
        assert!(entry.contains(&format!("\nTURNGUARD_STORY={id}\nTURNGUARD_AGENT=support\n")));
    }
    Ok(())
}

#[test]
fn a_reload_moves_the_metrics_and_a_taken_port_stops_nothing() -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let host = Host::with_config(&format!("[export]\nmetrics = \"{}\"", taken.local_addr()?))?;
    assert!(host.run(&["status"])?.contains("cannot serve metrics"));

    let free = free_address()?;
    host.configure(&format!("[export]\nmetrics = \"{free}\""))?;
    host.signal(Signal::HUP)?;
    eventually("the metrics are served", || Ok(get(free, "/metrics")))?;
    assert!(!host.run(&["status"])?.contains("cannot serve metrics"));
    assert_eq!(get(free, "/"), None);
    Ok(())
}

#[test]
fn a_taken_port_is_tried_again_with_no_reload() -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?;
    let host = Host::with_config(&format!("[export]\nmetrics = \"{address}\""))?;
    assert!(host.run(&["status"])?.contains("cannot serve metrics"));
    drop(taken);
    eventually("the metrics are served", || Ok(get(address, "/metrics")))?;
    assert!(!host.run(&["status"])?.contains("cannot serve metrics"));
    Ok(())
}
