//! Bounds the memory that sessions and calls hold: for each agent, and across the host.

use super::agent::{Agent, HeldBytes};
use super::agents::Agents;
use super::host::HostState;
use super::saving;

/// Of one agent's sessions. Past it, the one that was idle longest leaves memory.
pub const MOST_SESSION_BYTES: usize = 64 << 20;
/// Of all sessions and closed calls. Past it, the agent that holds the most gives way.
pub const MOST_HOST_BYTES: usize = 384 << 20;
/// Of all open calls. Past it, an agent that has more than an equal share opens no more.
pub const MOST_HOST_OPEN_BYTES: usize = 128 << 20;
/// Memory is measured again after messages that may have added this much.
pub const MEASURING_STEP: usize = 4 << 20;

fn measure(agent: &mut Agent, host: &mut HostState) {
    let mut sessions: usize = agent.sessions.iter().map(|(_, session)| session.bytes()).sum();
    while sessions > MOST_SESSION_BYTES && agent.sessions.len() > 1 {
        sessions -= saving::drop_idlest_session(agent, host);
    }
    let (droppable, open) = (sessions + agent.calls.closed_bytes(), agent.calls.open_bytes());
    agent.held = HeldBytes { droppable, open, is_stale: false };
}

pub fn make(agents: &mut Agents, host: &mut HostState) {
    host.growth = 0;
    agents.0.values_mut().filter(|it| it.held.is_stale).for_each(|it| measure(it, host));
    let open = || agents.0.values().map(|agent| agent.held.open).filter(|&bytes| bytes > 0);
    host.open_share = (open().sum::<usize>() > MOST_HOST_OPEN_BYTES)
        .then(|| MOST_HOST_OPEN_BYTES / open().count());

    let mut total: usize = agents.0.values().map(|agent| agent.held.droppable).sum();
    while total > MOST_HOST_BYTES
        && let Some(agent) = agents.0.values_mut().max_by_key(|agent| agent.held.droppable)
    {
        let before = agent.held.droppable;
        if agent.calls.closed_bytes() > before / 2 {
            saving::save_history(agent, host);
            agent.calls.drop_closed_past(before / 4);
        } else {
            saving::drop_idlest_session(agent, host);
        }
        measure(agent, host);
        if agent.held.droppable >= before {
            break;
        }
        total -= before - agent.held.droppable;
    }
}
