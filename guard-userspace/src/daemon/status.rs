//! What the daemon says about itself and its agents.

use guard_engine::ids::AgentId;
use guard_engine::status::{EffectCoverage, Mode, Status};
use jiff::Timestamp;

use super::executor::Daemon;
use crate::kernel::Coverage;
use crate::paths;

pub fn of(daemon: &Daemon) -> Status {
    let (now, storage) = (Timestamp::now(), daemon.writer.storage());
    let agents = daemon.guard.statuses(now);
    let mut warnings = Vec::from_iter(daemon.config_error.clone());
    warnings.extend(daemon.unconfined.clone());
    warnings.extend(daemon.state_warnings.clone());
    if daemon.started_empty
        && daemon.is_enforcing()
        && agents.iter().all(|it| it.sealed_at.is_none())
    {
        warnings.push(format!(
            "the host enforces, but {} was empty at this start, and no agent is sealed\n  fix: run `turnguard baseline import FILE`, or put a backup in its place while the daemon is stopped",
            paths::state_folder().display()
        ));
    }
    warnings.extend(storage.error.iter().map(|error| {
        format!(
            "stories, history and what is learned are not being stored: {error}. Decisions go on"
        )
    }));
    if let trees @ 1.. = daemon.tracker.unlabelled_trees {
        warnings.push(format!(
            "{trees} running agents started before the probes were open, so their effects are not judged: start them again"
        ));
    }
    warnings.extend(daemon.tracker.egress_faults.clone());
    warnings.extend(daemon.egress.warning());
    warnings.extend(
        daemon
            .refused_baselines
            .iter()
            .map(|(agent, cause)| format!("the ConfigMap of {agent} is not in force: {cause}")),
    );
    warnings.extend(daemon.config_warnings.clone());
    warnings.extend(daemon.unenrolled.warnings(now));
    warnings.extend(daemon.exporters.warnings());
    warnings.extend(daemon.guard.settings().gates.warnings(now));
    let of_no_agent = daemon.tracker.maps.as_ref().map_or(0, |maps| maps.lost(AgentId(0)));
    Status {
        mode: if daemon.is_enforcing() { Mode::Enforce } else { Mode::Audit },
        release: env!("CARGO_PKG_VERSION").to_owned(),
        started: daemon.started,
        coverage: match daemon.tracker.coverage() {
            Coverage::Full => EffectCoverage::Full,
            Coverage::WithoutLsm { fix } => EffectCoverage::without_lsm(fix),
            Coverage::RecordOnly { cause, fix } => EffectCoverage::RecordOnly { cause, fix },
            Coverage::CallsOnly { cause } => EffectCoverage::Unseen { cause },
        },
        storage,
        gaps: daemon.gaps.clone(),
        lost_events: agents.iter().map(|agent| agent.lost_events).sum::<u64>() + of_no_agent,
        warnings,
        agents,
    }
}
