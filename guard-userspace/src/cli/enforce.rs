//! `turnguard enforce`, which `turnguard-enforce.service` runs. With BPF LSM it needs no daemon.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, rename, renameat_with};
use rustix::io::Errno;
use tempfile::{NamedTempFile, TempDir};

use crate::config::Config;
use crate::kernel::mode;
use crate::{last_valid, paths};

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
            Ok(remove_flag(&paths::enforce_flag())?)
        }
    }
}

fn uses_probes() -> Result<bool> {
    let last_valid =
        |error| last_valid::read().and_then(|it| Config::parse(&it)).map_err(|_| error);
    Ok(Config::load(&paths::config()).or_else(last_valid)?.kernel.probes)
}

fn on() -> Result<()> {
    let uses_probes = uses_probes()?;
    flag_then(&paths::enforce_flag(), || if uses_probes { mode::enforce() } else { Ok(()) })
}

/// The flag comes first, so that a failure never leaves the kernel enforcing while the host reports audit.
fn flag_then(flag: &Path, switch_kernel: impl FnOnce() -> Result<()>) -> Result<()> {
    let caller = rustix::process::geteuid().as_raw();
    let was_on = flag.symlink_metadata().is_ok_and(|it| it.is_file() && it.uid() == caller);
    write_flag(flag)
        .with_context(|| format!("cannot write {}\n  fix: run this as root", flag.display()))?;
    let outcome = switch_kernel();
    if outcome.is_err() && !was_on {
        remove_flag(flag)?;
    }
    outcome
}

/// The daemon can create anything in this folder, so whatever has the flag's name is replaced, and never opened.
fn write_flag(flag: &Path) -> io::Result<()> {
    let folder = flag.parent().ok_or(ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    let draft = NamedTempFile::new_in(folder)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    loop {
        match rename(draft.path(), flag) {
            Err(Errno::ISDIR) => {}
            outcome => return Ok(outcome?),
        }
        // An exchange leaves no moment in which the folder could be made again.
        match renameat_with(CWD, draft.path(), CWD, flag, RenameFlags::EXCHANGE) {
            Err(Errno::NOENT) => {}
            outcome => return Ok(outcome?),
        }
    }
}

pub fn remove_flag(flag: &Path) -> io::Result<()> {
    match fs::remove_file(flag) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::IsADirectory => {
            fs::rename(flag, TempDir::new_in(flag.parent().ok_or(error)?)?.keep())
        }
        outcome => outcome,
    }
}

fn is_shutting_down() -> bool {
    Command::new("systemctl")
        .arg("is-system-running")
        .output()
        .is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}

#[cfg(test)]
mod tests {
    use anyhow::{bail, ensure};

    use super::*;

    #[test]
    fn a_folder_with_the_flags_name_stops_neither_switch() {
        let folder = tempfile::tempdir().unwrap();
        let flag = folder.path().join("enforce");
        fs::create_dir_all(flag.join("inner")).unwrap();
        remove_flag(&flag).unwrap();
        assert!(!flag.exists());
        fs::create_dir_all(flag.join("inner")).unwrap();
        let switch_kernel = || {
            ensure!(flag.is_file());
            Ok(())
        };
        flag_then(&flag, switch_kernel).unwrap();
    }

    #[test]
    fn a_kernel_that_refuses_leaves_the_flag_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let flag = folder.path().join("enforce");
        for was_on in [false, true] {
            assert!(flag_then(&flag, || bail!("refused")).is_err());
            assert_eq!(flag.exists(), was_on);
            flag_then(&flag, || Ok(())).unwrap();
        }
    }
}
