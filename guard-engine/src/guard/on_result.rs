//! A result arrives: it closes its call, passes the reflection gates and enters the session.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::action::{Action, Answer};
use super::agent::Agent;
use super::calls::{Call, CallResult, CallState, Evidence, digest};
use super::host::HostState;
use super::input::Speaker;
use super::inspection::{InspectedResult, ResultInspection, ResultRecords};
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining, questions, saving, work};
use crate::budget::Budget;
use crate::history::{CallRecord, LearnedAs, Record};
use crate::ids::{CallId, CallNumber, ConnectionId, SessionId};
use crate::judgement::Judgement;
use crate::protocol::{Channel, ResultReply, ToolResult};
use crate::provenance::SentCall;
use crate::reflection::{GateAction, GateVerdict};
use crate::story::{CallEntry, Outcome};

/// Of one agent. Past that, the sessions concerned count as having lost text at once.
const MOST_REFUSED: usize = 4096;

/// The connection's open calls may have had their results. Unless they are sent again before the session's next call,
/// the session lacks that text. With no call open it may have been a prompt, of the session that speaks next.
pub fn on_unreadable(agent: &mut Agent, host: &mut HostState, connection: ConnectionId) {
    let own = |call: &&Call| call.reports().iter().any(|it| it.connection == connection);
    if agent.calls.open().find(own).is_none() {
        agent.unread_lines.insert(connection);
    }
    for call in agent.calls.open().filter(own) {
        let has_room = agent.refused.len() < MOST_REFUSED;
        agent.refused.extend(has_room.then(|| (call.number, call.session.clone())));
        if let Some(session) = agent.sessions.get_mut(&call.session) {
            (session.awaits_result, session.unsaved) = (has_room, true);
            if !has_room {
                session.lose_text();
            }
            session.flush(host, &agent.record.name, agent.layers.in_force());
        }
    }
}

pub fn on_result(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    (mut result, had_secret): (ToolResult, bool),
) -> Result<()> {
    let is_enforced = agent.is_enforced(host) && !result.was_read;
    let masked = (had_secret && is_enforced).then(|| result.content.clone());
    let (sent_id, channel) = (CallId::from(&*result.id), result.channel);
    let content = (channel == Channel::Gateway).then(|| digest(&result.content));
    let known = joining::answered_call(&agent.calls, name, &result);
    let earlier = content
        .filter(|_| known.is_none())
        .and_then(|it| joining::earlier_reply(&agent.calls, &result, it));
    let mut answer_again = |reply| {
        host.actions.push(Action::Answer(speaker.request, Ok(Answer::Result(reply, None))));
        Ok(())
    };
    let number = match (known.map(|call| (call.number, call.result())), result.tool.take()) {
        // A result passes the innermost channel first, and the others see what that one handed on.
        (Some((_, Some(first))), _) if first.channel != channel => {
            let (content, denied_effects, story) = (masked, None, None);
            let reply = ResultReply {
                withheld: false,
                masked: content.is_some(),
                content,
                denied_effects,
                story,
                notice: None,
                ..first.reply.clone()
            };
            return answer_again(reply);
        }
        (Some((_, Some(first))), _) if content.is_some() && first.content == content => {
            let first = first.reply.clone();
            return answer_again(ResultReply { content: first.content.or(masked), ..first });
        }
        (Some((_, Some(_))), None) => {
            let fault = "has had its result\n  fix: send one result for each call";
            let error = anyhow!("the call {:?} {fault}", result.id);
            return refuse(agent, host, (speaker, name), result, error);
        }
        (Some((number, _)), _) => number,
        (None, Some(tool)) => {
            let number = CallNumber(host.next_number());
            agent.calls.insert(Call {
                tree: speaker.peer.tree,
                ..Call::unjudged(number, name.clone(), tool)
            });
            number
        }
        (None, None) => {
            let fix = "fix: send the call first, or add `tool` and `arguments`";
            let error = anyhow!("this session has no call {:?}\n  {fix}", result.id);
            return refuse(agent, host, (speaker, name), result, error);
        }
    };
    if agent.calls.by_id(name, &sent_id).is_none() {
        agent.calls.add_id(number, sent_id, channel);
    }
    if agent
        .calls
        .get(number)
        .and_then(Call::question)
        .is_some_and(|it| it.report.channel == Channel::Hook)
    {
        questions::accept(agent, host, number);
    }
    if let Some(arguments) = closing::close(agent, host, number) {
        result.arguments = arguments;
    } else if let Some(kept) = agent.calls.evidence(number)
        && result.arguments.root().is_null()
    {
        result.arguments = (&kept.record.entry.arguments).into();
    }
    agent.refused.remove(&number);
    let awaits_result = agent.refused.values().any(|own| own == name);
    agent.sessions.peek_mut(name).into_iter().for_each(|it| it.awaits_result = awaits_result);

    let bytes = result.content.root().size() + result.arguments.root().size();
    let (is_learning, is_error) = (agent.is_learning(host.now), result.is_error);
    let call = agent.calls.get_mut(number).context("the call is gone")?;
    let id = call.ids.first().context("the call is gone")?.0.clone();
    let inspection = ResultInspection {
        // Without the call, what it sent is unknown, so no label of its tool may vouch for the result.
        sent: call.sent.take().unwrap_or_else(|| SentCall::new(&id, "")),
        tool: call.tool.clone(),
        keeps_arguments: call.evidence.is_none(),
        id,
        result,
        gates: Arc::clone(&host.settings.gates),
        signer: host.key().map(|key| (key.clone(), agent.record.name.clone())),
        now: host.now,
        is_learning,
        is_enforced,
    };
    let (own, is_long) = (name.clone(), work::is_long(agent, name, bytes));
    work::run(
        (agent, host),
        (speaker.request, name, is_long),
        move |session, baseline| inspection.run(session, baseline, &Budget::for_message(bytes)),
        move |agent, host, inspected| {
            let (mut reply, decision) = admit(agent, host, (number, &own), inspected);
            if let Some(earlier) = earlier.filter(|it| it.withheld == reply.withheld) {
                (reply.content, reply.denied_effects) = (earlier.content, earlier.denied_effects);
            }
            reply.masked = masked.is_some() && !reply.withheld;
            reply.content = reply.content.or(masked);
            // Only the gateway asks again, so only it needs the content kept.
            let kept = ResultReply {
                content: content.and_then(|_| reply.content.clone()),
                ..reply.clone()
            };
            let (time, turn) = (host.now, agent.turn(&own));
            let answered = CallResult { time, turn, channel, is_error, content, reply: kept };
            agent.calls.close(number, CallState::Answered(Box::new(answered)), time);
            saving::save_before_answer(agent, host, (speaker, &own));
            Ok(Answer::Result(reply, Some(decision)))
        },
    )
}

/// The sender may hand the result to its model all the same, so the session takes it in, as text that nothing vouches for.
fn refuse(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    ToolResult { id, content, .. }: ToolResult,
    error: anyhow::Error,
) -> Result<()> {
    let (own, bytes) = (name.clone(), content.root().size());
    let is_long = work::is_long(agent, name, bytes);
    work::run(
        (agent, host),
        (speaker.request, name, is_long),
        move |session, baseline| {
            let sent = SentCall::new(&(*id).into(), "");
            session.read(baseline, sent, &content, &Budget::for_message(bytes));
        },
        move |agent, host, ()| {
            saving::save_before_answer(agent, host, (speaker, &own));
            Err(error)
        },
    )
}

fn admit(
    agent: &mut Agent,
    host: &mut HostState,
    (number, name): (CallNumber, &SessionId),
    InspectedResult { mut reply, decision, fields, records }: InspectedResult,
) -> (ResultReply, (GateVerdict, GateAction)) {
    if let Some((tool, fields)) = fields.filter(|_| agent.is_learning(host.now)) {
        agent.layers.learned_mut().learn_fields(&tool, &fields);
        agent.unsaved.baseline = true;
    }
    agent.record.counters.results += 1;
    agent.record.counters.results_withheld += u64::from(reply.withheld);
    if let Some(records) = records {
        record(agent, host, (number, name), records, &mut reply);
    }
    (reply, decision)
}

/// Adds a result to the history and to its call's story, and tells the reply of that story.
fn record(
    agent: &mut Agent,
    host: &mut HostState,
    (number, name): (CallNumber, &SessionId),
    ResultRecords { id, entry, kept, shown, arguments }: ResultRecords,
    reply: &mut ResultReply,
) -> Option<()> {
    let (call, time, turn) = (agent.calls.get(number)?, host.now, agent.turn(name));
    let tool = &entry.tool;
    if call.evidence.is_none() {
        // The call was missed or is long closed, so its story shows what the result says of it.
        let mut entry = CallEntry::new(tool, arguments, &Judgement::allow(turn), false);
        entry.verdict = call.judged.as_ref().map_or(entry.verdict, |(_, reply)| reply.verdict);
        entry.incomplete = true;
        let record =
            CallRecord { number, time, turn, id: id.clone(), entry, learned_as: LearnedAs::None };
        agent.calls.add_evidence(number, Evidence::new(record, time));
    }
    let (owner, objected) = (StoryOwner::Call(number), kept.receipt.action.withholds());
    if objected {
        let (verdict, outcome) = (kept.receipt.verdict.as_str(), Outcome::of(reply.withheld));
        let summary = match kept.receipt.verdict {
            GateVerdict::Unscanned => {
                format!("the reflection gates could not look through all of the result of {tool}")
            }
            _ => format!(
                "the result of {tool} repeats its input, and the reflection gates say {verdict}"
            ),
        };
        let parts = [verdict, tool, &kept.receipt.provenance.content_sha256];
        let incident =
            Incident::new(&agent.record.name, outcome, &parts, &verdict.to_lowercase(), summary);
        stories::report(agent, host, owner, incident);
    }

    let record = Record::Result { time, turn, call: id.clone(), entry: entry.clone(), kept };
    let bytes = record.bytes();
    agent.unsaved.add_record(name, record, bytes);

    let evidence = agent.calls.evidence(number)?;
    let recent = agent.sessions.get_mut(name)?.keep_result(id, entry, shown);
    if evidence.draft.has_story() {
        evidence.draft.entries.push(recent.to_entry());
        evidence.draft.unsaved = true;
    }
    let refusals = std::mem::take(&mut evidence.refusals).join("; ");
    reply.story = evidence.draft.latest().map(Into::into);
    if !refusals.is_empty() {
        let (attendance, approvable) = (agent.attendance, evidence.approvable_in);
        reply.denied_effects =
            Some(attendance.denied_effects(&refusals, approvable, evidence.repeat_key.is_some()));
        let story = approvable.or(evidence.draft.latest());
        reply.notice = story.and_then(|it| attendance.notice(&refusals, it, approvable.is_some()));
    }
    stories::save(agent, host, owner);
    if objected {
        // The history holds the only copy of a withheld result.
        saving::save_history(agent, host);
    }
    Some(())
}
