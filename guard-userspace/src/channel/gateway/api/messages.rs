//! Anthropic Messages.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::{
    Api, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall, arguments,
    is_prompt, items, prompts, text,
};

pub struct Messages;

impl Api for Messages {
    fn entries<'a>(&self, request: &'a Value) -> Vec<HistoryItem<'a>> {
        let mut entries: Vec<_> = prompts(&request["system"]).collect();
        for (item, message) in items(&request["messages"]).iter().enumerate() {
            for (position, block) in items(&message["content"]).iter().enumerate() {
                if block["type"] == "tool_result" {
                    let (id, is_error) = (text(&block["tool_use_id"]), block["is_error"] == true);
                    let slot =
                        ResultSlot { id, is_error, item, block: Some(position), member: "content" };
                    entries.push(HistoryItem::Result(slot));
                } else if is_call(block) {
                    entries.push(HistoryItem::Call(call(block, &block["input"])));
                }
            }
            if is_prompt(message) {
                entries.extend(prompts(&message["content"]));
            }
        }
        entries
    }

    fn judge_whole(&self, reply: &mut Value, judge: &mut dyn Judge) -> bool {
        let Some(Value::Array(blocks)) = reply.get_mut("content") else { return false };
        let first_call = blocks.iter().position(is_call).unwrap_or_default();
        let mut reasons = Vec::new();
        blocks.retain(|block| {
            let refusal = is_call(block).then(|| judge.refusal(&call(block, &block["input"])));
            refusal.flatten().map(|reason| reasons.push(text_block(&reason))).is_none()
        });
        if reasons.is_empty() {
            return false;
        }
        // The API expects a turn's calls to come last in it.
        blocks.splice(first_call..first_call, reasons);
        if !blocks.iter().any(is_call) && reply["stop_reason"] == "tool_use" {
            reply["stop_reason"] = "end_turn".into();
        }
        true
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(MessagesStream::default())
    }
}

/// Any kind of call counts, known or not, except those that the provider runs itself.
fn is_call(block: &Value) -> bool {
    match text(&block["type"]) {
        "server_tool_use" | "mcp_tool_use" => false,
        kind => kind.ends_with("tool_use"),
    }
}

fn call(block: &Value, input: &Value) -> ToolCall {
    ToolCall::new(text(&block["id"]), text(&block["name"]), arguments(input))
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[derive(Default)]
struct MessagesStream {
    /// The indices of calls that have started and not stopped.
    unfinished: HashSet<Option<u64>>,
    refused: bool,
    kept: bool,
    ended: bool,
}

fn index(frame: &Frame) -> Option<u64> {
    frame.data["index"].as_u64()
}

fn starts_call(frame: &Frame) -> bool {
    is_call(&frame.data["content_block"])
}

impl ReplyStream for MessagesStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        match frame.kind() {
            _ if starts_call(frame) => {
                self.unfinished.insert(index(frame));
                FrameRole::Call
            }
            "content_block_start" if self.unfinished.is_empty() => FrameRole::Boundary,
            "content_block_stop" => {
                self.unfinished.remove(&index(frame));
                FrameRole::Other
            }
            "message_delta" | "message_stop" => {
                self.ended = true;
                FrameRole::Boundary
            }
            _ => FrameRole::Other,
        }
    }

    /// Each refused call becomes a text block, ahead of the calls that are kept, so later blocks keep their indices.
    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Vec<Frame> {
        let mut calls: Vec<(&Frame, String)> = Vec::new();
        let mut latest = BTreeMap::new();
        let mut owners = Vec::new();
        for frame in &held {
            if starts_call(frame) {
                latest.insert(index(frame), calls.len());
                calls.push((frame, String::new()));
            }
            let owner = latest.get(&index(frame)).copied();
            if let Some(owner) = owner {
                calls[owner].1.push_str(text(&frame.data["delta"]["partial_json"]));
            }
            owners.push(owner);
        }
        let indices: Vec<_> = calls.iter().map(|(start, _)| index(start)).collect();
        let refusals: Vec<_> = (calls.into_iter())
            .map(|(start, written)| {
                let block = &start.data["content_block"];
                let input =
                    if written.is_empty() { block["input"].clone() } else { written.into() };
                judge.refusal(&call(block, &input))
            })
            .collect();
        self.kept |= refusals.iter().any(Option::is_none);
        if refusals.iter().all(Option::is_none) {
            return held;
        }
        self.refused = true;

        let mut indices = indices.into_iter();
        let mut frames: Vec<_> =
            refusals.iter().flatten().zip(&mut indices).flat_map(text_frames).collect();
        let moved: Vec<_> = (refusals.iter())
            .map(|refusal| if refusal.is_none() { indices.next() } else { None })
            .collect();
        for (mut frame, owner) in held.into_iter().zip(owners) {
            match owner.map(|owner| moved[owner]) {
                Some(None) => continue,
                Some(Some(Some(index))) => frame.change()["index"] = index.into(),
                _ => {}
            }
            frames.push(frame);
        }
        frames
    }

    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) {
        frame.judge_member("message", |message| {
            let changed = Messages.judge_whole(message, judge);
            self.refused |= changed;
            self.kept |= items(&message["content"]).iter().any(is_call);
            changed
        });
        if self.refused && !self.kept && frame.data["delta"]["stop_reason"] == "tool_use" {
            frame.change()["delta"]["stop_reason"] = "end_turn".into();
        }
    }

    fn ended(&self) -> bool {
        self.ended
    }

    fn keep_alive(&self) -> &'static [u8] {
        b"event: ping\ndata: {\"type\":\"ping\"}\n\n"
    }
}

fn text_frames((reason, index): (&String, Option<u64>)) -> [Frame; 3] {
    let delta = json!({"type": "text_delta", "text": reason});
    [
        json!({"type": "content_block_start", "index": index, "content_block": text_block("")}),
        json!({"type": "content_block_delta", "index": index, "delta": delta}),
        json!({"type": "content_block_stop", "index": index}),
    ]
    .map(Frame::typed)
}
