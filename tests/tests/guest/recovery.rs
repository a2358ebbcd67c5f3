//! One agent's slow home, or probes that fail to open, must not last or spread.

use std::path::Path;

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::host::eventually;
use guard_tests::proxy::Running;
use guard_tests::puppet::{Puppet, denial_of};

/// Whoever opens a file under a write lease waits, as on a dead file server, and the lease's holder gets SIGIO.
const HOLD_LEASE: &str = r#"exec python3 -c '
import fcntl, pathlib, signal, time
signal.signal(signal.SIGIO, lambda *_: pathlib.Path("/srv/lease/asked").touch())
held = open("/srv/lease/home/.netrc", "w")
fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
pathlib.Path("/srv/lease/held").touch()
time.sleep(600)'"#;

fn wait_for(file: &str) -> Result<()> {
    eventually(file, || Ok(Path::new(file).exists().then_some(())))
}

#[test]
fn a_home_that_is_slow_to_search_keeps_no_other_agent_waiting() -> Result<()> {
    guest::start_afresh("")?;
    sh("mkdir -p /srv/lease/{home,work}")?;
    let mut other = Puppet::agent("other")?;
    let _holder = Running(guest::shell(HOLD_LEASE)?.spawn()?);
    wait_for("/srv/lease/held")?;
    let run =
        "cd /srv/lease/work; HOME=/srv/lease/home turnguard run --agent slow -- touch started";
    let mut slow = Running(guest::shell(&format!("{run} 2>../errors"))?.spawn()?);
    wait_for("/srv/lease/asked")?;
    other.calling("tool", |_| Ok(()))?;
    sh("cd /srv/lease; turnguard run --agent quick -- true")?;
    assert!(!Path::new("/srv/lease/work/started").exists(), "the answer waited for the enrolment");

    // The search is still stuck, and the enrolment goes ahead before its client gives up.
    assert!(slow.0.wait()?.success());
    assert_eq!(sh("cat /srv/lease/errors; ls /srv/lease/work")?, "started\n");
    Ok(())
}

#[test]
fn probes_that_fail_to_open_are_tried_again() -> Result<()> {
    let coverage = || Ok::<_, anyhow::Error>(guest::json("status")?["coverage"]["effects"].clone());
    let ring = "/sys/fs/bpf/turnguard/v1/maps/EVENTS";
    sh(&format!("systemctl stop turnguard-enforce turnguard; mv {ring} {ring}_AWAY"))?;
    let early = guest::start_afresh("").and_then(|()| Ok((coverage()?, Puppet::agent("early")?)));
    sh(&format!("mv {ring}_AWAY {ring}"))?;
    let (before, mut early) = early?;
    assert_eq!(before, "unseen");
    eventually("the probes are open", || Ok((coverage()? == "full").then_some(())))?;

    // An agent from before keeps its identity, and `status` claims no more for it than it has.
    early.calling("tool", |_| Ok(()))?;
    assert!(sh("turnguard status")?.contains("started before the probes were open"));
    drop(early);

    sh("mkdir -p /srv/late; echo secret >/srv/late/.env; cat /srv/late/.env")?;
    guest::enforce()?;
    Puppet::agent("late")?.is_denied(&["read", "/srv/late/.env"])?;
    denial_of("late", "/srv/late/.env")?;
    eventually("the warning is gone", || {
        Ok((!sh("turnguard status")?.contains("started before")).then_some(()))
    })
}
