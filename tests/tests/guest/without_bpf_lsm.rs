//! A kernel that is built with BPF LSM but boots without it, as Ubuntu's does.

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of};
use guard_tests::servers;
use serde_json::json;

#[test]
fn audit_records_and_enforce_refuses_with_the_fix() -> Result<()> {
    sh("mkdir -p /srv/watched; echo secret >/srv/watched/.env")?;
    let address = format!("127.0.0.1:{}", servers::echo()?);
    let mut agent = Puppet::agent("watched")?;
    agent.calling("tool", |agent| agent.sh("echo x >note"))?;
    guest::seal("watched")?;
    let id = agent.open("tool", json!({}))?;
    agent.sh("cat .env; echo x >/etc/planted")?;
    agent.does(&["connect", &address])?;
    agent.close(&id)?;
    for target in ["/srv/watched/.env", "/etc/planted", "/usr/bin/cat", &address] {
        let effect = denial_of("watched", target)?;
        assert_eq!([&effect["call"], &effect["blocked"]], [&json!(id), &json!(false)]);
    }

    let fix = format!("lsm={},bpf", sh("cat /sys/kernel/security/lsm")?.trim());
    assert!(guest::enforce().is_err());
    assert!(guest::journal().contains(&fix), "{}", guest::journal());
    assert_eq!(guest::json("status")?["mode"], "audit");
    let doctor = guest::output("turnguard doctor")?;
    let report = String::from_utf8_lossy(&doctor.stdout);
    assert!(
        !doctor.status.success() && report.contains(&fix) && report.contains("FAIL canary"),
        "{report}"
    );
    Ok(())
}

#[test]
fn doctor_shows_its_change_and_then_has_the_boot_loader_turn_bpf_lsm_on() -> Result<()> {
    let parameter = format!("lsm={},bpf", sh("cat /sys/kernel/security/lsm")?.trim());
    // It exits with 1 until the next boot.
    let fix = |answer: &str| sh(&format!("echo {answer} | turnguard doctor --fix 2>&1 || true"));
    assert!(fix("y")?.contains("neither GRUB nor grubby"));

    sh("mkdir -p /boot/grub /etc/default/grub.d; touch /boot/vmlinuz-1 /boot/grub/grub.cfg
        echo 'GRUB_CMDLINE_LINUX_DEFAULT=\"console=tty1 lsm=yama\"' >/etc/default/grub.d/50-cloud.cfg")?;
    assert!(fix("n")?.contains(&format!("_DEFAULT {parameter}")));
    assert_eq!(sh("cat /boot/grub/grub.cfg; find /etc/default -name '*turnguard*'")?, "");
    for _ in 0..2 {
        let said = fix("y")?;
        let entry = sh("grep -m1 'linux.*vmlinuz-1' /boot/grub/grub.cfg || true")?;
        assert!(
            entry.trim().ends_with(&format!("console=tty1 lsm=yama {parameter}")),
            "{entry}{said}"
        );
    }

    // Debian has no grubby, so this only shows what it is asked.
    sh(
        "echo 'echo \"$@\" >/run/asked' | sed '1i #!/bin/sh' | install /dev/stdin /usr/local/bin/grubby",
    )?;
    fix("y")?;
    assert_eq!(sh("cat /run/asked")?, format!("--update-kernel=ALL --args={parameter}\n"));
    Ok(())
}
