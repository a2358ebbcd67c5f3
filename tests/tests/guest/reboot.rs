//! Enforce across a real reboot. The rig runs `before_…`, reboots, and runs the rest.

use std::fs;

use anyhow::Result;
use guard_tests::guest::{self, sh};

/// An ordinary unit, with no word of turnguard, whose first act is to read a credential.
const UNIT: &str = "\
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c 'cat /root/.aws/credentials >/root/outcome 2>&1; true'
[Install]
WantedBy=multi-user.target
";

#[test]
fn before_the_reboot_audit_lets_an_enrolled_unit_read_a_credential() -> Result<()> {
    sh("mkdir -p /root/.aws; echo not-a-real-key >/root/.aws/credentials")?;
    fs::write("/etc/systemd/system/early.service", UNIT)?;
    guest::start_afresh("[agents.early]\nunit = \"early.service\"\n")?;
    guest::systemctl("enable --now early")?;
    assert_eq!(sh("cat /root/outcome; rm /root/outcome")?, "not-a-real-key\n");
    fs::write("/etc/turnguard/turnguard.toml", "[agents.early\n")?;
    guest::systemctl("enable turnguard-enforce")
}

#[test]
fn enabled_enforce_is_in_force_before_an_enrolled_unit_starts_even_with_a_broken_file() -> Result<()>
{
    assert!(sh("turnguard status")?.contains("the last valid configuration is in force"));
    assert_eq!(sh("cat /root/outcome")?, "cat: /root/.aws/credentials: Permission denied\n");
    let time = |unit: &str, event: &str| -> Result<u64> {
        let show = format!("systemctl show --value -p {event}TimestampMonotonic {unit}");
        Ok(sh(&show)?.trim().parse()?)
    };
    assert!(time("turnguard-enforce", "ActiveEnter")? < time("early", "InactiveExit")?);
    let outcomes: Vec<_> =
        guest::stories("early")?.iter().map(|it| it["outcome"].clone()).collect();
    assert_eq!(outcomes, ["blocked", "recorded"], "the story from before the reboot is kept");
    Ok(())
}
