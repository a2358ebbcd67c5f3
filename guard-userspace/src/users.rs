//! This host's users, from the name service, which includes LDAP and SSSD. A lookup may wait for the network.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use uzers::os::unix::{GroupExt, UserExt};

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

fn getent(database: &str, key: &str) -> Option<Vec<u8>> {
    Some(Command::new("/usr/bin/getent").args(["--", database, key]).output().ok()?.stdout)
}

fn from_getent(key: &str) -> Option<uzers::User> {
    accounts(&getent("passwd", key)?).pop()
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

/// The group that an entry of a list of users names, as `@NAME` or as sudo's `%NAME`.
fn as_group(entry: &str) -> Option<&str> {
    entry.strip_prefix(['@', '%'])
}

/// Its number, and the members that it lists.
fn group(name: &str) -> Option<(u32, Vec<OsString>)> {
    if HAS_NSS {
        return uzers::get_group_by_name(name).map(|it| (it.gid(), it.members().to_vec()));
    }
    let line = String::from_utf8(getent("group", name)?).ok()?;
    let [_, _, gid, members] = Vec::from_iter(line.trim_end().split(':'))[..] else { return None };
    Some((gid.parse().ok()?, members.split(',').map(Into::into).collect()))
}

/// Whether this host has the user or group that an entry of a list of users names.
pub fn is_known(entry: &str) -> bool {
    as_group(entry).map_or_else(|| id(entry).is_some(), |name| group(name).is_some())
}

pub fn stands_for(entry: &str, uid: u32) -> bool {
    let Some(name) = as_group(entry) else { return id(entry) == Some(uid) };
    by_uid(uid).zip(group(name)).is_some_and(|(user, (gid, members))| {
        // A directory service may list no members, and still tell each user's groups.
        let is_told = || {
            HAS_NSS
                && user.groups().is_some_and(|all| all.iter().any(|it| it.gid() == gid && gid != 0))
        };
        user.primary_group_id() == gid || members.iter().any(|it| it == user.name()) || is_told()
    })
}

pub fn of_process(pid: u32) -> Option<u32> {
    Some(procfs::process::Process::new(pid.cast_signed()).ok()?.status().ok()?.ruid)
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
    fn a_group_stands_for_its_members_alone() {
        let other = local().into_iter().find(|it| it.primary_group_id() != 0).unwrap().uid();
        assert!(stands_for("@root", 0) && stands_for("%root", 0) && !stands_for("@root", other));
        assert!(
            is_known("@root") && !is_known("@no-such-group") && !stands_for("@no-such-group", 0)
        );
    }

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
