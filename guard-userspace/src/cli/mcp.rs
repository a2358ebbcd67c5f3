//! `turnguard mcp`: a proxy around an MCP server.

use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use guard_engine::protocol::{Enrolment, Message};
use url::Url;

use crate::channel::client::{DaemonClient, DaemonError};
use crate::channel::mcp::{Relay, http, stdio};

#[derive(clap::Args)]
pub struct McpArgs {
    /// The agent whose calls these are
    #[arg(long, value_name = "NAME")]
    agent: String,
    /// Serve Streamable HTTP on this loopback address, such as 127.0.0.1:8931
    #[arg(long, value_name = "ADDR", requires = "upstream")]
    listen: Option<SocketAddr>,
    /// The server's MCP endpoint
    #[arg(long, value_name = "URL", requires = "listen")]
    upstream: Option<Url>,
    /// The stdio server to start, with its arguments
    #[arg(
        value_name = "CMD",
        trailing_var_arg = true,
        required_unless_present = "listen",
        conflicts_with_all = ["listen", "upstream"]
    )]
    server: Vec<OsString>,
}

pub fn run(args: McpArgs) -> Result<ExitCode> {
    let relay = Relay::new(enrol(args.agent)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let Some((address, upstream)) = args.listen.zip(args.upstream) {
        runtime.block_on(http::serve(relay, address, upstream))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (program, arguments) = args.server.split_first().context("no server is named")?;
    let mut server = Command::new(program);
    server.args(arguments);
    let status = runtime.block_on(stdio::serve(relay, server))?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

fn enrol(agent: String) -> Result<DaemonClient> {
    let workspace = env::current_dir().context("cannot tell the current folder")?;
    let mut daemon = DaemonClient::default();
    match daemon.greet(Message::Enrol(Enrolment {
        agent: agent.clone(),
        workspace,
        channel: true,
        ..Enrolment::default()
    })) {
        Ok(()) => Ok(daemon),
        Err(cause @ DaemonError::Unreachable { .. }) if daemon.tolerates(&cause) => Ok(daemon),
        Err(cause) => bail!("cannot guard the server as agent {agent:?}: {cause}"),
    }
}
