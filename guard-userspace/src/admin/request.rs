//! What the commands ask of the daemon. One line is answered by one line: `{"Ok": …}` or `{"Err": "…"}`.

use std::collections::BTreeMap;
use std::time::Duration;

use guard_engine::baseline::{BaselineImport, Baselines};
use guard_engine::guard::Right;
use guard_engine::ids::{ApprovalId, StoryId};
use guard_engine::story::{Entry, Outcome, StoryState};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ExemptionKind;

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub v: u32,
    pub request: Request,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered by a [`Status`](super::Status).
    Status,
    /// Answered by [`Headline`](guard_engine::story::Headline)s, newest first.
    Stories(StoryFilter),
    /// Answered by a [`Story`](guard_engine::story::Story).
    Story { id: String },
    /// Answered by [`SessionSummary`]s, the one last active first.
    Sessions { agent: Option<String>, limit: u32 },
    /// Answered by a [`Timeline`].
    Timeline { agent: Option<String>, session: String },
    /// Accepts a story's deviations with these numbers. Answered by an [`Approval`](guard_engine::story::Approval).
    Approve { story: String, chosen: Vec<usize>, lasting: Option<Duration>, reason: Option<String> },
    /// Gives one trial to each of a story's calls with these fingerprints. Answered by the approval.
    Retry { story: String, calls: Vec<String>, lasting: Option<Duration>, reason: Option<String> },
    /// Answered by null.
    Dismiss { story: String, reason: Option<String> },
    /// Drops pending calls. Answered by null.
    Refuse { agent: String, pending: Vec<String> },
    /// Takes back an agent's latest change. Answered by that change in words, and its time.
    Undo { agent: String },
    /// Answered by a [`WindowReport`](guard_engine::stored::WindowReport) of the agent's latest learning window.
    Window { agent: String },
    /// Answered by every approval, newest first.
    Approvals { agent: Option<String> },
    /// Answered by the approval.
    Revoke { approval: ApprovalId },
    /// Starts or, without an exemption, ends one agent's time in audit or learning. Answered by null.
    Exempt { agent: String, exemption: Option<(ExemptionKind, Duration)>, reason: Option<String> },
    /// Answered by [`Baselines`](guard_engine::baseline::Baselines), with the approvals that were given for good.
    Baselines { agent: Option<String> },
    /// Answered by null, as are the four below.
    Seal { agent: String },
    /// Makes pending calls precedent.
    Accept { agent: String, pending: Vec<String> },
    /// Replaces these agents' baselines, and seals them.
    Import(Baselines),
    /// The same from a file, which a host with `baseline_keys` needs.
    ImportFile(BaselineImport),
    /// Forgets an agent's baseline and approvals, and lets it learn again.
    Reset { agent: String },
    /// Reads the configuration again. Answered by null once it is in force.
    Reload,
    /// Enrols the containers that the node lists. Answered by why each of the others is not, by its id.
    FollowContainers,
    /// Tells why each of these agents' ConfigMaps is not in force. Answered by null.
    RefusedBaselines(BTreeMap<String, String>),
    /// Answered by a session's calls, as pairs of an id and an [`Observation`](guard_engine::observation::Observation).
    Observations { agent: String, session: String },
    /// By a call's id, or the start of a manifest digest. Answered by [`KeptResult`](guard_engine::history::KeptResult)s, newest first.
    Receipts { id: String, agent: Option<String>, session: Option<String> },
    /// Answered by the [`PublicKey`](guard_engine::reflection::PublicKey) that receipts are checked against.
    HostKey,
}

impl Request {
    /// Whether an owner may ask it about that user's own agents, where `owner_approves` is on.
    pub fn is_for_owners(&self) -> bool {
        matches!(self.needs(), Some(Right::Read))
            || matches!(
                self,
                Self::Approve { .. }
                    | Self::Retry { .. }
                    | Self::Dismiss { .. }
                    | Self::Revoke { .. }
            )
            || matches!(self, Self::Accept { .. } | Self::Refuse { .. })
    }

    /// `None` when anyone may ask. A request that is not listed needs root.
    pub fn needs(&self) -> Option<Right> {
        use Request::*;
        match self {
            Status | HostKey => None,
            Stories(_) | Story { .. } | Sessions { .. } | Timeline { .. } | Window { .. } => {
                Some(Right::Read)
            }
            Observations { .. } | Receipts { .. } | Approvals { .. } | Baselines { .. } => {
                Some(Right::Read)
            }
            _ => Some(Right::Change),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoryFilter {
    pub agent: Option<String>,
    pub outcome: Option<Outcome>,
    /// Last seen at or after this time.
    pub since: Option<Timestamp>,
    /// First seen at or before this time.
    pub until: Option<Timestamp>,
    /// A denied effect had this target, or one that ends with it after a slash.
    pub path: Option<String>,
    /// This process had an effect denied.
    pub pid: Option<u32>,
    /// Only stories newer than the one with this id. If there are none, the daemon waits a while for one.
    pub after: Option<StoryId>,
    pub state: Option<StoryState>,
    /// A name or a number.
    pub user: Option<String>,
    /// Orders by severity before age.
    pub gravest_first: bool,
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SessionSummary {
    pub agent: String,
    pub session: String,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    pub calls: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub agent: String,
    pub session: String,
    pub timeline: Vec<Entry>,
    /// How many earlier calls were left out, to bound the answer.
    pub omitted: u64,
}
