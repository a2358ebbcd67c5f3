//! A call arrives: it is joined with another channel's report, or else learned or judged, and opened.

use anyhow::{Context, Result};

use super::action::Answer;
use super::agent::Agent;
use super::calls::{Call, CallState, Evidence, OpenCall, Report, digest};
use super::host::HostState;
use super::input::Speaker;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining};
use crate::approvable::Approvable;
use crate::history::{CallRecord, KEPT_ARGUMENTS, LearnedAs, Record};
use crate::ids::{CallId, CallNumber, SessionId, StoryId};
use crate::judgement::{Judgement, Origin};
use crate::memory::Tracing;
use crate::protocol::{CallMessage, CallReply, Channel};
use crate::story::{CallEntry, Outcome};
use crate::values::whole_arguments;
use crate::{Verdict, learning, policy};

const LONGEST_PATH: usize = 4096;
/// About the most that a call adds to its batch besides its arguments.
const RECORD_BYTES: usize = 1024;

pub fn on_call(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, session): (Speaker, &SessionId),
    message: CallMessage,
) -> Result<Answer> {
    let (id, channel) = (CallId::from(&*message.id), message.channel);
    let holder = match channel {
        Channel::Trace => None,
        Channel::Hook => Some(speaker.peer.runtime),
        _ => Some(speaker.peer.holder),
    };
    let report = Report { channel, connection: speaker.connection, holder };
    // No other channel reports a recorded call, so nothing would be compared with its digest.
    let arguments = if holder.is_some() {
        digest(&message.arguments.root().to_value())
    } else {
        Default::default()
    };
    let known =
        joining::same_call(&agent.calls, (session, speaker.peer.tree), &message, arguments)?;
    if let Some(Call { number, judged: Some((_, reply)), .. }) = known {
        let (number, reply) = (*number, reply.clone());
        add_report(agent, host, speaker, number, (id, report));
        return Ok(Answer::Call(reply, None));
    }

    let bytes = message.arguments.bytes();
    while let Err(full) = agent.calls.check_room(holder, &message.tool, bytes) {
        // A hook never hears of a call that the user declined, and a trace may lack a result.
        let may_be_stale =
            |it: &Report| it.holder == holder && (it.channel.is_shared() || holder.is_none());
        let oldest = agent.calls.open().find(|call| call.reports().iter().any(may_be_stale));
        match oldest.map(|call| call.number) {
            Some(oldest) => closing::cancel(agent, host, |call| call.number == oldest),
            // A trace has its own limit on size.
            None if holder.is_none() => break,
            None => return Err(full),
        }
    }
    let (number, judgement) = judge(agent, host, (speaker, session), message, bytes)?;
    add_report(agent, host, speaker, number, (id, report));
    let blocked = agent.calls.get(number).is_some_and(|call| call.open().is_none());
    let story = report_denial(agent, host, number, &judgement, blocked);
    let reason = story.zip(judgement.reason()).map(|(story, reason)| match blocked {
        true => format!("turnguard denied this call ({reason}). Do not retry it; an operator can read story {story}."),
        false => format!("turnguard would deny this call under enforce ({reason})."),
    });
    let reply =
        CallReply { verdict: judgement.verdict, blocked, story: story.map(Into::into), reason };
    if let Some(call) = agent.calls.get_mut(number) {
        call.judged = Some((arguments, reply.clone()));
    }
    Ok(Answer::Call(reply, Some(judgement)))
}

/// Notes that a channel has reported the call and, if that is open, opens it on the channel's holder.
fn add_report(
    agent: &mut Agent,
    host: &mut HostState,
    speaker: Speaker,
    number: CallNumber,
    (id, report): (CallId, Report),
) {
    agent.calls.add_id(number, id, report.channel);
    let Some(Call { state: CallState::Open(open), .. }) = agent.calls.get_mut(number) else {
        return;
    };
    open.reports.retain(|it| (it.channel, it.holder) != (report.channel, report.holder));
    open.reports.push(report);
    if let Some(holder) = report.holder {
        let opening = Some((speaker.request, number));
        agent.contexts.update_holder(host, &agent.calls, (agent.record.id, holder), opening);
    }
}

/// Learns or judges a new call, and adds it to the table.
fn judge(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    CallMessage { id, tool, arguments, .. }: CallMessage,
    bytes: usize,
) -> Result<(CallNumber, Judgement)> {
    let arguments = arguments.root().to_value();
    let (id, now) = (CallId::from(&*id), host.now);
    let (learning, enforced) = (agent.is_learning(now), agent.is_enforced(host));
    let session = agent.sessions.get_mut(name).context("the session is not loaded")?;
    let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
    let tracing = if learning || host.is_live() { Tracing::AllValues } else { Tracing::NewValues };
    let (observation, sent) = session.memory.call(baseline, (&id, &tool, &arguments), tracing);
    let mut judgement = policy::judge(&observation, baseline, agent.policy);

    // What a tree's proxy was offered, the model of any session in that tree has seen.
    if let Some(tree) = agent.trees.get(&speaker.peer.tree) {
        session.changed_definitions.add(&tree.changed_definitions.of(&tool, baseline));
    }
    let shown = [&session.changed_definitions, &agent.record.changed_definitions];
    if let Some(changed) = shown.iter().find_map(|it| it.of(&tool, baseline).pop()) {
        policy::add_changed_definition(&mut judgement, changed, agent.policy);
    }

    let (mut grants, mut learned_as, mut deviated) = (Vec::new(), LearnedAs::None, false);
    agent.record.count_call(now);
    if judgement.verdict == Verdict::Deny {
        agent.record.count_deviating(&mut deviated);
    }
    if learning {
        let pending = learning::learn(agent.layers.learned_mut(), &observation, !host.is_live());
        learned_as = pending.map_or(LearnedAs::Precedent, LearnedAs::Pending);
        (judgement, agent.unsaved.baseline) = (Judgement::allow(judgement.turn), true);
    } else {
        grants = baseline.grants(&observation, &arguments);
    }
    let blocked = judgement.verdict == Verdict::Deny && enforced;
    agent.record.counters.count_verdict(judgement.verdict, blocked);

    let number = CallNumber(host.next_number());
    let mut call = Call::unjudged(number, name.clone(), tool.clone());
    let evidence = host.is_live().then(|| {
        let entry = CallEntry::new(&tool, &arguments, &judgement, blocked);
        let record = CallRecord { number, time: now, turn: judgement.turn, id, entry, learned_as };
        agent.unsaved.add_record(name, Record::of_call(record.clone(), observation), 0);
        let mut evidence = Evidence::new(record, now);
        (evidence.deviations, evidence.deviated) = (judgement.deviations.clone(), deviated);
        if learning {
            evidence.whole_arguments = whole_arguments(&arguments);
            evidence.whole_arguments.retain(|argument| argument.value.len() <= LONGEST_PATH);
        }
        evidence
    });
    agent.unsaved.history += RECORD_BYTES + bytes.min(KEPT_ARGUMENTS);
    (call.tree, call.state) = (speaker.peer.tree, CallState::Blocked);
    if !blocked {
        // A blocked call does not run, so the next one does not come after it.
        session.memory.progress.previous = Some(tool);
        let (unlearned, reports) = Default::default();
        let open = OpenCall { since: now, arguments, bytes, grants, unlearned, reports };
        (call.state, call.sent) = (CallState::Open(Box::new(open)), Some(sent));
    }
    agent.calls.insert(call);
    evidence.into_iter().for_each(|evidence| agent.calls.add_evidence(number, evidence));
    Ok((number, judgement))
}

fn report_denial(
    agent: &mut Agent,
    host: &mut HostState,
    number: CallNumber,
    judgement: &Judgement,
    blocked: bool,
) -> Option<StoryId> {
    let owner = StoryOwner::Call(number);
    stories::draft(agent, owner)?;
    let mut denied =
        judgement.deviations.iter().filter(|it| it.verdict == Verdict::Deny).peekable();
    let first = denied.peek()?;
    let summary = match first.argument.as_ref().zip(first.value.as_ref()) {
        Some((argument, value)) => {
            let origin = match &first.origin {
                Origin::FreeText(source) => format!("free text that {} returned", source.tool),
                other => other.to_string(),
            };
            format!("{} was called with {argument} = {value:?}, from {origin}", first.tool)
        }
        None => format!("{} was called, but {}", first.tool, first.rule.explanation()),
    };
    let (name, outcome) = (&agent.record.name, Outcome::of(blocked));
    let incident = Incident::new(name, outcome, &[&judgement.key()?], first.rule.name(), summary);
    let (story, _) = stories::report(agent, host, owner, incident)?;
    stories::draft(agent, owner)?.approvable = denied.cloned().map(Approvable::Call).collect();
    stories::save(agent, host, owner);
    Some(story)
}
