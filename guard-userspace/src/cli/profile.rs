//! `turnguard profile`.

use anyhow::Result;
use guard_engine::profile::Profile;
use serde_json::json;

use super::console::{self, print, print_json};

#[derive(clap::Subcommand)]
pub enum ProfileArgs {
    /// List the built-in profiles
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a profile as a baseline file
    Show {
        #[arg(value_parser = parser(), ignore_case = true)]
        name: Profile,
    },
}

pub fn parser() -> impl clap::builder::TypedValueParser<Value = Profile> {
    console::one_of::<Profile>(&["coding"])
}

pub fn run(args: &ProfileArgs) -> Result<()> {
    match args {
        ProfileArgs::List { json: true } => {
            print_json(&Profile::ALL.map(|it| json!({"name": it, "summary": it.summary()})))
        }
        ProfileArgs::List { .. } => {
            print(Profile::ALL.map(|it| format!("{it}  {}\n", it.summary())).concat())
        }
        ProfileArgs::Show { name } => print(name.text()),
    }
}
