//! A server lists its tools: their definitions are pinned, or compared with the pinned ones.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::action::Answer;
use super::agent::Agent;
use super::host::HostState;
use super::input::Speaker;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{saving, work};
use crate::approvable::Approvable;
use crate::baseline::definition_digest;
use crate::capability::Capability;
use crate::history;
use crate::ids::SessionId;
use crate::json::Json;
use crate::judgement::{Deviation, Judgement};
use crate::protocol::LONGEST_NAME;
use crate::story::{CallEntry, Detail, Entry, Outcome};

/// As many as a baseline can pin.
pub const MOST_DEFINITIONS: usize = 4096;
/// So many changed definitions of one list are shown in its story. All count.
const MOST_SHOWN: usize = 64;

struct ReadDefinition {
    tool: String,
    digest: String,
    capability: Option<Capability>,
    /// What a story shows of it, if it has changed.
    shown: Option<Value>,
}

pub fn on_tools(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    names_session: bool,
    tools: Json,
) -> Result<()> {
    ensure!(
        tools.root().items().nth(MOST_DEFINITIONS).is_none(),
        "the list has more than {MOST_DEFINITIONS} tools\n  fix: send it in parts"
    );
    let (own, is_long) = (name.clone(), tools.root().size() > work::LONGEST_AT_ONCE);
    work::run(
        (agent, host),
        (speaker.request, name, is_long),
        move |_, baseline| {
            let mut shown = 0..MOST_SHOWN;
            Vec::from_iter(tools.root().items().filter_map(|definition| {
                // Chat APIs wrap a definition.
                let wrapped = || definition_digest(definition.get("function")?);
                let (tool, digest) = definition_digest(definition).or_else(wrapped)?;
                let is_shown =
                    baseline.check_definition(tool, &digest).is_some() && shown.next().is_some();
                let shown = is_shown.then(|| history::kept_arguments(definition));
                let capability = Capability::of_definition(
                    tool,
                    definition.get("function").unwrap_or(definition),
                );
                let tool = &tool[..tool.floor_char_boundary(LONGEST_NAME)];
                Some(ReadDefinition { tool: tool.to_owned(), digest, capability, shown })
            }))
        },
        move |agent, host, definitions| {
            compare(agent, host, (speaker, &own), names_session, definitions);
            saving::save_before_answer(agent, host, (speaker, &own));
            Ok(Answer::Done)
        },
    )
}

/// Pins the definitions of a server's tools, or tells of those that have changed.
fn compare(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    names_session: bool,
    mut definitions: Vec<ReadDefinition>,
) {
    let (owner, turn) = (StoryOwner::Runtime(speaker.peer.tree), agent.turn(name));
    stories::finish(agent, host, owner);
    let (mut listed, mut changed) = (Vec::new(), Vec::new());
    let mut differs = false;
    for ReadDefinition { tool, digest, capability, shown } in &mut definitions {
        differs |= capability.is_some_and(|it| agent.record.offered.add(tool, it));
        if agent.is_learning(host.now) {
            agent.unsaved.baseline |= agent.layers.learned_mut().pin(tool, digest);
        } else if let Some(deviation) = agent.layers.in_force().check_definition(tool, digest) {
            if let Some(shown) = shown.take() {
                report_definition(agent, host, (owner, turn), shown, &deviation);
            }
            changed.push(deviation);
        }
        listed.push(tool.as_str());
    }
    stories::finish(agent, host, owner);

    // A session that was shown a definition cannot unsee it, whatever is listed later.
    if let Some(session) = agent.sessions.get_mut(name) {
        session.changed_definitions.add(&changed);
    }
    if !names_session {
        agent.tree(host, speaker.peer.tree).changed_definitions.replace(&listed, &changed);
    }
    if agent.record.changed_definitions.replace(&listed, &changed) || differs {
        saving::save_record(agent, host);
    }
}

fn report_definition(
    agent: &mut Agent,
    host: &mut HostState,
    (owner, turn): (StoryOwner, u32),
    definition: Value,
    deviation: &Deviation,
) {
    let (rule, tool) = (deviation.rule.name(), &deviation.tool);
    let (name, summary) = (&agent.record.name, format!("the definition of {tool} has changed"));
    let incident = Incident::new(name, Outcome::Recorded, &[&deviation.fold_key()], rule, summary);
    stories::report(agent, host, owner, incident);
    let judgement =
        Judgement { verdict: deviation.verdict, turn, deviations: vec![deviation.clone()] };
    let detail = Detail::Call(CallEntry::new(tool, definition, &judgement, false));
    if let Some(draft) = stories::draft(agent, owner) {
        draft.entries.push(Entry { time: host.now, turn, call: None, detail });
        draft.approvable.push(Approvable::Call(deviation.clone()));
    }
}
