//! Runs what a message asks of its session: at once if that is short, or else on another thread.
//!
//! Meanwhile the session is away, and the agent's later inputs wait.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::action::{Action, Answer};
use super::agent::Agent;
use super::host::HostState;
use super::input::Input;
use super::saving;
use super::session::Session;
use crate::baseline::Baseline;
use crate::ids::{RequestId, SessionId};

/// A larger message is never looked at on the thread that all agents share.
pub const LONGEST_AT_ONCE: usize = 16 << 10;
/// Nor is a search that takes more steps.
pub const MOST_STEPS_AT_ONCE: u64 = 1 << 19;
/// Adding anything to a larger session can move megabytes.
const LARGEST_SESSION_AT_ONCE: usize = 4 << 20;

type Continuation = Box<dyn FnOnce(&mut Agent, &mut HostState) + Send>;

/// Takes in what a task has left in [`Input::Worked`].
pub fn finish(agent: &mut Agent, host: &mut HostState, outcome: Box<dyn Any + Send>) {
    let (session, then) = *outcome
        .downcast::<(Option<Session>, Continuation)>()
        .expect("only `start` makes this input");
    agent.is_working = false;
    session.into_iter().for_each(|it| saving::add_session(agent, host, it));
    then(agent, host);
}

/// Hands out work. A session that it ends with then enters memory.
pub fn start(
    agent: &mut Agent,
    host: &mut HostState,
    work: impl FnOnce() -> (Option<Session>, Continuation) + Send + 'static,
) {
    agent.is_working = true;
    let id = agent.record.id;
    host.actions.push(Action::Work(Box::new(move || Input::Worked(id, Box::new(work())))));
}

/// Whether adding so many bytes to a session is too long to do at once.
pub fn is_long(agent: &Agent, name: &SessionId, bytes: usize) -> bool {
    bytes > LONGEST_AT_ONCE
        || agent.sessions.peek(name).is_some_and(|it| it.bytes() > LARGEST_SESSION_AT_ONCE)
}

/// Does `work`, and answers the request with what `then` makes of its outcome.
pub fn run<T: Send + 'static>(
    (agent, host): (&mut Agent, &mut HostState),
    (request, name, is_long): (RequestId, &SessionId, bool),
    work: impl FnOnce(&mut Session, &Baseline) -> T + Send + 'static,
    then: impl FnOnce(&mut Agent, &mut HostState, T) -> Result<Answer> + Send + 'static,
) -> Result<()> {
    let finish = move |agent: &mut Agent, host: &mut HostState, outcome| {
        let answer = then(agent, host, outcome);
        host.actions.push(Action::Answer(request, answer));
    };
    let (missing, is_learning) =
        (|| anyhow!("the session is not loaded"), agent.is_learning(host.now));
    let in_force = agent.layers.in_force();
    let baseline = if is_learning { agent.layers.learned() } else { in_force };
    if !is_long {
        let outcome = work(agent.sessions.get_mut(name).ok_or_else(missing)?, baseline);
        finish(agent, host, outcome);
        return Ok(());
    }
    let is_shared = std::ptr::eq(baseline, &**in_force);
    let baseline = if is_shared { Arc::clone(in_force) } else { Arc::new(baseline.clone()) };
    let mut session = agent.sessions.pop(name).ok_or_else(missing)?;
    // The daemon may stop before the session is back.
    session.flush(host, &agent.record.name, agent.layers.in_force());
    start(agent, host, move || {
        let outcome = work(&mut session, &baseline);
        session.unsaved = true;
        (Some(session), Box::new(move |agent, host| finish(agent, host, outcome)))
    });
    Ok(())
}
