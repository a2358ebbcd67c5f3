//! The command line: one module a command.

mod agent;
mod approve;
mod author;
mod baseline;
mod boot_loader;
mod config;
mod connect;
mod console;
mod daemon;
mod doctor;
mod egress;
mod enforce;
mod gateway;
mod generate;
mod hook;
mod input;
mod inspect;
mod inventory;
mod learn;
mod mcp;
mod probes;
mod profile;
mod receipt;
mod replay;
mod report;
mod review;
mod run;
mod status;
mod stories;
mod story;
mod timeline;
mod traces;
mod workers;

use std::io::{self, ErrorKind};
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
    /// Run a command as an agent, with the current folder as its workspace
    Run(run::RunArgs),
    /// Show the mode, the coverage, and each agent's phase and readiness
    Status(status::StatusArgs),
    /// List Attack Stories, newest first
    Stories(stories::StoriesArgs),
    /// Show one story: the result, the call and the effects
    Story(story::StoryArgs),
    /// Show every turn of a session
    Timeline(timeline::TimelineArgs),
    /// Walk through the open stories, gravest first, and decide each
    Review(review::ReviewArgs),
    /// Accept stories' deviations, for good or for a time, or give their calls a trial
    Approve(approve::ApproveArgs),
    /// Close stories, and change no precedent
    Dismiss(approve::DismissArgs),
    /// List the approvals, with who gave them and why
    Approvals(approve::ApprovalsArgs),
    /// Take an approval back
    Revoke(approve::RevokeArgs),
    /// Show, seal, move and compare baselines
    #[command(subcommand)]
    Baseline(baseline::BaselineArgs),
    /// List and show the precedent that ships with turnguard
    #[command(subcommand)]
    Profile(profile::ProfileArgs),
    /// Put one agent into audit or learning for a time
    #[command(subcommand)]
    Agent(agent::AgentArgs),
    /// Rank agents by untrusted fields times state-changing tools
    Inventory(inventory::InventoryArgs),
    /// Print one HTML page of what needs a decision, readiness, the inventory and recent stories
    Report(report::ReportArgs),
    /// Check or reload the configuration
    #[command(subcommand)]
    Config(config::ConfigArgs),
    /// Run the daemon, as turnguard.service does
    Daemon,
    /// The daemon runs this, to keep root's privileges for it
    #[command(hide = true)]
    Helper,
    /// Run the egress proxy on the socket that is its standard input, as turnguard-egress.service does
    Egress,
    /// Guard an MCP server, over stdio or HTTP
    Mcp(mcp::McpArgs),
    /// Answer one hook event of a coding agent
    Hook(hook::HookArgs),
    /// Put the hook or the MCP proxy into the configuration of an agent
    Connect(connect::ConnectArgs),
    /// Learn and seal a baseline from recorded sessions, with no daemon
    Learn(learn::LearnArgs),
    /// Judge recorded sessions against a baseline, as enforce would
    Replay(replay::ReplayArgs),
    /// Judge one result for reflected input, with no daemon
    Inspect(inspect::InspectArgs),
    /// Show and check a result's signed records
    #[command(subcommand)]
    Receipt(receipt::ReceiptArgs),
    /// For the author of a tool: make a key, attest, and mark echoes
    #[command(subcommand)]
    Author(author::AuthorArgs),
    /// Guard an agent at its model API
    Gateway(gateway::GatewayArgs),
    /// Check the host, prove a denial with a live canary, and print each fix
    Doctor(doctor::DoctorArgs),
    /// Switch the host's mode. Prefer `systemctl start` and `stop` on turnguard-enforce
    #[command(subcommand)]
    Enforce(enforce::EnforceArgs),
    /// List or unload the probes
    #[command(subcommand)]
    Probes(probes::ProbesArgs),
    /// Generate man pages or shell completions
    #[command(subcommand)]
    Generate(generate::GenerateArgs),
}

pub fn main() -> ExitCode {
    let command = hook::HookArgs::plain().map_or_else(|| Cli::parse().command, Command::Hook);
    run(command).unwrap_or_else(|error| {
        // A reader such as `head` closed the output early, which is no failure.
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind == Some(ErrorKind::BrokenPipe) && error.chain().len() == 1 {
            return ExitCode::SUCCESS;
        }
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(&args),
        Command::Stories(args) => stories::run(args),
        Command::Story(args) => story::run(args),
        Command::Timeline(args) => timeline::run(args),
        Command::Review(args) => review::run(args),
        Command::Approve(args) => approve::run(&args),
        Command::Dismiss(args) => approve::dismiss(&args),
        Command::Approvals(args) => approve::list(args),
        Command::Revoke(args) => approve::revoke(&args),
        Command::Baseline(args) => return baseline::run(args),
        Command::Profile(args) => profile::run(&args),
        Command::Agent(args) => agent::run(args),
        Command::Inventory(args) => inventory::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Config(args) => config::run(args),
        Command::Daemon => daemon::run(),
        Command::Helper => daemon::run_helper(),
        Command::Egress => egress::run(),
        Command::Mcp(args) => return mcp::run(args),
        Command::Hook(args) => return hook::run(args),
        Command::Connect(args) => connect::run(&args),
        Command::Learn(args) => learn::run(&args),
        Command::Replay(args) => replay::run(&args),
        Command::Inspect(args) => inspect::run(args),
        Command::Receipt(args) => receipt::run(args),
        Command::Author(args) => author::run(args),
        Command::Gateway(args) => gateway::run(args),
        Command::Doctor(args) => return doctor::run(args),
        Command::Enforce(args) => enforce::run(args),
        Command::Probes(args) => probes::run(args),
        Command::Generate(args) => generate::run(args),
    }?;
    Ok(ExitCode::SUCCESS)
}
