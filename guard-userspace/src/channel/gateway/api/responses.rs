//! OpenAI Responses.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{
    Api, Fault, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall, arguments,
    check_calls, is_prompt, prompts,
};
use crate::channel::gateway::history::shell_failure;
use crate::channel::json::{JsonText, JsonView};

const ADDED: &str = "response.output_item.added";
const DONE: &str = "response.output_item.done";

pub struct Responses;

impl Api for Responses {
    fn list(&self) -> &'static str {
        "input"
    }

    fn text_type(&self) -> &'static str {
        "input_text"
    }

    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let [instructions, input] = request.pick(["instructions", "input"]);
        prompts(instructions).chain(input.as_str().map(HistoryItem::Prompt)).for_each(&mut *visit);
        for holder in input.items() {
            let [role, content, kind, call_id, id, status] =
                holder.pick(["role", "content", "type", "call_id", "id", "status"]);
            if is_result(kind) {
                let (id, is_error) = (call_id.as_str().unwrap_or(id.text()), status == "failed");
                visit(HistoryItem::Result(ResultSlot { id, is_error, holder, member: "output" }));
            } else if is_prompt(role) {
                prompts(content).for_each(&mut *visit);
            } else if is_call(holder) {
                visit(HistoryItem::Call(call(holder)));
            }
        }
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let [id, output] = reply.pick(["id", "output"]);
        if let Some(id) = id.as_str() {
            judge.stored_as(&id);
        }
        let calls = output.items().filter(|item| is_call(*item));
        check_calls(calls.clone().count())?;
        let refused = |item| Some((item, message(item, &refusal(item, judge)?).into()));
        Ok(reply.replace(calls.filter_map(refused)))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ResponsesStream::default())
    }
}

fn is_result(kind: JsonView) -> bool {
    kind.text().ends_with("_output")
}

/// An item has a `call_id` so that the client can answer it, so a kind of call that the API adds later is judged too.
fn is_call(item: JsonView) -> bool {
    let [kind, id] = item.pick(["type", "call_id"]);
    (id.is_string() && !is_result(kind)) || kind == "function_call"
}

fn call(item: JsonView) -> ToolCall {
    let bookkeeping = ["call_id", "name", "namespace", "type", "id", "status"];
    let [id, name, namespace, kind, ..] = item.pick(bookkeeping);
    let name = name.as_str().unwrap_or(kind.text().trim_end_matches("_call").to_owned().into());
    let tool = match namespace.text().trim_end_matches('_') {
        "" => name.into(),
        namespace => format!("{namespace}__{name}"),
    };
    let arguments = item.member("arguments").map(arguments).unwrap_or_else(|| {
        let rest = item
            .members()
            .filter(|(key, value)| !bookkeeping.contains(&&**key) && !value.is_null());
        JsonText::object(rest).into_json()
    });
    ToolCall::new(&id.text(), &tool, arguments)
}

fn refusal(item: JsonView, judge: &mut dyn Judge) -> Option<String> {
    let reason = judge.refusal(&call(item))?;
    let [kind, id] = item.pick(["type", "call_id"]).map(JsonView::text);
    let output = if kind == "shell_call" { shell_failure(&reason) } else { json!(reason) };
    let mut result = json!({"type": format!("{kind}_output"), "call_id": id, "output": output});
    if kind == "apply_patch_call" {
        result["status"] = "failed".into();
    }
    judge.owe(result);
    Some(reason)
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

/// The item that takes the place of a refused call, so that later items keep their indices.
fn message(call: JsonView, reason: &str) -> Value {
    json!({
        "type": "message",
        "id": format!("msg_{:.256}", call.get("call_id").text()),
        "role": "assistant",
        "status": "completed",
        "content": [text_part(reason)],
    })
}

#[derive(Default)]
struct ResponsesStream {
    /// The `call_id` of each call that was added and is not done.
    unfinished: HashSet<String>,
    /// The next `sequence_number`.
    sequence: Option<u64>,
    /// A refusal has changed the number of events, so the upstream's sequence numbers no longer fit.
    renumber: bool,
    ended: bool,
}

/// The events of one call.
struct StreamedCall<'a> {
    first: &'a Frame,
    written: String,
    done: Option<JsonView<'a>>,
}

impl StreamedCall<'_> {
    /// Some clients run what the deltas spell and others the finished item, so both are judged.
    fn refusal(self, judge: &mut dyn Judge) -> Option<Vec<Frame>> {
        let added = self.first.get("item");
        let member = if added.get("type") == "custom_tool_call" { "input" } else { "arguments" };
        let spelled = (!self.written.is_empty())
            .then(|| added.with(member, &*format!("{}{}", added.get(member).text(), self.written)));
        let copies = match &spelled {
            None => [self.done.or(Some(added)), None],
            Some(spelled) => [self.done, Some(spelled.view())],
        };
        let reason = copies.into_iter().flatten().find_map(|item| refusal(item, judge))?;
        Some(message_frames(message(added, &reason), self.first.get("output_index")))
    }
}

/// The names by which an event may refer to its item, the most exact first.
fn names(event: &Frame) -> impl Iterator<Item = String> {
    let [item, item_id, index] = event.data.view().pick(["item", "item_id", "output_index"]);
    let [call_id, id] = item.pick(["call_id", "id"]);
    let names = [call_id, id, item_id, index].into_iter().map(JsonView::to_id);
    names.filter(|name| !name.is_null()).map(|name| name.to_string())
}

impl ReplyStream for ResponsesStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        let item = frame.get("item");
        match &*frame.kind() {
            kind if is_call(item) => {
                let id = item.get("call_id").text();
                match kind {
                    DONE => self.unfinished.remove(&*id),
                    _ => self.unfinished.insert(id.into()),
                };
                FrameRole::Call
            }
            ADDED | DONE if self.unfinished.is_empty() => FrameRole::Boundary,
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.ended = true;
                FrameRole::Boundary
            }
            _ => FrameRole::Other,
        }
    }

    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Result<Vec<Frame>, Fault> {
        let mut calls: Vec<StreamedCall> = Vec::new();
        let mut by_name = HashMap::new();
        let mut owners = Vec::new();
        for frame in &held {
            let (event, item) = (frame, frame.get("item"));
            let mut owner: Option<usize> =
                names(event).find_map(|name| by_name.get(&name).copied());
            if is_call(item) {
                let continues = |&at: &usize| frame.kind() == DONE && calls[at].done.is_none();
                let at = owner.filter(continues).unwrap_or(calls.len());
                if at == calls.len() {
                    calls.push(StreamedCall { first: event, written: String::new(), done: None });
                    check_calls(calls.len())?;
                }
                calls[at].done = if frame.kind() == DONE { Some(item) } else { None };
                by_name.extend(names(event).map(|name| (name, at)));
                owner = Some(at);
            } else if let Some(at) = owner {
                calls[at].written.push_str(&event.get("delta").text());
            }
            owners.push(owner);
        }
        let mut replacements: Vec<_> = calls.into_iter().map(|call| call.refusal(judge)).collect();
        self.renumber |= replacements.iter().any(Option::is_some);
        let mut frames = Vec::new();
        for (frame, owner) in held.into_iter().zip(owners) {
            match owner.and_then(|at| replacements[at].as_mut()) {
                Some(replacement) => frames.append(replacement),
                None => frames.push(frame),
            }
        }
        Ok(frames)
    }

    /// One client runs only the calls of the closing event, which repeats the whole response.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault> {
        if let Some(response) = Responses.judge_whole(frame.get("response"), judge)? {
            frame.set("response", response);
        }
        if self.renumber
            && frame.data.view().is_object()
            && let Some(next) = self.sequence
        {
            frame.set("sequence_number", json!(next));
        }
        if let Some(number) = frame.get("sequence_number").as_u64() {
            self.sequence = number.checked_add(1);
        }
        Ok(())
    }

    fn ended(&self) -> bool {
        self.ended
    }
}

fn message_frames(message: Value, output_index: JsonView) -> Vec<Frame> {
    let part = &message["content"][0];
    let mut empty = message.clone();
    (empty["status"], empty["content"]) = (json!("in_progress"), json!([]));
    let events = [
        json!({"type": ADDED, "item": empty}),
        json!({"type": "response.content_part.added", "part": text_part("")}),
        json!({"type": "response.output_text.delta", "delta": part["text"], "logprobs": []}),
        json!({"type": "response.output_text.done", "text": part["text"], "logprobs": []}),
        json!({"type": "response.content_part.done", "part": part}),
        json!({"type": DONE, "item": message}),
    ];
    let place = |mut event: Value| {
        event["output_index"] = output_index.as_u64().unwrap_or_default().into();
        if event["item"].is_null() {
            (event["item_id"], event["content_index"]) = (message["id"].clone(), json!(0));
        }
        Frame::typed(event)
    };
    events.into_iter().map(place).collect()
}
