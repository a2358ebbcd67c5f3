//! Where turnguard keeps its files on a host.

use std::env;
use std::path::{Path, PathBuf};

/// Moves every path below one folder, for a private instance.
const ROOT: &str = "TURNGUARD_ROOT";

pub fn is_private() -> bool {
    env::var_os(ROOT).is_some()
}

fn rooted(path: &str) -> PathBuf {
    env::var_os(ROOT).map_or_else(|| PathBuf::from("/"), PathBuf::from).join(path)
}

pub fn config() -> PathBuf {
    rooted("etc/turnguard/turnguard.toml")
}

pub fn state_folder() -> PathBuf {
    rooted("var/lib/turnguard")
}

pub fn run_folder() -> PathBuf {
    rooted("run/turnguard")
}

/// Whether the daemon can put a link on the way to this path, so that root must not write there.
pub fn is_in_daemons_folders(path: &Path) -> bool {
    path.starts_with(state_folder()) || path.starts_with(run_folder())
}

pub fn agent_socket() -> PathBuf {
    run_folder().join("agent.sock")
}

pub fn admin_socket() -> PathBuf {
    run_folder().join("admin.sock")
}

/// Exists while the host enforces. It mirrors the kernel's mode for channels that cannot reach the daemon.
pub fn enforce_flag() -> PathBuf {
    run_folder().join("enforce")
}

/// The enrolled processes, on a host without the probes.
pub fn trees() -> PathBuf {
    run_folder().join("trees.json")
}

/// Its subfolders hold a link for each unit that starts at a boot.
pub fn enabled_units() -> PathBuf {
    rooted("etc/systemd/system")
}

/// journald's socket for entries with fields.
pub fn journal() -> PathBuf {
    rooted("run/systemd/journal/socket")
}

pub fn database() -> PathBuf {
    state_folder().join("turnguard.db")
}

/// Where the egress proxy asks the daemon.
pub fn egress_socket() -> PathBuf {
    run_folder().join("egress.sock")
}

/// Only the helper writes here.
pub fn egress_folder() -> PathBuf {
    rooted("run/turnguard-egress")
}

/// The secrets and the authorities' keys, which only the egress proxy's user can read.
pub fn egress_keys() -> PathBuf {
    egress_folder().join("private/keys.json")
}

/// An agent's certificates and variables.
pub fn egress_files_of(agent: &str) -> PathBuf {
    egress_folder().join("agents").join(agent)
}

/// For units that last until the next boot.
pub fn transient_units() -> PathBuf {
    rooted("run/systemd/system")
}

/// On a Kubernetes node, what the NRI plugin and the node's process share. Only root can enter it.
pub fn node_folder() -> PathBuf {
    rooted("run/turnguard-node")
}

pub fn containers() -> PathBuf {
    node_folder().join("containers.json")
}
