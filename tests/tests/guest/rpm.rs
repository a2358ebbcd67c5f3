//! The RPM, in place of the Debian package.

use anyhow::Result;
use guard_tests::desk::Desk;
use guard_tests::guest::{self, sh};

use crate::reader::{ALL_READ, ALL_REFUSED, Reader};

/// The guest's libraries are dpkg's, so rpm does not know of them.
const RPM: &str = "rpm --nodeps";

#[test]
fn it_installs_guards_upgrades_and_is_removed() -> Result<()> {
    sh("dpkg --purge turnguard")?;
    let outcome = life_cycle();
    sh(&format!("{RPM} --erase turnguard || true; rm -rf /etc/turnguard"))?;
    guest::install()?;
    outcome
}

fn life_cycle() -> Result<()> {
    assert!(sh("rpm --query --package --requires /mnt/first.rpm")?.contains("shadow-utils"));
    sh(&format!("{RPM} --install /mnt/first.rpm"))?;
    sh(
        "systemctl is-enabled turnguard; systemctl is-active turnguard; id turnguard; test -f /usr/share/doc/turnguard/docs/images/story.png",
    )?;
    let mut desk = Desk::sealed()?;
    assert!(!desk.poisoned_ticket()?.mailed.is_empty());
    let mut reader = Reader::start()?;
    assert_eq!(reader.outcomes()?, ALL_READ);
    guest::systemctl("enable --now turnguard-enforce")?;
    assert_eq!(reader.present_outcomes()?, ALL_REFUSED);
    assert!(desk.poisoned_ticket()?.mailed.is_empty());

    let settings =
        || sh("echo '# Mine' >>/etc/turnguard/turnguard.toml; cat /etc/turnguard/turnguard.toml");
    let (old_daemon, old_settings) = (guest::daemon()?, settings()?);
    sh(&format!("{RPM} --upgrade /mnt/second.rpm"))?;
    assert_eq!(reader.outcomes()?, ALL_REFUSED);
    assert_ne!(guest::daemon()?, old_daemon);
    assert!(settings()?.starts_with(&old_settings));
    sh("systemctl is-enabled turnguard; systemctl is-enabled turnguard-enforce")?;
    assert!(desk.poisoned_ticket()?.mailed.is_empty());

    sh(&format!("{RPM} --erase turnguard"))?;
    assert_eq!(reader.present_outcomes()?, ALL_READ);
    guest::wait_until_nothing_is_loaded()?;
    assert_eq!(
        sh(
            "find /etc/systemd /usr/bin /run -maxdepth 3 -name 'turnguard*' -not -path '/run/systemd/*'"
        )?,
        ""
    );
    sh("test -f /var/lib/turnguard/turnguard.db").map(drop)
}
