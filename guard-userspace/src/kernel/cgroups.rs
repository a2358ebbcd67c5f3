//! Finds cgroups among the folders of the unified hierarchy.

use std::fs;
use std::path::{Component, Path, PathBuf};

use procfs::process::Process;

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// A path below the cgroup root, or else a unit's name.
pub fn as_path(cgroup: &str) -> Option<&str> {
    cgroup.contains('/').then(|| cgroup.trim_start_matches(CGROUP_ROOT).trim_matches('/'))
}

fn subfolders(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

pub fn below(top: PathBuf, descend: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let (mut found, mut next) = (vec![top], 0);
    while let Some(folder) = found.get(next) {
        if next == 0 || descend(folder) {
            found.extend(subfolders(folder));
        }
        next += 1;
    }
    found
}

/// The root for a path that leads out of it, as those of another cgroup namespace do.
fn folder(path: &str) -> PathBuf {
    let is_plain = Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
    Path::new(CGROUP_ROOT).join(if is_plain { path } else { "" })
}

/// The process's own cgroup, or the root if that cannot be told.
pub fn of_process(pid: u32) -> PathBuf {
    let all = Process::new(pid.cast_signed()).and_then(|it| it.cgroups());
    let unified = all.into_iter().flatten().find(|it| it.hierarchy == 0);
    folder(unified.as_ref().and_then(|it| it.pathname.strip_prefix('/')).unwrap_or_default())
}

/// The nearest cgroup that will hold this enrolled one, though that is made anew at each start. A name can turn up in any slice.
pub fn lasting_parent(cgroup: &str) -> PathBuf {
    let own = folder(as_path(cgroup).unwrap_or_default());
    let mut above = own.ancestors().skip(1).take_while(|it| it.starts_with(CGROUP_ROOT));
    above.find(|it| it.exists()).unwrap_or(Path::new(CGROUP_ROOT)).to_owned()
}
