//! What the engine asks the store to write and to read. All of it is redacted or masked before it reaches the disk.

mod clock_record;
mod recovery;
mod undo;

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub use self::clock_record::{BELIEVED_DOWNTIME, ClockReading, ClockRecord, shifted};
pub use self::recovery::{AgentCopy, BaselineCopy, RecoveredAgent, Remains, recover};
pub use self::undo::{LearningWindow, UndoPoint, WindowReport};
use crate::approvable::Approvable;
use crate::baseline::Baseline;
use crate::consent::Consent;
use crate::definitions::{ChangedDefinitions, OfferedTools};
use crate::effects::Footprint;
use crate::history::{Batch, CallRecord};
use crate::ids::{AgentId, CallNumber, ContextId, SessionId, StoryId, TreeId};
pub use crate::layers::Approved;
use crate::memory::Progress;
use crate::profile::Profile;
use crate::protocol::Channel;
use crate::provenance::{Mask, MaskedText, UnsavedText};
use crate::readiness::Period;
use crate::scheduled::ScheduledPrompts;
use crate::status::{ChannelUse, Counters, Exemption, Hour};
use crate::story::{Approval, Dismissal, Entry, Headline, Story};
use crate::trial::Trial;

pub enum Write {
    Agent(Box<AgentRecord>),
    /// As JSON.
    Baseline(AgentId, String),
    Approval(Box<Approved>),
    Session(Box<SessionWrite>),
    History {
        agent: String,
        session: SessionId,
        time: Timestamp,
        batch: Batch,
    },
    /// In ascending order.
    Contexts(Timestamp, Vec<StoredContext>),
    /// Adds a story, or replaces what it tells.
    Story(Box<StoredStory>, Vec<StoryKey>),
    /// How often each story was repeated and when last, and further keys of stories.
    Repeats(HashMap<StoryId, (u64, Timestamp)>, Vec<(StoryId, StoryKey)>),
    /// A call of this agent has folded into a story.
    FoldedCall(String, StoryId, Box<Entry>),
    /// The folded call with this fingerprint cannot get a trial through that story.
    NoTrial(StoryId, String),
    Dismissal(StoryId, Dismissal),
    /// With the numbers of all the agent's points that stay.
    UndoPoint(Box<UndoPoint>, Vec<u64>),
}

impl Write {
    /// Moves the end of an exemption or an approval.
    pub fn shift_deadline(&mut self, by: SignedDuration) {
        let until = match self {
            Self::Agent(record) => record.exemption.as_mut().map(|it| &mut it.until),
            Self::Approval(approved) => approved.0.until.as_mut(),
            _ => None,
        };
        until.into_iter().for_each(|until| *until = shifted(*until, by));
    }
}

/// What a message or an event needs that is not in memory.
pub enum Load {
    Session { agent: String, session: SessionId },
    Contexts(Vec<ContextId>),
}

#[expect(clippy::large_enum_variant, reason = "one is made for each load, and taken apart at once")]
pub enum Loaded {
    /// Without a state, the store has never heard of the session.
    Session(SessionId, Option<SessionState>, Vec<Vec<MaskedText>>),
    /// Each call comes with the results of its turn, if the history still has it.
    Contexts(Vec<StoredContext>, HashMap<CallNumber, (CallRecord, Vec<Entry>)>),
}

impl Load {
    /// The answer of a store that holds nothing.
    pub fn not_found(&self) -> Loaded {
        match self {
            Self::Session { session, .. } => Loaded::Session(session.clone(), None, Vec::new()),
            Self::Contexts(contexts) => {
                let empty = |&id| StoredContext { id, calls: Vec::new() };
                Loaded::Contexts(contexts.iter().map(empty).collect(), HashMap::new())
            }
        }
    }

    /// The answer when the store cannot be read.
    pub fn failed(&self) -> Loaded {
        let mut loaded = self.not_found();
        if let Loaded::Session(_, state, _) = &mut loaded {
            *state = Some(SessionState { incomplete: true, ..SessionState::default() });
        }
        loaded
    }
}

/// What the store holds at a start.
#[derive(Default)]
pub struct Restored {
    pub agents: Vec<(AgentRecord, Baseline)>,
    pub approvals: Vec<Approved>,
    /// The stories that a repeat can still fold into, with their keys and times, oldest first.
    pub recent_stories: Vec<(StoryKey, StoryId, Timestamp)>,
    pub last_story: StoryId,
    pub last_context: ContextId,
}

impl Restored {
    /// Moves the end of every exemption and approval.
    pub fn shift_deadlines(&mut self, by: SignedDuration) {
        let exemptions = self.agents.iter_mut().filter_map(|(it, _)| it.exemption.as_mut());
        let approvals = self.approvals.iter_mut().filter_map(|(it, _)| it.until.as_mut());
        exemptions.map(|it| &mut it.until).chain(approvals).for_each(|it| *it = shifted(*it, by));
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentRecord {
    pub id: AgentId,
    pub name: String,
    /// The user who first enrolled it.
    pub owner: Option<u32>,
    pub sealed_at: Option<Timestamp>,
    #[serde(rename = "relief")]
    pub exemption: Option<Exemption>,
    pub counters: Counters,
    pub channels: Vec<ChannelUse>,
    pub history: Vec<Hour>,
    /// The latest calls since the agent was last sealed or reset.
    pub periods: Vec<Period>,
    /// Those that its servers offered last, in any session.
    pub changed_definitions: ChangedDefinitions,
    pub offered: OfferedTools,
    /// How many changes operators have made to it, which tells an older record from a newer.
    pub changes: u64,
    /// Present until an operator imports, seals or resets.
    pub loss: Option<BaselineLoss>,
    /// The one that its owner started it from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// The registries and remotes of its latest trees under a profile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<(TreeId, BTreeSet<String>)>,
    /// The hosts that its profile gives those trees, for the egress proxy: to all their processes, and to their runtimes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tree_hosts: Vec<(TreeId, [Footprint; 2])>,
    #[serde(skip_serializing_if = "ScheduledPrompts::is_empty")]
    pub scheduled: ScheduledPrompts,
    /// Its hooks report each session's start. Those of the first release were not registered for that.
    pub reports_starts: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    /// The numbers of the changes that can be undone, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undoable: Vec<u64>,
    /// That of the change which began its latest learning window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<u64>,
}

/// How the baseline in force falls short of the one that was sealed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BaselineLoss {
    Outdated,
    Whole,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionState {
    pub(crate) progress: Progress,
    /// Those that the session was ever shown.
    pub(crate) changed_definitions: ChangedDefinitions,
    /// How many writes had texts. With fewer in the store, some were lost.
    pub(crate) text_writes: usize,
    /// The mask's digest of nothing, which changes with the host's key.
    pub(crate) mask_check: String,
    /// The stored texts are not all that the session has read.
    pub(crate) incomplete: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) consent: Option<Consent>,
}

pub struct SessionWrite {
    /// Greater for each later write.
    pub number: u64,
    pub agent: String,
    pub session: SessionId,
    pub time: Timestamp,
    pub state: SessionState,
    pub(crate) mask: Mask,
    pub(crate) texts: Vec<UnsavedText>,
}

impl SessionWrite {
    /// What the session has read since its last write. The plain texts cannot be reached from outside the engine.
    pub fn masked_texts(&self) -> Vec<MaskedText> {
        self.mask.hide_all(&self.texts)
    }

    /// The state counts its texts, so a session that is stored without them knows that it lacks some.
    pub fn without_texts(&self) -> Self {
        let (agent, session, state) =
            (self.agent.clone(), self.session.clone(), self.state.clone());
        Self { agent, session, state, texts: Vec::new(), ..*self }
    }

    pub fn text_bytes(&self) -> usize {
        self.texts.iter().map(UnsavedText::bytes).sum()
    }
}

/// The calls that a context's events belong to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredContext {
    pub id: ContextId,
    pub calls: Vec<ContextCall>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextCall {
    #[serde(rename = "serial")]
    pub number: CallNumber,
    pub session: SessionId,
    pub channel: Channel,
}

#[derive(Clone, Debug)]
pub struct StoredStory {
    pub headline: Headline,
    pub timeline: Vec<Entry>,
    pub approvable: Vec<Approvable>,
}

impl StoredStory {
    pub fn into_story(self, approvals: Vec<Approval>) -> Story {
        let approvable = self.approvable.iter().map(ToString::to_string).collect();
        let grants = crate::grant_hint::of(&self.headline.agent, &self.timeline);
        Story { grants, ..Story::new(self.headline, self.timeline, approvable, approvals) }
    }
}

/// Something by which a story is found.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum StoryKey {
    /// The digest of a deviation and its outcome.
    Deviation(String),
    Pid(u32),
    Target(String),
}
