//! What becomes of the server's messages.

use guard_engine::protocol::Message;
use serde_json::{Value, json};

use super::Relay;
use crate::channel::client::Handling;
use crate::channel::json::{self, JsonText, JsonView, Outline};
use crate::channel::mcp::call::McpCall;
use crate::channel::mcp::pending::{Awaited, PendingRequest};
use crate::channel::mcp::wire::{self, Code, Inbound, RpcFrame, RpcKind, RpcMessage, request_id};
use crate::channel::mcp::{answer_not_relayed, content, questions, tasks};

/// The most tasks in one answer of a server.
const MAX_TASKS: usize = 16_384;

impl Relay {
    pub fn server_sent(&mut self, scope: &str, bytes: &[u8]) -> Inbound {
        let frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((_, cause)) => {
                return self.unreadable(scope, bytes, &cause);
            }
        };
        self.daemon.start_message(bytes.len());
        let fates = Vec::from_iter(frame.messages.iter().map(|one| self.inspect(scope, one)));
        if fates.iter().all(|fate| *fate == Inbound::Forward) {
            return Inbound::Forward;
        }
        let kept = fates.into_iter().zip(&frame.messages).filter_map(|(fate, one)| match fate {
            Inbound::Forward => Some(one.whole.into()),
            Inbound::Replace(message) => Some(message),
            Inbound::Drop => None,
        });
        frame.pack(kept.collect()).map_or(Inbound::Drop, Inbound::Replace)
    }

    /// Under enforce, whoever waits for what is dropped gets an error.
    fn unreadable(&mut self, scope: &str, bytes: &[u8], cause: &str) -> Inbound {
        let (outline, is_answer) = (Outline::of(bytes), wire::may_be_answer(bytes));
        let failure = is_answer.then(|| self.unrelayed_response(scope, &outline, cause)).flatten();
        if self.tolerates(&format!("a message of the server: {cause}")) {
            return Inbound::Forward;
        }
        eprintln!("warning: turnguard dropped a message of the server: {cause}");
        if let Some(error) = failure {
            return Inbound::Replace(error.into());
        }
        match request_id(&outline).filter(|_| !wire::is_plain(bytes)) {
            Some(id) if !id.as_str().is_some_and(|it| it.starts_with(questions::OWN)) => {
                return Inbound::Replace(withheld_request(&id, &wire::not_relayed(cause)));
            }
            None if is_answer
                && !wire::is_plain(bytes)
                && outline.view().member("id").is_none()
                && json::read(bytes).map_or(true, JsonView::is_array) =>
            {
                self.lost = Some(answer_not_relayed(cause));
            }
            _ => {}
        }
        Inbound::Drop
    }

    fn inspect_answer(&mut self, scope: &str, id: &Value, answer: JsonView) -> Inbound {
        let own_id = self.pending.answered_by(scope, id);
        let Some(request) = own_id.and_then(|own| self.pending.take(scope, &own)) else {
            if let Some(again) = self.resumptions.replayed(scope, answer) {
                return again;
            }
            let is_harmless = id.is_null() && answer.get("result").is_null();
            // A client that reads ids more loosely than the proxy would take it uninspected.
            let passes =
                is_harmless || self.tolerates("an answer of the server to no open request");
            return if passes { Inbound::Forward } else { Inbound::Drop };
        };
        let (own_id, may_be_replayed) = (request.id.clone(), request.stream.is_some());
        let mut changed = self.settle(request, answer);
        // A client that ignored this spelling would wait for an answer that is no longer relayed.
        if own_id != *id {
            changed = Some(changed.unwrap_or_else(|| answer.into()).with("id", own_id.clone()));
        }
        if may_be_replayed {
            self.resumptions.note_answer(scope, &own_id, answer, changed.as_ref());
        }
        changed.map_or(Inbound::Forward, Inbound::Replace)
    }

    /// Clients show the model the body of an HTTP error, so it is the failure of each call that the request carried.
    pub fn server_refused(&mut self, scope: &str, ids: &[Value], body: &[u8]) -> Inbound {
        let text = || JsonText::from(&*String::from_utf8_lossy(body));
        self.daemon.start_message(body.len());
        let said = json::read(body).map_or_else(|_| text(), JsonText::from).into_json();
        let mut fate = Inbound::Forward;
        for id in ids {
            let Some(Awaited::Outcome(call)) = self.pending.take(scope, id).map(|it| it.awaited)
            else {
                continue;
            };
            let stand_in = match call.review(&mut self.daemon, (said.clone(), true)).handling {
                Handling::Withhold(notice) => {
                    return Inbound::Replace(wire::error(id, Code::Withheld, &notice).into());
                }
                Handling::Replace(marked) => JsonText::of(&marked),
                Handling::Pass => continue,
            };
            fate = Inbound::Replace(stand_in);
        }
        fate
    }

    fn inspect(&mut self, scope: &str, message: &RpcMessage) -> Inbound {
        let RpcMessage { kind, params, whole } = message;
        let changed = match kind {
            RpcKind::Response { id } => return self.inspect_answer(scope, id, *whole),
            // The user's answer to it would pass for one to the proxy's own question.
            RpcKind::Request { id, .. }
                if id.as_str().is_some_and(|it| it.starts_with(questions::OWN)) =>
            {
                return Inbound::Drop;
            }
            RpcKind::Request { id, method }
                if matches!(&**method, "sampling/createMessage" | "elicitation/create") =>
            {
                let mut call = McpCall::stand_in(method, self.pending.newest_call(scope));
                call.session = call.session.or_else(|| self.session.name.clone());
                self.session.is_used = true;
                let text = (content::readable(*params).into_json(), false);
                let review = call.review(&mut self.daemon, text);
                let Handling::Withhold(notice) = review.handling else { return Inbound::Forward };
                Some(withheld_request(id, &notice))
            }
            RpcKind::Notification { method }
                if matches!(&**method, "notifications/tasks" | "notifications/tasks/status") =>
            {
                whole.edit("params", |state| self.tasks.inspect_state(&mut self.daemon, state))
            }
            RpcKind::Request { .. } | RpcKind::Notification { .. } => None,
        };
        changed.map_or(Inbound::Forward, Inbound::Replace)
    }

    /// The response, if it must change.
    fn settle(&mut self, request: PendingRequest, response: JsonView) -> Option<JsonText> {
        let daemon = &mut self.daemon;
        let withheld = |text: String| Some(wire::error(&request.id, Code::Withheld, &text).into());
        match request.awaited {
            Awaited::Outcome(call) => {
                if let Some(state) = tasks::created(response.get("result")) {
                    return response.replace([(state, self.tasks.start(daemon, call, state)?)]);
                }
                if response
                    .get("result")
                    .get("requestState")
                    .as_str()
                    .is_some_and(|it| it.starts_with(questions::OWN))
                {
                    call.cancel(daemon);
                    return withheld(answer_not_relayed("its state is named as turnguard's own"));
                }
                let from_tool = call.from_tool;
                let review = call.review(daemon, content::outcome(response));
                content::apply(&review, from_tool, response)
            }
            Awaited::Tools => {
                let tools = Some(response.get("result").get("tools")).filter(|it| it.is_array())?;
                let tools = Message::Tools { session: None, tools: tools.to_json() };
                let cause = daemon.send(tools).err()?;
                let text = format!("turnguard could not check the server's tools: {cause}");
                if daemon.tolerates(&cause) { None } else { withheld(text) }
            }
            Awaited::TaskOutcome(task) => self.tasks.inspect_outcome(daemon, &task, response),
            Awaited::TaskState => {
                let tasks = response.get("result").get("tasks");
                if tasks.items().nth(MAX_TASKS).is_some() {
                    let cause = format!("it lists more than {MAX_TASKS} tasks at once");
                    let text = answer_not_relayed(&cause);
                    return if daemon.tolerates(&cause) { None } else { withheld(text) };
                }
                response.edit("result", |result| {
                    let mut inspect = |state: JsonView| self.tasks.inspect_state(daemon, state);
                    let listed = result.edit("tasks", |tasks| tasks.edit_items(&mut inspect));
                    inspect(listed.as_ref().map_or(result, JsonText::view)).or(listed)
                })
            }
            Awaited::Other => None,
        }
    }

    /// The error that answers the request whose response cannot be relayed, if its outline tells which that is.
    pub fn unrelayed_response(
        &mut self,
        scope: &str,
        outline: &JsonText,
        cause: &str,
    ) -> Option<Value> {
        let id = request_id(outline).is_none().then(|| outline.view().get("id").to_id());
        let answered = id.and_then(|id| self.pending.answered_by(scope, &id));
        self.fail(scope, &answered, &answer_not_relayed(cause)).pop()
    }
}

/// The client answers an unknown method with an error, so the server does not wait for ever.
fn withheld_request(id: &Value, notice: &str) -> JsonText {
    json!({"jsonrpc": "2.0", "id": id, "method": "turnguard/withheld", "params": {"message": notice}}).into()
}
