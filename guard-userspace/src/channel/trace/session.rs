//! What every format is read into.

use std::collections::HashMap;

use guard_engine::json::{Json, Node};
use guard_engine::replay::{RecordedStep, Recording};
use jiff::Timestamp;

use crate::channel::json::JsonView;

/// For formats that name neither an agent nor a client.
pub const UNNAMED_AGENT: &str = "agent";

#[derive(Debug, PartialEq)]
pub struct TraceSession {
    pub recording: Recording,
    /// Otherwise the agent's name is only the format's default.
    pub names_agent: bool,
}

/// A session whose threads were written apart, and were one to the live hook.
#[derive(Default)]
pub struct ThreadedSteps {
    steps: Vec<(Option<Timestamp>, RecordedStep)>,
    latest: HashMap<String, Option<Timestamp>>,
}

impl ThreadedSteps {
    /// A thread keeps the order in which it was written, whatever its clock did.
    pub fn add(&mut self, thread: &str, time: JsonView, steps: Vec<RecordedStep>) {
        if steps.is_empty() {
            return;
        }
        let latest = self.latest.entry(thread.into()).or_default();
        *latest = time.text().parse().ok().max(*latest);
        self.steps.extend(steps.into_iter().map(|step| (*latest, step)));
    }

    pub fn finish(mut self, id: String, client: &str) -> Option<TraceSession> {
        self.steps.sort_by_key(|(time, _)| *time);
        let events = Vec::from_iter(self.steps.into_iter().map(|(_, step)| step));
        let recording = Recording { id, agent: client.into(), events };
        (!recording.events.is_empty()).then_some(TraceSession { recording, names_agent: false })
    }
}

pub fn unrecorded() -> RecordedStep {
    RecordedStep::Untrusted(String::new())
}

/// All the text in a value, as something that the model read.
pub fn untrusted(value: Node) -> RecordedStep {
    RecordedStep::Untrusted(Vec::from_iter(value.scalars()).join("\n"))
}

pub fn id(id: JsonView) -> Option<String> {
    id.as_str().map(String::from).or_else(|| id.is_number().then(|| id.to_id().to_string()))
}

/// What a model wrote is judged even when it is not JSON.
pub fn arguments(given: Json) -> Json {
    given.root().as_str().and_then(|text| Json::parse(text).ok()).unwrap_or(given)
}

/// `tools` and `functions` are definitions.
pub fn speaks_of_calls(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    ["tool", "function", "call"].iter().any(|part| word.contains(part))
        && !["tools", "functions", "tool_choice"].contains(&&*word)
}
