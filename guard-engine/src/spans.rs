//! A session as the spans of a trace. None holds an argument or a result.

use jiff::Timestamp;

use crate::Verdict;
use crate::ids::{SessionId, StoryId};
use crate::story::Pod;

#[derive(Clone, Debug)]
pub struct SessionSpan {
    pub agent: String,
    pub session: SessionId,
    pub pod: Option<Pod>,
    /// Unique on this host.
    pub id: u64,
    pub parent: Option<u64>,
    pub start: Timestamp,
    pub end: Timestamp,
    pub subject: SpanSubject,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SpanSubject {
    /// A stretch of the session's work, up to a pause.
    Session,
    Turn(u32),
    Call(CallSpan),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSpan {
    pub tool: String,
    pub id: String,
    pub verdict: Verdict,
    pub rule: Option<String>,
    pub story: Option<StoryId>,
    /// `blocked`, `withheld`, `tool_error` or `no_result`.
    pub failure: Option<&'static str>,
}
