//! Names of this host's users, from `/etc/passwd`. Other users are known by number.

use std::fs;

fn find<T>(matches: impl Fn(&str, u32) -> Option<T>) -> Option<T> {
    fs::read_to_string("/etc/passwd").ok()?.lines().find_map(|line| {
        let mut fields = line.split(':');
        matches(fields.next()?, fields.nth(1)?.parse().ok()?)
    })
}

pub fn id(name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| find(|user, uid| (user == name).then_some(uid)))
}

pub fn name(uid: u32) -> String {
    find(|user, id| (id == uid).then(|| user.to_owned())).unwrap_or_else(|| format!("uid {uid}"))
}

/// The person behind a process: the user who logged in, whom `sudo` does not change.
pub fn behind(pid: u32, uid: u32) -> String {
    let login = fs::read_to_string(format!("/proc/{pid}/loginuid")).ok();
    name(login.and_then(|text| text.parse().ok()).filter(|&id| id != u32::MAX).unwrap_or(uid))
}

/// Root, or the user of this process, who runs a private instance.
pub fn is_privileged(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}
