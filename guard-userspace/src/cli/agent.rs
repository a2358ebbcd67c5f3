//! `turnguard agent`: one agent's time in audit or learning.

use std::time::Duration;

use anyhow::Result;

use super::console::{self, print};
use crate::admin::{ExemptionKind, Request, ask};
use crate::report::terminal;

#[derive(clap::Subcommand)]
pub enum AgentArgs {
    /// Deny nothing to one agent for a time, and go on recording
    Audit(ExemptionArgs),
    /// Let a sealed agent's baseline grow for a time, as after its upgrade
    Learn(ExemptionArgs),
    /// End that time now
    Resume {
        /// The agent
        name: String,
    },
}

#[derive(clap::Args)]
pub struct ExemptionArgs {
    /// The agent
    name: String,
    /// For how long, such as 30m or 2d
    #[arg(long = "for", value_name = "DURATION", value_parser = console::duration)]
    lasting: Duration,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
}

pub fn run(args: AgentArgs) -> Result<()> {
    let (kind, ExemptionArgs { name, lasting, reason }) = match args {
        AgentArgs::Audit(timed) => (ExemptionKind::Audit, timed),
        AgentArgs::Learn(timed) => (ExemptionKind::Learning, timed),
        AgentArgs::Resume { name } => {
            ask::<()>(Request::Exempt { agent: name.clone(), exemption: None, reason: None })?;
            return print(format_args!("{name} follows the host's mode again.\n"));
        }
    };
    ask::<()>(Request::Exempt { agent: name.clone(), exemption: Some((kind, lasting)), reason })?;
    let until = terminal::date(jiff::Timestamp::now().checked_add(lasting)?);
    print(format_args!(
        "{name} is in {kind} until {until}. To end that sooner: turnguard agent resume {name}\n"
    ))
}
