//! The spans of an agent's sessions that have yet to end.

use hashbrown::HashMap;
use jiff::Timestamp;

use crate::ids::{SessionId, TreeId};
use crate::spans::CallSpan;

#[derive(Default)]
pub struct OpenSpans(pub HashMap<SessionId, Stretch>);

pub struct Stretch {
    pub times: SpanTimes,
    pub tree: TreeId,
    pub turns: Vec<OpenTurn>,
}

pub struct OpenTurn {
    pub times: SpanTimes,
    pub number: u32,
    pub calls: Vec<(SpanTimes, CallSpan)>,
}

#[derive(Clone, Copy)]
pub struct SpanTimes {
    pub id: u64,
    pub start: Timestamp,
    pub end: Timestamp,
}
