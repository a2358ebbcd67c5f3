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
use crate::channel::mcp::{HttpClients, Relay, http, stdio};
use crate::kernel;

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
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let Some((address, upstream)) = args.listen.zip(args.upstream) {
        let is_alone = is_unguarded();
        let clients = HttpClients::new(enrol(args.agent)?, is_alone);
        runtime.block_on(http::serve(clients, address, upstream))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut daemon = enrol(args.agent)?;
    let (variables, relay) = (daemon.take_variables(), Relay::new(daemon));
    let (program, arguments) = args.server.split_first().context("no server is named")?;
    let mut server = Command::new(program);
    server.args(arguments).envs(variables.environment);
    // A client's last resort is SIGKILL, which the proxy cannot pass on.
    kernel::end_with_parent(&mut server);
    let status = runtime.block_on(stdio::serve(relay, server))?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// A new connection has no call to cancel, so the daemon's answer only tells whether it knows this process.
fn is_unguarded() -> bool {
    let nothing = Message::Cancel { session: None, id: None, spares_subagents: false };
    matches!(DaemonClient::default().send(nothing), Err(DaemonError::Refused(_)))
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
