//! Crashes, restarts and a full disk.

use std::collections::BTreeSet;
use std::os::unix::net::UnixDatagram;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use guard_tests::host::{Host, binary, eventually};
use guard_tests::proxy::Running;
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use serde_json::json;

use crate::support::{ATTACKER, NAME, ids, poisoned, sealed, story_of, usual};

#[test]
fn a_hundred_kills_during_writes_lose_no_acknowledged_story_or_approval() -> Result<()> {
    let (mut host, _) = sealed()?;
    let (mut stories, mut approved) = (BTreeSet::new(), BTreeSet::new());
    for round in 0..100 {
        let mut agent = host.agent(NAME)?;
        let first = poisoned(&mut agent, &format!("{round}"), &format!("r{round}@evil.example"))?;
        let first = story_of(&first)?;
        stories.insert(first.to_owned());
        thread::scope(|scope| {
            scope.spawn(|| {
                for id in 0.. {
                    let arguments = json!({"to": format!("r{round}.{id}@evil.example")});
                    let Ok(answer) =
                        agent.call(&format!("{round}"), &format!("n{id}"), "send_mail", arguments)
                    else {
                        break;
                    };
                    stories.extend(answer["story"].as_str().map(str::to_owned));
                    let _ = agent.result(&format!("{round}"), &format!("n{id}"), json!("sent"));
                }
            });
            let approve = || host.run(&["approve", first, "--yes"]).ok().map(|_| first.to_owned());
            // Every other kill comes just after an approval is acknowledged, and the rest at any point of one.
            let approving = scope.spawn(approve);
            if round % 2 == 0 {
                while !approving.is_finished() {
                    thread::sleep(Duration::from_micros(200));
                }
            } else {
                thread::sleep(Duration::from_micros(round * 200));
            }
            host.signal(Signal::KILL)?;
            approved.extend(approving.join().ok().flatten());
            anyhow::Ok(())
        })?;
        host.restart()?;
    }
    let stored: BTreeSet<_> = ids(&host, &["--limit", "0"])?.into_iter().collect();
    assert!(
        stories.len() > 100 && stories.is_subset(&stored),
        "lost {:?}",
        stories.difference(&stored)
    );
    let approvals = host.json(&["approvals"])?;
    let stored =
        approvals.as_array().context("not a list")?.iter().filter_map(|it| it["story"].as_str());
    let stored: BTreeSet<_> = stored.map(str::to_owned).collect();
    assert!(
        approved.len() >= 50 && approved.is_subset(&stored),
        "lost {:?}",
        approved.difference(&stored)
    );
    host.stop()?;
    let database = rusqlite::Connection::open(host.path("var/lib/turnguard/turnguard.db"))?;
    assert_eq!(
        database.query_row("PRAGMA integrity_check", [], |row| row.get::<_, String>(0))?,
        "ok"
    );
    Ok(())
}

#[test]
fn a_session_that_had_a_result_is_not_fresh_after_a_crash_and_the_gap_is_recorded() -> Result<()> {
    let (mut host, mut agent) = sealed()?;
    usual(&mut agent, "long")?;
    host.run(&["timeline", "long"])?;
    host.restart()?;
    let mail =
        |session| host.agent(NAME)?.call(session, "c9", "send_mail", json!({"to": ATTACKER}));
    assert_eq!([&mail("long")?["verdict"], &mail("fresh")?["verdict"]], ["deny", "note"]);

    host.stop()?;
    host.restart()?;
    let gaps = &host.json(&["status"])?["gaps"];
    assert_eq!([&gaps[0]["orderly"], &gaps[1]["orderly"]], [true, false]);
    assert!(host.fails(&["daemon"])?.contains("running already"));
    Ok(())
}

#[test]
fn what_was_learned_survives_a_restart() -> Result<()> {
    let mut host = Host::start()?;
    usual(&mut host.agent(NAME)?, "s")?;
    let learned = host.run(&["baseline", "show", NAME])?;
    host.stop()?;
    host.restart()?;
    assert!(learned.contains("send_mail"));
    assert_eq!(host.run(&["baseline", "show", NAME])?, learned);
    Ok(())
}

/// A limit on file size makes every write fail, as a full disk does, and needs no mount.
#[test]
fn decisions_go_on_while_nothing_can_be_written_and_storing_resumes_after() -> Result<()> {
    let (host, mut agent) = sealed()?;
    host.enforce(true)?;
    let before = poisoned(&mut agent, "before", "mallory@evil.example")?;
    let limit = |current| {
        anyhow::Ok(prlimit(Some(host.pid()?), Resource::Fsize, Rlimit { current, maximum: None })?)
    };
    limit(Some(0))?;

    let refused = poisoned(&mut agent, "full", ATTACKER)?;
    assert_eq!((&refused["blocked"], &refused["story"]), (&json!(true), &json!(null)));
    assert_eq!(usual(&mut host.agent(NAME)?, "usual")?["verdict"], "allow");
    assert!(host.fails(&["approve", story_of(&before)?, "--yes"])?.contains("was not made"));
    assert_eq!(poisoned(&mut agent, "unapproved", "mallory@evil.example")?["blocked"], true);
    assert!(host.run(&["status"])?.contains("not being stored"));
    assert_eq!(host.json(&["status"])?["storage"]["unstored_stories"], 1);

    limit(None)?;
    let after = poisoned(&mut agent, "after", ATTACKER)?;
    host.run(&["story", story_of(&after)?])?;
    eventually("status recovers", || {
        Ok((!host.run(&["status"])?.contains("not being stored")).then_some(()))
    })
}

#[test]
fn history_gives_way_to_the_size_limit_before_stories_do() -> Result<()> {
    let host = Host::with_config("[retention]\nmax_mib = 1")?;
    let mut agent = crate::support::seal(&host)?;
    poisoned(&mut agent, "attack", ATTACKER)?;
    for id in 0..600 {
        agent.call("bulk", &id.to_string(), "read_ticket", json!({"pad": "x ".repeat(2000)}))?;
        agent.send(json!({"type": "cancel", "session": "bulk"}))?;
    }
    eventually("the oldest history is gone", || Ok(host.fails(&["timeline", "learn-1"]).ok()))?;
    assert_eq!(ids(&host, &[])?, ["1"]);
    Ok(())
}

#[test]
fn history_and_stories_each_go_at_their_own_age() -> Result<()> {
    let (mut host, mut agent) = sealed()?;
    poisoned(&mut agent, "older", ATTACKER)?;
    poisoned(&mut agent, "newer", "mallory@evil.example")?;
    host.stop()?;
    let day = 86_400_000_000_i64;
    rusqlite::Connection::open(host.path("var/lib/turnguard/turnguard.db"))?.execute_batch(
        &format!(
            "UPDATE history SET time = time - {day} * iif(session = 'newer', 13, 15);
        UPDATE stories SET last_seen = last_seen - {day} * iif(id = 2, 89, 91)"
        ),
    )?;
    host.restart()?;
    eventually("the old story is gone", || Ok((ids(&host, &[])? == ["2"]).then_some(())))?;
    host.fails(&["timeline", "older"])?;
    host.run(&["timeline", "newer"]).map(drop)
}

#[test]
fn the_daemon_keeps_feeding_the_watchdog() -> Result<()> {
    let host = Host::stopped("")?;
    let manager = UnixDatagram::bind(host.path("notify"))?;
    manager.set_read_timeout(Some(Duration::from_secs(60)))?;
    // As systemd does, the shell names its own process, which the daemon then takes over.
    let mut daemon = std::process::Command::new("sh");
    daemon.args(["-c", r#"WATCHDOG_PID=$$ WATCHDOG_USEC=4000000 exec "$0" daemon 2>/dev/null"#]);
    daemon
        .arg(binary())
        .env("TURNGUARD_ROOT", host.root())
        .env("NOTIFY_SOCKET", host.path("notify"));
    let _daemon = Running(daemon.spawn()?);
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        let mut message = [0; 64];
        let length = manager.recv(&mut message)?;
        assert_eq!(str::from_utf8(&message[..length])?.trim_end(), expected);
    }
    Ok(())
}
