//! Things that are slow to make, kept outside the checkout and shared by all checkouts.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::step;

fn folder() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = base.context("no home folder\n  fix: set XDG_CACHE_HOME")?.join("turnguard");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Keeps other runs of xtask out of `name` until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(folder()?.join(format!("{name}.lock")))?;
    if file.try_lock().is_err() {
        step(&format!("Waiting for another run to set up {name}"), || Ok(file.lock()?))?;
    }
    Ok(file)
}

/// The folder that `make` fills, once for each `recipe`.
pub fn cached(
    name: &str,
    recipe: impl Hash,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let entry = folder()?.join(format!("{name}-{:016x}", hasher.finish()));
    let ready = entry.join(".ready");
    if ready.exists() {
        return Ok(entry);
    }
    let _lock = lock(name)?;
    if !ready.exists() {
        if entry.exists() {
            fs::remove_dir_all(&entry).with_context(|| {
                format!("an interrupted run left {}\n  fix: remove it as root", entry.display())
            })?;
        }
        fs::create_dir(&entry)?;
        step(&format!("Setting up {name}, once, in {}", entry.display()), || make(&entry))?;
        File::create(ready)?;
    }
    Ok(entry)
}
