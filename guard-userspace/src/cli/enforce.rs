//! `turnguard enforce`, which `turnguard-enforce.service` runs. It needs no daemon.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::config::Config;
use crate::kernel::mode;
use crate::paths;

#[derive(clap::Subcommand)]
pub enum EnforceArgs {
    /// Apply decisions, once a canary has shown that the kernel can
    On,
    /// Return to audit, unless the host is shutting down
    Off,
}

pub fn run(args: EnforceArgs) -> Result<()> {
    match args {
        EnforceArgs::On => on().context("cannot enforce"),
        // A shutdown stops this unit too, while agents may still run, so enforce stays on.
        EnforceArgs::Off if is_shutting_down() => Ok(()),
        EnforceArgs::Off => {
            // This is the way out in an emergency, so the host's kernel is switched whatever the configuration says.
            if !paths::is_private() || uses_probes().unwrap_or(true) {
                mode::audit()?;
            }
            Ok(remove_flag()?)
        }
    }
}

fn uses_probes() -> Result<bool> {
    Ok(Config::load(&paths::config())?.kernel.probes)
}

fn on() -> Result<()> {
    if uses_probes()? {
        mode::enforce()?;
    }
    let flag = paths::enforce_flag();
    // The daemon can create files in this folder, so whatever has the flag's name is replaced, and never opened.
    let write = || {
        fs::create_dir_all(paths::run_folder())?;
        let draft = NamedTempFile::new_in(paths::run_folder())?;
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        anyhow::Ok(draft.persist(&flag).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}\n  fix: run this as root", flag.display()))
}

pub fn remove_flag() -> io::Result<()> {
    fs::remove_file(paths::enforce_flag())
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn is_shutting_down() -> bool {
    Command::new("systemctl")
        .arg("is-system-running")
        .output()
        .is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}
