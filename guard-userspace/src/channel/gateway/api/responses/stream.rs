//! A stream of OpenAI Responses.

use std::collections::{HashMap, HashSet};

use serde_json::json;

use super::{Responses, is_call, refusal, stand_in};
use crate::channel::gateway::api::{Api, Fault, Frame, FrameRole, Judge, ReplyStream, check_calls};
use crate::channel::json::{JsonText, JsonView};

const ADDED: &str = "response.output_item.added";
const DONE: &str = "response.output_item.done";

#[derive(Default)]
pub struct ResponsesStream {
    /// The `call_id` of each call that was added and is not done.
    unfinished: HashSet<String>,
    /// The next `sequence_number`.
    sequence: Option<u64>,
    /// A refusal has changed the number of events, so the upstream's sequence numbers no longer fit.
    renumber: bool,
    /// The ids of calls whose results the provider has put into the reply.
    answered: HashSet<String>,
    /// How many items the client has been sent.
    items: u64,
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
    fn refusal(self, answered: &HashSet<String>, judge: &mut dyn Judge) -> Option<Vec<Frame>> {
        let added = self.first.get("item");
        if [added].into_iter().chain(self.done).all(|it| super::is_answered(it, answered)) {
            return None;
        }
        let member = if added.get("type") == "custom_tool_call" { "input" } else { "arguments" };
        let spelled = (!self.written.is_empty())
            .then(|| added.with(member, &*format!("{}{}", added.get(member).text(), self.written)));
        let copies = match &spelled {
            None => [self.done.or(Some(added)), None],
            Some(spelled) => [self.done, Some(spelled.view())],
        };
        let reason = copies.into_iter().flatten().find_map(|item| refusal(item, judge))?;
        let message =
            JsonText::from(stand_in(added, Some(&*reason).filter(|_| !judge.is_parsed())));
        Some(item_frames(
            message.view(),
            self.first.get("output_index").as_u64().unwrap_or_default(),
        ))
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
        self.answered.extend(super::hosted_result_id(item).map(Into::into));
        match &*frame.kind() {
            kind if is_call(item) => {
                let id = super::call_id(item);
                match kind {
                    DONE => self.unfinished.remove(&*id),
                    _ => self.unfinished.insert(id.into()),
                };
                FrameRole::Call
            }
            ADDED | DONE if self.unfinished.is_empty() => FrameRole::Boundary,
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.ended = true;
                FrameRole::End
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
        let mut replacements: Vec<_> =
            calls.into_iter().map(|call| call.refusal(&self.answered, judge)).collect();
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
        if frame.kind() == DONE {
            self.items += 1;
            super::given(frame.get("item")).into_iter().for_each(|item| judge.has_read(&item));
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

    /// A client checks that the response keeps its id.
    fn splice(&mut self, mut last: Vec<Frame>, later: JsonView) -> Vec<Frame> {
        let Some(mut end) = last.pop() else { return last };
        let first = end.get("response");
        let items = later.get("output").items().zip(self.items..);
        let mut added = Vec::from_iter(items.flat_map(|(item, index)| item_frames(item, index)));
        let mut merged = Responses.merge(first, later).with("id", first.get("id"));
        // Some servers leave the items out of the closing event.
        if first.get("output").items().next().is_none() {
            merged = merged.with("output", json!([]));
        }
        let sequence = end.get("sequence_number").as_u64();
        let status = later.get("status").as_str().unwrap_or("completed".into());
        end = Frame::typed(
            end.data.view().with("response", merged).with("type", &*format!("response.{status}")),
        );
        added.push(end);
        for (frame, number) in
            added.iter_mut().zip(sequence.into_iter().flat_map(|first| first..=u64::MAX))
        {
            frame.set("sequence_number", json!(number));
        }
        last.extend(added);
        last
    }

    fn ended(&self) -> bool {
        self.ended
    }
}

/// The events in which a provider would have streamed this item.
fn item_frames(item: JsonView, output_index: u64) -> Vec<Frame> {
    let [kind, id, content, arguments] = item.pick(["type", "id", "content", "arguments"]);
    let event = |kind: &str| JsonText::from(json!({"type": kind, "output_index": output_index}));
    let inner = |kind: &str| event(&format!("response.{kind}")).with("item_id", id);
    let (mut start, mut events) = (JsonText::from(item), Vec::new());
    if kind == "function_call" {
        start = item.with("arguments", "");
        events.push(inner("function_call_arguments.delta").with("delta", arguments));
        events.push(inner("function_call_arguments.done").with("arguments", arguments));
    } else if kind == "message" {
        start = item.with("content", json!([])).with("status", "in_progress");
        for (index, part) in content.items().enumerate() {
            let inner = |kind: &str| inner(kind).with("content_index", json!(index));
            let (name, key) = if part.get("type") == "refusal" {
                ("refusal", "refusal")
            } else {
                ("output_text", "text")
            };
            let text = |end: &str, member| {
                inner(&format!("{name}.{end}"))
                    .with(member, part.get(key))
                    .with("logprobs", json!([]))
            };
            events.extend([
                inner("content_part.added").with("part", part.with(key, "")),
                text("delta", "delta"),
                text("done", key),
                inner("content_part.done").with("part", part),
            ]);
        }
    }
    let all = [event(ADDED).with("item", start)]
        .into_iter()
        .chain(events)
        .chain([event(DONE).with("item", item)]);
    all.map(Frame::typed).collect()
}

pub fn assemble(frames: &[Frame]) -> Option<JsonText> {
    let is_end =
        |frame: &&Frame| matches!(&*frame.kind(), "response.completed" | "response.incomplete");
    let response = frames.iter().rfind(is_end)?.get("response");
    if response.get("output").items().next().is_some() {
        return Some(response.into());
    }
    let items = frames.iter().filter(|frame| frame.kind() == DONE).map(|frame| frame.get("item"));
    Some(response.with("output", JsonText::array(items)))
}
