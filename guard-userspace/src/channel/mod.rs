//! How calls reach the daemon: wire formats in, protocol messages out.

#![forbid(unsafe_code)]

pub mod client;
pub mod protocol;
pub mod trace;
