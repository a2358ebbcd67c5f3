//! `turnguard inventory`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use guard_engine::baseline::{Inventory, ToolInventory, rank};

use super::baseline::{live, read};
use super::console::{print, print_json};
use crate::report::{inert, terminal};

#[derive(clap::Args)]
pub struct InventoryArgs {
    /// Rank the agents of this file, with no daemon
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: &InventoryArgs) -> Result<()> {
    let agents = rank(&args.baseline.as_deref().map_or_else(|| live(None), read)?);
    if args.json {
        return print_json(&agents);
    }
    let mut text = String::from(if agents.is_empty() { "No agents.\n" } else { "" });
    for agent in &agents {
        let Inventory { score, untrusted_fields, state_changing_tools: tools, .. } = agent;
        write!(text, "{}: {score} = ", inert::line(&agent.agent))?;
        writeln!(text, "{untrusted_fields} untrusted fields × {tools} state-changing tools")?;
        let titles = ["  TOOL", "LABELS", "TRUSTED FIELDS", "FREE-TEXT FIELDS"];
        writeln!(text, "{}", terminal::table(&titles, agent.tools.iter().map(row)))?;
    }
    print(text)
}

fn row(tool: &ToolInventory) -> Vec<String> {
    let list = |items: &[String]| {
        if items.is_empty() { "-".into() } else { inert::line(&items.join(", ")).into_owned() }
    };
    let mut labels =
        vec![if tool.changes_state { "changes state" } else { "only reads" }.to_owned()];
    labels.extend(tool.sensitive.then(|| "sensitive".to_owned()));
    labels.extend(tool.closed_arguments.iter().map(|argument| format!("{argument} is closed")));
    vec![
        format!("  {}", inert::line(&tool.name)),
        list(&labels),
        list(&tool.trusted_fields),
        list(&tool.free_text_fields),
    ]
}
