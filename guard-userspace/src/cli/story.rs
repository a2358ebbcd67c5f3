//! `turnguard story`.

use anyhow::Result;
use guard_engine::story::Story;

use super::console::{print, print_json, style};
use crate::admin::{Request, ask};
use crate::report::html;

#[derive(clap::Args)]
pub struct StoryArgs {
    /// From `turnguard stories`
    id: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print one self-contained page
    #[arg(long, conflicts_with = "json")]
    html: bool,
}

pub fn run(args: StoryArgs) -> Result<()> {
    let story: Story = ask(Request::Story { id: args.id })?;
    match (args.json, args.html) {
        (true, _) => print_json(&story),
        (_, true) => print(html::story(&story)),
        _ => print(style().story(&story)),
    }
}
