//! The list of a node's containers that are agents. The NRI plugin writes it, and the helper reads it.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use guard_common::label::Actor;
use guard_engine::ids::TreeId;
use guard_engine::pods::Container;
use sha2::{Digest, Sha256};

use crate::{files, paths};

pub fn read() -> Result<Vec<Container>> {
    match fs::read(paths::containers()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => serde_json::from_slice(&read?).context("cannot read the list of containers"),
    }
}

pub fn write(containers: &[Container]) -> Result<()> {
    Ok(files::replace_private(&paths::containers(), &serde_json::to_vec(containers)?, false)?)
}

/// The same after a restart of the daemon.
pub fn tree(container: &Container) -> TreeId {
    let digest = Sha256::digest(&container.id);
    TreeId(Actor::new_tree(digest[..8].iter().fold(0, |all, &it| all << 8 | u64::from(it)), false))
}
