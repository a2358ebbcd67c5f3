//! `turnguard timeline`.

use anyhow::{Context, Result};
use guard_engine::story::Story;

use super::console::{print, print_json, style, warn_of_unknown_agent};
use crate::admin::{Request, SessionSummary, Timeline, ask};
use crate::report::terminal;

const LISTED_SESSIONS: u32 = 100;

#[derive(clap::Args)]
pub struct TimelineArgs {
    /// Without one, the latest sessions are listed
    session: Option<String>,
    /// The agent, where several have a session of this name
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The session of this story
    #[arg(long, value_name = "ID", conflicts_with_all = ["session", "agent"])]
    story: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: TimelineArgs) -> Result<()> {
    let TimelineArgs { mut session, mut agent, story, json } = args;
    if let Some(id) = story {
        let story = ask::<Story>(Request::Story { id })?.headline;
        let fix = "fix: `turnguard timeline` lists the sessions";
        let own =
            story.session.with_context(|| format!("that story is outside any session\n  {fix}"))?;
        session = Some(own.to_string());
        agent = Some(story.agent);
    }
    let Some(session) = session else {
        let sessions: Vec<SessionSummary> =
            ask(Request::Sessions { agent: agent.clone(), limit: LISTED_SESSIONS })?;
        if sessions.is_empty() {
            warn_of_unknown_agent(agent.as_deref())?;
        }
        return if json { print_json(&sessions) } else { print(terminal::sessions(&sessions)) };
    };
    let timeline: Timeline = ask(Request::Timeline { agent, session })?;
    if json { print_json(&timeline) } else { print(style().timeline(&timeline)) }
}
