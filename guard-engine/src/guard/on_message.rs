//! What each message of a guarded process does.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::action::{Action, Answer};
use super::agent::Agent;
use super::calls::Report;
use super::host::HostState;
use super::input::Speaker;
use super::on_call::on_call;
use super::on_result::on_result;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining, loading, saving};
use crate::approvable::Approvable;
use crate::baseline::definition_digest;
use crate::ids::SessionId;
use crate::judgement::{Deviation, Judgement};
use crate::protocol::{Channel, Message};
use crate::story::{CallEntry, Detail, Entry, Outcome};

/// The longest session, id or tool name, in bytes.
const LONGEST_NAME: usize = 1024;

pub fn check_names(message: &Message) -> Result<()> {
    let (id, tool) = match message {
        _ if message.channel() == Some(Channel::Trace) => return Ok(()),
        Message::Call(call) => (Some(&*call.id), Some(&*call.tool)),
        Message::Result(result) => (Some(&*result.id), result.tool.as_deref()),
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

/// The message's session is in memory, unless it is a `cancel`.
pub fn on_message(
    agent: &mut Agent,
    host: &mut HostState,
    speaker: Speaker,
    message: Message,
) -> Result<Answer> {
    agent.expire(host);
    let name = loading::session_of(agent, host, speaker.peer.tree, &message);
    if let Some(channel) = message.channel() {
        agent.record.heard(channel, host.now);
        agent.unsaved.record = true;
    }
    if let Some(session) = agent.sessions.get_mut(&name) {
        (session.last_used, session.unsaved) = (host.now, true);
        agent.unsaved.sessions.insert(name.clone());
    }
    // Whatever a message adds to a session brings the next check of the sessions' size nearer.
    agent.unsaved.history += message.bytes() / 8;
    let answer = match message {
        Message::Call(call) => return on_call(agent, host, (speaker, &name), call),
        Message::Cancel { id, .. } => return Ok(on_cancel(agent, host, (speaker, &name), id)),
        Message::Result(result) => on_result(agent, host, (speaker, &name), result)?,
        Message::Prompt(prompt) => {
            let session = agent.sessions.get_mut(&name).context("the session is not loaded")?;
            session.prompt(&prompt.text, prompt.subagent);
            Answer::Done
        }
        Message::Tools { session, tools } => {
            let tools = Vec::from_iter(tools.root().items().map(|it| it.to_value()));
            on_tools(agent, host, (speaker, &name), session.is_some(), &tools);
            Answer::Done
        }
        Message::Enrol { .. } | Message::Attach { .. } => bail!("this message is a greeting"),
    };
    // The model is about to read this, and later verdicts depend on it.
    if let Some(session) = agent.sessions.get_mut(&name)
        && session.save_soon(host, &agent.record.name, agent.layers.in_force())
    {
        host.actions.push(Action::AwaitWrites(speaker.connection));
    }
    Ok(answer)
}

/// Without an id, closes every call of the session that the speaker's own channel opened.
fn on_cancel(
    agent: &mut Agent,
    host: &mut HostState,
    (Speaker { peer, connection, .. }, name): (Speaker, &SessionId),
    id: Option<String>,
) -> Answer {
    let named =
        id.map(|id| joining::named_call(&agent.calls, name, &(*id).into()).map(|it| it.number));
    let own = |report: &Report| match report.channel {
        Channel::Hook => report.holder == Some(peer.runtime),
        Channel::Gateway => report.holder == Some(peer.holder),
        Channel::Socket | Channel::Mcp | Channel::Trace => report.connection == connection,
    };
    closing::cancel(agent, host, |call| match named {
        Some(number) => number == Some(call.number),
        None => call.session == *name && call.reports().iter().any(own),
    });
    Answer::Done
}

/// Pins the definitions of a server's tools, or tells of those that have changed.
fn on_tools(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    names_session: bool,
    definitions: &[Value],
) {
    let (owner, turn) = (StoryOwner::Runtime(speaker.peer.tree), agent.turn(name));
    stories::finish(agent, host, owner);
    let (mut listed, mut changed) = (Vec::new(), Vec::new());
    for definition in definitions {
        let Some((tool, digest)) = definition_digest(definition) else { continue };
        if agent.is_learning(host.now) {
            agent.unsaved.baseline |= agent.layers.learned_mut().pin(tool, &digest);
        } else if let Some(deviation) = agent.layers.in_force().check_definition(tool, &digest) {
            report_definition(agent, host, (owner, turn), definition, &deviation);
            changed.push(deviation);
        }
        listed.push(tool);
    }
    stories::finish(agent, host, owner);

    // A session that was shown a definition cannot unsee it, whatever is listed later.
    if let Some(session) = agent.sessions.get_mut(name) {
        session.changed_definitions.add(&changed);
    }
    if !names_session {
        agent.tree(host, speaker.peer.tree).changed_definitions.replace(&listed, &changed);
    }
    if agent.record.changed_definitions.replace(&listed, &changed) {
        saving::save_record(agent, host);
    }
}

fn report_definition(
    agent: &mut Agent,
    host: &mut HostState,
    (owner, turn): (StoryOwner, u32),
    definition: &Value,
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
