//! Finds what an input needs that is not in memory, and takes it in from the store.

use std::sync::Arc;

use super::agent::Agent;
use super::calls::{Call, Evidence};
use super::host::HostState;
use super::input::AgentInput;
use super::session::Session;
use super::{joining, on_outbound, saving, work};
use crate::branch;
use crate::ids::{ContextId, SessionId, TreeId};
use crate::json::Json;
use crate::protocol::Message;
use crate::provenance::{Mask, MaskedText};
use crate::stored::{Load, Loaded};

/// The session that a message is about. A result belongs to that of its call.
pub fn session_of(
    agent: &mut Agent,
    host: &HostState,
    tree: TreeId,
    message: &Message,
) -> SessionId {
    let named = agent.enter_session(host, tree, message.session());
    let Message::Result(result) = message else { return named };
    joining::answered_call(&agent.calls, &named, result).map_or(named, |call| call.session.clone())
}

pub fn missing(agent: &mut Agent, host: &HostState, input: &AgentInput) -> Option<Load> {
    match input {
        AgentInput::Message(speaker, message) | AgentInput::Masked(speaker, message, _) => {
            if matches!(
                message,
                Message::Cancel { .. } | Message::Schedule { .. } | Message::Unjudged { .. }
            ) {
                return None;
            }
            let session = session_of(agent, host, speaker.peer.tree, message);
            (!agent.sessions.contains(&session))
                .then(|| Load::Session { agent: agent.record.name.clone(), session })
        }
        AgentInput::Events { events, .. } => {
            let mut contexts = Vec::from_iter(events.iter().filter_map(|it| it.source().context));
            contexts.sort_unstable();
            contexts.dedup();
            contexts.retain(|&context| !is_in_memory(agent, context));
            (!contexts.is_empty()).then_some(Load::Contexts(contexts))
        }
        AgentInput::Outbound { client, .. } => {
            let context = on_outbound::context_of(agent, client)?;
            (!is_in_memory(agent, context)).then(|| Load::Contexts(vec![context]))
        }
        _ => None,
    }
}

fn is_in_memory(agent: &mut Agent, context: ContextId) -> bool {
    let Some(context) = agent.contexts.get_mut(context) else { return false };
    context.calls.iter().all(|call| agent.calls.evidence(call.number).is_some())
}

pub fn take_in(agent: &mut Agent, host: &mut HostState, loaded: Loaded) {
    match loaded {
        Loaded::Session(name, state, texts) => {
            let mask = host.key().map(|key| Mask::new(&key.to_hex(), &agent.record.name, &name));
            let in_doubt = agent.in_doubt_until > Some(host.now);
            let bytes: usize = texts.iter().flatten().map(MaskedText::bytes).sum();
            let baseline = Arc::clone(agent.layers.in_force());
            let restore =
                move || Session::restore((name, mask), (state, texts), &baseline, in_doubt);
            if bytes > 4 * work::LONGEST_AT_ONCE {
                work::start(agent, host, move || (Some(restore()), Box::new(|_, _| {})));
            } else {
                saving::add_session(agent, host, restore());
            }
        }
        Loaded::Contexts(contexts, mut records) => {
            for stored in contexts {
                agent.contexts.restore(stored, host.now).calls.retain(|call| {
                    if let Some((record, stored_results)) = records.remove(&call.number) {
                        if agent.calls.get(call.number).is_none() {
                            let (session, tool) = (call.session.clone(), record.entry.tool.clone());
                            agent.calls.insert(Call::unjudged(call.number, session, tool));
                        }
                        let mut evidence = Evidence::new(record, host.now);
                        evidence.command =
                            branch::command_of(Json::from(&evidence.record.entry.arguments).root());
                        evidence.stored_results = stored_results;
                        agent.calls.add_evidence(call.number, evidence);
                    }
                    agent.calls.evidence(call.number).is_some()
                });
            }
        }
    }
}
