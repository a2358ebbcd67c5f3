//! The list of a node's containers that are agents. The NRI plugin writes it, and the helper reads it.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use guard_common::label::Actor;
use guard_engine::ids::TreeId;
use guard_engine::pods::Container;
use procfs::process::Process;
use sha2::{Digest, Sha256};

use crate::{files, paths};

/// The chart sets it to the node's name.
const NODE_VARIABLE: &str = "TURNGUARD_NODE";

pub fn read() -> Result<Vec<Container>> {
    match fs::read(paths::containers()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => serde_json::from_slice(&read?).context("cannot read the list of containers"),
    }
}

/// Says whether the list has changed. During an upgrade, two plugins share it.
pub fn change(edit: impl FnOnce(&mut Vec<Container>)) -> Result<bool> {
    let folder = fs::File::open(paths::node_folder())?;
    folder.lock()?;
    let before = read().unwrap_or_default();
    let mut after = before.clone();
    edit(&mut after);
    if after != before {
        files::replace_private(&paths::containers(), &serde_json::to_vec(&after)?, false)?;
    }
    Ok(after != before)
}

/// The same after a restart of the daemon.
pub fn tree(container: &Container) -> TreeId {
    let digest = Sha256::digest(&container.id);
    TreeId(Actor::new_tree(digest[..8].iter().fold(0, |all, &it| all << 8 | u64::from(it)), false))
}

/// Pods have the sockets' folder, and root in a pod is not the node's root. A process that cannot be read counts as a pod's.
pub fn is_in_pod(pid: i32) -> bool {
    let numbers = || Process::new(pid).ok()?.status().ok()?.nspid;
    std::env::var_os(NODE_VARIABLE).is_some() && numbers().is_none_or(|it| it.len() > 1)
}
