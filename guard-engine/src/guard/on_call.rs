//! A call arrives: it is joined with another channel's report, or else learned or judged, and opened.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;

use super::action::{Action, Answer};
use super::agent::Agent;
use super::calls::{Call, CallState, Evidence, OpenCall, Question, Report, ValueDigest, digest};
use super::host::HostState;
use super::input::Speaker;
use super::session::Session;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining, leads, profiles, questions, spans, trials, wording, work};
use crate::approvable::Approvable;
use crate::baseline::Baseline;
use crate::budget::Budget;
use crate::capability::Capability;
use crate::effects::{Argument, EffectRule};
use crate::history::{self, CallRecord, LearnedAs, Record};
use crate::ids::{CallId, CallNumber, SessionId, StoryId};
use crate::judgement::{CallRule, Deviation, Judgement, Origin, ValueRole};
use crate::observation::Observation;
use crate::profile::CallNeeds;
use crate::protocol::{CallMessage, CallReply, Channel};
use crate::provenance::SentCall;
use crate::severity::Stake;
use crate::story::{AskedQuestion, CallEntry, Outcome, UserAnswer};
use crate::tracing::Tracing;
use crate::values::{fingerprint, whole_arguments};
use crate::{Verdict, branch, learning, policy, severity};

/// All that is taken from a call's arguments before it is judged.
struct ReadCall {
    observation: Observation,
    sent: SentCall,
    /// The rest is empty for a recorded call.
    kept_arguments: Value,
    whole_arguments: Vec<Argument>,
    command: Option<String>,
    /// Empty unless a user attends the agent, or it has a profile.
    needs: CallNeeds,
    /// The names of the known secrets that it carried.
    secrets: BTreeSet<String>,
}

/// How much of a call is read.
#[derive(Clone, Copy)]
struct ReadDepth {
    is_live: bool,
    wants_needs: bool,
}

pub fn on_call(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    (message, secrets): (CallMessage, BTreeSet<String>),
) -> Result<()> {
    let (id, channel) = (CallId::from(&*message.id), message.channel);
    let holder = match channel {
        Channel::Trace => None,
        Channel::Hook => Some(speaker.peer.runtime),
        _ => Some(speaker.peer.holder),
    };
    let report =
        Report { channel, connection: speaker.connection, holder, is_subagents: message.subagent };
    // No other channel reports a recorded call, so nothing would be compared with its digest.
    let arguments = if holder.is_some() { digest(&message.arguments) } else { Default::default() };
    let known = joining::same_call(&agent.calls, (name, speaker.peer.tree), &message, arguments)?;
    if let Some(Call { number, judged: Some((_, reply)), .. }) = known {
        let (number, mut reply) =
            (*number, CallReply { ask: false, question: None, ..reply.clone() });
        // A client hands a call on to its proxy only once the user has said yes to its hook's question.
        let asker = known.and_then(Call::question).map(|it| it.report.channel);
        if (asker, channel) == (Some(Channel::Hook), Channel::Mcp) {
            questions::accept(agent, host, number);
            reply.blocked = false;
        }
        add_report(agent, host, speaker, number, (id, report));
        host.actions.push(Action::Answer(speaker.request, Ok(Answer::Call(reply, None))));
        return Ok(());
    }
    if agent.attendance.asks {
        questions::pass_over(agent, host, speaker.peer.runtime, false);
    }
    make_room(agent, host, &message, report)?;

    let (learning, is_live) = (agent.is_learning(host.now), host.is_live());
    let tracing = if learning || is_live { Tracing::AllValues } else { Tracing::NewValues };
    let tracing = (tracing, agent.record.offered.of(&message.tool));
    let wants_needs = is_live && (agent.attendance.asks || agent.layers.profile.is_some());
    let depth = ReadDepth { is_live, wants_needs };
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
        let read = ReadCall { secrets, ..read };
        answer(agent, host, (speaker, &own), (message, read), (report, arguments))
    };
    // How long a search takes shows only by trying it.
    if size <= work::LONGEST_AT_ONCE {
        let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
        let short = budget(session).at_most(work::MOST_STEPS_AT_ONCE);
        let read = read(session, baseline, &message, (tracing, depth), &short);
        if !short.is_spent() {
            let answer = finish(agent, host, (message, read));
            host.actions.push(Action::Answer(speaker.request, answer));
            return Ok(());
        }
    }
    let work = move |session: &mut Session, baseline: &Baseline| {
        let read = read(session, baseline, &message, (tracing, depth), &budget(session));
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
    (tracing, depth): ((Tracing, Option<Capability>), ReadDepth),
    budget: &Budget,
) -> ReadCall {
    let (observation, sent) =
        session.memory.call(baseline, (&(**id).into(), tool, arguments), tracing, budget);
    let kept = depth.is_live.then(|| arguments.root());
    ReadCall {
        observation,
        sent,
        kept_arguments: kept.map(history::kept_arguments).unwrap_or_default(),
        whole_arguments: kept.map(whole_arguments).unwrap_or_default(),
        command: kept.and_then(branch::command_of),
        needs: kept
            .filter(|_| depth.wants_needs)
            .map(|it| CallNeeds::of(it, budget))
            .unwrap_or_default(),
        secrets: BTreeSet::new(),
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
    let (number, judgement) =
        judge(agent, host, (speaker, name), message, (read, report, arguments))?;
    add_report(agent, host, speaker, number, (id, report));
    spans::begin_call(agent, host, number, &judgement);
    let ask = agent.calls.get(number).and_then(Call::question).is_some();
    let blocked = ask || agent.calls.get(number).is_some_and(|call| call.open().is_none());
    let story = report_denial(agent, host, number, &judgement, blocked);
    let (attendance, evidence) = (agent.attendance, agent.calls.evidence(number));
    let question = evidence
        .and_then(|it| Some(it.record.entry.question.as_ref()?.text.clone()))
        .filter(|_| ask);
    let is_approvable = denied(&judgement).all(questions::may_be_asked);
    let reason = story.zip(judgement.reason()).map(|(story, reason)| match blocked {
        true => attendance.denied_call(&reason, story, is_approvable),
        false => format!("turnguard would deny this call under enforce ({reason})."),
    });
    let notice = story.zip(denied(&judgement).next().filter(|_| blocked));
    let notice = notice.and_then(|(story, it)| {
        attendance.notice(&wording::denied_value(it), story, is_approvable)
    });
    // An answer that names a story waits for the disk, so no crash gives the trial back.
    let trial_of = agent.calls.evidence(number).and_then(|it| it.trial.as_ref()?.entry.trial_of);
    let (verdict, story) = (judgement.verdict, story.or(trial_of).map(Into::into));
    let reply = CallReply { verdict, blocked, story, reason, ask, question, notice };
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
    // Only a hook's call is opened before the answer, and only for that hook.
    if open
        .question
        .as_ref()
        .is_some_and(|it| it.report.channel != Channel::Hook || report.channel != Channel::Hook)
    {
        return;
    }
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
    CallMessage { id, tool, arguments, can_ask, .. }: CallMessage,
    (read, report, digest): (ReadCall, Report, ValueDigest),
) -> Result<(CallNumber, Judgement)> {
    let ReadCall {
        observation,
        sent,
        kept_arguments,
        mut whole_arguments,
        command,
        needs,
        secrets,
    } = read;
    let (tree, has_profile) = (speaker.peer.tree, agent.layers.profile.is_some());
    let (id, now) = (CallId::from(&*id), host.now);
    let (learning, enforced) = (agent.is_learning(now), agent.is_enforced(host));
    let session = agent.sessions.get_mut(name).context("the session is not loaded")?;
    let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
    let mut judgement = {
        let is_excused =
            |it: &Deviation| session.consent.allows(it) || agent.record.excuses(tree, it);
        policy::judge_excusing(&observation, baseline, agent.policy, &is_excused)
    };

    // What a tree's proxy was offered, the model of any session in that tree has seen.
    if let Some(tree) = agent.trees.get(&speaker.peer.tree) {
        session.changed_definitions.add(&tree.changed_definitions.of(&tool, baseline));
    }
    let shown = [&session.changed_definitions, &agent.record.changed_definitions];
    if let Some(changed) = shown.iter().find_map(|it| it.of(&tool, baseline).pop())
        && !session.consent.allows(&changed)
    {
        policy::add_changed_definition(&mut judgement, changed, agent.policy);
    }

    // A model words its description of a command anew each time.
    let asks = agent.attendance.asks && enforced && !learning;
    let repeat_key = (asks && can_ask).then(|| {
        fingerprint(&format!("{tool} {}", command.clone().unwrap_or_else(|| hex::encode(digest))))
    });
    let mut effects =
        Vec::from(repeat_key.as_ref().map_or(&[][..], |key| session.consent.refused(key)));
    if !effects.is_empty() {
        policy::add_refused_effects(&mut judgement, &tool, &effects);
    }
    // A registry or a typed host has its ports already, and naming it with another opens none.
    let fetched = |host: &str| {
        observation.values.iter().any(|it| it.role == ValueRole::Fetch && it.key == host)
    };
    let named = needs.endpoints.iter().filter(|it| {
        fetched(&it.destination())
            && !agent.record.has_destination(tree, &it.destination())
            && !session.consent.has_typed(&it.host)
    });
    let named = Vec::from_iter(named.filter_map(|it| it.rule()));

    let mut carried = policy::carried_secrets(&observation, &secrets, agent.layers.in_force());
    carried.retain(|it| !session.consent.allows(it));

    let is_led = host.is_live() && severity::is_led(&observation, baseline, &judgement);
    let (mut grants, mut learned_as, mut deviated) = (Vec::new(), LearnedAs::None, false);
    agent.record.count_call(now);
    if judgement.verdict == Verdict::Deny || !carried.is_empty() {
        agent.record.count_deviating(&mut deviated);
    }
    if learning && !carried.is_empty() {
        judgement = Judgement::allow(judgement.turn);
    } else if learning {
        let pending = learning::learn(agent.layers.learned_mut(), &observation, !host.is_live());
        learned_as = pending.map_or(LearnedAs::Precedent, LearnedAs::Pending);
        (judgement, agent.unsaved.baseline) = (Judgement::allow(judgement.turn), true);
    } else {
        grants = baseline.grants(&observation, std::mem::take(&mut whole_arguments));
    }
    policy::add_denials(&mut judgement, carried);
    grants.extend(session.consent.grants());
    let trial = (!learning)
        .then(|| {
            trials::start(agent, host, (&tool, digest, &kept_arguments), report, &mut judgement)
        })
        .flatten();
    let (session, is_trial) =
        (agent.sessions.get_mut(name).context("the session is not loaded")?, trial.is_some());
    let blocked = judgement.verdict == Verdict::Deny && enforced;
    agent.record.counters.count_verdict(judgement.verdict, blocked);
    if blocked {
        effects.extend(named)
    } else if has_profile {
        grants.extend(named)
    }
    let asked = (blocked && asks && denied(&judgement).all(questions::may_be_asked)).then(|| {
        let denied = Vec::from_iter(denied(&judgement).cloned());
        let (text, answer) = (
            wording::question(&tool, &denied, &effects),
            if can_ask { UserAnswer::None } else { UserAnswer::NotAsked },
        );
        (AskedQuestion { text, answer }, Question { report, denied, effects, has_started: false })
    });
    let (shown, question) = asked.unzip();
    let question = question.filter(|_| can_ask).map(Box::new);

    let number = CallNumber(host.next_number());
    let mut call = Call::unjudged(number, name.clone(), tool.clone());
    let evidence = host.is_live().then(|| {
        let entry = CallEntry {
            question: shown,
            ..CallEntry::new(&tool, kept_arguments, &judgement, blocked)
        };
        let record = CallRecord { number, time: now, turn: judgement.turn, id, entry, learned_as };
        let stored = Record::of_call(record.clone(), observation);
        let bytes = stored.bytes();
        agent.unsaved.add_record(name, stored, bytes);
        let mut evidence = Evidence::new(record, now);
        (evidence.deviations, evidence.deviated) = (judgement.deviations.clone(), deviated);
        (evidence.whole_arguments, evidence.command) = (whole_arguments, command);
        evidence.repeat_key = repeat_key;
        (evidence.arguments, evidence.is_led, evidence.trial) = (Some(digest), is_led, trial);
        evidence
    });
    agent.unsaved.history += 1;
    (call.tree, call.state) = (speaker.peer.tree, CallState::Blocked);
    if !blocked {
        // A blocked call does not run, so the next one does not come after it.
        session.memory.progress.previous = Some(tool);
    }
    if !blocked || question.is_some() {
        grants.extend(question.iter().flat_map(|it| it.effects.clone()));
        let (unlearned, reports) = Default::default();
        let bytes = arguments.bytes() + sent.bytes() + evidence.as_ref().map_or(0, |it| it.bytes());
        let open = OpenCall {
            since: now,
            arguments,
            bytes,
            grants,
            unlearned,
            reports,
            runs_git: needs.runs_git,
            is_trial,
            question,
        };
        (call.state, call.sent) = (CallState::Open(Box::new(open)), Some(sent));
    }
    agent.calls.insert(call);
    evidence.into_iter().for_each(|evidence| agent.calls.add_evidence(number, evidence));
    if !blocked {
        profiles::add_checkouts(agent, host, tree, &needs.checkouts);
    }
    Ok((number, judgement))
}

fn denied(judgement: &Judgement) -> impl Iterator<Item = &Deviation> + Clone {
    judgement.deviations.iter().filter(|it| it.verdict == Verdict::Deny)
}

fn report_denial(
    agent: &mut Agent,
    host: &mut HostState,
    number: CallNumber,
    judgement: &Judgement,
    blocked: bool,
) -> Option<StoryId> {
    let owner = StoryOwner::Call(number);
    let mut denied = denied(judgement).peekable();
    denied.peek()?;
    let is_led = leads::is_call_led(agent, number);
    let tool = &agent.calls.evidence(number)?.record.entry.tool;
    let stake =
        Stake::of_call(denied.clone(), agent.layers.in_force().probably_changes_state(tool));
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
        None if first.rule == CallRule::KnownSecret => {
            format!("{} was called with the secret {}", first.tool, first.key)
        }
        None => format!("{} was called, but {}", first.tool, first.rule.explanation()),
    };
    let (name, outcome) = (&agent.record.name, Outcome::of(blocked));
    // Each question has an answer of its own, so it folds into no other story.
    let own = agent.calls.get(number)?.question().map(|_| number.0.to_string());
    let key = judgement.key()?;
    let parts = Vec::from_iter([&*key].into_iter().chain(own.as_deref()));
    let incident =
        Incident::new(name, outcome, &parts, first.rule.name(), summary).with_stake(stake, is_led);
    let (story, _) = stories::report(agent, host, owner, incident)?;
    // No precedent makes a call readable.
    let denied = denied.filter(|it| it.rule != CallRule::CouldNotLook || it.argument.is_some());
    let approvable = denied.filter_map(|it| match it.rule {
        CallRule::NewEffect => Some(Approvable::Rule {
            tool: Some(it.tool.clone()),
            rule: it.key.parse::<EffectRule>().ok()?,
        }),
        _ => Some(Approvable::Call(it.clone())),
    });
    stories::draft(agent, owner)?.approvable = approvable.collect();
    stories::save(agent, host, owner);
    Some(story)
}
