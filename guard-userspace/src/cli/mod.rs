//! The command line: one module a command.

mod author;
mod connect;
mod doctor;
mod enforce;
mod gateway;
mod generate;
mod hook;
mod input;
mod inspect;
mod learn;
mod mcp;
mod probes;
mod receipt;
mod replay;
mod traces;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "turnguard", version, about = "Stops prompt injection through tool output")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Guard an MCP server, over stdio or HTTP
    Mcp(mcp::Args),
    /// Answer one hook event of a coding agent
    Hook(hook::Args),
    /// Put the hook or the MCP proxy into the configuration of an agent
    Connect(connect::Args),
    /// Learn and seal a baseline from recorded sessions, with no daemon
    Learn(learn::Args),
    /// Judge recorded sessions against a baseline, as enforce would
    Replay(replay::Args),
    /// Judge one result for reflected input, with no daemon
    Inspect(inspect::Args),
    /// Show and check a result's signed records
    #[command(subcommand)]
    Receipt(receipt::Args),
    /// For the author of a tool: make a key, attest, and mark echoes
    #[command(subcommand)]
    Author(author::Args),
    /// Guard an agent at its model API
    Gateway(gateway::Args),
    /// Check the host, prove a denial with a live canary, and print each fix
    Doctor,
    /// Switch the host's mode. Prefer `systemctl start` and `stop` on turnguard-enforce
    #[command(subcommand)]
    Enforce(enforce::Args),
    /// List or unload the probes
    #[command(subcommand)]
    Probes(probes::Args),
    /// Generate man pages or shell completions
    Generate(generate::Args),
}

pub fn main() -> ExitCode {
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Mcp(args) => mcp::run(args),
        Command::Hook(args) => hook::run(args),
        Command::Connect(args) => connect::run(&args),
        Command::Learn(args) => learn::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Inspect(args) => inspect::run(args),
        Command::Receipt(args) => receipt::run(args),
        Command::Author(args) => author::run(args),
        Command::Gateway(args) => gateway::run(args),
        Command::Doctor => doctor::run(),
        Command::Enforce(args) => enforce::run(args),
        Command::Probes(args) => probes::run(args),
        Command::Generate(args) => generate::run(args),
    }
}
