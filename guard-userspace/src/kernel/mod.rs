//! The probes' side of the daemon: loading, maps, the ring buffer. The only unsafe code in this crate is here.

mod settings;
mod tracker;

pub use settings::{Grant, Settings};
pub use tracker::{
    AgentId, AgentPolicy, Coverage, Enrolment, Event, MAX_AGENTS, MAX_OPEN_TOOLS, OpenCalls,
    Origin, Peer, Role, Tracker, Unit,
};
