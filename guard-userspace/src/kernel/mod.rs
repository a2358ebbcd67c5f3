//! The probes' side of the daemon: loading, maps, the ring buffer. The only unsafe code in this crate is here.
//!
//! [`Tracker`] and [`Probes`] need root's privileges, and run in the helper. [`LentMaps`] needs none, and runs in the daemon.

mod ancestry;
mod btf;
mod calls;
pub mod canary;
mod cgroups;
pub mod code_pages;
mod compile;
pub mod decode;
mod fixed;
mod folders;
mod gate;
mod grants;
pub mod heap;
mod hosts;
pub mod leads;
mod lent;
pub mod load;
pub mod loaded;
pub mod mode;
mod orphans;
mod pattern;
mod pins;
mod policy;
mod probes;
mod proxied;
mod request;
mod settings;
mod socket_peer;
mod stalls;
mod tracing_program;
mod tracker;
mod units;
mod watches;
mod without_lsm;

pub use ancestry::{lasting_id, parent_of};
pub use fixed::{CREDENTIAL_ADDRESSES, credential_names};
pub use folders::{homes, may_be_workspace};
pub use grants::check_grants;
pub use hosts::ResolvedSocket;
pub use lent::LentMaps;
pub use mode::Coverage;
pub use orphans::end_with_parent;
pub use policy::PolicyMaps;
pub use probes::{Probes, Unit};
pub use proxied::ProxiedConnection;
pub use settings::{Grant, KernelSettings};
pub use socket_peer::is_peer_running;
pub use tracker::Tracker;
