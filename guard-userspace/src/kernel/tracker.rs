//! What the daemon asks of whatever follows agents' processes.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use guard_engine::effects::{Effect, EffectRule, Footprint};

use super::{Grant, KernelSettings};

/// From 1 up to, but not including, [`MAX_AGENTS`]. Labels outlive the daemon, so an agent keeps its id for good.
pub type AgentId = u32;
pub const MAX_AGENTS: AgentId = guard_common::policy::MAX_AGENTS;
/// The most different tools that can have calls open in one process.
pub const MAX_OPEN_TOOLS: usize = guard_common::label::MAX_TOOLS;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// Effects are recorded and can be denied.
    Full,
    /// Effects are recorded but cannot be denied.
    RecordOnly { cause: String, fix: String },
    /// Effects are not seen.
    CallsOnly { cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessRole {
    Runtime,
    /// One of turnguard's own channels, started by the runtime.
    Channel,
    Tool,
}

/// A guarded process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub agent: AgentId,
    /// One enrolment: a `turnguard run`, or one start of a unit.
    pub tree: u64,
    pub role: ProcessRole,
    /// Calls opened on this holder cover the process and, for a proxy, the server below it.
    pub holder: u64,
    /// The holder of the runtime that started the process, on which a hook opens its calls.
    pub runtime: u64,
}

pub struct Enrolment<'a> {
    pub agent: AgentId,
    pub role: ProcessRole,
    pub uid: u32,
    pub workspace: &'a Path,
}

/// An agent that the configuration enrols.
pub struct Unit<'a> {
    pub agent: AgentId,
    /// A unit's name, or a path below the cgroup root.
    pub cgroup: &'a str,
    pub workspace: Option<&'a Path>,
}

/// Every call that is open on one holder.
pub struct OpenCalls<'a> {
    /// Names this set of calls in events. Never zero, and never used again, even after a restart.
    pub context: u64,
    pub tools: &'a [&'a str],
    /// What the calls may do beyond their tools' footprints, while this context is open.
    pub grants: &'a [EffectRule],
    /// The runtime goes on with work of its own meanwhile, as under a hook, so its children keep its footprint too.
    pub shared: bool,
    /// More than one call is open, so events are kept apart by branch.
    pub overlapping: bool,
}

pub struct AgentPolicy<'a> {
    pub sealed: bool,
    pub runtime: &'a Footprint,
    pub tools: Vec<(&'a str, &'a Footprint)>,
    /// For this long from now, nothing is denied. It runs out in the kernel, with or without the daemon.
    pub audit_for: Duration,
    /// For this long from now, only the fixed rules apply.
    pub learn_for: Duration,
}

/// Whose work an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventSource {
    pub agent: AgentId,
    pub tree: u64,
    /// The [`OpenCalls::context`] that the process acted under, or zero outside any call.
    pub context: u64,
    /// The pid of the child that took the context from its holder. Zero for the holder itself.
    pub branch: u32,
    /// When, on the boot clock.
    pub since_boot: Duration,
}

#[derive(Debug)]
pub enum KernelEvent {
    /// An effect is reported once for each context, and now and then again.
    Effect(EventSource, Effect),
    /// A branch of a shared context executed a program. `strings` holds its arguments and environment, separated by
    /// NUL bytes and cut at 8 KiB, to tell which call it runs. They may hold secrets, so they are never stored.
    Started { origin: EventSource, strings: Vec<u8> },
}

pub trait Tracker {
    fn coverage(&self) -> Coverage;

    /// Applies the fixed rules, their grants and the enrolled units. `agents` gives the ids of the names in `grants`.
    fn configure(
        &mut self,
        settings: &KernelSettings,
        grants: &[Grant],
        units: &[Unit],
        agents: &[(&str, AgentId)],
    ) -> Result<()>;

    /// Labels a process that is not guarded yet, as the root of a new tree.
    fn enrol(&mut self, pid: u32, enrolment: &Enrolment) -> Result<Peer>;

    /// `None` for a live process that is not guarded. An error for one that is gone.
    fn identify(&mut self, pid: u32) -> Result<Option<Peer>>;

    /// Replaces the calls that are open on a holder. The kernel knows before this returns.
    fn set_calls(&mut self, agent: AgentId, holder: u64, calls: Option<&OpenCalls>) -> Result<()>;

    /// Swaps in an agent's policy atomically. Until its first policy, everything that an agent does lacks precedent.
    fn set_policy(&mut self, agent: AgentId, policy: &AgentPolicy) -> Result<()>;

    /// Hands over every event recorded so far, oldest first.
    fn drain(&mut self, handle: &mut dyn FnMut(KernelEvent));

    /// Becomes readable for a deviation or a filling buffer. Other events wait for the next [`drain`](Self::drain).
    fn wakeup(&self) -> Option<BorrowedFd<'_>>;

    /// How many of the agent's events were lost, and actions refused for a full map, since the probes were loaded.
    fn lost(&self, agent: AgentId) -> u64;

    /// Housekeeping, due every few seconds.
    fn tick(&mut self) -> Result<()>;
}
