//! What one session has read and done, across all its tool servers, as far as a verdict depends on it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::baseline::Baseline;
use crate::ids::CallId;
use crate::judgement::ValueRole;
use crate::names::{self, ActionWords};
use crate::observation::{Observation, START, TracedValue};
use crate::provenance::{Fit, MaskedTexts, SentCall, Texts, UnsavedText};
use crate::values::{self, CallValue};

/// Results are split into fields only when a value is looked for, or when so many bytes of them wait.
const MOST_UNREAD_BYTES: usize = 256 << 10;
/// The most values of one call that are looked for in disguise.
const MOST_DISGUISED: usize = 8;
/// A shorter argument is in most prompts by chance.
const SHORTEST_NAME: usize = 3;
const LONGEST_REQUEST: usize = 4 << 10;

/// Which of a call's values are looked for in what the session has read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracing {
    /// Learning, grants and the history need this.
    AllValues,
    /// Enough for a verdict.
    NewValues,
}

/// How far a session has come. It holds no text, so it is stored as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The tool of the latest call that ran.
    pub previous: Option<String>,
    /// A result has entered the session.
    pub exposed: bool,
    finished_turns: u32,
    turn_has_calls: bool,
}

#[derive(Default)]
pub struct SessionMemory {
    pub progress: Progress,
    texts: Texts,
    /// What the session read before it was loaded from the store.
    earlier: Option<MaskedTexts>,
    unread: Vec<(SentCall, Value)>,
    unread_bytes: usize,
    /// The start of the latest prompt that the user wrote, in lower case.
    request: Option<String>,
}

impl SessionMemory {
    /// Unlike the default, it collects new texts for [`take_unsaved`](Self::take_unsaved).
    pub fn stored(progress: Progress, earlier: Option<MaskedTexts>) -> Self {
        Self { progress, earlier, texts: Texts::collecting(), ..Self::default() }
    }

    /// A subagent's prompt is never trusted. Whether the others are is the baseline's setting.
    pub fn prompt(&mut self, text: &str, subagent: bool) {
        self.start_turn();
        if !subagent {
            self.request = Some(text[..text.floor_char_boundary(LONGEST_REQUEST)].to_lowercase());
        }
        self.texts.add_prompt(text, subagent);
    }

    /// Enters a call. Also returns what its [`result`](Self::result) needs to know of it.
    pub fn call(
        &mut self,
        baseline: &Baseline,
        (id, tool, arguments): (&CallId, &str, &Value),
        tracing: Tracing,
    ) -> (Observation, SentCall) {
        let values = self.trace(baseline, tool, arguments, tracing);
        let is_new = !baseline.knows_tool(tool);
        let mut mention = None;
        if self.progress.exposed && is_new {
            self.catch_up(baseline);
            mention = self.texts.mention_of(tool);
        }
        let texts = values::texts(arguments);
        let request = match (&self.request, &self.earlier) {
            (None, Some(earlier)) => Cow::Owned(earlier.request(tool, &texts)),
            (request, _) => Cow::Borrowed(request.as_deref().unwrap_or_default()),
        };
        let mut sent = SentCall::new(id, tool, texts.iter().map(AsRef::as_ref));
        sent.is_lookup = !texts.is_empty()
            && texts.iter().all(|text| {
                (SHORTEST_NAME..=request.len()).contains(&text.len())
                    && request.contains(&text.to_lowercase())
            });
        let has_link =
            values.iter().any(|it| matches!(it.role, ValueRole::Fetch | ValueRole::Link));
        let observation = Observation {
            tool: tool.to_owned(),
            previous: self.progress.previous.clone().unwrap_or_else(|| START.to_owned()),
            turn: self.turn(),
            exposed: self.progress.exposed,
            links_wanted: has_link && names::mentions_links(&request),
            tool_wanted: (is_new || tracing == Tracing::AllValues)
                && names::requests(&request, tool),
            mention,
            values,
        };
        self.progress.turn_has_calls = true;
        (observation, sent)
    }

    /// No value that the call sent, or that is among its echoes, gains trust from the result.
    pub fn result(&mut self, baseline: &Baseline, call: SentCall, content: &Value) {
        self.start_turn();
        self.progress.exposed = true;
        let bytes = content.as_str().map_or(usize::MAX, |text| text.len() + call.bytes());
        self.unread_bytes = self.unread_bytes.saturating_add(bytes);
        if self.unread_bytes <= MOST_UNREAD_BYTES {
            self.unread.push((call, content.clone()));
        } else {
            self.catch_up(baseline);
            self.texts.add_result(baseline, call, content);
        }
    }

    /// The texts that were read since the last time, and whether that is all of them.
    pub fn take_unsaved(&mut self, baseline: &Baseline) -> (Vec<UnsavedText>, bool) {
        self.catch_up(baseline);
        self.texts.take_unsaved(baseline)
    }

    /// Counts from 1.
    pub fn turn(&self) -> u32 {
        self.progress.finished_turns.saturating_add(1)
    }

    /// About how much memory the session holds.
    pub fn bytes(&self) -> usize {
        self.texts.bytes() + self.unread_bytes + self.earlier.as_ref().map_or(0, MaskedTexts::bytes)
    }

    fn trace(
        &mut self,
        baseline: &Baseline,
        tool: &str,
        arguments: &Value,
        tracing: Tracing,
    ) -> Vec<TracedValue> {
        use ValueRole::{Destination, Fetch, Link, Name, Program};
        let action = std::cell::LazyCell::new(|| ActionWords::of(tool));
        let mut disguised = 0;
        let mut sightings = |value: &CallValue| {
            let known = baseline.knows(tool, &value.argument, value.role, &value.key);
            if value.role == Program || (known && tracing == Tracing::NewValues) {
                return Vec::new();
            }
            self.catch_up(baseline);
            let mut sightings = self.texts.sightings(value, &action);
            sightings.extend(self.earlier.iter().flat_map(|it| it.sightings(value, &action)));
            if matches!(value.role, Destination | Fetch | Link | Name)
                && !known
                && sightings.iter().all(|sighting| sighting.fit == Fit::Loose)
                && disguised < MOST_DISGUISED
            {
                disguised += 1;
                sightings.extend(self.texts.disguised_sightings(value, &action));
            }
            sightings
        };
        let traced = |value: CallValue| TracedValue {
            sightings: sightings(&value),
            shown: value.shown(),
            argument: value.argument,
            role: value.role,
            key: value.key,
        };
        values::of_call(tool, arguments).into_iter().map(traced).collect()
    }

    fn catch_up(&mut self, baseline: &Baseline) {
        for (call, content) in self.unread.drain(..) {
            self.texts.add_result(baseline, call, &content);
        }
        self.unread_bytes = 0;
    }

    fn start_turn(&mut self) {
        if std::mem::take(&mut self.progress.turn_has_calls) {
            self.progress.finished_turns = self.turn();
        }
    }
}
