//! `turnguard hook`: answers one event of a coding agent.

use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::channel::client::{self, DaemonClient};
use crate::channel::hook::{self, HookAnswer};
use crate::channel::mcp::MAX_MESSAGE;
use crate::clients::{self, CodingClient};

/// Agents run the tool if a hook crashes or outlasts their timeout, so this one answers before that timeout.
const DEADLINE: Duration = client::DEADLINE.saturating_add(Duration::from_secs(2));

#[derive(clap::Args)]
pub struct HookArgs {
    /// The agent that sends the event on standard input
    #[arg(value_parser = PossibleValuesParser::new(clients::ALL.iter().map(|client| client.name))
        .try_map(|name| clients::named(&name).ok_or("unknown client")))]
    client: &'static CodingClient,
}

impl HookArgs {
    /// The command line as `connect` writes it. Agents wait for it twice in each call, so it skips building the parser of
    /// every command.
    pub fn plain() -> Option<Self> {
        let [_, command, client] = env::args_os().collect::<Vec<_>>().try_into().ok()?;
        let client = clients::named(client.to_str()?)?;
        (command == "hook").then_some(Self { client })
    }
}

pub fn run(HookArgs { client }: HookArgs) -> Result<ExitCode> {
    let (sender, receiver) = mpsc::channel();
    // A thread that cannot start, or that panics, drops the sender.
    _ = thread::Builder::new().spawn(move || sender.send(read_and_answer(client)));
    let answer = receiver.recv_timeout(DEADLINE).unwrap_or_else(|_| {
        hook::give_up(
            &format!("the hook did not finish within {DEADLINE:?}"),
            &mut DaemonClient::default(),
        )
    });
    match answer {
        HookAnswer::Silence => {}
        HookAnswer::Json(answer) => writeln!(io::stdout(), "{answer}")?,
        HookAnswer::Block(reason) => {
            _ = writeln!(io::stderr(), "{reason}");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read_and_answer(client: &CodingClient) -> HookAnswer {
    let mut daemon = DaemonClient::default();
    let mut bytes = Vec::new();
    if let Err(cause) = io::stdin().take(MAX_MESSAGE as u64 + 1).read_to_end(&mut bytes) {
        return hook::give_up(&format!("cannot read the event: {cause}"), &mut daemon);
    }
    if bytes.len() > MAX_MESSAGE {
        // An agent may take a broken pipe for a failed hook, and go on.
        _ = io::copy(&mut io::stdin(), &mut io::sink());
    }
    hook::answer(client, &bytes, &mut daemon)
}
