//! turnguard on Kubernetes. It is a program of its own, so that no other host carries the API's client.

#![forbid(unsafe_code)]

mod collect;
mod host;
mod node;
mod notice;
mod nri;
mod uninstall;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "turnguard-cluster", version, about)]
enum ClusterCommand {
    /// Merge and seal what every node has learned of one agent
    Collect(collect::CollectArgs),
    /// Run a node's daemon, with its baselines and Events, as the chart's DaemonSet does
    Node(node::NodeArgs),
    /// Delete the DaemonSet and wait until its pods have unloaded the probes, as `helm uninstall` does
    Uninstall(uninstall::DaemonSetArgs),
    /// Unload the probes of this node, and remove its NRI plugin
    Clean,
    /// Leave the pod, and become the node's NRI plugin
    #[command(hide = true)]
    Detach,
    #[command(hide = true)]
    Plugin,
}

fn main() -> ExitCode {
    let command =
        if nri::is_started_by_runtime() { ClusterCommand::Plugin } else { ClusterCommand::parse() };
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: ClusterCommand) -> Result<()> {
    match command {
        ClusterCommand::Collect(args) => block_on(collect::run(args)),
        ClusterCommand::Node(args) => block_on(node::run(args)),
        ClusterCommand::Uninstall(args) => block_on(uninstall::run(&args)),
        ClusterCommand::Clean => host::clean(),
        ClusterCommand::Detach => host::detach(),
        ClusterCommand::Plugin => nri::serve(),
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
