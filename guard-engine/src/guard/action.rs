//! Everything that a [`Guard`](super::Guard) can ask for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::input::Input;
use crate::baseline::Baseline;
use crate::effects::EffectRule;
use crate::egress::Passage;
use crate::ids::{AgentId, CallNumber, ConnectionId, ContextId, HolderId, RequestId, TreeId};
use crate::judgement::Judgement;
use crate::profile::{Profile, TreeRules};
use crate::protocol::{AnswerReply, CallReply, ResultReply, SurveyRequest};
use crate::reflection::{GateAction, GateVerdict};
use crate::spans::SessionSpan;
use crate::stored::{LearningWindow, Load, Write};
use crate::story::{Approval, Story};

/// Actions are carried out in order. When the kernel refuses one, that is reported as an input at once. The answers that
/// this gives go first, and its other actions last. Only the first answer to a request counts.
pub enum Action {
    Answer(RequestId, anyhow::Result<Answer>),
    /// The next answer on this connection should wait a moment for the writes so far, so that a crash after it loses nothing.
    AwaitWrites(ConnectionId),
    /// Replaces the calls that are open on a holder.
    OpenInKernel(OpenCalls),
    /// No call is open on this holder any more.
    CloseInKernel(HolderId),
    /// Keeps only these of a context's grants.
    ReduceGrants(AgentId, ContextId, CallGrants),
    LoadPolicy(AgentPolicy),
    /// `request` fails if the kernel refuses.
    AddTreeRules {
        tree: TreeId,
        rules: Box<TreeRules>,
        request: Option<RequestId>,
    },
    /// Nothing waits for it, and it may be lost.
    Store(Write),
    /// Stores all or none, durably, and comes back as [`Input::Committed`](super::Input::Committed).
    Commit(Vec<Write>),
    /// Comes back as [`Input::Loaded`](super::Input::Loaded).
    Load(AgentId, Load),
    /// To be run on another thread. What it returns is the next input.
    Work(Task),
    /// Announces a new story.
    Export(Box<Story>),
    ExportSpans(Vec<SessionSpan>),
    /// What an operator did. It may hold any characters.
    LogChange(String),
    LogError(String),
    /// Its time has run out, so what it taught is logged.
    LogWindow(Box<LearningWindow>),
}

/// It needs nothing of the guard, so any thread can run it.
pub type Task = Box<dyn FnOnce() -> Input + Send>;

#[derive(Debug)]
pub enum Answer {
    Done,
    Claimed(AgentId, Option<Profile>),
    Survey(SurveyRequest),
    Answered(AnswerReply),
    Greeting {
        agent: String,
        enforcing: bool,
    },
    /// The judgement is absent for a call that another channel had reported already.
    Call(CallReply, Option<Judgement>),
    /// So is the decision of the gates, for such a result.
    Result(ResultReply, Option<(GateVerdict, GateAction)>),
    Approval(Approval),
    Passage(Passage),
    /// By each container's id: its agent, or why it has none.
    Containers(BTreeMap<String, Result<AgentId, String>>),
}

/// What processes in a context may do beyond their tools' footprints, until that is reduced.
#[derive(Default)]
pub struct CallGrants {
    pub rules: Vec<EffectRule>,
    /// Also all that no fixed rule denies.
    pub is_trial: bool,
}

impl CallGrants {
    pub(super) fn count(&self) -> usize {
        self.rules.len() + usize::from(self.is_trial)
    }
}

/// Every call that is open on one holder.
pub struct OpenCalls {
    pub agent: AgentId,
    pub holder: HolderId,
    pub context: ContextId,
    pub tools: Vec<String>,
    pub grants: CallGrants,
    /// The runtime goes on with work of its own meanwhile, as under a hook, so its children keep its footprint too.
    pub shared: bool,
    /// More than one call is open, so events are kept apart by branch.
    pub overlapping: bool,
    /// What a profile closes to all but git is open.
    pub runs_git: bool,
    /// One of them writes a file that the model chose.
    pub edits: bool,
    /// The call that fails if the kernel refuses.
    pub opening: Option<(RequestId, CallNumber)>,
}

pub struct AgentPolicy {
    pub agent: AgentId,
    pub sealed: bool,
    pub baseline: Arc<Baseline>,
    /// For this long from now, nothing is denied. It runs out in the kernel, with or without the daemon.
    pub audit_for: Duration,
    /// For this long from now, only the fixed rules apply.
    pub learn_for: Duration,
    /// For an agent behind the egress proxy: the configuration's name for it, and [the ports](crate::egress::web_ports) to lead there.
    pub proxied: Option<(String, BTreeMap<u16, bool>)>,
    /// The request that fails if the kernel refuses.
    pub request: Option<RequestId>,
}
