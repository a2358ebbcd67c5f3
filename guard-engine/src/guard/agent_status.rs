//! What `status` says of one agent.

use jiff::{SignedDuration, Timestamp};

use super::agent::Agent;
use crate::readiness;
use crate::settings::Settings;
use crate::status::{AgentStatus, Phase, ReadinessSummary};
use crate::stored::BaselineLoss;

/// An agent whose runtime acts for this long with no word from a channel may be making calls that nobody judges.
const SILENCE: SignedDuration = SignedDuration::from_mins(10);

pub fn of(agent: &Agent, settings: &Settings, now: Timestamp) -> AgentStatus {
    let (record, counters) = (&agent.record, agent.record.counters);
    let readiness = readiness::assess(&record.periods);
    AgentStatus {
        name: record.name.clone(),
        phase: if agent.is_learning(now) { Phase::Learning } else { Phase::Sealed },
        policy: format!("{:?}", agent.policy).to_lowercase(),
        profile: agent.layers.profile,
        sealed_at: record.sealed_at,
        exemption: record.exemption.clone().filter(|exemption| exemption.until > now),
        counters,
        lost_events: agent.lost_events,
        open_calls: agent.calls.open().count(),
        channels: record.channels.clone(),
        attributed: (counters.effects > 0)
            .then(|| counters.effects_in_calls as f64 / counters.effects as f64),
        history: record.history.clone(),
        readiness: ReadinessSummary {
            settled: readiness.settled,
            rate: (!readiness.windows.is_empty()).then_some(readiness.rate),
            summary: readiness.to_string(),
        },
        warnings: warnings(agent, settings, now),
    }
}

fn warnings(agent: &Agent, settings: &Settings, now: Timestamp) -> Vec<String> {
    let (record, mut warnings) = (&agent.record, Vec::new());
    let name = &record.name;
    warnings.extend(record.loss.map(|loss| match loss {
        BaselineLoss::Whole => format!(
            "the database has lost its baseline, so it stays sealed with no precedent\n  fix: run `turnguard baseline import FILE`, or let it learn again with `turnguard baseline reset {name}`"
        ),
        BaselineLoss::Outdated => format!(
            "the database has lost its latest changes, so it stays sealed with an earlier baseline\n  fix: run `turnguard baseline import FILE`, or check `turnguard baseline show {name}` and keep that with `turnguard baseline seal {name}`"
        ),
    }));
    if agent.layers.learned().has_idle_labels() {
        warnings.push(format!(
            "its field labels without a leading dot do nothing\n  fix: import its file again, or the output of `turnguard baseline export {name}`"
        ));
    }
    if let Some(error) = &agent.policy_error {
        warnings.push(format!("its policy is not in the kernel: {error}"));
    }
    let heard = record.channels.iter().map(|channel| channel.last_seen).max();
    if let Some(active) = agent.last_uncalled_effect
        && now.duration_since(active) < SILENCE
        && heard.is_none_or(|heard| active.duration_since(heard) > SILENCE)
    {
        warnings
            .push("it is active but its channels are silent, so its calls may go unjudged".into());
    }
    let config = settings.agents.get(record.name.as_str());
    if let Some(cgroup) = config.and_then(|config| config.enrolled_cgroup())
        && record.counters.effects + record.counters.calls() == 0
    {
        warnings.push(format!(
            "nothing has been seen of {cgroup}: if it runs, check its name in the configuration"
        ));
    }
    warnings.extend(agent.unjudged.warnings(now));
    if let lost @ 1.. = agent.lost_events {
        warnings.push(format!("{lost} of its events were lost"));
    }
    if let Some(until) = agent.in_doubt_until.filter(|&until| until > now) {
        warnings.push(format!(
            "the store has lost part of its sessions, so until {until:.0} each that starts or resumes lacks text that verdicts depend on"
        ));
    } else if let lost @ 1.. = agent.sessions.iter().filter(|(_, it)| it.incomplete).count() {
        warnings.push(format!(
            "{lost} of its sessions resumed with part of their memory lost, and each lacks text that verdicts depend on"
        ));
    }
    if let pending @ 1.. = agent.layers.learned().pending().count() {
        warnings
            .push(format!("{pending} pending: see `turnguard baseline pending {}`", record.name));
    }
    warnings
}
