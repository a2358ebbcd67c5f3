//! `turnguard status`.

use anyhow::Result;

use super::console::{print, print_json, style};
use crate::admin::{Request, Status, ask};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &StatusArgs) -> Result<()> {
    let status: Status = ask(Request::Status)?;
    if args.json { print_json(&status) } else { print(style().status(&status)) }
}
