//! Which folders mean one thing, and which must never be granted whole.

use super::{Access, Effect, Operation, Place, Target};

/// Folders of installed code and public system data. Reading one file there is precedent for all.
const SHARED_READS: [&str; 11] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/nix/store",
    "/etc/ssl/certs",
    "/etc/fonts",
    "/etc/profile.d",
    "/sys/devices/system",
    "/sys/fs/cgroup",
];
const PACKAGE_FOLDERS: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];
/// Folders of the home that hold one folder for each application.
const APPLICATION_ROOTS: [&str; 5] =
    ["/.cache", "/.config", "/.local/share", "/.local/state", "/.local/lib"];
/// No wildcard ever stands for the entries of these, or of a folder below them.
const SYSTEM_TREES: [&str; 9] =
    ["/etc", "/usr", "/bin", "/sbin", "/lib", "/boot", "/dev", "/proc", "/sys"];
/// All users and programs keep files in these, so one entry is no precedent for another.
const COMMON_FOLDERS: [&str; 7] =
    ["/var/tmp", "/var/lib", "/var/log", "/var/cache", "/var/spool", "/run/lock", "/run/user"];

/// Code and public settings that libraries load on first use, and then keep.
const LIBRARY_SETTINGS: [&str; 12] = [
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/run/systemd/resolve",
    "/usr",
];

/// Public files that go with one that was read. The C library reads these only now and then, such as when threads
/// contend for memory or an error is worded, so learning may never see it.
pub fn read_along_with(path: &str) -> &'static [&'static str] {
    match path {
        "/etc/ld.so.cache" => &[
            "/etc/locale.alias",
            "/proc/sys/vm/overcommit_memory",
            "/sys/devices/system/cpu/online",
        ],
        _ => &[],
    }
}

/// Whether a process does this once, under whichever call happens to come first.
pub fn is_done_once(effect: &Effect) -> bool {
    effect.operation == Operation::Read
        && matches!(&effect.target, Target::Path { path, .. } if LIBRARY_SETTINGS.iter().any(|known| is_within(path, known)))
}

/// The folder that the path stands for, if one file in it is precedent for the rest.
pub fn whole_tree(access: Access, place: Place, path: &str) -> Option<&str> {
    match (place, access) {
        (Place::Filesystem | Place::Home, Access::Exec | Access::Connect) => None,
        (Place::Filesystem | Place::Home, _) if git_store(path).is_some() => git_store(path),
        (Place::Filesystem, Access::Read) => {
            let shared = SHARED_READS.iter().find(|folder| is_within(path, folder));
            let installed = shared.copied().or_else(|| child_folder(path, "/opt"));
            installed.or_else(|| in_some_home(path)).or_else(|| package_folder(path))
        }
        (Place::Filesystem, _) => in_some_home(path)
            .or_else(|| package_folder(path).filter(|folder| may_widen(place, folder))),
        (Place::Home, _) => application_folder(path).or_else(|| package_folder(path)),
        _ => Some(""),
    }
}

/// Whether several entries of this folder can be precedent for the others.
pub fn may_widen(place: Place, folder: &str) -> bool {
    let depth = folder.matches('/').count();
    match place {
        Place::Filesystem => {
            if let Some(below_home) = folder
                .strip_prefix("/home/")
                .and_then(|rest| rest.find('/').map(|at| &rest[at..]))
                .or(folder.strip_prefix("/root").filter(|rest| rest.starts_with('/')))
            {
                return may_widen(Place::Home, below_home);
            }
            let someones_home = depth == 2 && is_within(folder, "/home");
            let top_level = depth == 0 || (depth == 1 && is_standard_top_level(folder));
            let system = SYSTEM_TREES.iter().any(|tree| is_within(folder, tree));
            !(someones_home || top_level || system || COMMON_FOLDERS.contains(&folder))
        }
        _ => depth > 0 && !APPLICATION_ROOTS.iter().any(|root| is_within(root, folder)),
    }
}

fn is_standard_top_level(folder: &str) -> bool {
    matches!(
        folder,
        "/home" | "/root" | "/tmp" | "/var" | "/run" | "/opt" | "/srv" | "/mnt" | "/media"
    )
}

fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The folder directly in `root` that holds the path.
fn child_folder<'a>(path: &'a str, root: &str) -> Option<&'a str> {
    let name = path.strip_prefix(root)?.strip_prefix('/')?.split_once('/')?.0;
    Some(&path[..root.len() + 1 + name.len()])
}

fn package_folder(path: &str) -> Option<&str> {
    let mut ends = path.match_indices('/').map(|(at, _)| at);
    let names_packages = |end: &usize| {
        path[..*end].rsplit('/').next().is_some_and(|name| PACKAGE_FOLDERS.contains(&name))
    };
    ends.find(names_packages).map(|end| &path[..end])
}

/// The folder of a repository in which git names files after branches, worktrees or content.
fn git_store(path: &str) -> Option<&str> {
    let start = path.find(".git/")? + ".git".len();
    let store = child_folder(path, &path[..start])?;
    matches!(&store[start..], "/logs" | "/objects" | "/refs" | "/worktrees").then_some(store)
}

/// A unit has no `$HOME`, so its applications' folders are known by where homes usually are.
fn in_some_home(path: &str) -> Option<&str> {
    let home = if is_within(path, "/root") { "/root" } else { child_folder(path, "/home")? };
    application_folder(&path[home.len()..]).map(|folder| &path[..home.len() + folder.len()])
}

/// An application's own folder in the home, such as `/.cache/pip` or `/.npm`.
fn application_folder(path: &str) -> Option<&str> {
    let nested = APPLICATION_ROOTS.iter().find_map(|root| child_folder(path, root));
    nested.or_else(|| {
        child_folder(path, "")
            .filter(|folder| folder.starts_with("/.") && may_widen(Place::Home, folder))
    })
}
