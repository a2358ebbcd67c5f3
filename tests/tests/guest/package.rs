//! The Debian package and its units.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use anyhow::{Context, Result};
use guard_tests::desk::{AGENT, Desk, as_support};
use guard_tests::guest::{self, PACKAGE, sh};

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

/// A guarded process that keeps opening a credential.
struct Reader {
    process: Child,
    counts: BufReader<ChildStdout>,
}

impl Reader {
    /// For each line of input, it prints how many opens succeeded and failed since the last.
    const SCRIPT: &str = r#"$| = 1; while (1) {
        $count[open(my $file, "<", "/home/support/.aws/credentials") ? 0 : 1]++;
        vec(my $input, 0, 1) = 1;
        select($input, undef, undef, 0.005) or next;
        <STDIN> or exit; printf "%d %d\n", @count[0, 1]; @count = () }"#;

    fn start() -> Result<Self> {
        let mut command = guest::shell(&as_support(&format!(
            r#"turnguard run --agent {AGENT}-reader -- perl -e "$0""#
        )))?;
        let mut process =
            command.arg(Self::SCRIPT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let counts = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, counts })
    }

    /// Whether any open succeeded, and whether any failed, since the last question.
    fn outcomes(&mut self) -> Result<(bool, bool)> {
        self.process.stdin.as_ref().context("no stdin")?.write_all(b"\n")?;
        let mut line = String::new();
        self.counts.read_line(&mut line)?;
        let (read, refused) = line.trim().split_once(' ').context("the reader ended")?;
        Ok((read != "0", refused != "0"))
    }

    /// The outcomes from now on.
    fn present_outcomes(&mut self) -> Result<(bool, bool)> {
        self.outcomes()?;
        self.outcomes()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.process.wait().expect("the reader was started");
    }
}

const ALL_READ: (bool, bool) = (true, false);
const ALL_REFUSED: (bool, bool) = (false, true);

#[test]
fn an_upgrade_keeps_state_and_never_stops_enforcing() -> Result<()> {
    let mut desk = Desk::sealed()?;
    desk.poisoned_ticket()?;
    let state =
        || anyhow::Ok((guest::stories(AGENT)?, sh(&format!("turnguard baseline export {AGENT}"))?));
    let daemon = || sh("systemctl show --value --property=MainPID turnguard");
    let (old_state, old_daemon) = (state()?, daemon()?);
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
    assert_ne!(daemon()?, old_daemon);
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
