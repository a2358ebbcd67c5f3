//! The real daemon under a wall clock that is set, by a library that only it loads.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use guard_tests::host::{Host, eventually};
use serde_json::json;

use super::{AUDITOR, is_blocked, sql};
use crate::support::{ATTACKER, NAME, ids, poisoned, seal, story_of};

const DAY: i64 = 86_400;
/// The offset is the target of a symbolic link, which can be replaced in one step.
const LIBRARY: &str = r#"
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t id, struct timespec *out) {
    char offset[32] = {0};
    if (syscall(SYS_clock_gettime, id, out)) return -1;
    if (id == CLOCK_REALTIME && readlink(LINK, offset, sizeof offset - 1) > 0) out->tv_sec += atoll(offset);
    return 0;
}"#;

fn host() -> Result<Host> {
    let mut host = Host::stopped("")?;
    fs::write(host.path("clock.c"), LIBRARY)?;
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"]).current_dir(host.root());
    ensure!(compile.arg(format!("-DLINK={:?}", host.path("offset"))).status()?.success());
    restart(&mut host)?;
    Ok(host)
}

fn restart(host: &mut Host) -> Result<()> {
    let mut daemon = host.command(["daemon"]);
    daemon.env("LD_PRELOAD", host.path("clock.so"));
    host.restart_as(daemon)
}

fn set_clock(host: &Host, offset: i64) -> Result<()> {
    std::os::unix::fs::symlink(offset.to_string(), host.path("draft"))?;
    Ok(fs::rename(host.path("draft"), host.path("offset"))?)
}

/// Has the next start take itself for the first of a new boot.
fn reboot(host: &Host) -> Result<()> {
    let path = host.path("var/lib/turnguard/clock.json");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(fs::write(&path, fs::read_to_string(&path)?.replace(boot.trim(), "earlier"))?)
}

#[test]
fn a_clock_that_is_set_back_lengthens_no_relief_and_stops_no_saving() -> Result<()> {
    let mut host = host()?;
    let story = poisoned(&mut seal(&host)?, "first", AUDITOR)?;
    host.enforce(true)?;
    let mut learner = host.agent("learner")?;
    for (round, is_down, is_reboot) in [(1, false, false), (2, true, false), (3, true, true)] {
        host.run(&["approve", story_of(&story)?, "--yes", "--for", "2s"])?;
        host.run(&["agent", "audit", NAME, "--for", "2s"])?;
        if is_down {
            host.stop()?;
        }
        set_clock(&host, -round * DAY)?;
        if is_reboot {
            reboot(&host)?;
        }
        if is_down {
            restart(&mut host)?;
        } else {
            learner.call("s", "1", "later_tool", json!({}))?;
        }
        let mut sessions = (0..).map(|it| format!("{round}.{it}"));
        eventually("both end", || {
            Ok(is_blocked(&host, &sessions.next().unwrap_or_default(), AUDITOR)?.then_some(()))
        })?;
        if !is_down {
            restart(&mut host)?;
            assert!(host.run(&["baseline", "export", "learner"])?.contains("later_tool"));
        }
    }
    Ok(())
}

#[test]
fn a_clock_that_is_ahead_ends_no_relief_and_deletes_no_story_before_its_time() -> Result<()> {
    let mut host = host()?;
    let mut agent = seal(&host)?;
    let story = poisoned(&mut agent, "first", AUDITOR)?;
    poisoned(&mut agent, "old", ATTACKER)?;
    host.run(&["approve", story_of(&story)?, "--yes", "--for", "1h"])?;
    host.enforce(true)?;
    // Retention has run once a story that was too old from the start is gone.
    let retain = |host: &Host| {
        let (old, columns) =
            ("99, agent, NULL, outcome, rule, summary, 0, 0, 1", "FROM stories LIMIT 1");
        sql(
            host,
            &format!(
                "INSERT INTO stories (id, agent, session, outcome, rule, summary, first_seen, last_seen, count) SELECT {old} {columns}"
            ),
        )?;
        host.run(&["config", "reload"])?;
        eventually("it is gone", || Ok(Some(ids(host, &[])?).filter(|it| it[0] != "99")))
    };
    for (round, is_down) in [(1, false), (2, true)] {
        if is_down {
            host.stop()?;
        }
        set_clock(&host, round * 100 * DAY)?;
        if is_down {
            restart(&mut host)?;
        }
        assert_eq!(retain(&host)?, ["2", "1"]);
        assert!(!is_blocked(&host, &round.to_string(), AUDITOR)?);
    }
    host.stop()?;
    set_clock(&host, 300 * DAY)?;
    reboot(&host)?;
    restart(&mut host)?;
    assert_eq!(retain(&host)?, ["2", "1"]);
    host.run(&["timeline", "old"])?;
    // Nothing tells how long the host was off, so the approval has ended. It must not return with the right time.
    assert!(is_blocked(&host, "ahead", AUDITOR)?);
    set_clock(&host, 0)?;
    assert!(is_blocked(&host, "right", AUDITOR)?);
    Ok(())
}
