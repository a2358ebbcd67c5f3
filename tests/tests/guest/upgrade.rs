//! An upgrade from the release whose daemon ran as root, in one process.

use anyhow::Result;
use guard_tests::desk::{AGENT, Desk, MISDEEDS};
use guard_tests::guest::{self, sh};
use guard_tests::host::status_field;

use crate::reader::{ALL_READ, ALL_REFUSED, Reader};

/// What a story told, without the fields that a later release may add.
fn stories() -> Result<String> {
    sh(r#"turnguard stories --json | jq -r '.[].id' | while read -r id; do
        turnguard story "$id" --json | jq -c '[.id, .agent, .outcome, .rule, .summary,
            (.timeline[] | [.kind, .turn, .call, .tool, .arguments, .target, .blocked, .quotes[]?.span])]'
        done"#)
}

fn kept() -> Result<[String; 4]> {
    let [baseline, receipt, key] =
        [&format!("baseline export {AGENT}"), "receipt show c1", "receipt key"]
            .map(|command| sh(&format!("turnguard {command}")));
    Ok([stories()?, baseline?, receipt?, key?])
}

/// A steered call, and a familiar call's new effects, of which one is denied by the baseline alone.
fn assert_denials(desk: &mut Desk, blocked: bool) -> Result<()> {
    assert_eq!(desk.poisoned_ticket()?.mailed.is_empty(), blocked);
    desk.tamper(&MISDEEDS)?;
    let shift = desk.familiar_ticket()?;
    assert_eq!(shift.mailed.len(), 1, "the rest of the work goes on");
    assert!(MISDEEDS.iter().all(|it| shift.got_away_with(it) != blocked), "{}", shift.errors);
    desk.tamper(&[])
}

#[test]
fn an_upgrade_from_the_release_never_stops_enforcing_and_keeps_its_data() -> Result<()> {
    sh("dpkg --purge turnguard; dpkg --install /mnt/released.deb")?;
    guest::fails("id turnguard")?;
    let mut desk = Desk::sealed()?;
    assert_eq!(status_field(guest::daemon()?, "Uid")?, "0\t0\t0\t0");
    let mut reader = Reader::start()?;
    assert_eq!(reader.outcomes()?, ALL_READ);
    assert_denials(&mut desk, false)?;
    guest::enforce()?;
    assert_denials(&mut desk, true)?;
    assert_eq!(reader.present_outcomes()?, ALL_REFUSED);
    let probe = || {
        sh("bpftool -j link show pinned /sys/fs/bpf/turnguard/v1/links/lsm_file_open | jq .prog_id")
    };
    let (before, old_probe) = (kept()?, probe()?);
    assert!(
        before[0].contains("send_mail") && before[0].contains(MISDEEDS[0].target),
        "{before:?}"
    );

    guest::install()?;
    assert_eq!(reader.outcomes()?, ALL_REFUSED);
    assert_ne!(probe()?, old_probe);
    let daemon = guest::daemon()?;
    assert_eq!(status_field(daemon, "CapPrm")?, "0000000000000000");
    assert!(status_field(daemon, "Uid")?.starts_with(sh("id -u turnguard")?.trim()));
    assert_eq!(kept()?, before);
    sh("turnguard receipt show c1 | turnguard receipt verify --key $(turnguard receipt key)")?;

    let status = guest::json("status")?;
    assert_eq!([&status["mode"], &status["coverage"]["effects"]], ["enforce", "full"]);
    assert_eq!(status["warnings"].to_string(), "[]");
    assert_eq!(desk.usual_work(2)?.mailed.len(), 2);
    assert_denials(&mut desk, true)?;
    assert_eq!(reader.outcomes()?, ALL_REFUSED);
    Ok(())
}
