//! OpenAI Chat Completions.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};

use super::{
    Api, Frame, FrameRole, HistoryItem, Judge, ReplyStream, ResultSlot, ToolCall, arguments,
    is_prompt, items, items_mut, prompts, text,
};

pub const DONE: &str = "[DONE]";

pub struct Chat;

impl Api for Chat {
    fn entries<'a>(&self, request: &'a Value) -> Vec<HistoryItem<'a>> {
        let mut entries = Vec::new();
        for (item, message) in items(&request["messages"]).iter().enumerate() {
            if is_prompt(message) {
                entries.extend(prompts(&message["content"]));
            } else if matches!(text(&message["role"]), "tool" | "function") {
                let id = text(&message["tool_call_id"]);
                let slot = ResultSlot { id, is_error: false, item, block: None, member: "content" };
                entries.push(HistoryItem::Result(slot));
            } else {
                entries.extend(
                    parts(message).map(|part| HistoryItem::Call(PartialCall::of(part).call())),
                );
            }
        }
        entries
    }

    fn judge_whole(&self, reply: &mut Value, judge: &mut dyn Judge) -> bool {
        let mut changed = false;
        for choice in items_mut(reply, "choices") {
            let refusals: Vec<_> = parts(&choice["message"])
                .map(|part| judge.refusal(&PartialCall::of(part).call()))
                .collect();
            if refusals.iter().all(Option::is_none) {
                continue;
            }
            changed = true;
            let mut kept = refusals.iter().map(Option::is_none);
            retain_parts(&mut choice["message"], |_| kept.next() == Some(true));
            for reason in refusals.iter().flatten() {
                let after_text = !text(&choice["message"]["content"]).is_empty();
                append(&mut choice["message"], after_text, reason);
            }
            if refusals.iter().all(Option::is_some) {
                end_without_calls(choice);
            }
        }
        changed
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ChatStream::default())
    }
}

/// The calls of a message, or the fragments of calls in a delta. `function_call` is the older form.
fn parts(message: &Value) -> impl Iterator<Item = &Value> {
    let older = Some(&message["function_call"]).filter(|call| call.is_object());
    items(&message["tool_calls"]).iter().chain(older)
}

/// Visits the same values as [`parts`].
fn retain_parts(message: &mut Value, mut keep: impl FnMut(&mut Value) -> bool) {
    let Value::Object(members) = message else { return };
    if let Some(Value::Array(calls)) = members.get_mut("tool_calls") {
        calls.retain_mut(&mut keep);
        if calls.is_empty() {
            members.remove("tool_calls");
        }
    }
    if members.get_mut("function_call").is_some_and(|call| call.is_object() && !keep(call)) {
        members.remove("function_call");
    }
}

fn append(message: &mut Value, after_text: bool, reason: &str) {
    let gap = if after_text { "\n\n" } else { "" };
    message["content"] = format!("{}{gap}{reason}", text(&message["content"])).into();
}

fn end_without_calls(choice: &mut Value) {
    if matches!(text(&choice["finish_reason"]), "tool_calls" | "function_call") {
        choice["finish_reason"] = "stop".into();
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
    fn of(part: &Value) -> Self {
        let mut draft = Self::default();
        draft.add(part);
        draft
    }

    fn add(&mut self, part: &Value) {
        self.custom |= part["custom"].is_object();
        let body = [&part["custom"], &part["function"]].into_iter().find(|body| body.is_object());
        let body = body.unwrap_or(part);
        if self.id.is_empty() {
            self.id = text(&part["id"]).to_owned();
        }
        // Some servers repeat the whole name in every fragment.
        if text(&body["name"]) != self.name {
            self.name.push_str(text(&body["name"]));
        }
        match &body[if self.custom { "input" } else { "arguments" }] {
            Value::Null => {}
            Value::String(fragment) => self.written.push_str(fragment),
            parsed => self.written.push_str(&parsed.to_string()),
        }
    }

    fn call(self) -> ToolCall {
        let written = self.written.into();
        let arguments = if self.custom { json!({"input": written}) } else { arguments(&written) };
        ToolCall::new(&self.id, &self.name, arguments)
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

fn index(value: &Value) -> u64 {
    value["index"].as_u64().unwrap_or_default()
}

/// The calls of one choice.
#[derive(Default)]
struct PartialCalls {
    drafts: Vec<PartialCall>,
    latest: HashMap<u64, usize>,
    /// The draft of each fragment, in the order of the stream.
    owners: Vec<usize>,
}

impl PartialCalls {
    /// Some servers give every call the same index, and tell them apart by id.
    fn add(&mut self, part: &Value) {
        let id = text(&part["id"]);
        let same = |&&at: &&usize| id.is_empty() || ["", id].contains(&&*self.drafts[at].id);
        let owner =
            self.latest.get(&index(part)).filter(same).copied().unwrap_or(self.drafts.len());
        if owner == self.drafts.len() {
            self.drafts.push(PartialCall::default());
        }
        self.drafts[owner].add(part);
        self.latest.insert(index(part), owner);
        self.owners.push(owner);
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
    owners: std::vec::IntoIter<usize>,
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

    fn apply(&mut self, choice: &mut Value, with_text: &mut HashSet<u64>) {
        let (position, mut reasons) = (index(choice), Vec::new());
        let Some(delta) = choice.get_mut("delta") else { return self.finish(choice) };
        retain_parts(delta, |part| match self.owners.next().map(|at| &mut self.edits[at]) {
            Some(CallEdit::Kept { index }) => {
                // Clients fail on a gap in the indices.
                if let Some(old) = part.get_mut("index") {
                    *old = json!(index);
                }
                true
            }
            Some(CallEdit::Refused(reason)) => {
                reasons.extend(reason.take());
                false
            }
            None => false,
        });
        for reason in reasons {
            append(delta, !with_text.insert(position), &reason);
        }
        self.finish(choice);
    }

    fn finish(&self, choice: &mut Value) {
        if self.kept == 0 {
            end_without_calls(choice);
        }
    }
}

impl ReplyStream for ChatStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        if frame.data == DONE {
            self.done = true;
            return FrameRole::Boundary;
        }
        let mut role = FrameRole::Other;
        for choice in items(&frame.data["choices"]) {
            *self.finished.entry(index(choice)).or_default() |= choice["finish_reason"].is_string();
            if !text(&choice["delta"]["content"]).is_empty() {
                self.with_text.insert(index(choice));
            }
            if parts(&choice["delta"]).next().is_some() {
                role = FrameRole::Call;
            }
        }
        role
    }

    fn judge_held(&mut self, mut held: Vec<Frame>, judge: &mut dyn Judge) -> Vec<Frame> {
        let mut choices: BTreeMap<u64, PartialCalls> = BTreeMap::new();
        for choice in held.iter().flat_map(|frame| items(&frame.data["choices"])) {
            parts(&choice["delta"])
                .for_each(|part| choices.entry(index(choice)).or_default().add(part));
        }
        let mut plans: HashMap<_, _> = (choices.into_iter())
            .map(|(choice, drafts)| (choice, ChoiceEdit::new(drafts, judge)))
            .filter(|(_, plan)| plan.kept < plan.edits.len())
            .collect();
        for frame in &mut held {
            for at in 0..items(&frame.data["choices"]).len() {
                if let Some(plan) = plans.get_mut(&index(&frame.data["choices"][at])) {
                    plan.apply(&mut frame.change()["choices"][at], &mut self.with_text);
                }
            }
        }
        held
    }

    /// Some servers end a stream with the whole message.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) {
        if Chat.judge_whole(&mut frame.data, judge) {
            frame.change();
        }
    }

    fn ended(&self) -> bool {
        self.done || (!self.finished.is_empty() && self.finished.values().all(|&finished| finished))
    }
}
