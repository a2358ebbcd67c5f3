//! Anthropic Messages.

use std::collections::{BTreeMap, HashSet};

use guard_engine::json::Json;
use serde_json::{Value, json};

use super::{
    Api, Fault, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall, arguments,
    check_calls, is_prompt, prompts, spelled,
};
use crate::channel::json::{JsonText, JsonView};

pub struct Messages;

impl Api for Messages {
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let [system, messages] = request.pick(["system", "messages"]);
        prompts(system).for_each(&mut *visit);
        for message in messages.items() {
            let [role, content] = message.pick(["role", "content"]);
            for holder in content.items() {
                let [kind, id, failed] = holder.pick(["type", "tool_use_id", "is_error"]);
                if kind == "tool_result" {
                    let (id, is_error) = (id.text(), failed.is_true());
                    visit(HistoryItem::Result(ResultSlot {
                        id,
                        is_error,
                        holder,
                        member: "content",
                    }));
                } else if is_call(holder) {
                    visit(HistoryItem::Call(call(holder, None)));
                }
            }
            if is_prompt(role) {
                prompts(content).for_each(&mut *visit);
            }
        }
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let blocks = reply.get("content").items();
        let calls = blocks.clone().filter(|block| is_call(*block));
        check_calls(calls.clone().count())?;
        let refusals = Vec::from_iter(calls.map(|block| judge.refusal(&call(block, None))));
        if refusals.iter().all(Option::is_none) {
            return Ok(None);
        }
        // The API expects a turn's calls to come last in it.
        let before = blocks.clone().take_while(|block| !is_call(*block)).map(JsonText::from);
        let reasons = refusals.iter().flatten().map(|reason| text_block(reason).into());
        let mut kept = refusals.iter().map(Option::is_none);
        let rest = (blocks.skip_while(|block| !is_call(*block)))
            .filter(|block| !is_call(*block) || kept.next() == Some(true));
        let changed = reply.with(
            "content",
            JsonText::array(before.chain(reasons).chain(rest.map(JsonText::from))),
        );
        let has_calls = refusals.iter().any(Option::is_none);
        Ok(Some(end_turn(changed.view()).filter(|_| !has_calls).unwrap_or(changed)))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(MessagesStream::default())
    }
}

/// Any kind of call counts, known or not, except those that the provider runs itself.
fn is_call(block: JsonView) -> bool {
    match &*block.get("type").text() {
        "server_tool_use" | "mcp_tool_use" => false,
        kind => kind.ends_with("tool_use"),
    }
}

fn call(block: JsonView, streamed: Option<Json>) -> ToolCall {
    let [id, name, input] = block.pick(["id", "name", "input"]);
    ToolCall::new(&id.text(), &name.text(), streamed.unwrap_or_else(|| arguments(input)))
}

/// `None` unless it says that the turn stops for its calls.
fn end_turn(message: JsonView) -> Option<JsonText> {
    message.edit("stop_reason", |reason| (reason == "tool_use").then(|| "end_turn".into()))
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[derive(Default)]
struct MessagesStream {
    /// The indices of calls that have started and not stopped.
    unfinished: HashSet<Option<u64>>,
    /// The indices of calls that have had their verdict.
    judged: HashSet<Option<u64>>,
    refused: bool,
    kept: bool,
    ended: bool,
}

fn index(frame: &Frame) -> Option<u64> {
    frame.get("index").as_u64()
}

fn starts_call(frame: &Frame) -> bool {
    is_call(frame.get("content_block"))
}

impl ReplyStream for MessagesStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        match &*frame.kind() {
            _ if starts_call(frame) => {
                self.unfinished.insert(index(frame));
                self.judged.remove(&index(frame));
                FrameRole::Call
            }
            _ if self.judged.contains(&index(frame))
                && frame.get("delta").get("partial_json").is_string() =>
            {
                FrameRole::Late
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
    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Result<Vec<Frame>, Fault> {
        let mut calls: Vec<(&Frame, String)> = Vec::new();
        let mut latest = BTreeMap::new();
        let mut owners = Vec::new();
        for frame in &held {
            if starts_call(frame) {
                latest.insert(index(frame), calls.len());
                calls.push((frame, String::new()));
                check_calls(calls.len())?;
            }
            let owner = latest.get(&index(frame)).copied();
            if let Some(owner) = owner {
                calls[owner].1.push_str(&frame.get("delta").get("partial_json").text());
            }
            owners.push(owner);
        }
        let indices: Vec<_> = calls.iter().map(|(start, _)| index(start)).collect();
        self.judged.extend(&indices);
        let refusals: Vec<_> = (calls.into_iter())
            .map(|(start, written)| {
                let streamed = (!written.is_empty()).then(|| spelled(&written));
                judge.refusal(&call(start.get("content_block"), streamed))
            })
            .collect();
        self.kept |= refusals.iter().any(Option::is_none);
        if refusals.iter().all(Option::is_none) {
            return Ok(held);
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
                Some(Some(Some(index))) => frame.set("index", json!(index)),
                _ => {}
            }
            frames.push(frame);
        }
        Ok(frames)
    }

    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault> {
        if let Some(message) = Messages.judge_whole(frame.get("message"), judge)? {
            self.refused = true;
            frame.set("message", message);
        }
        self.kept |= frame.get("message").get("content").items().any(is_call);
        if self.refused && !self.kept {
            frame.change(frame.data.view().edit("delta", end_turn));
        }
        Ok(())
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
