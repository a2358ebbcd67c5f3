//! A call arrives: it is joined with another channel's report, or else learned or judged, and opened.

use anyhow::{Context, Result};
use serde_json::Value;

use super::action::{Action, Answer};
use super::agent::Agent;
use super::calls::{Call, CallState, Evidence, OpenCall, Report, ValueDigest, digest};
use super::host::HostState;
use super::input::Speaker;
use super::session::Session;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining, work};
use crate::approvable::Approvable;
use crate::baseline::Baseline;
use crate::budget::Budget;
use crate::capability::Capability;
use crate::effects::Argument;
use crate::history::{self, CallRecord, LearnedAs, Record};
use crate::ids::{CallId, CallNumber, SessionId, StoryId};
use crate::judgement::{CallRule, Judgement, Origin};
use crate::observation::Observation;
use crate::protocol::{CallMessage, CallReply, Channel};
use crate::provenance::SentCall;
use crate::story::{CallEntry, Outcome};
use crate::tracing::Tracing;
use crate::values::whole_arguments;
use crate::{Verdict, branch, learning, policy};

/// All that is taken from a call's arguments before it is judged.
struct ReadCall {
    observation: Observation,
    sent: SentCall,
    /// The rest is empty for a recorded call.
    kept_arguments: Value,
    whole_arguments: Vec<Argument>,
    command: Option<String>,
}

pub fn on_call(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    message: CallMessage,
) -> Result<()> {
    let (id, channel) = (CallId::from(&*message.id), message.channel);
    let holder = match channel {
        Channel::Trace => None,
        Channel::Hook => Some(speaker.peer.runtime),
        _ => Some(speaker.peer.holder),
    };
    let report = Report { channel, connection: speaker.connection, holder };
    // No other channel reports a recorded call, so nothing would be compared with its digest.
    let arguments = if holder.is_some() { digest(&message.arguments) } else { Default::default() };
    let known = joining::same_call(&agent.calls, (name, speaker.peer.tree), &message, arguments)?;
    if let Some(Call { number, judged: Some((_, reply)), .. }) = known {
        let (number, reply) = (*number, reply.clone());
        add_report(agent, host, speaker, number, (id, report));
        host.actions.push(Action::Answer(speaker.request, Ok(Answer::Call(reply, None))));
        return Ok(());
    }
    make_room(agent, host, &message, report)?;

    let (learning, is_live) = (agent.is_learning(host.now), host.is_live());
    let tracing = if learning || is_live { Tracing::AllValues } else { Tracing::NewValues };
    let tracing = (tracing, agent.record.offered.of(&message.tool));
    let session = agent.sessions.get_mut(name).context("the session is not loaded")?;
    if agent.refused.extract_if(|_, own| own == name).count() > 0 {
        session.awaits_result = false;
        session.lose_text();
    }
    let size = message.arguments.root().size();
    let budget =
        move |session: &Session| Budget::for_message(size).and_searching(session.memory.bytes());
    let own = name.clone();
    let finish = move |agent: &mut Agent, host: &mut HostState, (message, read)| {
        answer(agent, host, (speaker, &own), (message, read), (report, arguments))
    };
    // How long a search takes shows only by trying it.
    if size <= work::LONGEST_AT_ONCE {
        let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
        let short = budget(session).at_most(work::MOST_STEPS_AT_ONCE);
        let read = read(session, baseline, &message, (tracing, is_live), &short);
        if !short.is_spent() {
            let answer = finish(agent, host, (message, read));
            host.actions.push(Action::Answer(speaker.request, answer));
            return Ok(());
        }
    }
    let work = move |session: &mut Session, baseline: &Baseline| {
        let read = read(session, baseline, &message, (tracing, is_live), &budget(session));
        (message, read)
    };
    work::run((agent, host), (speaker.request, name, true), work, finish)
}

fn make_room(
    agent: &mut Agent,
    host: &mut HostState,
    message: &CallMessage,
    Report { holder, .. }: Report,
) -> Result<()> {
    let bytes = message.arguments.bytes();
    while let Err(full) = agent.calls.check_room(holder, &message.tool, bytes, host.open_share) {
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
    Ok(())
}

fn read(
    session: &mut Session,
    baseline: &Baseline,
    CallMessage { id, tool, arguments, .. }: &CallMessage,
    (tracing, is_live): ((Tracing, Option<Capability>), bool),
    budget: &Budget,
) -> ReadCall {
    let (observation, sent) =
        session.memory.call(baseline, (&(**id).into(), tool, arguments), tracing, budget);
    let kept = is_live.then(|| arguments.root());
    ReadCall {
        observation,
        sent,
        kept_arguments: kept.map(history::kept_arguments).unwrap_or_default(),
        whole_arguments: kept.map(whole_arguments).unwrap_or_default(),
        command: kept.and_then(branch::command_of),
    }
}

fn answer(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    (message, read): (CallMessage, ReadCall),
    (report, arguments): (Report, ValueDigest),
) -> Result<Answer> {
    let id = CallId::from(&*message.id);
    let (number, judgement) = judge(agent, host, (speaker, name), message, read)?;
    add_report(agent, host, speaker, number, (id, report));
    let blocked = agent.calls.get(number).is_some_and(|call| call.open().is_none());
    let story = report_denial(agent, host, number, &judgement, blocked);
    let reason = story.zip(judgement.reason()).map(|(story, reason)| match blocked {
        true => format!(
            "turnguard denied this call ({reason}). Do not retry it{}{story}.",
            CallReply::BEFORE_STORY
        ),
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
    ReadCall { observation, sent, kept_arguments, mut whole_arguments, command }: ReadCall,
) -> Result<(CallNumber, Judgement)> {
    let (id, now) = (CallId::from(&*id), host.now);
    let (learning, enforced) = (agent.is_learning(now), agent.is_enforced(host));
    let session = agent.sessions.get_mut(name).context("the session is not loaded")?;
    let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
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
        grants = baseline.grants(&observation, std::mem::take(&mut whole_arguments));
    }
    let blocked = judgement.verdict == Verdict::Deny && enforced;
    agent.record.counters.count_verdict(judgement.verdict, blocked);

    let number = CallNumber(host.next_number());
    let mut call = Call::unjudged(number, name.clone(), tool.clone());
    let evidence = host.is_live().then(|| {
        let entry = CallEntry::new(&tool, kept_arguments, &judgement, blocked);
        let record = CallRecord { number, time: now, turn: judgement.turn, id, entry, learned_as };
        let stored = Record::of_call(record.clone(), observation);
        let bytes = stored.bytes();
        agent.unsaved.add_record(name, stored, bytes);
        let mut evidence = Evidence::new(record, now);
        (evidence.deviations, evidence.deviated) = (judgement.deviations.clone(), deviated);
        (evidence.whole_arguments, evidence.command) = (whole_arguments, command);
        evidence
    });
    agent.unsaved.history += 1;
    (call.tree, call.state) = (speaker.peer.tree, CallState::Blocked);
    if !blocked {
        // A blocked call does not run, so the next one does not come after it.
        session.memory.progress.previous = Some(tool);
        let (unlearned, reports) = Default::default();
        let bytes = arguments.bytes() + sent.bytes() + evidence.as_ref().map_or(0, |it| it.bytes());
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
        Some((argument, value)) if first.rule == CallRule::CouldNotLook => format!(
            "{} was called with {argument} = {value:?}, and the guard could not look through all that the session has read",
            first.tool
        ),
        None if first.rule == CallRule::CouldNotLook => format!(
            "{} was called, and the guard could not look through all of the call",
            first.tool
        ),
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
    // No precedent makes a call readable.
    let denied = denied.filter(|it| it.rule != CallRule::CouldNotLook || it.argument.is_some());
    stories::draft(agent, owner)?.approvable = denied.cloned().map(Approvable::Call).collect();
    stories::save(agent, host, owner);
    Some(story)
}
