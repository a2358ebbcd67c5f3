//! Runs scripts as root on the node.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use guard_tests::host::within;

pub const PATIENCE: Duration = Duration::from_secs(420);

/// The node has it at `/mnt`.
pub fn shared(name: &str) -> Result<PathBuf> {
    let folder = env::var_os("TURNGUARD_NODE_FOLDER");
    Ok(PathBuf::from(folder.context("there is no node\n  fix: run `cargo xtask cluster`")?)
        .join(name))
}

pub fn on_node(script: &str) -> Result<String> {
    fs::write(shared("draft.sh")?, script)?;
    fs::rename(shared("draft.sh")?, shared("next.sh")?)?;
    let status = within(PATIENCE, script, || {
        ensure!(!shared("gone")?.exists(), "the node is gone");
        Ok(fs::read_to_string(shared("status")?).ok())
    })?;
    fs::remove_file(shared("status")?)?;
    let output = String::from_utf8_lossy(&fs::read(shared("output")?)?).into_owned();
    ensure!(status.trim() == "0", "`{script}` failed:\n{output}");
    Ok(output)
}

pub fn page(name: &str) -> Result<String> {
    Ok(fs::read_to_string(format!("{}/../docs/{name}.md", env!("CARGO_MANIFEST_DIR")))?)
}
