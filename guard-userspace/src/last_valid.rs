//! A copy of the configuration that was last in force. A host that enforces starts from it if the file has become invalid,
//! since it would otherwise guard nothing.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::{files, paths};

/// Not in the daemon's own folders, where the daemon could write what root will act on.
fn path() -> PathBuf {
    paths::config().with_file_name(".last-valid.toml")
}

pub fn keep(text: &str) {
    if fs::read_to_string(path()).is_ok_and(|kept| kept == text) {
        return;
    }
    if let Err(error) = files::replace_private(&path(), text.as_bytes(), true) {
        // An older copy may permit what has been taken back since.
        _ = fs::remove_file(path());
        tracing::warn!("cannot keep a copy of the configuration in {}: {error}", path().display());
    }
}

pub fn read() -> Result<String> {
    ensure!(paths::enforce_flag().exists() || enforces_at_boot(), "the host is in audit");
    Ok(fs::read_to_string(path())?)
}

/// At a boot the daemon starts first, so the flag is not there yet.
fn enforces_at_boot() -> bool {
    let mut targets = fs::read_dir(paths::enabled_units()).into_iter().flatten().flatten();
    targets.any(|it| it.path().join("turnguard-enforce.service").is_symlink())
}
