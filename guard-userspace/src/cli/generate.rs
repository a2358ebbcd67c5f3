//! `turnguard generate`: man pages and shell completions, from the command line's own definition.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use super::Cli;
use super::console::{print, write_file};

#[derive(Subcommand)]
pub enum GenerateArgs {
    /// Write a man page for each command into a folder
    Man { folder: PathBuf },
    /// Print the completions for a shell
    Completions { shell: Shell },
}

pub fn run(args: GenerateArgs) -> Result<()> {
    match args {
        GenerateArgs::Man { folder } => {
            write_pages(&folder).with_context(|| format!("cannot write to {}", folder.display()))
        }
        GenerateArgs::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "turnguard", &mut script);
            print(String::from_utf8(script)?)
        }
    }
}

fn write_pages(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let drafts = tempfile::tempdir_in(folder)?;
    clap_mangen::generate_to(Cli::command(), drafts.path())?;
    for page in fs::read_dir(drafts.path())? {
        let page = page?;
        write_file(&folder.join(page.file_name()), &fs::read_to_string(page.path())?)?;
    }
    Ok(())
}
