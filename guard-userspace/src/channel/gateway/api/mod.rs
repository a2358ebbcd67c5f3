//! Where each model API keeps its prompts, calls and results.

mod chat;
mod messages;
mod responses;

use serde::Serialize;
use serde_json::{Value, json};

pub use chat::Chat;
pub use messages::Messages;
pub use responses::Responses;

use super::history;
use crate::channel::json;
use crate::channel::sse::SseEvent;

pub trait Api: Sync {
    /// The member of a request that lists its history.
    fn list(&self) -> &'static str {
        "messages"
    }

    /// The `type` of a text part in a result.
    fn text_type(&self) -> &'static str {
        "text"
    }

    /// What a request holds, oldest first.
    fn entries<'a>(&self, request: &'a Value) -> Vec<HistoryItem<'a>>;

    /// Puts text in the place of each refused call, and says whether there was one.
    fn judge_whole(&self, reply: &mut Value, judge: &mut dyn Judge) -> bool;

    fn events(&self) -> Box<dyn ReplyStream>;
}

/// One streamed reply.
pub trait ReplyStream {
    fn role(&mut self, frame: &Frame) -> FrameRole;

    /// Judges the calls in frames that were held, and gives the frames to send instead.
    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Vec<Frame>;

    /// Makes a frame that is about to be sent agree with what was refused.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge);

    /// Whether the reply reached its end.
    fn ended(&self) -> bool;

    fn keep_alive(&self) -> &'static [u8] {
        b": keep-alive\n\n"
    }
}

pub enum FrameRole {
    /// Part of a call: it and all that follows are held.
    Call,
    /// The held calls are complete.
    Boundary,
    Other,
}

pub trait Judge {
    /// Why the call must not run, if it must not.
    fn refusal(&mut self, call: &ToolCall) -> Option<String>;

    /// The provider may keep this reply under this id.
    fn stored_as(&mut self, response: &str);

    /// The provider's copy still holds a refused call, so a request that continues it must bring this result.
    fn owe(&mut self, result: Value);
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ToolCall {
    pub id: String,
    pub tool: String,
    pub arguments: Value,
}

impl ToolCall {
    fn new(id: &str, tool: &str, arguments: Value) -> Self {
        Self { id: id.to_owned(), tool: tool.to_owned(), arguments }
    }

    /// The arguments that are strings.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let all = self.arguments.as_object().into_iter().flat_map(|all| all.values());
        all.filter_map(Value::as_str)
    }
}

/// Arguments that are not sound JSON are judged as text, since a client may repair them and run the tool.
fn arguments(written: &Value) -> Value {
    match written {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => json::parse(text.as_bytes()).unwrap_or_else(|_| written.clone()),
        parsed => parsed.clone(),
    }
}

pub enum HistoryItem<'a> {
    Prompt(&'a str),
    Call(ToolCall),
    Result(ResultSlot<'a>),
}

fn prompts(content: &Value) -> impl Iterator<Item = HistoryItem<'_>> {
    history::texts(content).into_iter().map(HistoryItem::Prompt)
}

fn is_prompt(message: &Value) -> bool {
    matches!(text(&message["role"]), "user" | "system" | "developer")
}

/// Where a request holds a result.
pub struct ResultSlot<'a> {
    pub id: &'a str,
    pub is_error: bool,
    /// The position in the history.
    pub item: usize,
    /// The position in that item's `content`, if the result is a block of it.
    block: Option<usize>,
    member: &'static str,
}

impl ResultSlot<'_> {
    pub fn content<'a>(&self, item: &'a Value) -> &'a Value {
        &self.block.map_or(item, |block| &item["content"][block])[self.member]
    }

    pub fn set_content(&self, item: &mut Value, content: Value) {
        let holder = match self.block {
            Some(block) => &mut item["content"][block],
            None => item,
        };
        holder[self.member] = content;
    }
}

/// One server-sent event.
pub struct Frame {
    /// The bytes as received, until the data is changed.
    raw: Option<Vec<u8>>,
    name: Option<String>,
    data: Value,
}

impl Frame {
    pub fn read(event: &SseEvent) -> Result<Self, String> {
        let data = match event.data.as_deref().map(<[u8]>::trim_ascii) {
            _ if event.stray => return Err("it is not a stream of events".into()),
            None | Some(b"") => Value::Null,
            Some(b"[DONE]") => chat::DONE.into(),
            Some(data) => json::parse(data).map_err(|error| error.to_string())?,
        };
        Ok(Self { raw: Some(event.raw.clone()), name: event.name.clone(), data })
    }

    /// An event that is named after the `type` of its data.
    fn typed(data: Value) -> Self {
        Self { raw: None, name: data["type"].as_str().map(str::to_owned), data }
    }

    fn kind(&self) -> &str {
        self.data["type"].as_str().or(self.name.as_deref()).unwrap_or_default()
    }

    fn change(&mut self) -> &mut Value {
        self.raw = None;
        &mut self.data
    }

    /// Runs `judge` on the object in `member`, if there is one. It says whether it changed it.
    fn judge_member(&mut self, member: &str, judge: impl FnOnce(&mut Value) -> bool) {
        if self.data.get_mut(member).is_some_and(judge) {
            self.raw = None;
        }
    }

    /// An error ends the stream. One that comes with more than the error is judged like any event.
    pub fn is_error(&self) -> bool {
        let has_content = |key: &str| self.data.get(key).is_some();
        (self.kind() == "error" || self.data["error"].is_object())
            && self.data.is_object()
            && !["choices", "item", "response", "content_block"].into_iter().any(has_content)
    }

    pub fn write(self, output: &mut Vec<u8>) {
        let render =
            || SseEvent::render(self.name.as_deref(), None, self.data.to_string().as_bytes());
        output.extend(self.raw.unwrap_or_else(render));
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn items_mut<'a>(value: &'a mut Value, member: &str) -> &'a mut [Value] {
    value.get_mut(member).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}
