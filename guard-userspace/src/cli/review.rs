//! `turnguard review`.

use std::collections::BTreeSet;

use anyhow::Result;
use guard_engine::review::groups;
use guard_engine::story::{Approval, Headline, Story, StoryState};

use super::approve::after_trials;
use super::console::{self, print, print_json, style};
use crate::admin::{Request, StoryFilter, ask};
use crate::report::terminal;

/// One run takes so many of the gravest.
const MOST_STORIES: u32 = 1000;

#[derive(clap::Args)]
pub struct ReviewArgs {
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print the open stories in their order, and ask nothing
    #[arg(long)]
    list: bool,
    /// The same, as a JSON array
    #[arg(long)]
    json: bool,
}

pub fn open_stories(agent: Option<String>, most: u32) -> Result<Vec<Headline>> {
    let filter = StoryFilter {
        agent,
        state: Some(StoryState::Open),
        gravest_first: true,
        limit: Some(most),
        ..StoryFilter::default()
    };
    ask(Request::Stories(filter))
}

pub fn run(ReviewArgs { agent, list, json }: ReviewArgs) -> Result<()> {
    let open = open_stories(agent.clone(), MOST_STORIES)?;
    if open.len() == MOST_STORIES as usize {
        eprintln!("These are the gravest {MOST_STORIES}. The next run brings up more.");
    }
    let groups = groups(open);
    let all = groups.concat();
    if all.is_empty() {
        console::warn_of_unknown_agent(agent.as_deref())?;
    }
    match (json, all.is_empty()) {
        (true, _) => return print_json(&all),
        (false, true) => return print("No open stories.\n"),
        (false, false) => print(terminal::open_stories(&all))?,
    }
    let mut tried = BTreeSet::new();
    for (group, number) in groups.iter().zip(1..).filter(|_| !list) {
        let stories = group.iter().map(|it| ask(Request::Story { id: it.id.to_string() }));
        let stories: Vec<Story> = stories.collect::<Result<_>>()?;
        print(format_args!("\nGroup {number} of {}: {}", groups.len(), style().group(&stories)))?;
        if !decide(&stories, &mut tried)? {
            break;
        }
    }
    tried.iter().try_for_each(|agent| print(after_trials(agent)))
}

/// Says whether to go on. `tried` gathers the agents that were given a trial.
fn decide(stories: &[Story], tried: &mut BTreeSet<String>) -> Result<bool> {
    let each = if stories.len() > 1 { "[e]ach by itself, " } else { "" };
    let question = format!(
        "[r]etry as a trial, [a]pprove, [d]ismiss, {each}[v]iew in full, [s]kip or [q]uit?"
    );
    loop {
        // The end of the input is a way to quit.
        let answer = console::ask(&question).unwrap_or_else(|_| "q".into());
        match &*answer {
            "q" | "quit" => return Ok(false),
            "" | "s" | "skip" => return Ok(true),
            "v" | "view" => {
                stories.iter().try_for_each(|it| print(format_args!("\n{}", style().story(it))))?
            }
            "e" | "each" => {
                for story in stories.chunks(1) {
                    print(format_args!("\n{}", style().group(story)))?;
                    if !decide(story, tried)? {
                        return Ok(false);
                    }
                }
                return Ok(true);
            }
            "r" | "retry" | "a" | "approve" | "d" | "dismiss" => {
                return stories
                    .iter()
                    .try_for_each(|it| apply(it, &answer[..1], tried))
                    .map(|()| true);
            }
            _ => eprintln!("Answer with one of those letters."),
        }
    }
}

fn apply(whole: &Story, letter: &str, tried: &mut BTreeSet<String>) -> Result<()> {
    let (story, lasting, reason) = (whole.headline.id.to_string(), None, None);
    let request = match letter {
        "d" => {
            ask::<()>(Request::Dismiss { story: story.clone(), reason })?;
            return print(format_args!("Dismissed story {story}.\n"));
        }
        "r" if whole.fingerprints().is_empty() => {
            return print(format_args!(
                "Story {story} stays open: it has no call to repeat, so approve it instead.\n"
            ));
        }
        "r" => Request::Retry { story, calls: whole.fingerprints(), lasting, reason },
        _ if whole.approvable.is_empty() => {
            return print(format_args!(
                "Story {story} stays open: no approval lifts a fixed rule or releases a result.\n"
            ));
        }
        _ => Request::Approve {
            story,
            chosen: (1..=whole.approvable.len()).collect(),
            lasting,
            reason,
        },
    };
    let approval: Approval = ask(request)?;
    tried.extend(approval.is_trial.then(|| approval.agent.clone()));
    print(terminal::approval(&approval))
}
