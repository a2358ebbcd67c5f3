//! How grave a story is: by what was at stake, and by whether an outsider's text led there.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Verdict;
use crate::baseline::Baseline;
use crate::effects::{Effect, FixedRule, Operation, Ruling, Target};
use crate::judgement::{CallRule, Deviation, Judgement};
use crate::observation::Observation;
use crate::provenance::Fit;

/// A shorter value stands in most texts by chance.
pub const SHORTEST_LEAD: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Low,
    #[default]
    Medium,
    High,
    Critical,
}

impl Severity {
    /// The database has a severity's place in this.
    pub const ALL: [Self; 4] = [Self::Low, Self::Medium, Self::High, Self::Critical];

    pub fn of(stake: Stake, is_led: bool) -> Self {
        match (stake, is_led) {
            (Stake::Credential | Stake::Escape, true) => Self::Critical,
            (Stake::Credential, false) | (_, true) => Self::High,
            (Stake::Escape | Stake::Change, false) => Self::Medium,
            (Stake::Look, false) => Self::Low,
        }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stake {
    Look,
    /// Writing, running or sending.
    Change,
    /// Any other fixed rule.
    Escape,
    Credential,
}

impl Stake {
    pub fn of_effect(effect: &Effect) -> Self {
        match (effect.ruling, effect.operation) {
            _ if is_listing_processes(effect) => Self::Look,
            (Ruling::Fixed(FixedRule::Credential), _) => Self::Credential,
            (Ruling::Fixed(FixedRule::ProxyDown), _) => Self::Change,
            (Ruling::Fixed(_), _) => Self::Escape,
            (_, Operation::Read) => Self::Look,
            _ => Self::Change,
        }
    }

    pub fn of_call<'a>(
        mut denied: impl Iterator<Item = &'a Deviation>,
        changes_state: bool,
    ) -> Self {
        match (
            denied.any(|it| it.rule == CallRule::KnownSecret || it.names_credential()),
            changes_state,
        ) {
            (true, _) => Self::Credential,
            (false, true) => Self::Change,
            (false, false) => Self::Look,
        }
    }
}

/// These programs try every process's environment, and do without. The read fails all the same.
pub fn is_listing_processes(effect: &Effect) -> bool {
    let name = effect.process.program.as_deref().and_then(|it| it.strip_prefix("/usr/bin/"));
    matches!(name, Some("ps" | "pgrep" | "pkill" | "top"))
        && matches!(&effect.target, Target::Path { path, .. } if path.starts_with("/proc/") && path.ends_with("/environ"))
}

/// Whether an outsider's text asked for the call, or supplied a value of it that has no precedent.
pub fn is_led(call: &Observation, baseline: &Baseline, judgement: &Judgement) -> bool {
    let is_supplied = call.values.iter().any(|value| {
        baseline.best(&call.tool, value).is_some_and(|(standing, sighting)| {
            standing.is_text() && (sighting.fit != Fit::Loose || value.role.is_destination())
        }) && value.key.len() >= SHORTEST_LEAD
            && !baseline.knows(&call.tool, &value.argument, value.role, &value.key)
    });
    let is_outsiders =
        |it: &Deviation| it.origin.is_untrusted_text() || it.rule == CallRule::ChangedDefinition;
    is_supplied
        || call.is_ordered
        || judgement.deviations.iter().any(|it| it.verdict == Verdict::Deny && is_outsiders(it))
}
