//! Stories and status, for people and for other systems.

#![forbid(unsafe_code)]

pub mod html;
pub mod inert;
pub mod metrics;
pub mod ocsf;
mod rule;
pub mod terminal;
pub mod tree;

/// Names this host in reports that leave it.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
