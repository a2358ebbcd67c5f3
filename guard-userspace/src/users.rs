//! This host's users, from the name service, which includes LDAP and SSSD. A lookup may wait for the network.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use uzers::os::unix::UserExt;

use crate::paths;

/// A statically linked glibc can crash when it loads the host's NSS modules, so such a build asks `getent`.
const HAS_NSS: bool = !cfg!(target_feature = "crt-static");

/// The package creates it.
pub const DAEMON_USER: &str = "turnguard";
pub const EGRESS_USER: &str = "turnguard-egress";
/// The user and group where there is no such account. Neither Debian nor systemd gives this number out, and `nobody`
/// would share the database with other services.
const SPARE_ID: u32 = 65_530;

/// The user and group that only the daemon has. Only local accounts count, since it starts before the network.
pub fn daemon_account() -> Option<(u32, u32)> {
    let all = local();
    match all.iter().find(|it| it.name() == DAEMON_USER && it.uid() != 0) {
        Some(own) => Some((own.uid(), own.primary_group_id())),
        None => all.iter().all(|it| it.uid() != SPARE_ID).then_some((SPARE_ID, SPARE_ID)),
    }
}

/// The user and group that only the egress proxy has.
pub fn egress_account() -> Option<(u32, u32)> {
    let own = local().into_iter().find(|it| it.name() == EGRESS_USER)?;
    Some((own.uid(), own.primary_group_id()))
}

/// The accounts in `/etc/passwd`. Listing those of a directory service could take minutes.
pub fn local() -> Vec<uzers::User> {
    accounts(&fs::read("/etc/passwd").unwrap_or_default())
}

fn accounts(lines: &[u8]) -> Vec<uzers::User> {
    let account = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, uid, gid, _, home, _] => {
            Some(uzers::User::new(uid.parse().ok()?, name, gid.parse().ok()?).with_home_dir(home))
        }
        _ => None,
    };
    String::from_utf8_lossy(lines).lines().filter_map(account).collect()
}

fn from_getent(key: &str) -> Option<uzers::User> {
    accounts(&Command::new("/usr/bin/getent").args(["--", "passwd", key]).output().ok()?.stdout)
        .pop()
}

fn by_uid(uid: u32) -> Option<uzers::User> {
    if HAS_NSS {
        uzers::get_user_by_uid(uid)
    } else {
        local().into_iter().find(|it| it.uid() == uid).or_else(|| from_getent(&uid.to_string()))
    }
}

fn by_name(name: &str) -> Option<uzers::User> {
    if HAS_NSS {
        uzers::get_user_by_name(name)
    } else {
        local().into_iter().find(|it| it.name() == name).or_else(|| from_getent(name))
    }
}

pub fn id(name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| Some(by_name(name)?.uid()))
}

pub fn name(uid: u32) -> String {
    by_uid(uid).map_or_else(|| format!("uid {uid}"), |user| user.name().display().to_string())
}

pub fn home(uid: u32) -> Option<PathBuf> {
    Some(by_uid(uid)?.home_dir().to_owned())
}

/// Root, or the user who runs a private instance. The daemon's own user on a real host is no administrator.
pub fn is_privileged(uid: u32) -> bool {
    uid == 0 || (uid == rustix::process::geteuid().as_raw() && paths::is_private())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_service_and_the_local_file_agree_on_root() {
        let root = local().into_iter().find(|user| user.uid() == 0).unwrap();
        assert_eq!(from_getent("0").unwrap().home_dir(), root.home_dir());
        assert_eq!(
            (id("root"), name(0), home(0)),
            (Some(0), "root".into(), Some(root.home_dir().into()))
        );
        assert_eq!((id("no such\0user"), id("4000000000")), (None, Some(4_000_000_000)));
        assert_eq!(name(4_000_000_000), "uid 4000000000");
    }
}
