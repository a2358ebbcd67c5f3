//! The process that keeps root's privileges for the daemon, its parent. It never sees a message, a call or a result.
//!
//! It trusts nothing that the daemon says: [`HelperRequest`] is all that can be asked of it. Every path, address, grant and
//! unit comes from its own reading of the configuration.

#![forbid(unsafe_code)]

mod client;
mod egress_files;
mod line_file;
mod loopback;
mod request;
mod serve;
mod service;
mod visitors;
mod wire;

pub use client::{Helper, HelperLine};
pub use line_file::LineFile;
pub use request::{GatewayClient, HelperRequest, Housekeeping, OpenedProbes, Relatives, WirePeer};
pub use serve::run;
