//! `turnguard agent`: one agent's time in audit or learning.

use std::time::Duration;

use anyhow::Result;
use guard_engine::stored::WindowReport;

use super::console::{self, print, print_inert};
use crate::admin::{ExemptionKind, Request, Status, ask};
use crate::report::terminal;

#[derive(clap::Subcommand)]
pub enum AgentArgs {
    /// Deny nothing to one agent for a time, and go on recording
    Audit(ExemptionArgs),
    /// Let a sealed agent's baseline grow for a time, as after its upgrade
    Learn(ExemptionArgs),
    /// Print what its latest learning window added, and what it held
    Learned {
        /// The agent
        name: String,
    },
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

fn print_window(agent: String) -> Result<()> {
    print_inert(ask::<WindowReport>(Request::Window { agent })?)
}

pub fn run(args: AgentArgs) -> Result<()> {
    let (kind, ExemptionArgs { name, lasting, reason }) = match args {
        AgentArgs::Audit(timed) => (ExemptionKind::Audit, timed),
        AgentArgs::Learn(timed) => (ExemptionKind::Learning, timed),
        AgentArgs::Learned { name } => return print_window(name),
        AgentArgs::Resume { name } => {
            let Status { agents, .. } = ask(Request::Status)?;
            let was_learning = agents.iter().any(|it| {
                it.name == name
                    && it.exemption.as_ref().is_some_and(|it| it.kind == ExemptionKind::Learning)
            });
            ask::<()>(Request::Exempt { agent: name.clone(), exemption: None, reason: None })?;
            print(format_args!("{name} follows the host's mode again.\n"))?;
            // A window that an earlier release began has no record.
            was_learning
                .then(|| print_window(name).inspect_err(|error| eprintln!("warning: {error:#}")));
            return Ok(());
        }
    };
    ask::<()>(Request::Exempt { agent: name.clone(), exemption: Some((kind, lasting)), reason })?;
    let until = terminal::date(jiff::Timestamp::now().checked_add(lasting)?);
    print(format_args!(
        "{name} is in {kind} until {until}. To end that sooner: turnguard agent resume {name}\n"
    ))
}
