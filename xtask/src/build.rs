//! Compiles the programs that run in guests and in packages.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::arch::Arch;
use crate::process::{Run, cargo};
use crate::setup;

/// Whether this machine's C library is newer than Debian 12's, which would lack its symbols.
fn links_statically() -> Result<bool> {
    let version = Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    let minor = version.split('.').nth(1).and_then(|minor| minor.parse::<u32>().ok());
    Ok(minor.with_context(|| format!("cannot read the version in {version:?}"))? > 36)
}

pub fn target_folder() -> Result<PathBuf> {
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("no target folder")?.into())
}

/// Builds `targets` to run on Debian 12 and later, and returns each executable's name and path.
pub fn release(arch: Arch, targets: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    linked(arch, targets, links_statically()?)
}

pub fn linked(arch: Arch, targets: &[&str], is_static: bool) -> Result<Vec<(String, PathBuf)>> {
    let mut build = cargo();
    build.args(["build", "--release", "--message-format=json-render-diagnostics"]).args(targets);
    if is_static {
        build.env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
    }
    if let Some(target) = arch.foreign_target() {
        let linker = setup::cross_compiler(arch)?;
        build.args(["--target", &target, &format!("--config=target.{target}.linker='{linker}'")]);
        if !setup::add_standard_library(&target)? {
            // Build scripts watch this variable, so in the usual folder every switch would rebuild them all.
            build.env("RUSTC_BOOTSTRAP", "1").args(["-Zbuild-std", "--target-dir"]);
            build.arg(target_folder()?.join("cross"));
        }
    } else if is_static {
        // Naming the target keeps the flag away from build scripts and macros.
        build.args(["--target", "host-tuple"]);
    }
    let mut executables = Vec::new();
    for line in build.read()?.lines() {
        let message: Value = serde_json::from_str(line)?;
        if let (Some(name), Some(path)) =
            (message["target"]["name"].as_str(), message["executable"].as_str())
        {
            executables.push((name.to_owned(), path.into()));
        }
    }
    Ok(executables)
}
