//! Stories and status, for people and for other systems.

#![forbid(unsafe_code)]

pub mod html;
pub mod inert;
pub mod metrics;
pub mod ocsf;
mod rule;
pub mod telemetry;
pub mod terminal;
pub mod tree;

/// Names this host in reports that leave it. A pod has a name of its own, so the chart gives the node's.
pub fn hostname() -> String {
    std::env::var("TURNGUARD_NODE")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned())
}
