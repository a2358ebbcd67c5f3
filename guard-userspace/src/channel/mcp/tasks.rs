//! Tasks: calls whose result arrives later, under other requests, and maybe more than once.

use std::borrow::Cow;
use std::collections::VecDeque;

use guard_engine::json::Json;

use super::call::McpCall;
use super::content;
use crate::channel::client::{DaemonClient, Handling, Review};
use crate::channel::json::{JsonText, JsonView};

/// The result of a task older than this many is still inspected, but without its call's arguments.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct McpTasks {
    all: VecDeque<McpTask>,
    /// For the results of tasks whose call is not known.
    session: Option<String>,
}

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
    fn of(&mut self, daemon: &mut DaemonClient, call: McpCall, said: (Json, bool)) -> Review {
        let digest = said.0.digest();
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

pub fn id(state: JsonView<'_>) -> Option<Cow<'_, str>> {
    state.get("taskId").as_str()
}

/// The new task's state, if a call's result is only the promise of one.
/// MCP 2025-11-25 puts the state under `task`, and the tasks extension puts it in the result itself.
pub fn created(result: JsonView<'_>) -> Option<JsonView<'_>> {
    let [kind, task, said @ ..] =
        result.pick(["resultType", "task", "content", "structuredContent", "contents", "messages"]);
    let says_more =
        |it: JsonView| if it.is_array() { it.items().next().is_some() } else { !it.is_null() };
    if said.into_iter().any(says_more) {
        None
    } else if kind == "task" && id(result).is_some() {
        Some(result)
    } else {
        id(task).map(|_| task)
    }
}

/// Each method that takes a message returns it, if it must change.
impl McpTasks {
    pub fn start(
        &mut self,
        daemon: &mut DaemonClient,
        call: McpCall,
        state: JsonView,
    ) -> Option<JsonText> {
        self.remember(daemon, &id(state).unwrap_or_default(), call, true);
        self.inspect_state(daemon, state)
    }

    pub fn move_to(&mut self, session: &str) {
        let sessions = self.all.iter_mut().map(|task| &mut task.call.session);
        sessions
            .chain([&mut self.session])
            .for_each(|own| _ = own.get_or_insert_with(|| session.into()));
    }

    pub fn cancel(&mut self, daemon: &mut DaemonClient, params: JsonView) {
        let id = id(params);
        if let Some(task) = self.all.iter_mut().find(|task| Some(&*task.id) == id.as_deref()) {
            task.close(daemon);
        }
    }

    pub fn inspect_outcome(
        &mut self,
        daemon: &mut DaemonClient,
        id: &str,
        carrier: JsonView,
    ) -> Option<JsonText> {
        let task = self.find(daemon, id);
        let call = if std::mem::take(&mut task.open) {
            task.call.clone()
        } else {
            McpCall::stand_in(&task.call.tool, Some(&task.call))
        };
        let review = task.outcome.of(daemon, call, content::outcome(carrier));
        content::apply(&review, task.call.from_tool, carrier)
    }

    pub fn inspect_state(
        &mut self,
        daemon: &mut DaemonClient,
        state: JsonView,
    ) -> Option<JsonText> {
        let [id, result, error, status, message, requests] =
            state.pick(["taskId", "result", "error", "status", "statusMessage", "inputRequests"]);
        let (id, finished) = (id.text(), !result.is_null() || !error.is_null());
        let changed = if finished { self.inspect_outcome(daemon, &id, state) } else { None };
        if status == "cancelled" || status == "failed" {
            self.cancel(daemon, state);
        }
        if message.is_null() && requests.is_null() {
            return changed;
        }
        let said = JsonText::object([("inputRequests", requests), ("statusMessage", message)]);
        let task = self.find(daemon, &id);
        let call = McpCall::stand_in("tasks/get", Some(&task.call));
        let review =
            task.status.of(daemon, call, (content::readable(said.view()).into_json(), false));
        let Handling::Withhold(notice) = &review.handling else { return changed };
        let state = changed.unwrap_or_else(|| state.into()).with("statusMessage", &**notice);
        if requests.is_null() {
            return Some(state);
        }
        task.close(daemon);
        let failed = state.view().without("inputRequests").with("status", "failed");
        content::apply(&review, false, failed.view())
    }

    fn find(&mut self, daemon: &mut DaemonClient, id: &str) -> &mut McpTask {
        let known = self.all.iter().position(|task| task.id == id);
        if known.is_none() {
            let call =
                McpCall { session: self.session.clone(), ..McpCall::stand_in("tasks/get", None) };
            self.remember(daemon, id, call, false);
        }
        &mut self.all[known.unwrap_or(0)]
    }

    fn remember(&mut self, daemon: &mut DaemonClient, id: &str, call: McpCall, open: bool) {
        let (outcome, status) = Default::default();
        self.all.push_front(McpTask { id: id.into(), call, open, outcome, status });
        if self.all.len() > REMEMBERED
            && let Some(mut oldest) = self.all.pop_back()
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
