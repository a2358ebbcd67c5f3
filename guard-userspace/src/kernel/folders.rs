//! Users' homes, and which folders may be an agent's workspace or home.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use uzers::os::unix::UserExt;

use crate::users;

/// A rule on one of these would cover far more than an agent's own files.
const SHARED: &str = "/ /home /usr /usr/bin /usr/sbin /usr/lib /usr/local /var /var/lib /run /tmp
    /var/tmp /opt /bin /sbin /lib";
const SYSTEM: [&str; 5] = ["/etc", "/proc", "/sys", "/dev", "/boot"];

fn is_shared(folder: &Path) -> bool {
    !folder.is_absolute()
        || SHARED.split_whitespace().any(|shared| folder == Path::new(shared))
        || SYSTEM.iter().any(|tree| folder.starts_with(tree))
}

/// The folder with its symlinks resolved, if it can be one user's home.
pub fn as_home(folder: &Path) -> Option<PathBuf> {
    folder.canonicalize().ok().filter(|resolved| folder.is_absolute() && !is_shared(resolved))
}

/// An agent started in a home or a system folder has no workspace: its files there are learned one by one.
pub fn may_be_workspace(folder: &Path, homes: &[PathBuf]) -> bool {
    !is_shared(folder) && !homes.iter().any(|home| home.starts_with(folder))
}

pub fn home_of(uid: u32) -> Option<PathBuf> {
    as_home(&users::home(uid)?)
}

/// The homes of local accounts, and the folders in `/home`.
pub fn homes() -> Vec<PathBuf> {
    let listed = fs::read_dir("/home").into_iter().flatten().flatten().map(|entry| entry.path());
    let local = users::local().into_iter().filter_map(|user| as_home(user.home_dir()));
    let mut homes: Vec<PathBuf> = local.chain(listed).collect();
    homes.sort();
    homes.dedup();
    homes
}

/// The variables of a process that hold one absolute path, in order: of two with one name, a program takes the first.
pub fn path_variables(pid: u32) -> Vec<(String, PathBuf)> {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        let path = PathBuf::from(std::ffi::OsStr::from_bytes(&value[1..]));
        path.is_absolute().then(|| (String::from_utf8_lossy(name).into_owned(), path))
    };
    environment.split(|byte| *byte == 0).filter_map(variable).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_home_nor_a_system_folder_is_a_workspace() {
        let homes = [PathBuf::from("/data/users/a")];
        for folder in ["/", "/etc/app", "/tmp", "/data/users/a", "/data/users"] {
            assert!(!may_be_workspace(Path::new(folder), &homes), "{folder}");
        }
        for folder in ["/data/users/a/project", "/usr/src/app", "/tmp/job"] {
            assert!(may_be_workspace(Path::new(folder), &homes), "{folder}");
        }
    }
}
