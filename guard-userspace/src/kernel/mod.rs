//! The probes' side of the daemon: loading, maps, the ring buffer. The only unsafe code in this crate is here.

mod ancestry;
mod btf;
mod compile;
mod decode;
mod fixed;
mod folders;
mod hosts;
pub mod load;
pub mod loaded;
pub mod mode;
mod pins;
mod policy;
mod probes;
mod request;
mod settings;
mod tracker;
mod units;

pub use ancestry::{Ancestry, parent_of};
pub use probes::open;
pub use settings::{Grant, KernelSettings};
pub use tracker::{
    AgentId, AgentPolicy, Coverage, Enrolment, EventSource, KernelEvent, MAX_AGENTS,
    MAX_OPEN_TOOLS, OpenCalls, Peer, ProcessRole, Tracker, Unit,
};
