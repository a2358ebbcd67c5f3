//! `turnguard approve`, `approvals` and `revoke`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::ids::ApprovalId;
use guard_engine::story::{Approval, Story};

use super::console::{self, print, print_json};
use crate::admin::{Request, ask};
use crate::report::{inert, terminal, tree};

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The story
    id: String,
    /// Only for this long, such as 30m or 7d
    #[arg(long = "for", value_name = "DURATION", value_parser = console::duration)]
    lasting: Option<Duration>,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
    /// Accept the deviations with these numbers, and ask nothing
    #[arg(long, value_name = "NUMBERS", value_delimiter = ',')]
    only: Vec<usize>,
    /// Accept all of them, and ask nothing
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct ApprovalsArgs {
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RevokeArgs {
    /// From `turnguard approvals`
    approval: u64,
}

pub fn run(args: ApproveArgs) -> Result<()> {
    let story: Story = ask(Request::Story { id: args.id.clone() })?;
    for effect in story.timeline.iter().filter_map(tree::effect) {
        if let Some(rule) = effect.rule.as_ref().filter(|&rule| rule != "new_effect") {
            let (operation, target) = (effect.operation, inert::line(&effect.target));
            eprintln!("Stays denied, by the fixed rule {rule}: {operation} {target}");
        }
    }
    ensure!(
        !story.approvable.is_empty(),
        "story {} has nothing that can be approved\n  fix: a fixed rule needs a [[grants]] entry in the configuration, and a withheld result a setting under [reflection]",
        story.headline.id
    );
    let all = || (1..=story.approvable.len()).collect();
    let chosen = match (&args.only, args.yes) {
        (only, _) if !only.is_empty() => only.clone(),
        (_, true) => all(),
        _ => {
            for (deviation, number) in story.approvable.iter().zip(1..) {
                eprintln!("{number:3}. {}", inert::line(deviation));
            }
            match &*console::ask("Accept which? [numbers, all, or none]")? {
                "all" | "a" | "yes" | "y" => all(),
                "" | "none" | "no" | "n" => bail!("nothing was changed"),
                numbers => (numbers.split([',', ' ']).filter(|it| !it.is_empty()).map(str::parse))
                    .collect::<Result<_, _>>()
                    .context("nothing was changed\n  fix: answer with numbers, such as 1,3")?,
            }
        }
    };
    let ApproveArgs { id: story, lasting, reason, .. } = args;
    let approval: Approval = ask(Request::Approve { story, chosen, lasting, reason })?;
    let shown = terminal::approval(&approval);
    print(format_args!("{shown}To undo it: turnguard revoke {}\n", approval.id))
}

pub fn list(args: ApprovalsArgs) -> Result<()> {
    let approvals: Vec<Approval> = ask(Request::Approvals { agent: args.agent.clone() })?;
    if approvals.is_empty() {
        console::warn_of_unknown_agent(args.agent.as_deref())?;
    }
    match (args.json, approvals.is_empty()) {
        (true, _) => print_json(&approvals),
        (false, true) => print("No approvals.\n"),
        (false, false) => {
            print(approvals.iter().map(|it| terminal::approval(it).to_string()).collect::<String>())
        }
    }
}

pub fn revoke(args: &RevokeArgs) -> Result<()> {
    print(terminal::approval(&ask(Request::Revoke { approval: ApprovalId(args.approval) })?))
}
