//! The Debian package and its units.

use anyhow::Result;
use guard_tests::guest::sh;

#[test]
fn the_guest_preempts_fully_and_has_bpf_lsm() -> Result<()> {
    assert!(sh("cat /sys/kernel/debug/sched/preempt")?.contains("(full)"));
    assert!(sh("cat /sys/kernel/security/lsm")?.contains("bpf"));
    Ok(())
}

#[test]
fn systemd_finds_no_fault_in_the_units() -> Result<()> {
    assert_eq!(sh("systemd-analyze verify --man=no turnguard{,-enforce}.service 2>&1")?, "");
    Ok(())
}
