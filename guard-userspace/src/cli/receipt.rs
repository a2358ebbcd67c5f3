//! `turnguard receipt`: the signed records of a result.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::input;
use crate::engine::reflection::{PublicKey, Receipt};

const FIND_KEY: &str =
    "fix: give what `turnguard receipt key` prints on the host that made the receipt";

#[derive(clap::Subcommand)]
pub enum Args {
    /// Check a receipt against a host's public key, with no daemon
    Verify(Verify),
}

#[derive(clap::Args)]
pub struct Verify {
    /// What `turnguard receipt show` printed
    #[arg(default_value = "-")]
    file: PathBuf,
    /// The host's public key, or a file that holds it
    #[arg(long)]
    key: String,
    /// Also check that the receipt is for this content, given as JSON
    #[arg(long, value_name = "FILE")]
    content: Option<PathBuf>,
    /// Also check that the receipt is for these arguments, given as JSON
    #[arg(long, value_name = "FILE")]
    arguments: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let output = match args {
        Args::Verify(args) => verify(&args)?,
    };
    writeln!(io::stdout(), "{output}")?;
    Ok(ExitCode::SUCCESS)
}

fn verify(args: &Verify) -> Result<String> {
    let key_file = Path::new(&args.key);
    let key = if key_file.exists() { input::text(key_file)? } else { args.key.clone() };
    let key: PublicKey = key.parse().map_err(|error| anyhow!("--key is {error}\n  {FIND_KEY}"))?;
    let receipt = Receipt::verify(&input::text(&args.file)?, key)?;
    let json = |path| input::document::<Value>(path, "JSON, with a string in double quotes");
    if let Some(path) = &args.content {
        ensure!(receipt.covers_content(&json(path)?), "the receipt is for other content");
    }
    if let Some(path) = &args.arguments {
        ensure!(receipt.covers_arguments(&json(path)?), "the receipt is for other arguments");
    }
    let Receipt { verdict, action, time, provenance: of, .. } = &receipt;
    Ok(format!(
        "valid: {verdict}, {action} at {time:.0}, for call {:?} to {:?} in session {:?} of agent {:?}",
        of.call, of.tool, of.session, of.agent
    ))
}
