//! Tasks: calls whose result arrives later, under other requests, and maybe more than once.

use std::collections::VecDeque;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::call::McpCall;
use super::content;
use crate::channel::client::{DaemonClient, Handling, Review};

/// The result of a task older than this many is still inspected, but without its call's arguments.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct McpTasks(VecDeque<McpTask>);

struct McpTask {
    id: String,
    call: McpCall,
    open: bool,
    outcome: LastReview,
    status: LastReview,
}

/// The last review of one part of a task, so that polling reports it once and is always answered alike.
#[derive(Default)]
struct LastReview(Option<([u8; 32], Review)>);

impl LastReview {
    fn of(&mut self, daemon: &mut DaemonClient, call: McpCall, said: (Value, bool)) -> Review {
        let digest = Sha256::digest(said.0.to_string()).into();
        if let Some((_, review)) = self.0.as_ref().filter(|(last, _)| *last == digest) {
            return review.clone();
        }
        let review = call.review(daemon, said);
        // A result that was withheld only because the daemon was away has no story, so it is judged again at the next poll.
        let settled = !matches!(review.handling, Handling::Withhold(_)) || review.story.is_some();
        self.0 = settled.then(|| (digest, review.clone()));
        review
    }
}

pub fn id(state: &Value) -> Option<&str> {
    state["taskId"].as_str()
}

/// The new task's state, if a call's result is only the promise of one.
/// MCP 2025-11-25 puts the state under `task`, and the tasks extension puts it in the result itself.
pub fn created(result: &mut Value) -> Option<&mut Value> {
    let says_more = |key| match &result[key] {
        Value::Array(items) => !items.is_empty(),
        other => !other.is_null(),
    };
    if ["content", "structuredContent", "contents", "messages"].into_iter().any(says_more) {
        None
    } else if result["resultType"] == "task" && id(result).is_some() {
        Some(result)
    } else {
        result.get_mut("task").filter(|state| id(state).is_some())
    }
}

/// Each method that takes a message says whether it changed it.
impl McpTasks {
    pub fn start(&mut self, daemon: &mut DaemonClient, call: McpCall, state: &mut Value) -> bool {
        self.remember(daemon, id(state).unwrap_or_default(), call, true);
        self.inspect_state(daemon, state)
    }

    pub fn cancel(&mut self, daemon: &mut DaemonClient, params: &Value) {
        if let Some(task) = self.0.iter_mut().find(|task| Some(&*task.id) == id(params)) {
            task.close(daemon);
        }
    }

    pub fn inspect_outcome(
        &mut self,
        daemon: &mut DaemonClient,
        id: &str,
        carrier: &mut Value,
    ) -> bool {
        let task = self.find(daemon, id);
        let call = if std::mem::take(&mut task.open) {
            task.call.clone()
        } else {
            McpCall::stand_in(&task.call.tool, Some(&task.call))
        };
        let review = task.outcome.of(daemon, call, content::outcome(carrier));
        content::apply(&review, task.call.from_tool, carrier)
    }

    pub fn inspect_state(&mut self, daemon: &mut DaemonClient, state: &mut Value) -> bool {
        let id = id(state).unwrap_or_default().to_owned();
        let finished = !state["result"].is_null() || !state["error"].is_null();
        let changed = finished && self.inspect_outcome(daemon, &id, state);
        if state["status"] == "cancelled" || state["status"] == "failed" {
            self.cancel(daemon, state);
        }
        let (message, requests) = (&state["statusMessage"], &state["inputRequests"]);
        if message.is_null() && requests.is_null() {
            return changed;
        }
        let said = json!({"statusMessage": message, "inputRequests": requests});
        let task = self.find(daemon, &id);
        let call = McpCall::stand_in("tasks/get", Some(&task.call));
        let review = task.status.of(daemon, call, (content::readable(&said), false));
        let Handling::Withhold(notice) = &review.handling else { return changed };
        state["statusMessage"] = notice.as_str().into();
        if state.as_object_mut().and_then(|state| state.remove("inputRequests")).is_some() {
            state["status"] = "failed".into();
            content::apply(&review, false, state);
            task.close(daemon);
        }
        true
    }

    fn find(&mut self, daemon: &mut DaemonClient, id: &str) -> &mut McpTask {
        let known = self.0.iter().position(|task| task.id == id);
        if known.is_none() {
            self.remember(daemon, id, McpCall::stand_in("tasks/get", None), false);
        }
        &mut self.0[known.unwrap_or(0)]
    }

    fn remember(&mut self, daemon: &mut DaemonClient, id: &str, call: McpCall, open: bool) {
        let (outcome, status) = Default::default();
        self.0.push_front(McpTask { id: id.into(), call, open, outcome, status });
        if self.0.len() > REMEMBERED
            && let Some(mut oldest) = self.0.pop_back()
        {
            oldest.close(daemon);
        }
    }
}

impl McpTask {
    fn close(&mut self, daemon: &mut DaemonClient) {
        if std::mem::take(&mut self.open) {
            self.call.cancel(daemon);
        }
    }
}
