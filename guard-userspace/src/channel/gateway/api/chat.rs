//! OpenAI Chat Completions.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::json;

use super::{
    Api, Fault, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall,
    check_calls, is_prompt, prompts, spelled,
};
use crate::channel::json::{JsonText, JsonView};

pub const DONE: &str = "[DONE]";

pub struct Chat;

impl Api for Chat {
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        for message in request.get("messages").items() {
            let [role, content, id] = message.pick(["role", "content", "tool_call_id"]);
            if is_prompt(role) {
                prompts(content).for_each(&mut *visit);
            } else if role == "tool" || role == "function" {
                let (id, holder) = (id.text(), message);
                visit(HistoryItem::Result(ResultSlot {
                    id,
                    is_error: false,
                    holder,
                    member: "content",
                }));
            } else {
                parts(message)
                    .for_each(|part| visit(HistoryItem::Call(PartialCall::of(part).call())));
            }
        }
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let choices = reply.get("choices").items();
        check_calls(choices.clone().flat_map(|choice| parts(choice.get("message"))).count())?;
        Ok(reply.replace(choices.filter_map(|choice| {
            let message = choice.get("message");
            let refusals: Vec<_> =
                parts(message).map(|part| judge.refusal(&PartialCall::of(part).call())).collect();
            let reasons = Vec::from_iter(refusals.iter().flatten().map(String::as_str));
            if reasons.is_empty() {
                return None;
            }
            let mut kept = refusals.iter().map(Option::is_none);
            let message = map_parts(message, |part| kept.next()?.then(|| part.into()));
            let after_text = !message.view().get("content").text().is_empty();
            let changed = choice.with("message", append(message, after_text, &reasons));
            let has_calls = reasons.len() < refusals.len();
            Some((choice, if has_calls { changed } else { end_without_calls(changed) }))
        })))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ChatStream::default())
    }
}

/// The calls of a message, or the fragments of calls in a delta. `function_call` is the older form.
fn parts(message: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> {
    let [calls, older] = message.pick(["tool_calls", "function_call"]);
    calls.items().chain(older.is_object().then_some(older))
}

/// Visits the same values as [`parts`], and leaves out those for which `new` gives nothing.
fn map_parts(message: JsonView, mut new: impl FnMut(JsonView) -> Option<JsonText>) -> JsonText {
    let [calls, older] = message.pick(["tool_calls", "function_call"]);
    let mut message = JsonText::from(message);
    let mut put = |key, value| {
        message = match value {
            Some(value) => message.view().with(key, value),
            None => message.view().without(key),
        }
    };
    if calls.is_array() {
        let kept = JsonText::array(calls.items().filter_map(&mut new));
        put("tool_calls", Some(kept).filter(|kept| kept.view().items().next().is_some()));
    }
    if older.is_object() {
        put("function_call", new(older));
    }
    message
}

fn append(message: JsonText, after_text: bool, reasons: &[&str]) -> JsonText {
    let gap = if after_text { "\n\n" } else { "" };
    let text = format!("{}{gap}{}", message.view().get("content").text(), reasons.join("\n\n"));
    message.with("content", &*text)
}

fn end_without_calls(choice: JsonText) -> JsonText {
    let reason = choice.view().get("finish_reason");
    if reason == "tool_calls" || reason == "function_call" {
        choice.with("finish_reason", "stop")
    } else {
        choice
    }
}

/// A call, as far as its fragments have come.
#[derive(Default)]
struct PartialCall {
    id: String,
    name: String,
    written: String,
    custom: bool,
}

impl PartialCall {
    fn of(part: JsonView) -> Self {
        let mut draft = Self::default();
        draft.add(part);
        draft
    }

    fn add(&mut self, part: JsonView) {
        let [id, custom, function] = part.pick(["id", "custom", "function"]);
        self.custom |= custom.is_object();
        let body = [custom, function].into_iter().find(|body| body.is_object()).unwrap_or(part);
        if self.id.is_empty() {
            self.id = id.text().into();
        }
        let [name, fragment] = body.pick(["name", if self.custom { "input" } else { "arguments" }]);
        // Some servers repeat the whole name in every fragment.
        if name.text() != self.name {
            self.name.push_str(&name.text());
        }
        if !fragment.is_null() {
            self.written.push_str(&fragment.as_str().unwrap_or(fragment.source().into()));
        }
    }

    fn call(self) -> ToolCall {
        let Self { id, name, written, custom } = self;
        let arguments = if custom { json!({"input": written}).into() } else { spelled(&written) };
        ToolCall::new(&id, &name, arguments)
    }
}

/// Nothing says that a call has had its last fragment, so calls are held to the end of the stream.
#[derive(Default)]
struct ChatStream {
    done: bool,
    /// Whether each choice has had its `finish_reason`.
    finished: HashMap<u64, bool>,
    with_text: HashSet<u64>,
}

fn index(value: JsonView) -> u64 {
    value.get("index").as_u64().unwrap_or_default()
}

/// The calls of one choice.
#[derive(Default)]
struct PartialCalls {
    drafts: Vec<PartialCall>,
    latest: HashMap<u64, usize>,
    /// The draft of each fragment, in the order of the stream.
    owners: Vec<u32>,
}

impl PartialCalls {
    /// Some servers give every call the same index, and tell them apart by id. Says whether it starts a call.
    fn add(&mut self, part: JsonView) -> bool {
        let id = &*part.get("id").text();
        let same = |&&at: &&usize| id.is_empty() || ["", id].contains(&&*self.drafts[at].id);
        let owner =
            self.latest.get(&index(part)).filter(same).copied().unwrap_or(self.drafts.len());
        let is_new = owner == self.drafts.len();
        if is_new {
            self.drafts.push(PartialCall::default());
        }
        self.drafts[owner].add(part);
        self.latest.insert(index(part), owner);
        self.owners.push(owner as u32);
        is_new
    }
}

enum CallEdit {
    Kept {
        index: usize,
    },
    /// The reason is taken when it is told.
    Refused(Option<String>),
}

/// What becomes of the fragments of one choice.
struct ChoiceEdit {
    edits: Vec<CallEdit>,
    owners: std::vec::IntoIter<u32>,
    kept: usize,
}

impl ChoiceEdit {
    fn new(PartialCalls { drafts, owners, .. }: PartialCalls, judge: &mut dyn Judge) -> Self {
        let mut kept = 0;
        let edit = |draft: PartialCall| match judge.refusal(&draft.call()) {
            None => {
                kept += 1;
                CallEdit::Kept { index: kept - 1 }
            }
            reason => CallEdit::Refused(reason),
        };
        let edits = drafts.into_iter().map(edit).collect();
        Self { edits, owners: owners.into_iter(), kept }
    }

    fn apply(&mut self, choice: JsonView, with_text: &mut HashSet<u64>) -> JsonText {
        let mut reasons = Vec::new();
        let changed = choice.edit("delta", |delta| {
            let delta =
                map_parts(delta, |part| match &mut self.edits[self.owners.next()? as usize] {
                    // Clients fail on a gap in the indices.
                    CallEdit::Kept { index } => Some(
                        part.edit("index", |_| Some(json!(index).into()))
                            .unwrap_or_else(|| part.into()),
                    ),
                    CallEdit::Refused(reason) => {
                        reasons.extend(reason.take());
                        None
                    }
                });
            let reasons = Vec::from_iter(reasons.iter().map(String::as_str));
            if reasons.is_empty() {
                return Some(delta);
            }
            Some(append(delta, !with_text.insert(index(choice)), &reasons))
        });
        let choice = changed.unwrap_or_else(|| choice.into());
        if self.kept == 0 { end_without_calls(choice) } else { choice }
    }
}

impl ReplyStream for ChatStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        if frame.data.view() == DONE {
            self.done = true;
            return FrameRole::Boundary;
        }
        let mut role = FrameRole::Other;
        for choice in frame.get("choices").items() {
            let [delta, reason] = choice.pick(["delta", "finish_reason"]);
            *self.finished.entry(index(choice)).or_default() |= reason.is_string();
            if !delta.get("content").text().is_empty() {
                self.with_text.insert(index(choice));
            }
            if parts(delta).next().is_some() {
                role = if self.done { FrameRole::Late } else { FrameRole::Call };
            }
        }
        role
    }

    fn judge_held(
        &mut self,
        mut held: Vec<Frame>,
        judge: &mut dyn Judge,
    ) -> Result<Vec<Frame>, Fault> {
        let (mut choices, mut calls) = (BTreeMap::<u64, PartialCalls>::new(), 0);
        for choice in held.iter().flat_map(|frame| frame.get("choices").items()) {
            let index = index(choice);
            for part in parts(choice.get("delta")) {
                calls += usize::from(choices.entry(index).or_default().add(part));
                check_calls(calls)?;
            }
        }
        let mut plans: HashMap<_, _> = (choices.into_iter())
            .map(|(choice, drafts)| (choice, ChoiceEdit::new(drafts, judge)))
            .filter(|(_, plan)| plan.kept < plan.edits.len())
            .collect();
        if plans.is_empty() {
            return Ok(held);
        }
        let mut apply = |choice: JsonView| {
            Some(plans.get_mut(&index(choice))?.apply(choice, &mut self.with_text))
        };
        for frame in &mut held {
            frame.change(frame.data.view().edit("choices", |all| all.edit_items(&mut apply)));
        }
        Ok(held)
    }

    /// Some servers end a stream with the whole message.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault> {
        frame.change(Chat.judge_whole(frame.data.view(), judge)?);
        Ok(())
    }

    fn ended(&self) -> bool {
        self.done || (!self.finished.is_empty() && self.finished.values().all(|&finished| finished))
    }
}
