//! Closes calls, and learns what they did.

use super::agent::Agent;
use super::calls::{Call, CallState, SeenEffect};
use super::host::HostState;
use super::stories::{self, StoryOwner};
use crate::baseline::EffectOwner;
use crate::history::{LearnedAs, Record};
use crate::ids::CallNumber;
use crate::json::Json;

/// Ends an open call's claim on new effects, and returns its arguments.
pub fn close(agent: &mut Agent, host: &mut HostState, number: CallNumber) -> Option<Json> {
    let session = agent.calls.get(number).filter(|call| call.open().is_some())?.session.clone();
    let open = agent.calls.close(number, CallState::Unanswered, host.now)?;
    let id = agent.record.id;
    for holder in open.reports.iter().filter_map(|report| report.holder) {
        agent.contexts.update_holder(host, &agent.calls, (id, holder), None);
        agent.unsaved.history += 1;
    }
    if open.is_trial || !open.grants.is_empty() {
        agent.contexts.update_grants(host, &agent.calls, id);
    }
    if let Some(evidence) = agent.calls.evidence(number) {
        evidence.draft.unsaved = true;
        if evidence.record.entry.incomplete {
            evidence.record.learned_as = LearnedAs::None;
            agent.unsaved.add_record(&session, Record::Incomplete(number), 1);
        }
    }
    learn_effects(agent, host, number, &open.unlearned);
    Some(open.arguments)
}

/// Closes open calls without a result. One may still come.
pub fn cancel(agent: &mut Agent, host: &mut HostState, ended: impl Fn(&Call) -> bool) {
    for number in Vec::from_iter(agent.calls.open().filter(|it| ended(it)).map(|it| it.number)) {
        close(agent, host, number);
        stories::save(agent, host, StoryOwner::Call(number));
    }
}

/// Learns what the open calls have done so far, unless some of that was lost.
pub fn learn_from_open_calls(agent: &mut Agent, host: &HostState) {
    for number in Vec::from_iter(agent.calls.open().map(|call| call.number)) {
        if let Some(Call { state: CallState::Open(open), evidence: Some(evidence), .. }) =
            agent.calls.get_mut(number)
            && !evidence.record.entry.incomplete
        {
            let effects = std::mem::take(&mut open.unlearned);
            learn_effects(agent, host, number, &effects);
        }
    }
}

pub fn learn_effects(
    agent: &mut Agent,
    host: &HostState,
    number: CallNumber,
    effects: &[SeenEffect],
) {
    let learning = agent.is_learning(host.now);
    let Some(call) = agent.calls.evidence(number) else { return };
    let owner = match &call.record.learned_as {
        LearnedAs::Precedent if learning => EffectOwner::Tool(&call.record.entry.tool),
        LearnedAs::Pending(id) if learning => EffectOwner::Pending(id),
        _ => return,
    };
    let tool = Some(&call.record.entry.tool).filter(|_| matches!(owner, EffectOwner::Tool(_)));
    let (held, plain): (Vec<_>, Vec<_>) =
        effects.iter().partition(|it| it.doubt.is_some() && tool.is_some());
    agent.unsaved.baseline |= !effects.is_empty();
    for SeenEffect { effect, .. } in plain {
        if agent.layers.learned_mut().learn_effect(owner, effect, &call.whole_arguments) {
            agent.record.count_deviating(&mut call.deviated);
        }
    }
    // These come last, since the others may have given them precedent.
    for SeenEffect { effect, doubt } in held {
        if let Some((tool, doubt)) = tool.zip(doubt.as_ref()) {
            agent.layers.learned_mut().hold_effect(Some(tool), effect, doubt);
        }
    }
}
