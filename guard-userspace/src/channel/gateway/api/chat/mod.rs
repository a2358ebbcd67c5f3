//! OpenAI Chat Completions.

mod stream;

use serde_json::json;

use self::stream::ChatStream;
use super::{
    Api, Fault, Frame, HistoryItem, Judge, ReplyStream, RequestManner, ResultSlot, ToolCall,
    check_calls, is_prompt, joined, spelled, visit_content, with_usage,
};
use crate::channel::json::{JsonText, JsonView};

pub struct Chat;

impl Api for Chat {
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let [messages, search] = request.pick(["messages", "web_search_options"]);
        if search.is_object() {
            visit(HistoryItem::UNREADABLE);
        }
        for message in messages.items() {
            let [role, content, id] = message.pick(["role", "content", "tool_call_id"]);
            match &*role.text() {
                role if is_prompt(role) => visit_content((role, content), visit),
                "tool" | "function" => {
                    let (id, holder) = (id.text(), message);
                    visit(HistoryItem::Result(ResultSlot {
                        id,
                        is_error: false,
                        holder,
                        member: "content",
                    }));
                }
                _ => {
                    visit(HistoryItem::Turn);
                    parts(message)
                        .for_each(|part| visit(HistoryItem::Call(PartialCall::of(part).call())));
                }
            }
        }
    }

    fn manner(&self, request: JsonView) -> Result<RequestManner, Fault> {
        let [stream, format] = request.pick(["stream", "response_format"]);
        let is_parsed = format.get("type").text().starts_with("json");
        Ok(RequestManner { is_streamed: stream.is_true(), is_parsed, ..RequestManner::default() })
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let [choices, citations] = reply.pick(["choices", "citations"]);
        let messages = choices.items().map(|choice| choice.get("message"));
        check_calls(messages.clone().flat_map(parts).count())?;
        let mut cited = messages.map(|it| it.get("annotations")).chain([citations]);
        if cited.any(|pages| pages.items().next().is_some()) {
            judge.has_read(&HistoryItem::UNREADABLE);
        }
        Ok(reply.replace(choices.items().filter_map(|choice| {
            let message = choice.get("message");
            let refusals: Vec<_> =
                parts(message).map(|part| judge.refusal(&PartialCall::of(part).call())).collect();
            let reasons = Vec::from_iter(refusals.iter().flatten().map(String::as_str));
            if reasons.is_empty() {
                return None;
            }
            let mut kept = refusals.iter().map(Option::is_none);
            let mut first = parts(message).next();
            let mut message = map_parts(message, |part| {
                kept.next()?.then(|| first.take().map_or(part.into(), |first| signed(part, first)))
            });
            if !judge.is_parsed() {
                let text = paragraphs(&message.view().get("content").text(), &reasons.join("\n\n"));
                message = message.with("content", &*text);
            }
            let changed = choice.with("message", message);
            let has_calls = reasons.len() < refusals.len();
            Some((choice, if has_calls { changed } else { end_without_calls(changed) }))
        })))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ChatStream::default())
    }

    fn assemble(&self, frames: &[Frame]) -> Option<JsonText> {
        stream::assemble(frames)
    }

    fn follow_up(&self, request: JsonView, reply: JsonView, judge: &dyn Judge) -> Option<JsonText> {
        let message = only_choice(reply)?.get("message");
        let results = parts(message).map(|part| {
            let call = PartialCall::of(part).call();
            let content = judge.reason(&call);
            JsonText::from(match message.get("function_call").is_object() {
                true => json!({"role": "function", "name": call.tool, "content": content}),
                false => json!({"role": "tool", "tool_call_id": call.id, "content": content}),
            })
        });
        let said = JsonText::object(message.members().filter(|(_, value)| !value.is_null()));
        request.edit("messages", |all| Some(joined(all, [said].into_iter().chain(results))))
    }

    fn refusal_reply(&self, like: JsonView, reason: &str) -> JsonText {
        let message = json!({"role": "assistant", "content": null, "refusal": reason});
        let choice = json!({"index": 0, "message": message, "finish_reason": "stop"});
        like.without("usage").with("choices", json!([choice]))
    }

    fn merge(&self, first: JsonView, later: JsonView) -> JsonText {
        let Some(said) = only_choice(first) else { return first.into() };
        let said = Some(said.get("message").get("content").text());
        let merged = with_usage(first, later, "usage");
        let changed = only_choice(merged.view()).zip(said.filter(|it| !it.is_empty())).and_then(
            |(choice, said)| {
                let message = choice.member("message")?;
                let text = paragraphs(&said, &message.get("content").text());
                merged.view().replace([(message, message.with("content", &*text))])
            },
        );
        changed.unwrap_or(merged)
    }
}

pub fn only_choice(reply: JsonView) -> Option<JsonView> {
    let mut choices = reply.get("choices").items();
    choices.next().filter(|_| choices.next().is_none())
}

fn paragraphs(first: &str, second: &str) -> String {
    let gap = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    [first, gap, second].concat()
}

/// What a server adds to a call, such as a signature of the model's reasoning.
pub fn extras(
    part: JsonView<'_>,
) -> impl Iterator<Item = (std::borrow::Cow<'_, str>, JsonView<'_>)> {
    let own = ["id", "index", "type", "function", "custom", "name", "arguments"];
    part.members().filter(move |(key, value)| !own.contains(&&**key) && !value.is_null())
}

/// Some providers sign only the first call of a turn, and reject a history whose first call is not signed.
pub fn signed(part: JsonView, first: JsonView) -> JsonText {
    if extras(part).next().is_some() || extras(first).next().is_none() {
        return part.into();
    }
    JsonText::object(part.members().filter(|(_, value)| !value.is_null()).chain(extras(first)))
}

/// The calls of a message, or the fragments of calls in a delta. `function_call` is the older form.
pub fn parts(message: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> {
    let [calls, older] = message.pick(["tool_calls", "function_call"]);
    calls.items().chain(older.is_object().then_some(older))
}

/// Visits the same values as [`parts`], and leaves out those for which `new` gives nothing.
pub fn map_parts(message: JsonView, mut new: impl FnMut(JsonView) -> Option<JsonText>) -> JsonText {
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

pub fn end_without_calls(choice: JsonText) -> JsonText {
    let reason = choice.view().get("finish_reason");
    if reason == "tool_calls" || reason == "function_call" {
        choice.with("finish_reason", "stop")
    } else {
        choice
    }
}

/// A call, as far as its fragments have come.
#[derive(Default)]
pub struct PartialCall {
    pub id: String,
    pub name: String,
    pub written: String,
    pub custom: bool,
}

/// The member of a call that holds its name and arguments.
pub fn body(part: JsonView) -> JsonView {
    part.pick(["custom", "function"]).into_iter().find(|body| body.is_object()).unwrap_or(part)
}

impl PartialCall {
    fn of(part: JsonView) -> Self {
        let mut draft = Self::default();
        draft.add(part);
        draft
    }

    pub fn add(&mut self, part: JsonView) {
        let [id, custom] = part.pick(["id", "custom"]);
        self.custom |= custom.is_object();
        if self.id.is_empty() {
            self.id = id.text().into();
        }
        let [name, fragment] = body(part).pick(["name", self.member()]);
        // Some servers repeat the whole name in every fragment.
        if name.text() != self.name {
            self.name.push_str(&name.text());
        }
        if !fragment.is_null() {
            self.written.push_str(&fragment.as_str().unwrap_or(fragment.source().into()));
        }
    }

    pub fn member(&self) -> &'static str {
        if self.custom { "input" } else { "arguments" }
    }

    pub fn call(&self) -> ToolCall {
        let Self { id, name, written, custom } = self;
        let arguments = if *custom { json!({"input": written}).into() } else { spelled(written) };
        ToolCall::new(id, name, arguments)
    }
}
