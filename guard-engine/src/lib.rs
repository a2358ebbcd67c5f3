//! Every decision of turnguard. Nothing here does I/O, reads a clock or starts a thread.

#![forbid(unsafe_code)]

mod any_case;
pub mod approvable;
pub mod baseline;
pub mod branch;
mod destination;
pub mod effects;
pub mod excerpt;
pub mod judgement;
mod names;
pub mod observation;
pub mod protocol;
pub mod provenance;
pub mod readiness;
pub mod redact;
pub mod reflection;
pub mod replay;
pub mod session;
mod shell;
pub mod status;
pub mod story;
#[cfg(test)]
mod tests;
mod values;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    /// A deviation that is only recorded.
    Note,
    Deny,
}
