//! A denial that is put to the user, and what the answer does.
//!
//! On the socket and through the proxy, the call is in no holder's context until a yes arrives. A hook never hears the
//! answer: the client just runs the tool, or does not. So there the call has its grants from the start, its result
//! counts as the yes, and whatever else the client does first takes the grants back.

use anyhow::{Context, Result};

use super::action::Answer;
use super::agent::Agent;
use super::calls::{Call, CallState, Question};
use super::closing;
use super::host::HostState;
use super::input::Speaker;
use super::stories::{self, StoryOwner};
use crate::ids::{CallNumber, HolderId, SessionId};
use crate::judgement::{CallRule, Deviation};
use crate::protocol::{AnswerReply, Channel};
use crate::story::UserAnswer;

/// No yes makes a call readable, or opens a credential.
pub fn may_be_asked(deviation: &Deviation) -> bool {
    !deviation.names_credential()
        && (deviation.rule != CallRule::CouldNotLook || deviation.argument.is_some())
}

pub fn on_answer(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    (id, allow): (&str, bool),
) -> Result<Answer> {
    let is_askers = |it: &Question| {
        it.report.connection == speaker.connection && it.report.channel != Channel::Hook
    };
    let call =
        agent.calls.by_id(name, &id.into()).filter(|call| call.question().is_some_and(is_askers));
    let number = call.map(|it| it.number).with_context(|| {
        format!("the call {id:?} awaits no answer on this connection\n  fix: answer each question once, where it was asked")
    })?;
    if !allow {
        record(agent, number, UserAnswer::No);
        closing::cancel(agent, host, |call| call.number == number);
        agent.calls.close(number, CallState::Blocked, host.now);
    } else if let Some(holder) = accept(agent, host, number) {
        let opening = Some((speaker.request, number));
        agent.contexts.update_holder(host, &agent.calls, (agent.record.id, holder), opening);
    }
    Ok(Answer::Answered(AnswerReply { blocked: !allow }))
}

/// Makes what a question named the user's own for the session. Returns the holder that the call is now open on.
pub fn accept(agent: &mut Agent, host: &mut HostState, number: CallNumber) -> Option<HolderId> {
    let Call { state: CallState::Open(open), session, judged, tool, .. } =
        agent.calls.get_mut(number)?
    else {
        return None;
    };
    let Question { report, denied, effects, .. } = *open.question.take()?;
    if report.channel != Channel::Hook {
        open.reports.push(report);
    }
    open.grants.retain(|it| !effects.contains(it));
    open.grants.extend(effects.iter().cloned());
    judged.iter_mut().for_each(|(_, reply)| reply.blocked = false);
    if let Some(session) = agent.sessions.peek_mut(session) {
        session.consent.allow(&denied, &effects);
        (session.memory.progress.previous, session.unsaved) = (Some(tool.clone()), true);
    }
    record(agent, number, UserAnswer::Yes);
    stories::save(agent, host, StoryOwner::Call(number));
    report.holder
}

fn record(agent: &mut Agent, number: CallNumber, answer: UserAnswer) {
    let Some(evidence) = agent.calls.evidence(number) else { return };
    let entry = &mut evidence.record.entry;
    entry.question.iter_mut().for_each(|question| question.answer = answer);
    (entry.blocked, evidence.draft.unsaved) = (answer != UserAnswer::Yes, true);
}

/// The runtime has gone on to another call or, if `has_prompted`, to the user's next prompt.
pub fn pass_over(agent: &mut Agent, host: &mut HostState, runtime: HolderId, has_prompted: bool) {
    let waits = |call: &Call| {
        call.question().is_some_and(|it| {
            it.report.holder == Some(runtime)
                && it.report.channel == Channel::Hook
                && !it.has_started
        })
    };
    if has_prompted {
        return closing::cancel(agent, host, waits);
    }
    for number in Vec::from_iter(agent.calls.open().filter(|it| waits(it)).map(|it| it.number)) {
        if let Some(Call { state: CallState::Open(open), .. }) = agent.calls.get_mut(number) {
            (open.grants, open.runs_git) = (Vec::new(), false);
        }
        agent.contexts.update_grants(host, &agent.calls, agent.record.id);
    }
}
