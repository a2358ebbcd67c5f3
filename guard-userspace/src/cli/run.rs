//! `turnguard run`: enrols this process and then becomes the command, so stdio, signals and exit code are its own.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use guard_engine::protocol::Message;

use crate::channel::client::{DaemonClient, DaemonError};
use crate::config::AgentName;

#[derive(clap::Args)]
pub struct RunArgs {
    /// The agent's name
    #[arg(long, value_name = "NAME")]
    agent: AgentName,
    /// The agent's runtime, with its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: RunArgs) -> Result<()> {
    let (program, arguments) = args.command.split_first().context("no command is named")?;
    let workspace = env::current_dir().context("cannot tell the current folder")?;
    let mut daemon = DaemonClient::default();
    match daemon.greet(Message::Enrol { agent: args.agent.to_string(), workspace, channel: false })
    {
        Ok(()) => {}
        Err(cause @ DaemonError::Unreachable { .. }) if !daemon.enforcing() => {
            eprintln!("warning: {} runs unguarded: {cause}", args.agent);
        }
        Err(cause) => bail!("cannot run the agent {}: {cause}", args.agent),
    }
    let cause = Command::new(program).args(arguments).exec();
    bail!(
        "cannot run {}: {cause}\n  fix: check the command, and `turnguard stories` for a denial",
        program.display()
    )
}
