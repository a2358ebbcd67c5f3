//! A stream of Chat Completions.
//!
//! Servers that imitate it cut calls up in many ways, and clients join the pieces in as many. Where two clients could
//! arrive at different calls, enforce sends each call that it judged in one piece.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};

use super::{Chat, PartialCall, end_without_calls, map_parts, parts};
use crate::channel::gateway::api::{
    Api, Fault, Frame, FrameRole, HistoryItem, Judge, ReplyStream, check_calls, with_usage,
};
use crate::channel::gateway::frame::DONE;
use crate::channel::json::{self, JsonText, JsonView};

/// Of one call's unfinished arguments. Past that, a fragment with its name continues it.
const MOST_PARSES: u8 = 32;

/// Nothing says that a call has had its last fragment, so calls are held to the end of the stream.
#[derive(Default)]
pub struct ChatStream {
    done: bool,
    /// Whether each choice has had its `finish_reason`.
    finished: HashMap<u64, bool>,
    with_text: HashSet<u64>,
    has_cited: bool,
}

fn index(value: JsonView) -> u64 {
    value.get("index").as_u64().unwrap_or_default()
}

struct StreamedPart {
    draft: PartialCall,
    /// The first fragment that has members of the server's own.
    extras: Option<JsonText>,
    /// It is a `function_call`, of which a message has one.
    is_older: bool,
    /// How often its arguments may still be parsed, to tell whether they are complete.
    tries: u8,
}

impl StreamedPart {
    fn is_complete(&mut self) -> bool {
        let written = self.draft.written.trim_end();
        if !written.ends_with('}') || self.tries == 0 {
            return false;
        }
        self.tries -= 1;
        json::read(written.as_bytes()).is_ok()
    }

    /// The whole call, as one fragment.
    fn whole(&self, index: Option<usize>) -> JsonText {
        let draft = &self.draft;
        let body = json!({"name": draft.name, draft.member(): draft.written});
        if self.is_older {
            return body.into();
        }
        let kind = if draft.custom { "custom" } else { "function" };
        let mut part = json!({"id": draft.id, "type": kind, kind: body});
        index.into_iter().for_each(|index| part["index"] = index.into());
        let part = JsonText::from(part);
        self.extras
            .as_ref()
            .map_or(part.clone(), |extras| super::signed(part.view(), extras.view()))
    }
}

/// The calls of one choice.
#[derive(Default)]
struct PartialCalls {
    calls: Vec<StreamedPart>,
    by_index: HashMap<u64, usize>,
    by_id: HashMap<String, usize>,
    /// The call of each fragment, in the order of the stream.
    owners: Vec<u32>,
    /// Not every client would join the fragments to these calls.
    is_ambiguous: bool,
}

impl PartialCalls {
    /// The call that a fragment continues.
    fn owner(&mut self, given: Option<u64>, (id, name): (&str, &str), text: &str) -> Option<usize> {
        let last = self.calls.len().checked_sub(1);
        let (at_index, with_id) = (given.and_then(|it| self.by_index.get(&it)), self.by_id.get(id));
        let at = match (at_index.copied(), with_id.copied()) {
            (Some(at), Some(named)) if self.calls[at].draft.id != id => named,
            (Some(at), _) => at,
            // A name at a new index starts a call, even where a server gives all calls one id.
            (None, _) if given.is_some() && !name.is_empty() => return None,
            (None, named) => named.or(last)?,
        };
        let call = &mut self.calls[at];
        if name.is_empty() || call.draft.name.is_empty() {
            return Some(at);
        }
        let has_new_id = !id.is_empty() && id != call.draft.id;
        let starts_anew = (has_new_id && (name != call.draft.name || call.draft.custom))
            || ((has_new_id || name != call.draft.name || text.trim_start().starts_with('{'))
                && call.is_complete());
        (!starts_anew).then_some(at)
    }

    /// Says whether the fragment starts a call.
    fn add(&mut self, part: JsonView, is_older: bool) -> bool {
        let [id, given] = part.pick(["id", "index"]);
        let [name, text] = super::body(part).pick(["name", "arguments"]);
        let (id, name, given) = (id.text(), name.text(), given.as_u64());
        let found = self.owner(given, (&id, &name), &text.text());
        let at = found.unwrap_or(self.calls.len());
        if found.is_none() {
            let draft = PartialCall::default();
            self.calls.push(StreamedPart { draft, extras: None, is_older, tries: MOST_PARSES });
        }
        let call = &mut self.calls[at];
        let changes = |old: &str, new: &str| !old.is_empty() && !new.is_empty() && old != new;
        self.is_ambiguous |= given.map_or(at > 0, |given| given != at as u64)
            || changes(&call.draft.id, &id)
            || changes(&call.draft.name, &name)
            || (found.is_some() && !text.is_string() && !text.is_null());
        call.draft.add(part);
        if call.extras.is_none() && super::extras(part).next().is_some() {
            call.extras = Some(part.into());
        }
        self.by_index.extend(given.map(|given| (given, at)));
        if !id.is_empty() && id == call.draft.id {
            self.by_id.insert(id.into(), at);
        }
        self.owners.push(at as u32);
        found.is_none()
    }
}

/// The calls of each choice.
fn join(frames: &[Frame]) -> Result<BTreeMap<u64, PartialCalls>, Fault> {
    let (mut choices, mut calls) = (BTreeMap::<u64, PartialCalls>::new(), 0);
    for choice in frames.iter().flat_map(|frame| frame.get("choices").items()) {
        let (index, delta) = (index(choice), choice.get("delta"));
        let listed = delta.get("tool_calls").items().count();
        for (position, part) in parts(delta).enumerate() {
            calls += usize::from(choices.entry(index).or_default().add(part, position >= listed));
            check_calls(calls)?;
        }
    }
    Ok(choices)
}

enum CallEdit {
    /// Its fragments pass, under this index. The first takes the signature of a refused call, if there is one.
    Kept { index: usize, signature: Option<JsonText> },
    /// This takes the place of its first fragment.
    Whole(Option<JsonText>),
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
    /// `None` if they pass as they are.
    fn new(joined: PartialCalls, judge: &mut dyn Judge) -> Option<Self> {
        let (mut kept, rewrites) = (0, joined.is_ambiguous && judge.is_enforcing());
        let mut first = joined.calls.first().and_then(|call| call.extras.clone());
        let edit = |call: &StreamedPart| {
            if let Some(reason) = judge.refusal(&call.draft.call()) {
                return CallEdit::Refused((!judge.is_parsed()).then_some(reason));
            }
            let (index, signature) = (kept, first.take().filter(|_| call.extras.is_none()));
            kept += 1;
            if !rewrites {
                return CallEdit::Kept { index, signature };
            }
            let whole = call.whole(Some(index));
            CallEdit::Whole(Some(
                signature.map_or(whole.clone(), |it| super::signed(whole.view(), it.view())),
            ))
        };
        let edits = Vec::from_iter(joined.calls.iter().map(edit));
        (rewrites || kept < edits.len()).then(|| Self {
            edits,
            owners: joined.owners.into_iter(),
            kept,
        })
    }

    fn apply(&mut self, choice: JsonView, with_text: &mut HashSet<u64>) -> JsonText {
        let mut reasons = Vec::new();
        let changed = choice.edit("delta", |delta| {
            let delta =
                map_parts(delta, |part| match &mut self.edits[self.owners.next()? as usize] {
                    // Clients fail on a gap in the indices.
                    CallEdit::Kept { index, signature } => {
                        let part = part
                            .edit("index", |_| Some(json!(index).into()))
                            .unwrap_or(part.into());
                        Some(
                            signature
                                .take()
                                .map_or(part.clone(), |it| super::signed(part.view(), it.view())),
                        )
                    }
                    CallEdit::Whole(whole) => whole.take(),
                    CallEdit::Refused(reason) => {
                        reasons.extend(reason.take());
                        None
                    }
                });
            if reasons.is_empty() {
                return Some(delta);
            }
            let gap = if with_text.insert(index(choice)) { "" } else { "\n\n" };
            let text =
                format!("{}{gap}{}", delta.view().get("content").text(), reasons.join("\n\n"));
            Some(delta.with("content", &*text))
        });
        let choice = changed.unwrap_or_else(|| choice.into());
        if self.kept == 0 { end_without_calls(choice) } else { choice }
    }
}

impl ReplyStream for ChatStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        if frame.data.view() == DONE {
            self.done = true;
            return FrameRole::End;
        }
        let mut role = FrameRole::Other;
        self.has_cited |= frame.get("citations").items().next().is_some();
        for choice in frame.get("choices").items() {
            let [delta, reason] = choice.pick(["delta", "finish_reason"]);
            *self.finished.entry(index(choice)).or_default() |= reason.is_string();
            let [content, annotations] = delta.pick(["content", "annotations"]);
            self.has_cited |= annotations.items().next().is_some();
            if !content.text().is_empty() {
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
        if self.has_cited {
            judge.has_read(&HistoryItem::UNREADABLE);
        }
        let plan = |(choice, calls)| Some((choice, ChoiceEdit::new(calls, judge)?));
        let mut plans = HashMap::<_, _>::from_iter(join(&held)?.into_iter().filter_map(plan));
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

    fn splice(&mut self, mut last: Vec<Frame>, later: JsonView) -> Vec<Frame> {
        let end = last.iter().rposition(|frame| frame.get("choices").items().next().is_some());
        let Some((end, choice)) = end.zip(super::only_choice(later)) else { return last };
        let mut numbers = 0..;
        let message = choice.get("message").without("role");
        let mut delta = map_parts(message.view(), |part| match part.member("id") {
            Some(_) => Some(part.with("index", json!(numbers.next()))),
            None => Some(part.into()),
        });
        if let Some(text) =
            delta.view().get("content").as_str().filter(|_| self.with_text.contains(&0))
        {
            delta = delta.view().with("content", &*format!("\n\n{text}"));
        }
        let chunk = last[end].data.view().without("usage");
        let chunk = |delta: JsonText, reason: JsonView| {
            let choice = JsonText::from(json!({"index": 0}))
                .with("delta", delta)
                .with("finish_reason", reason);
            Frame::typed(chunk.view().with("choices", JsonText::array([choice])))
        };
        let chunks =
            [chunk(delta, JsonView::NULL), chunk(json!({}).into(), choice.get("finish_reason"))];
        let unfinished =
            |choice: JsonView| choice.edit("finish_reason", |_| Some(Value::Null.into()));
        for frame in &mut last {
            frame.change(frame.data.view().edit("choices", |all| all.edit_items(unfinished)));
        }
        if let Some(counted) = last.iter_mut().rfind(|frame| frame.get("usage").is_object()) {
            counted.change(Some(with_usage(later, counted.data.view(), "usage")));
        }
        last.splice(end + 1..end + 1, chunks);
        last
    }

    fn ended(&self) -> bool {
        self.done || (!self.finished.is_empty() && self.finished.values().all(|&finished| finished))
    }
}

/// `None` for a stream of several choices.
pub fn assemble(frames: &[Frame]) -> Option<JsonText> {
    // Some providers want the model's reasoning back with its calls.
    let mut texts = ["content", "refusal", "reasoning_content"].map(|key| (key, String::new()));
    let (mut reason, mut details) = (JsonView::NULL, Vec::new());
    for choice in frames.iter().flat_map(|frame| frame.get("choices").items()) {
        let [delta, own_reason] = choice.pick(["delta", "finish_reason"]);
        texts.iter_mut().for_each(|(key, text)| text.push_str(&delta.get(key).text()));
        details.extend(delta.get("reasoning_details").items());
        reason = if own_reason.is_string() { own_reason } else { reason };
        (index(choice) == 0).then_some(())?;
    }
    let calls = join(frames).ok()?.remove(&0).unwrap_or_default().calls;
    let (older, listed): (Vec<_>, Vec<_>) = calls.iter().partition(|call| call.is_older);
    let mut members = vec![("role", JsonText::from("assistant"))];
    members.extend(
        texts.iter().filter(|it| !it.1.is_empty()).map(|(key, text)| (*key, (&**text).into())),
    );
    members.extend((!details.is_empty()).then(|| ("reasoning_details", JsonText::array(details))));
    members.extend(older.first().map(|call| ("function_call", call.whole(None))));
    members.extend(
        (!listed.is_empty())
            .then(|| ("tool_calls", JsonText::array(listed.iter().map(|it| it.whole(None))))),
    );
    let reason = if reason.is_null() { "stop".into() } else { JsonText::from(reason) };
    let choice =
        JsonText::object([("finish_reason", reason), ("message", JsonText::object(members))]);
    let usage = frames.iter().rev().map(|frame| frame.get("usage")).find(|usage| usage.is_object());
    Some(JsonText::object([
        ("choices", JsonText::array([choice])),
        ("usage", usage.unwrap_or(JsonView::NULL).into()),
    ]))
}
