//! Gemini's own API, also as Vertex serves it. Each event of a stream has the form of a whole reply.
//!
//! A call need have no id, and clients make up their own. So a call is known by its name and its place in its turn.

use std::collections::HashMap;

use serde_json::json;

use super::{
    Api, Fault, Frame, FrameRole, HistoryItem, Judge, ReplyStream, RequestManner, ResultSlot,
    ToolCall, arguments, check_calls, joined, prompt_part, with_usage,
};
use crate::channel::json::{JsonText, JsonView};

const SIGNATURE: &str = "thoughtSignature";
const USAGE: &str = "usageMetadata";

pub struct Gemini;

/// The API takes each name in both spellings.
fn field<'a>(object: JsonView<'a>, name: &str) -> JsonView<'a> {
    let is_name = |key: &str| {
        let letters = key.bytes().filter(|letter| *letter != b'_');
        letters.map(|it| it.to_ascii_lowercase()).eq(name.bytes().map(|it| it.to_ascii_lowercase()))
    };
    let found = object.members().find(|(key, value)| is_name(key) && !value.is_null());
    found.map_or(JsonView::NULL, |(_, value)| value)
}

/// It takes one value for a list of one.
fn each(list: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> + Clone {
    list.items().chain(list.is_object().then_some(list))
}

fn parts(candidate: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> + Clone {
    each(candidate.get("content").get("parts"))
}

fn function(part: JsonView) -> Option<JsonView> {
    Some(field(part, "functionCall")).filter(|it| it.is_object())
}

/// How many calls, or results, of each name a turn has had.
#[derive(Default)]
struct Places(HashMap<String, usize>);

impl Places {
    fn id(&self, named: JsonView) -> String {
        let name = named.get("name").text();
        format!("{name}:{}", self.0.get(&*name).unwrap_or(&0))
    }

    fn count(&mut self, named: JsonView) {
        *self.0.entry(named.get("name").text().into()).or_default() += 1;
    }

    fn call(&self, function: JsonView) -> ToolCall {
        ToolCall::new(
            &self.id(function),
            &function.get("name").text(),
            arguments(function.get("args")),
        )
    }
}

/// What the provider has put before the model, if this part shows any.
fn given(part: JsonView<'_>) -> Option<HistoryItem<'_>> {
    [("codeExecutionResult", "code_execution"), ("toolResponse", "provider_tool")]
        .into_iter()
        .find_map(|(key, tool)| {
            let content = Some(field(part, key)).filter(|it| it.is_object())?;
            Some(HistoryItem::Fetched { id: "".into(), tool: tool.into(), content })
        })
}

/// Clients wrap a tool's result in an object of one member, which no other channel would show.
fn slot<'a>(id: String, result: JsonView<'a>) -> ResultSlot<'a> {
    let response = result.get("response");
    let mut members = response.members();
    let only = members.next().filter(|_| members.next().is_none());
    let member = only.and_then(|(key, _)| {
        ["output", "result", "content", "error"].into_iter().find(|it| key == *it)
    });
    let (holder, member) = member.map_or((result, "response"), |member| (response, member));
    ResultSlot { id: id.into(), is_error: member == "error", holder, member }
}

impl Api for Gemini {
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let request = Some(field(request, "generateContentRequest"))
            .filter(|it| it.is_object())
            .unwrap_or(request);
        each(field(request, "systemInstruction").get("parts"))
            .for_each(|part| visit(prompt_part("system", part)));
        // The pages that its own tools read show only at the end of a reply, if at all.
        let mut kinds =
            each(request.get("tools")).flat_map(JsonView::members).filter(|(_, it)| !it.is_null());
        if kinds.any(|(kind, _)| !kind.starts_with("function") && !kind.starts_with("code"))
            || field(request, "cachedContent").is_string()
        {
            visit(HistoryItem::UNREADABLE);
        }
        let (mut places, mut was_models) = (Places::default(), false);
        for content in each(request.get("contents")) {
            let is_models = content.get("role").text().eq_ignore_ascii_case("model");
            if std::mem::replace(&mut was_models, is_models) != is_models {
                places = Places::default();
            }
            is_models.then(|| visit(HistoryItem::Turn));
            for part in each(content.get("parts")) {
                let result = field(part, "functionResponse");
                if let Some(function) = function(part) {
                    visit(HistoryItem::Call(places.call(function)));
                    places.count(function);
                } else if result.is_object() {
                    visit(HistoryItem::Result(slot(places.id(result), result)));
                    places.count(result);
                } else if let Some(item) =
                    given(part).or_else(|| (!is_models).then(|| prompt_part("user", part)))
                {
                    visit(item);
                }
            }
        }
    }

    fn manner(&self, request: JsonView) -> Result<RequestManner, Fault> {
        let calling = field(field(request, "toolConfig"), "functionCallingConfig");
        if field(calling, "streamFunctionCallArguments").is_true() {
            return Err(Fault::PartialArguments);
        }
        let is_parsed =
            field(field(request, "generationConfig"), "responseMimeType").text().contains("json");
        Ok(RequestManner { is_parsed, ..RequestManner::default() })
    }

    /// Without `alt=sse`, a stream is a list of replies.
    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let mut turns = TurnEdits::default();
        let changes =
            each(reply).map(|piece| Ok(turns.judge(piece, judge)?.map(|new| (piece, new))));
        let mut changes =
            changes.filter_map(Result::transpose).collect::<Result<Vec<_>, Fault>>()?;
        Ok(if reply.is_object() { changes.pop().map(|it| it.1) } else { reply.replace(changes) })
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(GeminiStream::default())
    }

    fn assemble(&self, frames: &[Frame]) -> Option<JsonText> {
        let candidates = frames.iter().flat_map(|frame| frame.get("candidates").items());
        let last = candidates.clone().last().filter(|it| it.get("finishReason").is_string())?;
        candidates.clone().all(|it| index(it) == 0).then_some(())?;
        let usage = frames.iter().rev().map(|frame| frame.get(USAGE)).find(|it| it.is_object());
        let reply = frames.last()?.data.view().with(USAGE, usage.unwrap_or(JsonView::NULL));
        Some(with_parts(reply.view(), last, JsonText::array(candidates.flat_map(parts))))
    }

    fn follow_up(&self, request: JsonView, reply: JsonView, judge: &dyn Judge) -> Option<JsonText> {
        let candidate = only_candidate(reply)?;
        let results = parts(candidate).filter_map(function).map(|function| {
            let response = json!({"error": judge.reason(&Places::default().call(function))});
            let result = function.without("args").with("response", response);
            JsonText::object([("functionResponse", result)])
        });
        let turn = |role, parts| JsonText::from(json!({"role": role})).with("parts", parts);
        let turns = [
            turn("model", JsonText::array(parts(candidate))),
            turn("user", JsonText::array(results)),
        ];
        request.edit("contents", |all| {
            Some(JsonText::array(each(all).map(JsonText::from).chain(turns)))
        })
    }

    fn refusal_reply(&self, like: JsonView, reason: &str) -> JsonText {
        let candidate = JsonText::from(json!({"finishReason": "OTHER", "finishMessage": reason}));
        with_parts(like.without(USAGE).view(), candidate.view(), json!([]).into())
    }

    fn merge(&self, first: JsonView, later: JsonView) -> JsonText {
        let Some((said, candidate)) = only_candidate(first).zip(only_candidate(later)) else {
            return first.into();
        };
        let all = joined(said.get("content").get("parts"), parts(candidate).map(JsonText::from));
        with_parts(with_usage(first, later, USAGE).view(), candidate, all)
    }
}

fn index(candidate: JsonView) -> u64 {
    candidate.get("index").as_u64().unwrap_or_default()
}

fn only_candidate(reply: JsonView) -> Option<JsonView> {
    let mut candidates = reply.get("candidates").items();
    candidates.next().filter(|_| candidates.next().is_none())
}

fn with_parts(reply: JsonView, candidate: JsonView, parts: JsonText) -> JsonText {
    let content = JsonText::from(json!({"role": "model"})).with("parts", parts);
    reply.with("candidates", JsonText::array([candidate.with("content", content)]))
}

/// For each candidate: the places of the calls that were kept, and the signature of a refused call that came before any.
#[derive(Default)]
struct TurnEdits {
    turns: HashMap<u64, (Places, Option<JsonText>)>,
    calls: usize,
}

impl TurnEdits {
    fn judge(&mut self, piece: JsonView, judge: &mut dyn Judge) -> Result<Option<JsonText>, Fault> {
        let mut changes = Vec::new();
        for candidate in piece.get("candidates").items() {
            let key = index(candidate);
            for part in parts(candidate) {
                given(part).into_iter().for_each(|item| judge.has_read(&item));
                let Some(function) = function(part) else { continue };
                if !field(function, "partialArgs").is_null()
                    || field(function, "willContinue").is_true()
                {
                    judge.tolerate(Fault::PartialArguments)?;
                }
                self.calls += 1;
                check_calls(self.calls)?;
                let (places, signature) = self.turns.entry(key).or_default();
                let own = part.member(SIGNATURE);
                if let Some(reason) = judge.refusal(&places.call(function)) {
                    *signature =
                        signature.take().or(own.filter(|_| places.0.is_empty()).map(Into::into));
                    let text =
                        if judge.is_parsed() { String::new() } else { format!("{reason}\n\n") };
                    changes.push((part, json!({"text": text}).into()));
                    continue;
                }
                places.count(function);
                // Only the first call of a turn is signed, and the API rejects a history in which it is not.
                changes.extend(
                    signature
                        .take()
                        .filter(|_| own.is_none())
                        .map(|it| (part, part.with(SIGNATURE, it))),
                );
            }
        }
        Ok(piece.replace(changes))
    }
}

/// The first call is held to the end, where a later reply may have to be put in.
#[derive(Default)]
struct GeminiStream {
    ended: bool,
}

impl ReplyStream for GeminiStream {
    fn role(&mut self, frame: &Frame) -> FrameRole {
        let [candidates, feedback] = frame.data.view().pick(["candidates", "promptFeedback"]);
        self.ended |= feedback.get("blockReason").is_string()
            || candidates.items().any(|it| it.get("finishReason").is_string());
        if candidates.items().flat_map(parts).any(|part| function(part).is_some()) {
            FrameRole::Call
        } else {
            FrameRole::Other
        }
    }

    fn judge_held(
        &mut self,
        mut held: Vec<Frame>,
        judge: &mut dyn Judge,
    ) -> Result<Vec<Frame>, Fault> {
        let mut turns = TurnEdits::default();
        for frame in &mut held {
            frame.change(turns.judge(frame.data.view(), judge)?);
        }
        Ok(held)
    }

    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault> {
        frame
            .get("candidates")
            .items()
            .flat_map(parts)
            .filter_map(given)
            .for_each(|item| judge.has_read(&item));
        Ok(())
    }

    fn splice(&mut self, mut last: Vec<Frame>, later: JsonView) -> Vec<Frame> {
        let counted = last.iter().rfind(|frame| frame.get(USAGE).is_object());
        let end = with_usage(counted.map_or(JsonView::NULL, |it| it.data.view()), later, USAGE);
        let unfinished = |candidate: JsonView| Some(candidate.without("finishReason"));
        for frame in &mut last {
            frame.change(frame.data.view().edit("candidates", |all| all.edit_items(unfinished)));
        }
        last.push(Frame::typed(end));
        last
    }

    fn ended(&self) -> bool {
        self.ended
    }

    /// Its SDKs take a comment for broken JSON.
    fn keep_alive(&self) -> Frame {
        Frame::typed(json!({}))
    }
}
