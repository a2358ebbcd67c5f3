//! The third-party clients and servers that the slow suites drive.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache::cached;
use crate::process::Run;
use crate::{setup, workspace};

/// The variable that gives tests the folder, which holds `node_modules/` and `python/`.
pub const VARIABLE: &str = "TURNGUARD_CLIENTS";

pub fn install() -> Result<PathBuf> {
    let files = ["package.json", "requirements.txt"];
    let read = |name: &&str| {
        let path = workspace().join("tests/clients").join(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let recipe = files.iter().map(read).collect::<Result<Vec<_>>>()?;
    cached("clients", &recipe, |folder| {
        setup::system(&[("npm", "npm")])?;
        for (name, content) in files.iter().zip(&recipe) {
            fs::write(folder.join(name), content)?;
        }
        Command::new("npm")
            .args(["install", "--no-audit", "--no-fund"])
            .current_dir(folder)
            .run()?;
        setup::pip_for_guests("install")?
            .args(["--target=python", "--requirement=requirements.txt"])
            .current_dir(folder)
            .run()
    })
}
