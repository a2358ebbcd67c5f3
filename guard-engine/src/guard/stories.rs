//! Puts incidents into the story of their call or runtime, and tells that story with what led up to it.

use super::agent::Agent;
use super::calls::{Call, Evidence};
use super::host::HostState;
use super::story_draft::{Incident, StoryDraft};
use crate::effect_log::{EffectLog, LoggedEffect};
use crate::effects::Operation;
use crate::ids::{CallNumber, SessionId, StoryId, TreeId};
use crate::stored::Write;
use crate::story::{Detail, Entry};

/// A story shows so many programs and connections that were not denied, and as many other effects.
const ORDINARY_EFFECTS: usize = 24;

/// Whose story it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoryOwner {
    Call(CallNumber),
    Runtime(TreeId),
}

pub fn draft(agent: &mut Agent, owner: StoryOwner) -> Option<&mut StoryDraft> {
    match owner {
        StoryOwner::Call(number) => agent.calls.evidence(number).map(|it| &mut it.draft),
        StoryOwner::Runtime(tree) => agent.trees.get_mut(&tree).map(|it| &mut it.draft),
    }
}

/// Returns the story that tells of the incident, and whether the incident is new to this owner.
pub fn report(
    agent: &mut Agent,
    host: &mut HostState,
    owner: StoryOwner,
    incident: Incident,
) -> Option<(StoryId, bool)> {
    let tree = match owner {
        StoryOwner::Call(number) => agent.calls.get(number)?.tree,
        StoryOwner::Runtime(tree) => tree,
    };
    let incident = incident
        .of_tree(host.pods.get(&tree), host.users.get(&tree).copied().or(agent.record.owner));
    if let Some(story) = draft(agent, owner)?.story_of(&incident) {
        return Some((story, false));
    }
    if !draft(agent, owner)?.has_room_for(&incident) {
        finish(agent, host, owner);
    }
    let session = match owner {
        StoryOwner::Call(number) => agent.calls.get(number).map(|call| call.session.clone()),
        StoryOwner::Runtime(_) => None,
    };
    if let (Some(story), StoryOwner::Call(number)) =
        (draft(agent, owner)?.would_join(host, &incident), owner)
        && let Some(evidence) = &agent.calls.get(number)?.evidence
    {
        let entry = shown_call(&agent.record.name, host, evidence, session.clone());
        host.store(Write::FoldedCall(agent.record.name.clone(), story, Box::new(entry)));
    }
    let draft = draft(agent, owner)?;
    let had_story = draft.has_story();
    let story = draft.add(host, incident, session);
    let opened = draft.has_story() && !had_story;
    let misleading = draft.take_misleading();
    agent.record.counters.stories += u64::from(opened);
    if let StoryOwner::Call(number) = owner
        && let Some(Call { tool, evidence: Some(evidence), .. }) = agent.calls.get(number)
        && let Some(arguments) = evidence.arguments
    {
        for story in misleading {
            host.store(Write::NoTrial(
                story,
                host.fingerprint(&agent.record.name, tool, arguments),
            ));
        }
    }
    Some((story, true))
}

/// Saves the owner's story, and lets its next incident start another.
pub fn finish(agent: &mut Agent, host: &mut HostState, owner: StoryOwner) {
    save(agent, host, owner);
    draft(agent, owner).map(std::mem::take);
}

pub fn save(agent: &mut Agent, host: &mut HostState, owner: StoryOwner) {
    let Some(mut own) = draft(agent, owner).map(std::mem::take) else { return };
    let opening = |session, turn, deviations: &[_]| {
        let session = agent.sessions.peek(session);
        session.map(|it| it.opening(&agent.calls, turn, deviations)).unwrap_or_default()
    };
    own.save(host, |host| match owner {
        StoryOwner::Call(number) => {
            let call = agent.calls.get(number);
            let Some((call, evidence)) = call.and_then(|it| Some((it, it.evidence.as_ref()?)))
            else {
                return Default::default();
            };
            let (turn, id) = (evidence.record.turn, &evidence.record.id);
            let mut before = opening(&call.session, turn, &evidence.deviations);
            if before.is_empty() {
                before.clone_from(&evidence.stored_results);
            }
            before.push(shown_call(&agent.record.name, host, evidence, None));
            [
                before,
                ordinary(&evidence.log).map(|it| it.into_entry(turn, Some(id.clone()))).collect(),
            ]
        }
        StoryOwner::Runtime(tree) => {
            let session = agent.trees.get(&tree).map(|tree| &tree.session);
            [session.map(|it| opening(it, agent.turn(it), &[])).unwrap_or_default(), Vec::new()]
        }
    });
    if let Some(draft) = draft(agent, owner) {
        *draft = own;
    }
}

fn shown_call(
    agent: &str,
    host: &HostState,
    evidence: &Evidence,
    folded_from: Option<SessionId>,
) -> Entry {
    let mut entry = evidence.record.to_entry();
    if let Detail::Call(call) = &mut entry.detail {
        call.fingerprint = evidence.arguments.map(|it| host.fingerprint(agent, &call.tool, it));
        call.folded_from = folded_from;
    }
    entry
}

fn ordinary(log: &EffectLog) -> impl Iterator<Item = LoggedEffect> {
    use Operation::{Connect, Exec, Lookup, Send};
    let mut counts = [0; 2];
    log.effects().filter(|effect| effect.entry.rule.is_none()).filter(move |effect| {
        let is_notable = matches!(effect.entry.operation, Exec | Connect | Send | Lookup);
        counts[usize::from(is_notable)] += 1;
        counts[usize::from(is_notable)] <= ORDINARY_EFFECTS
    })
}
