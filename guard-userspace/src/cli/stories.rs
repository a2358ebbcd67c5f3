//! `turnguard stories`.

use std::time::Duration;

use anyhow::{Result, ensure};
use guard_engine::effects::escape;
use guard_engine::story::{Headline, Outcome, StoryState};
use jiff::Timestamp;

use super::console::{self, print, print_json};
use crate::admin::{Request, StoryFilter, ask};
use crate::report::terminal;

const DEFAULT_LIMIT: u32 = 1000;
const SHOWN_BEFORE_FOLLOWING: u32 = 10;

#[derive(clap::Args)]
pub struct StoriesArgs {
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only those that were blocked, or that audit recorded and let through
    #[arg(long, ignore_case = true, value_parser = console::one_of::<Outcome>(&["blocked", "recorded"]))]
    outcome: Option<Outcome>,
    /// Only those in this state
    #[arg(long, ignore_case = true, value_parser = console::one_of::<StoryState>(&["open", "approved", "dismissed"]))]
    state: Option<StoryState>,
    /// Only those of agents that this Unix user ran
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those seen since then: 2h, 2026-01-31, "2026-01-31 14:00"
    #[arg(long, value_name = "TIME", value_parser = console::moment)]
    since: Option<Timestamp>,
    /// Only those that began by then
    #[arg(long, value_name = "TIME", value_parser = console::moment)]
    until: Option<Timestamp>,
    /// Only those that deny an effect on this path, HOST:PORT, or end of a path
    #[arg(long)]
    path: Option<String>,
    /// Only those that deny an effect of this process
    #[arg(long)]
    pid: Option<u32>,
    /// The most to list, or 0 for all [default: 1000]
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<u32>,
    /// Go on printing new stories, oldest first; with --json, one object a line
    #[arg(long, short)]
    follow: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: StoriesArgs) -> Result<()> {
    let StoriesArgs { agent, outcome, state, user, since, until, path, pid, limit, follow, json } =
        args;
    ensure!(
        since.zip(until).is_none_or(|(since, until)| since <= until),
        "--since is later than --until\n  fix: swap them: a duration counts back from now"
    );
    let most = limit.unwrap_or(if follow { SHOWN_BEFORE_FOLLOWING } else { DEFAULT_LIMIT });
    let mut filter =
        StoryFilter { agent, outcome, state, user, since, until, pid, ..StoryFilter::default() };
    filter.path = path.as_deref().map(|path| escape(path.trim_start_matches("./").as_bytes()));
    filter.limit = (most > 0).then_some(most);
    let mut stories: Vec<Headline> = ask(Request::Stories(filter.clone()))?;
    // The kernel records the file that a symbolic link leads to.
    if stories.is_empty()
        && let Some(Ok(resolved)) = path.map(std::fs::canonicalize)
    {
        filter.path = Some(escape(resolved.as_os_str().as_encoded_bytes()));
        stories = ask(Request::Stories(filter.clone()))?;
    }
    if stories.is_empty() {
        console::warn_of_unknown_agent(filter.agent.as_deref())?;
    }
    if follow {
        return keep_printing(stories, filter, json);
    }
    if limit.is_none() && stories.len() == most as usize {
        eprintln!("These are the newest {most}. For all of them, add --limit 0.");
    }
    match (json, stories.is_empty()) {
        (true, _) => print_json(&stories),
        (false, true) => print("No stories.\n"),
        (false, false) => print(terminal::headlines(&stories)),
    }
}

fn keep_printing(mut stories: Vec<Headline>, mut filter: StoryFilter, json: bool) -> Result<()> {
    (filter.after, filter.limit) = (Some(Default::default()), None);
    let mut reachable = true;
    loop {
        for story in stories.iter().rev() {
            filter.after = Some(story.id);
            let line = || terminal::headline(story).join("  ") + "\n";
            if json { print_json(story) } else { print(line()) }?;
        }
        let answer = ask(Request::Stories(filter.clone()));
        if let Err(error) = &answer {
            if reachable {
                eprintln!("warning: waiting for the daemon: {error:#}");
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        reachable = answer.is_ok();
        stories = answer.unwrap_or_default();
    }
}
