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
mod pattern;
mod pins;
mod policy;
mod probes;
mod request;
mod settings;
mod tracker;
mod units;

pub use ancestry::parent_of;
pub use folders::homes;
pub use mode::Coverage;
pub use probes::{Probes, Unit};
pub use settings::{Grant, KernelSettings};
pub use tracker::Tracker;
