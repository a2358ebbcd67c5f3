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
