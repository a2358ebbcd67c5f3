//! Hands an agent's history, sessions and state to the store, and drops from memory what has grown old.

use jiff::SignedDuration;

use super::action::Action;
use super::agent::Agent;
use super::host::HostState;
use super::input::Speaker;
use super::session::Session;
use crate::ids::SessionId;
use crate::stored::Write;

/// Past this many, the session that was idle longest leaves memory. It comes back from the store when it is next used.
const MAX_SESSIONS: usize = 1024;
/// So does a session that was idle for this long.
pub const IDLE_SESSION: SignedDuration = SignedDuration::from_hours(24);
/// Counters are stored this often, and at a stop.
const COUNTER_INTERVAL: SignedDuration = SignedDuration::from_secs(30);

pub fn save_history(agent: &mut Agent, host: &mut HostState) {
    if std::mem::take(&mut agent.unsaved.history) == 0 {
        return;
    }
    let contexts = std::mem::take(&mut host.unstored_contexts);
    if !contexts.is_empty() {
        host.store(Write::Contexts(host.now, contexts));
    }
    let batches = &mut agent.unsaved.batches;
    let grown =
        agent.calls.recent().filter(|it| it.evidence.iter().any(|it| it.log.unstored() > 0));
    for (number, session) in Vec::from_iter(grown.map(|it| (it.number, it.session.clone()))) {
        if let Some(it) = agent.calls.evidence(number) {
            let call = Some(it.record.id.clone());
            batches.entry(session).or_default().add_effects(it.record.turn, call, &mut it.log);
        }
    }
    for tree in agent.trees.values_mut().filter(|tree| tree.log.unstored() > 0) {
        let turn = agent.sessions.peek(&tree.session).map_or(1, |it| it.memory.turn());
        batches.entry(tree.session.clone()).or_default().add_effects(turn, None, &mut tree.log);
        tree.log = Default::default();
    }
    for (session, batch) in batches.drain() {
        host.store(Write::History {
            agent: agent.record.name.clone(),
            session,
            time: host.now,
            batch,
        });
    }
}

/// For what the model is about to read, since later verdicts depend on it.
pub fn save_before_answer(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
) {
    if let Some(session) = agent.sessions.get_mut(name)
        && session.save_soon(host, &agent.record.name, agent.layers.in_force())
    {
        host.actions.push(Action::AwaitWrites(speaker.connection));
    }
}

pub fn save_sessions(agent: &mut Agent, host: &mut HostState) {
    for name in agent.unsaved.sessions.drain() {
        if let Some(session) = agent.sessions.peek_mut(&name) {
            session.flush(host, &agent.record.name, agent.layers.in_force());
        }
    }
}

pub fn add_session(agent: &mut Agent, host: &mut HostState, session: Session) {
    if agent.sessions.len() >= MAX_SESSIONS {
        drop_idlest_session(agent, host);
    }
    agent.held.is_stale = true;
    host.growth += session.bytes();
    if session.unsaved {
        agent.unsaved.sessions.insert(session.name.clone());
    }
    agent.sessions.put(session.name.clone(), session);
}

/// Returns the bytes that this frees.
pub fn drop_idlest_session(agent: &mut Agent, host: &mut HostState) -> usize {
    let Some((_, mut session)) = agent.sessions.pop_lru() else { return 0 };
    let bytes = session.bytes();
    session.flush(host, &agent.record.name, agent.layers.in_force());
    bytes
}

/// Stores the counters and the baseline, if they changed and are due or `at_once`.
pub fn save_state(agent: &mut Agent, host: &mut HostState, at_once: bool) {
    let (unsaved, now) = (&mut agent.unsaved, host.now);
    if unsaved.held_back {
        return;
    }
    if unsaved.record && (at_once || now >= unsaved.record_due) {
        (unsaved.record, unsaved.record_due) = (false, now + COUNTER_INTERVAL);
        host.store(Write::Agent(Box::new(agent.record.clone())));
    }
    if unsaved.baseline && (at_once || now >= unsaved.baseline_due) {
        let text = agent.layers.learned().to_json();
        // A large baseline is written less often, so that learning costs the same at any size.
        let pause = SignedDuration::from_millis(text.len() as i64 / 32);
        (unsaved.baseline, unsaved.baseline_due) = (false, now + pause);
        host.store(Write::Baseline(agent.record.id, text));
        if agent.record.sealed_at.is_some() {
            agent.apply_policy(host, None);
        }
    }
}

/// Stores the record without waiting until it is due.
pub fn save_record(agent: &mut Agent, host: &mut HostState) {
    (agent.unsaved.record, agent.unsaved.record_due) = (true, host.now);
    save_state(agent, host, false);
}

/// The history must have been stored.
pub fn drop_old(agent: &mut Agent, host: &mut HostState) {
    let since = host.now - IDLE_SESSION;
    while agent.sessions.peek_lru().is_some_and(|(_, session)| session.last_used <= since) {
        drop_idlest_session(agent, host);
    }
    agent.trees.retain(|_, tree| tree.last_used > since);
    if agent.trees.len() > MAX_SESSIONS {
        let mut times: Vec<_> = agent.trees.values().map(|tree| tree.last_used).collect();
        let oldest_kept = *times.select_nth_unstable(agent.trees.len() - MAX_SESSIONS).1;
        agent.trees.retain(|_, tree| tree.last_used >= oldest_kept);
    }
    agent.held.is_stale = true;
    agent.calls.drop_old(host.now);
    agent.contexts.drop_old(&agent.calls, host.now);
}
