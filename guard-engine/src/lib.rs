//! Every decision of turnguard. Nothing here does I/O, reads a clock or starts a thread.
//!
//! Start at [`guard::Guard::handle`].

#![forbid(unsafe_code)]

mod any_case;
pub mod approvable;
pub mod baseline;
mod branch;
pub mod budget;
pub mod capability;
mod consent;
mod definitions;
mod destination;
mod effect_log;
pub mod effects;
pub mod egress;
mod excerpt;
pub mod flow;
pub mod grant_hint;
pub mod guard;
mod guarded_files;
pub mod history;
pub mod ids;
pub mod json;
pub mod judgement;
mod layers;
mod learning;
mod memory;
mod names;
pub mod observation;
mod own_files;
pub mod pods;
pub mod policy;
pub mod profile;
pub mod protocol;
pub mod provenance;
pub mod readiness;
pub mod redact;
pub mod reflection;
pub mod replay;
pub mod review;
mod scheduled;
pub mod secrets;
pub mod settings;
pub mod severity;
mod shell;
pub mod spans;
pub mod status;
pub mod stored;
pub mod story;
#[cfg(test)]
mod tests;
mod text_age;
mod tracing;
mod trial;
pub mod unjudged;
mod values;
mod words;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    /// A deviation that is only recorded.
    Note,
    Deny,
}
