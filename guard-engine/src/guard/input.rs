//! Everything that can happen to a [`Guard`](super::Guard).

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;

use super::access::{Caller, Peer};
use crate::baseline::Baselines;
use crate::effects::{Effect, Process, ReadPath};
use crate::egress::{Outbound, OutboundStage, ProxyClient};
use crate::ids::{
    AgentId, ApprovalId, CallNumber, ConnectionId, ContextId, RequestId, SessionId, StoryId, TreeId,
};
use crate::pods::Container;
use crate::profile::{Profile, Surroundings};
use crate::protocol::Message;
use crate::secrets::NamedSecret;
use crate::settings::{AgentName, Settings};
use crate::status::ExemptionKind;
use crate::stored::{Loaded, StoredStory, UndoPoint};

/// An input with a [`RequestId`] gets an [`Answer`](super::Action::Answer), at once or after a later input.
pub enum Input {
    /// One agent's inputs take effect in their order, also when one of them has to wait for the store.
    Agent(AgentId, AgentInput),
    /// Asks whether a user may enrol under this name. `probes_fault` says why probes that are wanted are missing.
    Claim {
        request: RequestId,
        name: AgentName,
        profile: Option<Profile>,
        caller: Caller,
        probes_fault: Option<String>,
    },
    /// A process has become the root of a new tree. It must not start before the answer.
    Enrolled {
        request: RequestId,
        peer: Peer,
        surroundings: Option<Box<Surroundings>>,
    },
    /// A process has enrolled as `name`, or a gateway has attached to it.
    Greet {
        request: RequestId,
        peer: Peer,
        name: Option<AgentName>,
        proxy: Option<Proxy>,
    },
    /// An operator's request. `by` names the person.
    Change {
        request: RequestId,
        change: Change,
        by: String,
    },
    /// Also sends every policy to the kernel again.
    Configure(RequestId, Settings),
    /// All the containers that are agents now, each with its tree.
    Containers(RequestId, Vec<(TreeId, Container)>),
    /// The Unix user of a tree, for its stories.
    RunsAs(TreeId, u32),
    Enforcing(bool),
    /// The wall clock was set by this much.
    ClockMoved(SignedDuration),
    /// Due every second.
    Tick,
    /// Hands the history and the stories to the store, for a reader.
    Flush,
    /// Closes every call, and hands everything to the store.
    Stop,
    /// Frees a session that is known to be over.
    EndSession(AgentId, SessionId),

    /// The answer to [`Action::Load`](super::Action::Load).
    Loaded(AgentId, Loaded),
    /// The outcome of [`Action::Work`](super::Action::Work).
    Worked(AgentId, Box<dyn Any + Send>),
    /// The outcome of [`Action::Commit`](super::Action::Commit).
    Committed(anyhow::Result<()>),
    /// The kernel refused [`Action::OpenInKernel`](super::Action::OpenInKernel).
    OpenFailed {
        agent: AgentId,
        opening: Option<(RequestId, CallNumber)>,
        error: anyhow::Error,
    },
    /// The kernel refused [`Action::LoadPolicy`](super::Action::LoadPolicy).
    PolicyFailed {
        agent: AgentId,
        request: Option<RequestId>,
        error: anyhow::Error,
    },
    /// Some writes did not reach the disk.
    WritesLost,
    /// These stories were deleted, or never reached the disk.
    StoriesGone(Vec<StoryId>),
    /// The store lacks something of this agent's sessions, and cannot tell of which.
    SessionsLost(String),
}

pub enum AgentInput {
    /// A prompt, call, answer, result, cancel or list of tools.
    Message(Speaker, Message),
    /// The guard makes this of a message, with the names of the known secrets that it carried.
    Masked(Speaker, Message, BTreeSet<String>),
    /// Those in the environment of one of its processes.
    Secrets(Vec<NamedSecret>),
    /// The egress proxy's question.
    Outbound {
        request: RequestId,
        client: Box<ProxyClient>,
        outbound: Outbound,
        stage: OutboundStage,
    },
    /// A line was refused that may have been a prompt or a result, which the model may read all the same.
    Unreadable(ConnectionId),
    /// Oldest first. `boot` is when the boot clock began, in microseconds since the Unix epoch.
    Events {
        events: Vec<KernelEvent>,
        boot: i64,
    },
    /// How many of the agent's events the kernel has lost since the probes were loaded.
    EventsLost(u64),
    /// How long an answer to a call or a result took.
    TimeSpent(Duration),
    Disconnected(ConnectionId),
}

/// Whom a message speaks for.
#[derive(Clone, Copy, Default)]
pub struct Speaker {
    pub request: RequestId,
    pub peer: Peer,
    pub connection: ConnectionId,
}

/// A proxy that has enrolled itself. Those with the same user and parent belong to one client.
#[derive(Clone, Copy)]
pub struct Proxy {
    pub connection: ConnectionId,
    pub uid: u32,
    pub parent: Option<u32>,
}

impl Proxy {
    /// Starts the name of a session that a proxy keeps for one of a runtime's several clients.
    pub const CLIENT_SESSION: &str = "mcp-client-";
}

pub enum Change {
    /// `chosen` counts from 1.
    Approve {
        story: Box<StoredStory>,
        chosen: Vec<usize>,
        lasting: Option<Duration>,
        reason: Option<String>,
    },
    /// Gives one trial to each of the story's calls with these fingerprints, which the operator has seen.
    Retry {
        story: Box<StoredStory>,
        calls: Vec<String>,
        lasting: Option<Duration>,
        reason: Option<String>,
    },
    Dismiss {
        story: StoryId,
        reason: Option<String>,
    },
    Revoke(ApprovalId),
    /// Without an exemption, returns the agent to the host's mode.
    Exempt {
        agent: String,
        exemption: Option<(ExemptionKind, Duration)>,
        reason: Option<String>,
    },
    Seal(String),
    Accept {
        agent: String,
        pending: Vec<String>,
    },
    Refuse {
        agent: String,
        pending: Vec<String>,
    },
    /// Takes the agent back to this point, which must be its latest.
    Undo(Box<UndoPoint>),
    Import(Baselines),
    Reset(String),
}

/// Whose work an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventSource {
    pub agent: AgentId,
    pub tree: TreeId,
    /// Absent outside any call.
    pub context: Option<ContextId>,
    /// The pid of the child that took the context from its holder. Zero for the holder itself.
    pub branch: u32,
    pub since_boot: Duration,
}

#[derive(Debug)]
pub enum KernelEvent {
    /// An effect is reported once for each context, and now and then again.
    Effect(EventSource, Effect),
    /// Reads with precedent that one process made in a row, each with its microseconds after the source's time.
    Reads(EventSource, Process, Vec<(u32, Arc<ReadPath>)>),
    /// A branch of a shared context executed a program. The bytes are its arguments and environment, separated by NUL
    /// and cut at 8 KiB, to tell which call it runs. They may hold secrets, so they are never stored.
    Started(EventSource, Vec<u8>),
}

impl KernelEvent {
    pub fn source(&self) -> EventSource {
        let (Self::Effect(source, _) | Self::Reads(source, ..) | Self::Started(source, _)) = self;
        *source
    }
}
