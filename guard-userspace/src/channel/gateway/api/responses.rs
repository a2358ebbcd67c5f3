//! OpenAI Responses.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{
    Api, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall, arguments,
    is_prompt, items, items_mut, prompts, text,
};
use crate::channel::gateway::history::shell_failure;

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

    fn entries<'a>(&self, request: &'a Value) -> Vec<HistoryItem<'a>> {
        let mut entries: Vec<_> = prompts(&request["instructions"]).collect();
        entries.extend(request["input"].as_str().map(HistoryItem::Prompt));
        for (position, item) in items(&request["input"]).iter().enumerate() {
            if is_prompt(item) {
                entries.extend(prompts(&item["content"]));
            } else if is_result(item) {
                let id = item["call_id"].as_str().unwrap_or(text(&item["id"]));
                let is_error = item["status"] == "failed";
                let slot =
                    ResultSlot { id, is_error, item: position, block: None, member: "output" };
                entries.push(HistoryItem::Result(slot));
            } else if is_call(item) {
                entries.push(HistoryItem::Call(call(item)));
            }
        }
        entries
    }

    fn judge_whole(&self, reply: &mut Value, judge: &mut dyn Judge) -> bool {
        if let Some(id) = reply["id"].as_str() {
            judge.stored_as(id);
        }
        let mut changed = false;
        for item in items_mut(reply, "output").iter_mut().filter(|item| is_call(item)) {
            if let Some(reason) = refusal(item, judge) {
                *item = message(item, &reason);
                changed = true;
            }
        }
        changed
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ResponsesStream::default())
    }
}

fn is_result(item: &Value) -> bool {
    text(&item["type"]).ends_with("_output")
}

/// An item has a `call_id` so that the client can answer it, so a kind of call that the API adds later is judged too.
fn is_call(item: &Value) -> bool {
    (item["call_id"].is_string() && !is_result(item)) || item["type"] == "function_call"
}

fn call(item: &Value) -> ToolCall {
    let name = item["name"].as_str().unwrap_or(text(&item["type"]).trim_end_matches("_call"));
    let tool = match text(&item["namespace"]).trim_end_matches('_') {
        "" => name.to_owned(),
        namespace => format!("{namespace}__{name}"),
    };
    let arguments = item.get("arguments").map(arguments).unwrap_or_else(|| {
        let bookkeeping = ["call_id", "id", "name", "namespace", "status", "type"];
        let mut rest = item.as_object().cloned().unwrap_or_default();
        rest.retain(|key, value| !bookkeeping.contains(&&**key) && !value.is_null());
        rest.into()
    });
    ToolCall::new(text(&item["call_id"]), &tool, arguments)
}

fn refusal(item: &Value, judge: &mut dyn Judge) -> Option<String> {
    let reason = judge.refusal(&call(item))?;
    let kind = text(&item["type"]);
    let output = if kind == "shell_call" { shell_failure(&reason) } else { json!(reason) };
    let mut result =
        json!({"type": format!("{kind}_output"), "call_id": item["call_id"], "output": output});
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
fn message(call: &Value, reason: &str) -> Value {
    json!({
        "type": "message",
        "id": format!("msg_{}", text(&call["call_id"])),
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
    first: &'a Value,
    written: String,
    done: Option<&'a Value>,
}

impl StreamedCall<'_> {
    /// Some clients run what the deltas spell and others the finished item, so both are judged.
    fn refusal(self, judge: &mut dyn Judge) -> Option<Vec<Frame>> {
        let mut spelled = self.first["item"].clone();
        let member = if spelled["type"] == "custom_tool_call" { "input" } else { "arguments" };
        let copies = if self.written.is_empty() {
            [self.done.or(Some(&spelled)), None]
        } else {
            spelled[member] = format!("{}{}", text(&spelled[member]), self.written).into();
            [self.done, Some(&spelled)]
        };
        let reason = copies.into_iter().flatten().find_map(|item| refusal(item, judge))?;
        Some(message_frames(message(&spelled, &reason), &self.first["output_index"]))
    }
}

/// The names by which an event may refer to its item, the most exact first.
fn names(event: &Value) -> impl Iterator<Item = String> {
    let item = &event["item"];
    let names = [&item["call_id"], &item["id"], &event["item_id"], &event["output_index"]];
    names.into_iter().filter(|name| !name.is_null()).map(Value::to_string)
}

impl ReplyStream for ResponsesStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        let item = &frame.data["item"];
        match frame.kind() {
            kind if is_call(item) => {
                let id = text(&item["call_id"]);
                match kind {
                    DONE => self.unfinished.remove(id),
                    _ => self.unfinished.insert(id.to_owned()),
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

    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Vec<Frame> {
        let mut calls: Vec<StreamedCall> = Vec::new();
        let mut by_name = HashMap::new();
        let mut owners = Vec::new();
        for frame in &held {
            let (event, item) = (&frame.data, &frame.data["item"]);
            let mut owner: Option<usize> =
                names(event).find_map(|name| by_name.get(&name).copied());
            if is_call(item) {
                let continues = |&at: &usize| frame.kind() == DONE && calls[at].done.is_none();
                let at = owner.filter(continues).unwrap_or(calls.len());
                if at == calls.len() {
                    calls.push(StreamedCall { first: event, written: String::new(), done: None });
                }
                calls[at].done = if frame.kind() == DONE { Some(item) } else { None };
                by_name.extend(names(event).map(|name| (name, at)));
                owner = Some(at);
            } else if let Some(at) = owner {
                calls[at].written.push_str(text(&event["delta"]));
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
        frames
    }

    /// One client runs only the calls of the closing event, which repeats the whole response.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) {
        frame.judge_member("response", |response| Responses.judge_whole(response, judge));
        if self.renumber
            && frame.data.is_object()
            && let Some(next) = self.sequence
        {
            frame.change()["sequence_number"] = next.into();
        }
        if let Some(number) = frame.data["sequence_number"].as_u64() {
            self.sequence = number.checked_add(1);
        }
    }

    fn ended(&self) -> bool {
        self.ended
    }
}

fn message_frames(message: Value, output_index: &Value) -> Vec<Frame> {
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
