//! What `status`, the report and the metrics show.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Verdict;
use crate::profile::Profile;
use crate::protocol::Channel;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub mode: Mode,
    /// The daemon's version.
    pub release: String,
    pub started: Timestamp,
    pub coverage: EffectCoverage,
    pub storage: Storage,
    /// The latest times during which no daemon ran, newest first.
    pub gaps: Vec<Gap>,
    pub lost_events: u64,
    pub warnings: Vec<String>,
    pub agents: Vec<AgentStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Audit,
    Enforce,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "effects", rename_all = "snake_case")]
pub enum EffectCoverage {
    /// Effects are recorded and can be denied.
    Full,
    /// BPF LSM is inactive. Effects are recorded and can be denied, but an agent that races the kernel can get some through.
    WithoutLsm {
        /// What no race gets through, for an agent that is not root.
        holds: Vec<String>,
        best_effort: Vec<String>,
        fix: String,
    },
    RecordOnly {
        cause: String,
        fix: String,
    },
    /// Effects are not judged.
    Unseen {
        cause: String,
    },
}

pub const HOLDS_WITHOUT_LSM: [&str; 4] = [
    "children stay guarded, up to max_tasks",
    "TCP, UDP and DNS",
    "reading the credentials that were found in homes and workspaces, on local filesystems",
    "writing into a home's start-up files",
];
pub const BEST_EFFORT_WITHOUT_LSM: [&str; 5] = [
    "other files, and creating, renaming or removing any",
    "programs",
    "Unix sockets, ping and source routes",
    "signals, tracing and mounts",
    "enrolling a unit or a container, and a container's credentials",
];

impl EffectCoverage {
    pub fn without_lsm(fix: String) -> Self {
        let holds = HOLDS_WITHOUT_LSM.map(String::from).into();
        let best_effort = BEST_EFFORT_WITHOUT_LSM.map(String::from).into();
        Self::WithoutLsm { holds, best_effort, fix }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    pub bytes: u64,
    /// Why the last write failed, until one succeeds.
    pub error: Option<String>,
    /// How many stories were not stored since the daemon started.
    pub unstored_stories: u64,
    /// The same, for calls and their effects.
    pub unstored_calls: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub from: Timestamp,
    pub to: Timestamp,
    /// The daemon was stopped, not killed, so `from` is exact.
    pub orderly: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentStatus {
    pub name: String,
    pub phase: Phase,
    pub policy: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    pub sealed_at: Option<Timestamp>,
    /// Present while the agent is put into audit or learning.
    #[serde(rename = "relief")]
    pub exemption: Option<Exemption>,
    /// Over the agent's whole life.
    pub counters: Counters,
    pub lost_events: u64,
    pub open_calls: usize,
    pub channels: Vec<ChannelUse>,
    /// The share of its effects that were tied to a call, once it has any.
    pub attributed: Option<f64>,
    /// The hours in which the agent was active, oldest first.
    pub history: Vec<Hour>,
    pub readiness: ReadinessSummary,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Learning,
    Sealed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExemptionKind {
    /// Nothing is denied.
    Audit,
    /// Only the fixed rules and the reflection gates apply, and the baseline grows.
    Learning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exemption {
    pub kind: ExemptionKind,
    pub until: Timestamp,
    pub by: String,
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub calls_allowed: u64,
    pub calls_noted: u64,
    pub calls_denied: u64,
    /// The denied calls that were refused.
    pub calls_blocked: u64,
    pub results: u64,
    pub results_withheld: u64,
    pub effects: u64,
    pub effects_in_calls: u64,
    pub effects_denied: u64,
    /// The denied effects that failed.
    pub effects_blocked: u64,
    pub stories: u64,
    /// The time spent on answering calls and results.
    pub decision_micros: u64,
}

impl Counters {
    pub(crate) fn count_verdict(&mut self, verdict: Verdict, blocked: bool) {
        self.calls_blocked += u64::from(blocked);
        *match verdict {
            Verdict::Allow => &mut self.calls_allowed,
            Verdict::Note => &mut self.calls_noted,
            Verdict::Deny => &mut self.calls_denied,
        } += 1;
    }

    pub fn calls(&self) -> u64 {
        self.calls_allowed + self.calls_noted + self.calls_denied
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChannelUse {
    pub channel: Channel,
    pub last_seen: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hour {
    pub start: Timestamp,
    pub calls: u64,
    /// The calls that enforce denies, at the channel or in an effect. While learning, those that widened the baseline.
    pub deviating: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadinessSummary {
    pub settled: bool,
    /// The share of recent calls that deviated, once there are any.
    pub rate: Option<f64>,
    pub summary: String,
}

macro_rules! display_as_serialized {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_serialized!(Mode, Phase, ExemptionKind, Channel);
