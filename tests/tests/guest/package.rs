//! The Debian package and its units.

use anyhow::Result;
use guard_tests::desk::{AGENT, Desk};
use guard_tests::guest::{self, PACKAGE, sh};

use crate::reader::{ALL_READ, ALL_REFUSED, Reader};

#[test]
fn the_guest_preempts_fully_and_has_bpf_lsm() -> Result<()> {
    assert!(sh("cat /sys/kernel/debug/sched/preempt")?.contains("(full)"));
    assert!(sh("cat /sys/kernel/security/lsm")?.contains("bpf"));
    Ok(())
}

#[test]
fn the_package_has_sound_units_man_pages_and_completions() -> Result<()> {
    assert_eq!(sh("systemd-analyze verify --man=no turnguard{,-enforce}.service 2>&1")?, "");
    assert!(sh("zcat /usr/share/man/man1/turnguard-baseline-seal.1.gz")?.contains(r"\-\-yes"));
    let completed = sh(". /usr/share/bash-completion/completions/turnguard
        COMP_WORDS=(turnguard appr) COMP_CWORD=1
        set +eu; _turnguard turnguard appr turnguard; echo ${COMPREPLY[*]}")?;
    assert!(completed.starts_with("approve"), "{completed}");
    let depends = sh(&format!("dpkg-deb --field {PACKAGE} Depends | sed 's/ ([^)]*)//g'"))?;
    let in_every_debian = |name| matches!(name, "" | "libc6" | "libgcc-s1");
    assert!(depends.trim().split(", ").all(in_every_debian), "{depends}");
    Ok(())
}

#[test]
fn an_upgrade_keeps_state_and_never_stops_enforcing() -> Result<()> {
    let mut desk = Desk::sealed()?;
    desk.poisoned_ticket()?;
    let state =
        || anyhow::Ok((guest::stories(AGENT)?, sh(&format!("turnguard baseline export {AGENT}"))?));
    let (old_state, old_daemon) = (state()?, guest::daemon()?);
    let mut reader = Reader::start()?;
    assert_eq!(reader.outcomes()?, ALL_READ);
    guest::enforce()?;
    assert_eq!(reader.present_outcomes()?, ALL_REFUSED);

    sh(&format!(
        "cd $(mktemp -d); dpkg-deb --raw-extract {PACKAGE} new
        sed -i '/^Version/s/$/+1/' new/DEBIAN/control
        dpkg-deb -Znone --build new; dpkg --force-confold --install new.deb"
    ))?;
    assert_eq!(reader.outcomes()?, ALL_REFUSED);
    assert_ne!(guest::daemon()?, old_daemon);
    assert_eq!(state()?, old_state);
    assert!(desk.poisoned_ticket()?.mailed.is_empty());
    Ok(())
}

#[test]
fn stopping_enforce_works_with_the_daemon_dead() -> Result<()> {
    Desk::open()?;
    let mut reader = Reader::start()?;
    assert_eq!(reader.outcomes()?, ALL_READ);
    guest::enforce()?;
    guest::systemctl("kill --signal=KILL turnguard")?;
    guest::systemctl("stop turnguard")?;
    assert_eq!(reader.present_outcomes()?, ALL_REFUSED);
    guest::audit()?;
    assert_eq!(reader.present_outcomes()?, ALL_READ);
    guest::fails("systemctl is-active turnguard")?;
    Ok(())
}

#[test]
fn removal_frees_guarded_processes_and_keeps_state() -> Result<()> {
    Desk::sealed()?;
    let mut reader = Reader::start()?;
    reader.outcomes()?;
    guest::enforce()?;
    assert_eq!(reader.present_outcomes()?, ALL_REFUSED);

    sh("dpkg --remove turnguard")?;
    let (outcomes, unloaded) = (reader.present_outcomes(), guest::wait_until_nothing_is_loaded());
    guest::install()?;
    assert_eq!(outcomes?, ALL_READ);
    unloaded?;
    let status = guest::json("status")?;
    assert_eq!([&status["mode"], &status["agents"][0]["phase"]], ["audit", "sealed"]);
    Ok(())
}
