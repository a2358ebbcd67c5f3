//! A stream of Anthropic Messages.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::json;

use super::{Messages, call, end_turn, is_call, text_block};
use crate::channel::gateway::api::{
    Api, Fault, Frame, FrameRole, Judge, ReplyStream, check_calls, joined, spelled, with_usage,
};
use crate::channel::json::{self, JsonText, JsonView};

#[derive(Default)]
pub struct MessagesStream {
    /// The indices of calls that have started and not stopped.
    unfinished: HashSet<Option<u64>>,
    /// The indices of calls that have had their verdict.
    judged: HashSet<Option<u64>>,
    refused: bool,
    kept: bool,
    ended: bool,
    /// How many blocks the client has been sent.
    blocks: u64,
    /// A block was left out, so by the index of each later one, the index under which it is sent.
    renumbered: Option<HashMap<Option<u64>, u64>>,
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
                let is_first = !std::mem::replace(&mut self.ended, true);
                if is_first { FrameRole::End } else { FrameRole::Boundary }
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
                super::refusal(&call(start.get("content_block"), streamed), judge)
            })
            .collect();
        self.kept |= refusals.iter().any(Option::is_none);
        if refusals.iter().all(Option::is_none) {
            return Ok(held);
        }
        self.refused = true;

        if judge.is_parsed() {
            self.renumbered.get_or_insert_default();
        }
        let mut indices = indices.into_iter();
        let told = refusals.iter().flatten().filter(|_| !judge.is_parsed());
        let mut frames: Vec<_> = told
            .zip(&mut indices)
            .flat_map(|(reason, index)| {
                block_frames(JsonText::from(text_block(reason)).view(), index)
            })
            .collect();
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
        for part in frame.data.view().pick(["content_block", "delta"]) {
            super::given(part).into_iter().for_each(|item| judge.has_read(&item));
        }
        if frame.kind() == "content_block_start" {
            self.renumbered.iter_mut().for_each(|all| _ = all.insert(index(frame), self.blocks));
            self.blocks += 1;
        }
        if let Some(&moved) = self.renumbered.as_ref().and_then(|all| all.get(&index(frame))) {
            frame.set("index", json!(moved));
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

    fn splice(&mut self, mut last: Vec<Frame>, later: JsonView) -> Vec<Frame> {
        let Some(mut end) = last.pop_if(|frame| frame.kind() == "message_delta") else {
            return last;
        };
        let blocks = super::later_blocks(later).zip(self.blocks..);
        last.extend(blocks.flat_map(|(block, index)| block_frames(block, Some(index))));
        let stop =
            later.members().filter(|(key, _)| key.starts_with("stop_") || key == "container");
        end.change(Some(
            with_usage(later, end.data.view(), "usage").with("delta", JsonText::object(stop)),
        ));
        last.push(end);
        last
    }

    fn keep_alive(&self) -> Frame {
        Frame::typed(json!({"type": "ping"}))
    }
}

fn block_frames(block: JsonView, index: Option<u64>) -> Vec<Frame> {
    let [text, input] = block.pick(["text", "input"]);
    let (start, delta) = if text.is_string() {
        (block.with("text", ""), Some(json!({"type": "text_delta", "text": text.text()})))
    } else if input.is_object() {
        let delta = json!({"type": "input_json_delta", "partial_json": input.source()});
        (block.with("input", json!({})), Some(delta))
    } else {
        (block.into(), None)
    };
    let event = |kind: &str| {
        JsonText::from(json!({"type": format!("content_block_{kind}"), "index": index}))
    };
    let delta = delta.map(|delta| event("delta").with("delta", delta));
    let events = [Some(event("start").with("content_block", start)), delta, Some(event("stop"))];
    events.into_iter().flatten().map(Frame::typed).collect()
}

pub fn assemble(frames: &[Frame]) -> Option<JsonText> {
    const GROWING: [&str; 5] = ["text", "thinking", "signature", "content", "partial_json"];
    let start = frames.iter().find(|frame| frame.kind() == "message_start")?.get("message");
    let end = frames.iter().rfind(|frame| frame.kind() == "message_delta")?;
    let mut blocks = BTreeMap::<_, (JsonView, [String; 5])>::new();
    for frame in frames {
        let [block, delta] = frame.data.view().pick(["content_block", "delta"]);
        if block.is_object() {
            blocks.insert(index(frame), (block, Default::default()));
        } else if let Some((_, texts)) = blocks.get_mut(&index(frame)) {
            texts
                .iter_mut()
                .zip(delta.pick(GROWING))
                .for_each(|(text, more)| text.push_str(&more.text()));
        }
    }
    let whole = |(start, texts): (JsonView, [String; 5])| {
        let mut grown = GROWING.into_iter().zip(texts).filter(|(_, text)| !text.is_empty());
        grown.try_fold(JsonText::from(start), |block, (key, text)| match key {
            "partial_json" => Some(block.with("input", json::read(text.as_bytes()).ok()?)),
            _ => Some(block.with(key, &*format!("{}{text}", start.get(key).text()))),
        })
    };
    let blocks = blocks.into_values().map(whole).collect::<Option<Vec<_>>>()?;
    // The counts at the end replace those at the start.
    let usage = overlaid(start.get("usage"), end.get("usage"));
    let message = overlaid(start, end.get("delta")).with("usage", usage);
    Some(message.with("content", joined(start.get("content"), blocks)))
}

fn overlaid(base: JsonView, top: JsonView) -> JsonText {
    let members = base.members().chain(top.members().filter(|(_, value)| !value.is_null()));
    JsonText::object(BTreeMap::from_iter(members))
}
