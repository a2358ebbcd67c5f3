//! The decisions. Nothing here does I/O, reads a clock or imports another module.

#![forbid(unsafe_code)]

pub mod effects;
pub mod redact;
pub mod reflection;
pub mod story;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow,
    /// A deviation that is only recorded.
    Note,
    Deny,
}
