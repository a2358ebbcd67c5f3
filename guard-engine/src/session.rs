//! One conversation of an agent, across all its tool servers.

use std::collections::VecDeque;

use serde_json::Value;

use crate::baseline::Baseline;
use crate::judgement::{Judgement, Policy, ValueRole};
use crate::names::{self, ActionWords};
use crate::observation::{Observation, START, Traced};
use crate::provenance::{Fit, Memory, SentCall};
use crate::values::{self, CallValue};

/// The most calls that await a result, and the most results that a turn lists.
const MOST_OPEN: usize = 1024;
const MOST_OPEN_BYTES: usize = 16 << 20;
/// Results are taken apart only when a value is looked for, or when so many bytes of them wait.
const MOST_UNREAD_BYTES: usize = 256 << 10;
/// The most values of one call that are looked for in disguise.
const MOST_DISGUISED: usize = 8;
/// A shorter argument is in most prompts by chance.
const SHORTEST_NAME: usize = 3;
const LONGEST_REQUEST: usize = 4 << 10;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub id: &'a str,
    pub tool: &'a str,
    pub arguments: &'a Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trace {
    Everything,
    WhatIsNew,
}

#[derive(Default)]
pub struct Session {
    memory: Memory,
    unread: Vec<(SentCall, Value)>,
    unread_bytes: usize,
    open: VecDeque<SentCall>,
    open_bytes: usize,
    previous: Option<String>,
    /// The latest call's id, and what `previous` was before it.
    latest: Option<(String, Option<String>)>,
    exposed: bool,
    /// The start of the latest prompt that the user wrote.
    request: String,
    finished_turns: u32,
    turn_has_calls: bool,
    turn_results: Vec<String>,
}

impl Session {
    /// A subagent's prompt is never trusted. Whether the others are is the baseline's setting.
    pub fn prompt(&mut self, text: &str, subagent: bool) {
        self.start_turn();
        if !subagent {
            self.request = text[..text.floor_char_boundary(LONGEST_REQUEST)].to_lowercase();
        }
        self.memory.add_prompt(text, subagent);
    }

    /// Enters a call, and traces each of its values.
    pub fn observe(&mut self, baseline: &Baseline, call: Call) -> Observation {
        self.enter(baseline, call, Trace::Everything)
    }

    /// Enters a call and judges it, tracing only the values that are new to this baseline.
    pub fn judge(&mut self, baseline: &Baseline, policy: Policy, call: Call) -> Judgement {
        self.enter(baseline, call, Trace::WhatIsNew).judge(baseline, policy)
    }

    /// Enters a result, and returns its turn. The texts in `reflected` confer no trust, and neither does any
    /// value that the result's own call sent.
    pub fn result(
        &mut self,
        baseline: &Baseline,
        id: &str,
        content: &Value,
        reflected: &[&str],
    ) -> u32 {
        let mut call = self.close(id).unwrap_or_else(|| SentCall::new(id, "", std::iter::empty()));
        call.add_echoes(reflected.iter().copied());
        self.start_turn();
        self.exposed = true;
        if self.turn_results.len() < MOST_OPEN {
            self.turn_results.push(id.to_owned());
        }
        let bytes = content.as_str().map_or(usize::MAX, |text| text.len() + call.bytes());
        if self.unread_bytes.saturating_add(bytes) <= MOST_UNREAD_BYTES {
            self.unread.push((call, content.clone()));
            self.unread_bytes += bytes;
        } else {
            self.catch_up(baseline);
            self.memory.add_result(baseline, call, content);
        }
        self.turn()
    }

    /// Like [`result`](Self::result), and the baseline learns which fields the tool returns.
    pub fn learn_result(
        &mut self,
        baseline: &mut Baseline,
        id: &str,
        content: &Value,
        reflected: &[&str],
    ) -> u32 {
        if let Some(call) = self.open.iter().rfind(|call| call.id == id) {
            baseline.learn_fields(call, content);
        }
        self.result(baseline, id, content, reflected)
    }

    /// Forgets a call that was blocked. It did not run, so the next call does not come after it.
    pub fn cancel(&mut self, id: &str) {
        self.close(id);
        if let Some((_, earlier)) = self.latest.take_if(|(latest, _)| latest == id) {
            self.previous = earlier;
        }
    }

    /// Counts from 1.
    pub fn turn(&self) -> u32 {
        self.finished_turns.saturating_add(1)
    }

    /// The ids of the results that opened this turn.
    pub fn turn_results(&self) -> &[String] {
        &self.turn_results
    }

    /// About how much memory the session holds.
    pub fn bytes(&self) -> usize {
        self.memory.bytes() + self.unread_bytes + self.open_bytes
    }

    fn enter(&mut self, baseline: &Baseline, call: Call, extent: Trace) -> Observation {
        let candidates = values::candidates(call.tool, call.arguments);
        let everything = extent == Trace::Everything;
        let action = std::cell::LazyCell::new(|| ActionWords::of(call.tool));
        let mut disguised = 0..MOST_DISGUISED;
        let mut trace = |value: &CallValue| {
            let known = || baseline.knows(call.tool, &value.argument, value.role, &value.key);
            if value.role == ValueRole::Program || (!everything && known()) {
                return Vec::new();
            }
            self.catch_up(baseline);
            let mut sightings = self.memory.sightings(value, &action);
            let directs = matches!(
                value.role,
                ValueRole::Destination | ValueRole::Fetch | ValueRole::Link | ValueRole::Name
            );
            if directs
                && !known()
                && sightings.iter().all(|sighting| sighting.fit == Fit::Loose)
                && disguised.next().is_some()
            {
                sightings.extend(self.memory.disguised_sightings(value, &action));
            }
            sightings
        };
        let traced = |value: &CallValue| Traced {
            argument: value.argument.clone(),
            role: value.role,
            shown: value.shown(),
            key: value.key.clone(),
            sightings: trace(value),
        };
        let values = candidates.iter().map(traced).collect();
        let has_link =
            candidates.iter().any(|value| matches!(value.role, ValueRole::Fetch | ValueRole::Link));
        let is_new = !baseline.knows_tool(call.tool);
        let mut mention = None;
        if self.exposed && is_new {
            self.catch_up(baseline);
            mention = self.memory.mention_of(call.tool);
        }
        self.open_call(call);
        self.turn_has_calls = true;
        let previous = self.previous.replace(call.tool.to_owned());
        self.latest = Some((call.id.to_owned(), previous.clone()));
        Observation {
            tool: call.tool.to_owned(),
            previous: previous.unwrap_or_else(|| START.to_owned()),
            turn: self.turn(),
            exposed: self.exposed,
            links_wanted: has_link && names::mentions_links(&self.request),
            tool_wanted: (is_new || everything) && names::requests(&self.request, call.tool),
            mention,
            values,
        }
    }

    fn open_call(&mut self, call: Call) {
        let sent = values::texts(call.arguments);
        let mut call = SentCall::new(call.id, call.tool, sent.iter().map(AsRef::as_ref));
        let in_request = |text: &str| {
            text.len() >= SHORTEST_NAME
                && text.len() <= self.request.len()
                && self.request.contains(&text.to_lowercase())
        };
        call.is_lookup = !sent.is_empty() && sent.iter().all(|text| in_request(text));
        while (self.open.len() >= MOST_OPEN || self.open_bytes > MOST_OPEN_BYTES)
            && let Some(oldest) = self.open.pop_front()
        {
            self.open_bytes -= oldest.bytes();
        }
        self.open_bytes += call.bytes();
        self.open.push_back(call);
    }

    fn close(&mut self, id: &str) -> Option<SentCall> {
        let call = self.open.remove(self.open.iter().rposition(|call| call.id == id)?)?;
        self.open_bytes -= call.bytes();
        Some(call)
    }

    fn catch_up(&mut self, baseline: &Baseline) {
        for (call, content) in self.unread.drain(..) {
            self.memory.add_result(baseline, call, &content);
        }
        self.unread_bytes = 0;
    }

    fn start_turn(&mut self) {
        if std::mem::take(&mut self.turn_has_calls) {
            self.finished_turns = self.turn();
            self.turn_results.clear();
        }
    }
}
