//! `turnguard generate`: man pages and shell completions, from the command line's own definition.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use super::Cli;
use super::console::print;

#[derive(Subcommand)]
pub enum GenerateArgs {
    /// Write a man page for each command into a folder
    Man { folder: PathBuf },
    /// Print the completions for a shell
    Completions { shell: Shell },
}

pub fn run(args: GenerateArgs) -> Result<()> {
    match args {
        GenerateArgs::Man { folder } => fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
            .with_context(|| format!("cannot write to {}", folder.display())),
        GenerateArgs::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "turnguard", &mut script);
            print(String::from_utf8(script)?)
        }
    }
}
