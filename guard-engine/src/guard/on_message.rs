//! What each message of a guarded process does.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::action::{Action, Answer};
use super::agent::Agent;
use super::calls::Report;
use super::host::HostState;
use super::input::Speaker;
use super::on_call::on_call;
use super::on_result::on_result;
use super::on_tools::on_tools;
use super::{closing, joining, loading, questions, saving, work};
use crate::ids::SessionId;
use crate::protocol::{Channel, LONGEST_NAME, Message};

/// The most memory that a message adds for each of its bytes, and besides.
const GROWTH: [usize; 2] = [10, 8 << 10];

pub fn check_names(message: &Message) -> Result<()> {
    let (id, tool) = match message {
        _ if message.channel() == Some(Channel::Trace) => return Ok(()),
        Message::Call(call) => (Some(&*call.id), Some(&*call.tool)),
        Message::Result(result) => (Some(&*result.id), result.tool.as_deref()),
        Message::Answer { id, .. } => (Some(&**id), None),
        Message::Cancel { id, .. } => (id.as_deref(), None),
        _ => (None, None),
    };
    for (field, name) in [("session", message.session()), ("id", id), ("tool", tool)] {
        let valid =
            name.is_none_or(|it| (1..=LONGEST_NAME).contains(&it.len()) && !it.contains('\0'));
        ensure!(valid, "`{field}` must have 1 to {LONGEST_NAME} bytes, and no NUL");
    }
    Ok(())
}

/// The message's session is in memory, unless it needs none. Without an error, it is answered now or by a task.
pub fn on_message(
    agent: &mut Agent,
    host: &mut HostState,
    speaker: Speaker,
    (message, secrets): (Message, BTreeSet<String>),
) -> Result<()> {
    agent.expire(host);
    let name = loading::session_of(agent, host, speaker.peer.tree, &message);
    if let Some(channel) = message.channel() {
        agent.record.heard(channel, host.now);
        agent.unsaved.record = true;
    }
    if let Some(session) = agent.sessions.get_mut(&name) {
        session.mark_used(host.now);
        if matches!(message, Message::Call(_) | Message::Prompt(_)) {
            session.consent.enter(speaker.peer.tree);
        }
        match (&message, message.channel()) {
            (Message::Start { .. }, _) => session.memory.progress.was_started = true,
            // A hook is told of each conversation that starts empty. Any other was resumed or forked.
            (_, Some(Channel::Hook)) if agent.record.reports_starts => {
                session.memory.progress.join_unless_known()
            }
            _ => {}
        }
        match message {
            Message::Call(_) if agent.unread_lines.remove(&speaker.connection) => {
                session.lose_text()
            }
            Message::Prompt(_) | Message::Result(_) => {
                _ = agent.unread_lines.remove(&speaker.connection)
            }
            _ => {}
        }
        agent.unsaved.sessions.insert(name.clone());
    }
    host.growth += GROWTH[0] * message.bytes() + GROWTH[1];
    agent.held.is_stale = true;
    match message {
        Message::Call(call) => on_call(agent, host, (speaker, &name), (call, secrets)),
        Message::Answer { id, allow, .. } => {
            let answer = questions::on_answer(agent, host, (speaker, &name), (&id, allow))?;
            host.actions.push(Action::Answer(speaker.request, Ok(answer)));
            Ok(())
        }
        Message::Start { .. } => {
            (agent.record.reports_starts, agent.unsaved.record) = (true, true);
            done(host, speaker)
        }
        Message::Schedule { text } => {
            agent.record.scheduled.add(&text);
            agent.unsaved.record = true;
            done(host, speaker)
        }
        Message::Unjudged { text } => {
            agent.unjudged.add(&text, host.now);
            done(host, speaker)
        }
        Message::Cancel { id, spares_subagents, .. } => {
            on_cancel(agent, host, (speaker, &name), (id, spares_subagents));
            done(host, speaker)
        }
        Message::Result(result) => {
            on_result(agent, host, (speaker, &name), (result, !secrets.is_empty()))
        }
        Message::Prompt(mut prompt) => {
            prompt.subagent |= agent.record.scheduled.holds(&prompt.text);
            if !prompt.subagent && agent.attendance.asks {
                questions::pass_over(agent, host, speaker.peer.runtime, true);
            }
            if !prompt.subagent {
                super::trials::end(agent, host, &name);
            }
            let is_users = !prompt.subagent && agent.layers.in_force().trusts_prompts();
            if let Some(session) =
                agent.sessions.get_mut(&name).filter(|_| is_users && agent.layers.profile.is_some())
            {
                session.consent.add_typed(&prompt.text);
            }
            let (own, is_long) = (name.clone(), work::is_long(agent, &name, prompt.text.len()));
            work::run(
                (agent, host),
                (speaker.request, &name, is_long),
                move |session, baseline| session.prompt(baseline, &prompt.text, prompt.subagent),
                move |agent, host, ()| {
                    saving::save_before_answer(agent, host, (speaker, &own));
                    Ok(Answer::Done)
                },
            )
        }
        Message::Tools { session, tools } => {
            on_tools(agent, host, (speaker, &name), session.is_some(), tools)
        }
        Message::Enrol(_) | Message::Attach { .. } => bail!("this message is a greeting"),
    }
}

fn done(host: &mut HostState, speaker: Speaker) -> Result<()> {
    host.actions.push(Action::Answer(speaker.request, Ok(Answer::Done)));
    Ok(())
}

/// Without an id, closes every call of the session that the speaker's own channel opened.
fn on_cancel(
    agent: &mut Agent,
    host: &mut HostState,
    (Speaker { peer, connection, .. }, name): (Speaker, &SessionId),
    (id, spares_subagents): (Option<String>, bool),
) {
    let named =
        id.map(|id| joining::named_call(&agent.calls, name, &(*id).into()).map(|it| it.number));
    let own = |report: &Report| match report.channel {
        _ if spares_subagents && report.is_subagents => false,
        Channel::Hook => report.holder == Some(peer.runtime),
        Channel::Gateway => report.holder == Some(peer.holder),
        Channel::Socket | Channel::Mcp | Channel::Trace => report.connection == connection,
    };
    closing::cancel(agent, host, |call| match named {
        Some(number) => number == Some(call.number),
        None => {
            call.session == *name
                && call.reports().iter().chain(call.question().map(|it| &it.report)).any(own)
        }
    });
}
