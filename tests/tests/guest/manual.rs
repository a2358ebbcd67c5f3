//! The pages of the manual whose commands need systemd or the probes. Host tests run the others.

use std::fs;
use std::path::Path;

use anyhow::Result;
use guard_tests::guest::{self, PACKAGE, sh};
use guard_tests::host::eventually;
use guard_tests::manual;

/// Guests have no `sudo`. Here only what a page runs with it gets root's rights over turnguard.
const NEWCOMER: &str = r#"id newcomer &>/dev/null || useradd --create-home newcomer
    export HOME=/home/newcomer; cd
    sudo() { env "$@"; }
    turnguard() { setpriv --reuid=newcomer --regid=newcomer --clear-groups turnguard "$@"; }"#;

fn as_newcomer(script: &str) -> Result<String> {
    sh(&format!("{NEWCOMER}\n{script}"))
}

fn page(name: &str) -> Result<String> {
    Ok(fs::read_to_string(Path::new("/mnt").join(name))?)
}

fn follow(name: &str) -> Result<String> {
    as_newcomer(&manual::script(&page(name)?))
}

#[test]
fn the_quick_start_goes_from_install_to_purge_and_leaves_nothing() -> Result<()> {
    let readme = page("README.md")?;
    let (_, from_there) = readme.split_once("\n## Quick start").expect("it has a quick start");
    let section = from_there.split("\n## ").next().unwrap_or_default();
    let printed = as_newcomer(&format!(
        "dpkg --purge turnguard
        install -d -o newcomer project; mkdir -p target/debian; cp {PACKAGE} target/debian/turnguard_0_amd64.deb
        printf '#!/bin/sh\\necho \"$@\"' >/usr/local/bin/claude; chmod +x /usr/local/bin/claude
        {}",
        manual::script(section)
    ));
    let unloaded = guest::wait_until_nothing_is_loaded();
    let left =
        sh("rm /usr/local/bin/claude; find /etc /run /var/lib /usr/bin -maxdepth 1 -name turnguard
        find /etc/systemd -name 'turnguard*'");
    guest::install()?;

    let printed = printed?;
    for part in ["hook claude-code", "SUMMARY", "BLOCKED by new_effect", "may write"] {
        assert!(printed.contains(part), "{part} is not in:\n{printed}");
    }
    assert!(fs::exists("/home/newcomer/notes.txt")?);
    unloaded?;
    assert_eq!(left?, "");
    Ok(())
}

#[test]
fn the_pages_for_operators_run_as_written() -> Result<()> {
    guest::start_afresh("")?;
    as_newcomer("turnguard run --agent support -- true")?;
    let printed = follow("docs/rollout.md")?;
    for part in [": 0% tied to a call", "channels   none yet", "its channels are silent", "Sealed"]
    {
        assert!(printed.contains(part), "{part} is not in:\n{printed}");
    }
    assert_eq!(guest::json("status")?["mode"], "audit");
    // The break-glass holds whatever the configuration has come to say.
    guest::enforce()?;
    fs::write(guest::CONFIG, "[kernel]\nprobes = false\n")?;
    guest::audit()?;
    sh("turnguard run --agent support -- wc /etc/shadow")?;

    as_newcomer(
        "cp -r /mnt/examples/ticket-agent .; cd ticket-agent
        turnguard run --agent tickets -- python3 agent.py honest.json
        sudo turnguard baseline seal tickets --yes
        turnguard run --agent tickets -- python3 agent.py poisoned.json",
    )?;
    let agent = &guest::json("status")?["agents"][1];
    assert_eq!(agent["channels"][0]["channel"], "socket");
    assert!(agent["attributed"].as_f64().is_some_and(|it| 0.0 < it && it < 1.0), "{agent}");
    assert!(!agent["warnings"].to_string().contains("silent"), "{agent}");
    eventually("the journal has the story", || {
        Ok(sh("journalctl TURNGUARD_AGENT=tickets")?.contains("send_mail").then_some(()))
    })?;

    fs::write(guest::CONFIG, manual::blocks(&page("docs/monitoring.md")?, "toml").concat())?;
    assert!(follow("docs/configuration.md")?.contains("is valid"));
    let printed = follow("docs/monitoring.md")?;
    for part in ["records@attacker.example", "turnguard_stories_total{agent=\"tickets\"}"] {
        assert!(printed.contains(part), "{part} is not in:\n{printed}");
    }
    fs::write(guest::CONFIG, "")?;
    follow("docs/upgrades.md")?;
    sh("test -s /var/backups/turnguard/host.key").map(drop)
}

#[test]
fn on_a_full_disk_decisions_go_on_even_after_a_restart() -> Result<()> {
    guest::start_afresh("")?;
    sh("systemctl stop turnguard
        mount -t tmpfs -o size=4m,mode=700 small /var/lib/turnguard")?;
    let printed = sh("systemctl start turnguard
        cd /srv; agent='turnguard run --agent full --'
        $agent cat /etc/debian_version
        turnguard baseline seal full --yes
        systemctl start turnguard-enforce
        cat /dev/zero >/var/lib/turnguard/filler || true
        systemctl restart turnguard
        $agent cat /etc/debian_version
        $agent cat /etc/hostname 2>&1 || true
        turnguard stories; turnguard status");
    sh("systemctl stop turnguard-enforce turnguard; umount /var/lib/turnguard")?;
    guest::systemctl("start turnguard")?;
    let printed = printed?;
    for part in ["/etc/hostname: Permission denied", "not being stored", "disk is full"] {
        assert!(printed.contains(part), "{part} is not in:\n{printed}");
    }
    Ok(())
}
