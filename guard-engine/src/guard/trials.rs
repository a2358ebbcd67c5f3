//! Starts the trial that an operator gave a call, and keeps what it does pending.

use super::agent::Agent;
use super::calls::{Call, CallState, Report, ValueDigest};
use super::host::HostState;
use super::{leads, questions, saving};
use crate::Verdict;
use crate::approvable::Approvable;
use crate::effects::{Effect, Ruling};
use crate::ids::{CallNumber, SessionId};
use crate::judgement::{CallRule, Judgement};
use crate::trial::{LONGEST_WAIT, RunningTrial};

/// Of a call's arguments, in its pending entry.
const SHOWN_CHARACTERS: usize = 200;

/// Uses the call's trial up, if it has one that it can use now, and turns its denials into notes.
pub fn start(
    agent: &mut Agent,
    host: &mut HostState,
    (tool, digest, shown): (&str, ValueDigest, &serde_json::Value),
    report: Report,
    judgement: &mut Judgement,
) -> Option<RunningTrial> {
    let is_denied = |verdict| verdict == Verdict::Deny;
    // While a change is on its way to the disk, that the trial is used up could not be stored.
    if agent.record.trials.is_empty()
        || agent.unsaved.held_back
        || agent.calls.open_on(report.holder?).next().is_some()
        || judgement
            .deviations
            .iter()
            .any(|it| is_denied(it.verdict) && !questions::may_be_asked(it))
    {
        return None;
    }
    let (approvals, now) = (&agent.layers.approvals, host.now);
    let given = |id| {
        approvals
            .iter()
            .map(|it| &it.0)
            .find(|it| it.id == id && it.holds(now) && now < it.time + LONGEST_WAIT)
    };
    agent.record.trials.retain(|it| given(it.approval).is_some());
    let own = host.fingerprint(&agent.record.name, tool, digest);
    // A call may be in several stories, and still has one trial.
    let story =
        given(agent.record.trials.extract_if(.., |it| it.fingerprint == own).last()?.approval)?
            .story;
    saving::save_record(agent, host);

    let shown = String::from_iter(shown.to_string().chars().take(SHOWN_CHARACTERS));
    let mut trial = RunningTrial::new(story, tool, &own, &shown);
    for deviation in judgement.deviations.iter_mut().filter(|it| is_denied(it.verdict)) {
        deviation.verdict = Verdict::Note;
        trial
            .entry
            .deviations
            .extend((deviation.rule != CallRule::NewEffect).then(|| deviation.clone()));
    }
    judgement.verdict = judgement.verdict.min(Verdict::Note);
    if !trial.entry.deviations.is_empty() {
        agent.layers.learned_mut().pending_entry(&trial.entry);
        agent.unsaved.baseline = true;
    }
    Some(trial)
}

/// Says whether the effect is a new one of a trial, and now pending. One that no rule can hold, or that reaches a host
/// which an outsider named, makes a story instead, so that nobody accepts it with the rest.
pub fn take_effect(agent: &mut Agent, calls: &[CallNumber], effect: &Effect) -> bool {
    let [number] = *calls else { return false };
    let Some(trial) = agent.calls.evidence(number).and_then(|it| it.trial.as_mut()) else {
        return false;
    };
    trial.watch(effect);
    let is_new = effect.ruling == Ruling::NoPrecedent && !effect.blocked;
    if !is_new
        || Approvable::of_effect(None, effect).is_none()
        || leads::has_outsiders_host(agent, number, effect)
    {
        return false;
    }
    let has_profile = agent.layers.profile.is_some();
    agent.unsaved.baseline = true;
    let trial = agent.calls.evidence(number).and_then(|it| it.trial.as_ref());
    let entry = trial.and_then(|it| agent.layers.learned_mut().pending_entry(&it.entry));
    trial
        .zip(entry)
        .is_some_and(|(trial, entry)| trial.add(&mut entry.effects, effect, has_profile))
}

/// A hook is not told of a call that its user declined, so a trial also ends at the session's next prompt.
pub fn end(agent: &mut Agent, host: &mut HostState, session: &SessionId) {
    let running = agent
        .calls
        .open()
        .filter(|it| it.session == *session && it.open().is_some_and(|it| it.is_trial));
    for number in Vec::from_iter(running.map(|it| it.number)) {
        if let Some(Call { state: CallState::Open(open), .. }) = agent.calls.get_mut(number) {
            open.is_trial = false;
        }
        agent.contexts.update_grants(host, &agent.calls, agent.record.id);
    }
}
