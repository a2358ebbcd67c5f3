//! `turnguard approve`, `dismiss`, `approvals` and `revoke`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::ids::ApprovalId;
use guard_engine::story::{Approval, Story};

use super::console::{self, print, print_json};
use crate::admin::{Request, ask};
use crate::report::{inert, terminal, tree};

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The stories
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Let each of a story's calls run once as a trial, and keep all that is new in it pending
    #[arg(long, conflicts_with = "only")]
    retry: bool,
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
pub struct DismissArgs {
    /// The stories
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    /// Why, for the record
    #[arg(long)]
    reason: Option<String>,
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

/// One story that fails keeps none of the others from its turn.
fn for_each(ids: &[String], decide: impl Fn(&str) -> Result<()>) -> Result<()> {
    if let [only] = ids {
        return decide(only);
    }
    let failed = ids
        .iter()
        .filter(|id| decide(id).inspect_err(|error| eprintln!("error: {error:#}")).is_err())
        .count();
    ensure!(failed == 0, "{failed} of {} stories are as they were", ids.len());
    Ok(())
}

pub fn dismiss(DismissArgs { ids, reason }: &DismissArgs) -> Result<()> {
    for_each(ids, |id| {
        ask::<()>(Request::Dismiss { story: id.to_owned(), reason: reason.clone() })?;
        print(format_args!("Dismissed story {id}. What it denied stays denied.\n"))
    })
}

pub fn run(args: &ApproveArgs) -> Result<()> {
    ensure!(
        args.only.is_empty() || args.ids.len() == 1,
        "--only numbers the deviations of one story\n  fix: give one id"
    );
    for_each(&args.ids, |id| approve(id, args))
}

pub fn after_trials(agent: &str) -> String {
    format!(
        "Have {agent} repeat those calls, one at a time. Then see what they needed: turnguard baseline pending {agent}\n"
    )
}

fn approve(id: &str, args: &ApproveArgs) -> Result<()> {
    let story: Story = ask(Request::Story { id: id.to_owned() })?;
    for effect in story.timeline.iter().filter_map(tree::effect) {
        if let Some(rule) = effect.rule.as_ref().filter(|&rule| rule != "new_effect") {
            let (operation, target) = (effect.operation, inert::line(&effect.target));
            eprintln!("Stays denied, by the fixed rule {rule}: {operation} {target}");
        }
    }
    story.grants.iter().for_each(|grant| eprint!("This would lift it:\n{grant}"));
    let (lasting, reason) = (args.lasting, args.reason.clone());
    if args.retry {
        let approval: Approval = ask(Request::Retry {
            story: id.to_owned(),
            calls: story.fingerprints(),
            lasting,
            reason,
        })?;
        return print(format_args!(
            "{}{}",
            terminal::approval(&approval),
            after_trials(&approval.agent)
        ));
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
    let approval: Approval =
        ask(Request::Approve { story: id.to_owned(), chosen, lasting, reason })?;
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
