//! `turnguard config`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use guard_engine::reflection::Gates;
use jiff::Timestamp;

use super::console::print;
use crate::admin::{Request, ask};
use crate::config::Config;
use crate::paths;

#[derive(clap::Subcommand)]
pub enum ConfigArgs {
    /// Check a configuration as the daemon would read it
    Check {
        /// [default: /etc/turnguard/turnguard.toml]
        file: Option<PathBuf>,
    },
    /// Put the configuration in force, as `systemctl reload turnguard` does
    Reload,
}

pub fn run(args: ConfigArgs) -> Result<()> {
    match args {
        ConfigArgs::Check { file } => check(file),
        ConfigArgs::Reload => {
            ask::<()>(Request::Reload)?;
            print(format_args!("{} is in force.\n", paths::config().display()))
        }
    }
}

fn check(file: Option<PathBuf>) -> Result<()> {
    if let Some(file) = &file {
        ensure!(file.exists(), "there is no file {}\n  fix: check the path", file.display());
    }
    let path = file.unwrap_or_else(paths::config);
    let config = Config::load(&path)?;
    config.check_grants()?;
    let of_gates = Gates::new(&config.reflection)?.warnings(Timestamp::now());
    for warning in config.warnings().into_iter().chain(of_gates) {
        eprintln!("warning: {warning}");
    }
    let verdict = if path.exists() { "is valid" } else { "does not exist, so the defaults apply" };
    print(format_args!("{} {verdict}.\n", path.display()))
}
