//! Builds the Debian package, which guard-userspace/Cargo.toml describes, with cargo-deb.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{Run, build_release, cargo, step};
use crate::setup;

/// Returns the path of the release binary.
pub fn binary() -> Result<PathBuf> {
    setup::probe_toolchain()?;
    let built = step("Building turnguard", || build_release(&["--bins"]))?;
    Ok(built.into_iter().find(|(name, _)| name == "turnguard").context("no binary")?.1)
}

/// Returns the path of the package.
pub fn build() -> Result<PathBuf> {
    let binary = binary()?;
    step("Packaging", || pack(&binary))
}

fn pack(binary: &Path) -> Result<PathBuf> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let target = Path::new(metadata["target_directory"].as_str().context("no target folder")?);
    let (promised, share) = (target.join("release/turnguard"), target.join("release/share"));
    // An earlier run may have left the page of a command that no longer exists.
    _ = fs::remove_dir_all(&share);
    Command::new(binary).args(["generate", "man"]).arg(share.join("man")).run()?;
    Command::new("gzip").args(["--recursive", "--no-name"]).arg(&share).run()?;
    for shell in ["bash", "fish", "zsh"] {
        let script = Command::new(binary).args(["generate", "completions", shell]).read()?;
        fs::write(share.join(shell), script + "\n")?;
    }
    if binary != promised {
        // Cargo may have left a hard link to a build of its own there.
        Command::new("cp").arg("--remove-destination").args([binary, &promised]).run()?;
    }
    let mut deb = setup::cargo_deb()?;
    deb.args(["--package=guard-userspace", "--no-build", "--no-strip"]);
    // Emulated guests unpack gzip faster than xz.
    deb.args(["--fast", "--compress-type=gz", "--compress-system"]);
    Ok(deb.current_dir(crate::workspace()).read()?.into())
}
