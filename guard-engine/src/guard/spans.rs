//! Follows the calls of each session, and hands out a span for each call, turn and stretch of work that has ended.

use jiff::{SignedDuration, Timestamp};

use super::action::Action;
use super::agent::Agent;
use super::calls::{Call, CallState};
use super::host::HostState;
use super::open_spans::{OpenTurn, SpanTimes, Stretch};
use crate::ids::CallNumber;
use crate::judgement::Judgement;
use crate::redact;
use crate::spans::{CallSpan, SessionSpan, SpanSubject};

/// No channel tells of a session's end, so its span ends after this long with no call.
const PAUSE: SignedDuration = SignedDuration::from_secs(10);

pub fn begin_call(
    agent: &mut Agent,
    host: &mut HostState,
    number: CallNumber,
    judgement: &Judgement,
) {
    let Some(call) = agent.calls.get(number).filter(|_| host.settings.exports_spans) else {
        return;
    };
    let times = |id| SpanTimes { id, start: host.now, end: host.now };
    let [session, turn, own] = [host.last_number + 1, host.last_number + 2, number.0].map(times);
    host.last_number += 2;
    let new = || Stretch { times: session, tree: call.tree, turns: Vec::new() };
    let turns = &mut agent.spans.0.entry(call.session.clone()).or_insert_with(new).turns;
    if turns.last().is_none_or(|it| it.number != judgement.turn) {
        turns.push(OpenTurn { times: turn, number: judgement.turn, calls: Vec::new() });
    }
    let span = CallSpan {
        tool: redact::name(&call.tool).into_owned(),
        id: call.ids.first().map(|it| it.0.to_string()).unwrap_or_default(),
        verdict: judgement.verdict,
        rule: judgement.rule().map(|it| it.name().to_owned()),
        story: None,
        failure: None,
    };
    turns.last_mut().into_iter().for_each(|it| it.calls.push((own, span.clone())));
}

/// With `at_once`, no stretch waits for its pause.
pub fn export(agent: &mut Agent, host: &mut HostState, at_once: bool) {
    let (mut ended, now) = (Vec::new(), host.now);
    agent.spans.0.retain(|session, stretch| {
        let pod = host.pods.get(&stretch.tree);
        let mut add = |SpanTimes { id, start, end }, parent, subject| {
            let (agent, session, pod) = (agent.record.name.clone(), session.clone(), pod.cloned());
            ended.push(SessionSpan { agent, session, pod, id, parent, start, end, subject });
        };
        for OpenTurn { times: turn, calls, .. } in &mut stretch.turns {
            calls.retain(|(times, span)| {
                let call = agent.calls.get(CallNumber(times.id));
                let Some((end, failure)) = ending(call, times.start, now) else { return true };
                let story = call.and_then(|it| it.evidence.as_ref()?.draft.latest());
                turn.end = turn.end.max(end);
                add(
                    SpanTimes { end, ..*times },
                    Some(turn.id),
                    SpanSubject::Call(CallSpan { story, failure, ..span.clone() }),
                );
                false
            });
            stretch.times.end = stretch.times.end.max(turn.end);
        }
        let is_over = stretch.turns.iter().all(|it| it.calls.is_empty())
            && (at_once || now.duration_since(stretch.times.end).abs() >= PAUSE);
        // The latest turn may get further calls.
        let finished = stretch.turns.len().saturating_sub(usize::from(!is_over));
        for turn in stretch.turns.extract_if(..finished, |it| it.calls.is_empty()) {
            add(turn.times, Some(stretch.times.id), SpanSubject::Turn(turn.number));
        }
        if is_over {
            add(stretch.times, None, SpanSubject::Session);
        }
        !is_over
    });
    host.actions.extend((!ended.is_empty()).then_some(Action::ExportSpans(ended)));
}

/// When and how a call has ended, if it has.
fn ending(
    call: Option<&Call>,
    start: Timestamp,
    now: Timestamp,
) -> Option<(Timestamp, Option<&'static str>)> {
    match call.map(|it| &it.state) {
        Some(CallState::Open(_)) => None,
        Some(CallState::Blocked) => Some((start, Some("blocked"))),
        Some(CallState::Answered(result)) if result.reply.withheld => {
            Some((result.time, Some("withheld")))
        }
        Some(CallState::Answered(result)) => {
            Some((result.time, result.is_error.then_some("tool_error")))
        }
        Some(CallState::Unanswered) | None => Some((now, Some("no_result"))),
    }
}
