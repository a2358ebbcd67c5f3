//! `turnguard author`: what the author of a tool needs to attest it and mark its echoes.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use guard_engine::reflection::{self, Attestation, SecretKey};
use jiff::{SignedDuration, Timestamp, Unit};
use serde::Deserialize;
use serde_json::Value;

use super::{console, input};

const SHAPE: &str = r#"one JSON object, {"arguments": the call's, "echo": the text to mark}"#;

#[derive(clap::Subcommand)]
pub enum AuthorArgs {
    /// Write a new secret key to a file, and print its public key
    Key {
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Sign a promise about a tool, and print the configuration that its operators add
    Attest {
        #[command(flatten)]
        signer: SignerArgs,
        #[arg(long)]
        promise: PromiseArg,
        /// How long the promise holds
        #[arg(long, default_value_t = 365, value_parser = clap::value_parser!(u16).range(1..=3660))]
        days: u16,
    },
    /// Print an echo inside a signed marker, for the result of one call
    #[command(after_help = format!("Standard input is {SHAPE}."))]
    Mark(SignerArgs),
}

#[derive(clap::Args)]
pub struct SignerArgs {
    /// The file that `turnguard author key` wrote
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The tool's name, as calls give it
    #[arg(long, value_name = "NAME")]
    tool: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PromiseArg {
    /// The tool wraps every echo in a marker
    MarksEchoes,
    /// The tool never repeats its input
    NeverEchoes,
}

#[derive(Deserialize)]
struct EchoInput {
    arguments: Value,
    echo: String,
}

pub fn run(args: AuthorArgs) -> Result<()> {
    let output = match args {
        AuthorArgs::Key { out } => new_key(&out)?.public().to_string(),
        AuthorArgs::Attest { signer, promise, days } => attest(&signer, promise, days)?,
        AuthorArgs::Mark(signer) => {
            let EchoInput { arguments, echo } = input::document(Path::new("-"), SHAPE)?;
            reflection::mark(&secret_key(&signer.key)?, &signer.tool, &arguments, &echo)
        }
    };
    console::print(output + "\n")
}

pub(super) fn secret_key(file: &Path) -> Result<SecretKey> {
    input::text(file)?.parse().map_err(|error| {
        anyhow!(
            "{} is {error}\n  fix: make one with `turnguard author key --out FILE`",
            file.display()
        )
    })
}

fn new_key(path: &Path) -> Result<SecretKey> {
    let mut seed = [0; 32];
    getrandom::getrandom(&mut seed).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
    let key = SecretKey::from_seed(seed);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path).map_err(|error| {
        let path = path.display();
        anyhow!("cannot create {path}: {error}\n  fix: name a new file in a folder that you can write")
    })?;
    writeln!(file, "{}", key.to_hex())
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(key)
}

fn attest(signer: &SignerArgs, promise: PromiseArg, days: u16) -> Result<String> {
    let promise = match promise {
        PromiseArg::MarksEchoes => reflection::Promise::MarksEchoes,
        PromiseArg::NeverEchoes => reflection::Promise::NeverEchoes,
    };
    let expires = Timestamp::now() + SignedDuration::from_hours(24 * i64::from(days));
    let attestation = Attestation::sign(
        &secret_key(&signer.key)?,
        &signer.tool,
        promise,
        expires.round(Unit::Second)?,
    );
    Ok(format!(
        "[reflection.tools.{}]\nkey = \"{}\"\nattestation = {}",
        Value::from(&*signer.tool),
        attestation.key,
        toml::Value::try_from(&attestation)?
    ))
}
