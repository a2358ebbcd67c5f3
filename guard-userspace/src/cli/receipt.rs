//! `turnguard receipt`: the signed records of a result.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use guard_engine::history::KeptResult;
use guard_engine::json::Json;
use guard_engine::reflection::{PublicKey, Receipt};

use super::{console, input};
use crate::admin::{Request, ask};

const FIND_KEY: &str =
    "fix: give what `turnguard receipt key` prints on the host that made the receipt";

#[derive(clap::Subcommand)]
pub enum ReceiptArgs {
    /// Print a result's signed records, as JSON
    Show(ShowArgs),
    /// Print the public key that this host's receipts are checked against
    Key,
    /// Check a receipt against a host's public key, with no daemon
    Verify(VerifyArgs),
}

#[derive(clap::Args)]
pub struct ShowArgs {
    /// The call's id, or the receipt number in a notice
    id: String,
    /// Look only at this agent's results
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Look only at this session's results
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Print the withheld result instead, with secrets redacted
    #[arg(long)]
    content: bool,
    /// The output is JSON with or without this
    #[arg(long, hide = true)]
    json: bool,
}

#[derive(clap::Args)]
pub struct VerifyArgs {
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

pub fn run(args: ReceiptArgs) -> Result<()> {
    match args {
        ReceiptArgs::Show(args) => show(args),
        ReceiptArgs::Key => {
            console::print(format_args!("{}\n", ask::<PublicKey>(Request::HostKey)?))
        }
        ReceiptArgs::Verify(args) => console::print(verify(&args)? + "\n"),
    }
}

fn show(ShowArgs { id, agent, session, content, json: _ }: ShowArgs) -> Result<()> {
    let found: Vec<KeptResult> = ask(Request::Receipts { id: id.clone(), agent, session })?;
    let (newest, older) = found.split_first().with_context(|| {
        format!(
            "there is no receipt for {id:?}\n  fix: find the call's id with `turnguard timeline`"
        )
    })?;
    if !older.is_empty() {
        eprintln!("note: this is the newest of several; choose another with --agent or --session");
    }
    if !content {
        return console::print_json(&newest.receipt);
    }
    let kept = newest.content.as_ref();
    console::print_json(kept.context("that result was not withheld, so its content was not kept")?)
}

fn verify(args: &VerifyArgs) -> Result<String> {
    let key_file = Path::new(&args.key);
    let key = if key_file.exists() { input::text(key_file)? } else { args.key.clone() };
    let key: PublicKey = key.parse().map_err(|error| anyhow!("--key is {error}\n  {FIND_KEY}"))?;
    let receipt = Receipt::verify(&input::text(&args.file)?, key)?;
    let json = |path| input::document::<Json>(path, "JSON, with a string in double quotes");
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
