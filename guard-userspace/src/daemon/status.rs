//! What the daemon says about itself and its agents.

use guard_engine::readiness;
use jiff::{SignedDuration, Timestamp};

use super::agent::Agent;
use super::core::Core;
use super::host::Host;
use crate::admin::{AgentStatus, EffectCoverage, Mode, Phase, ReadinessSummary, Status, Storage};
use crate::kernel::Coverage;

/// An agent whose runtime acts for this long with no word from a channel may be making calls that nobody judges.
const SILENCE: SignedDuration = SignedDuration::from_mins(10);

impl Core {
    pub fn status(&self) -> Status {
        let (host, now) = (&self.host, Timestamp::now());
        let mut agents: Vec<_> =
            self.agents.values().map(|agent| agent.status(host, now)).collect();
        agents.sort_by(|one, other| one.name.cmp(&other.name));
        let storage = Storage { bytes: host.reader.bytes().unwrap_or(0), ..host.writer.storage() };
        let mut warnings = Vec::from_iter(self.config_error.clone());
        warnings.extend(storage.error.iter().map(|error| {
            format!("stories, history and what is learned are not being stored: {error}. Decisions go on")
        }));
        warnings.extend(host.config.warnings());
        warnings.extend(host.shelf.exporters.warnings());
        warnings.extend(host.guard.warnings(now));
        Status {
            mode: if host.enforcing() { Mode::Enforce } else { Mode::Audit },
            release: env!("CARGO_PKG_VERSION").to_owned(),
            started: self.started,
            coverage: match host.tracker.coverage() {
                Coverage::Full => EffectCoverage::Full,
                Coverage::RecordOnly { cause, fix } => EffectCoverage::RecordOnly { cause, fix },
                Coverage::CallsOnly { cause } => EffectCoverage::Unseen { cause },
            },
            storage,
            gaps: self.gaps.clone(),
            lost_events: agents.iter().map(|agent| agent.lost_events).sum::<u64>()
                + host.tracker.lost(0),
            warnings,
            agents,
        }
    }
}

impl Agent {
    fn status(&self, host: &Host, now: Timestamp) -> AgentStatus {
        let (row, lost_events) = (&self.row, host.tracker.lost(self.row.id));
        let readiness = readiness::assess(&row.periods);
        let mut warnings = Vec::new();
        warnings.extend(
            self.policy_error
                .iter()
                .map(|error| format!("its policy is not in the kernel: {error}")),
        );
        if self.is_silent(now) {
            warnings.push(
                "it is active but its channels are silent, so its calls may go unjudged".to_owned(),
            );
        }
        let settings = host.config.agents.get(row.name.as_str());
        if let Some(cgroup) = settings.and_then(|settings| settings.enrolled_cgroup())
            && row.counters.effects + row.counters.calls() == 0
        {
            warnings.push(format!(
                "nothing has been seen of {cgroup}: if it runs, check its name in the configuration"
            ));
        }
        if lost_events > 0 {
            warnings.push(format!("{lost_events} of its events were lost"));
        }
        if let pending @ 1.. = self.precedent.learned.pending().count() {
            warnings
                .push(format!("{pending} pending: see `turnguard baseline pending {}`", row.name));
        }
        let counters = row.counters;
        AgentStatus {
            name: row.name.clone(),
            phase: if self.is_learning(now) { Phase::Learning } else { Phase::Sealed },
            policy: format!("{:?}", self.policy).to_lowercase(),
            sealed_at: row.sealed_at,
            relief: row.relief.clone().filter(|relief| relief.until > now),
            counters,
            lost_events,
            open_calls: self.ledger.open.len(),
            channels: row.channels.clone(),
            attributed: (counters.effects > 0)
                .then(|| counters.effects_in_calls as f64 / counters.effects as f64),
            history: row.history.clone(),
            readiness: ReadinessSummary {
                settled: readiness.settled,
                rate: (!readiness.windows.is_empty()).then_some(readiness.rate),
                summary: readiness.to_string(),
            },
            warnings,
        }
    }

    fn is_silent(&self, now: Timestamp) -> bool {
        let heard = self.row.channels.iter().map(|channel| channel.last_seen).max();
        self.last_uncalled_effect.is_some_and(|active| {
            now.duration_since(active) < SILENCE
                && heard.is_none_or(|heard| active.duration_since(heard) > SILENCE)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use guard_engine::protocol::Channel;

    #[test]
    fn channels_are_silent_only_while_the_runtime_acts_long_after_their_last_word() {
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let mut agent = Agent::new(Default::default(), Default::default());
        assert!(!agent.is_silent(at(0)), "it has done nothing");
        agent.last_uncalled_effect = Some(at(0));
        assert!(agent.is_silent(at(1)), "no channel has ever spoken");
        agent.heard(Channel::Hook, at(1));
        assert!(!agent.is_silent(at(2)));
        agent.last_uncalled_effect = Some(at(20));
        assert!(agent.is_silent(at(21)));
        assert!(!agent.is_silent(at(40)), "it is idle");
    }
}
