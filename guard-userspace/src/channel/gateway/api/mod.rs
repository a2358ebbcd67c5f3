//! Where each model API keeps its prompts, calls and results.

mod chat;
mod messages;
mod responses;

use std::borrow::Cow;

use guard_engine::json::Json;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub use chat::Chat;
pub use messages::Messages;
pub use responses::Responses;

use super::fault::Fault;
use super::forgotten::{JsonHash, json_hash};
use super::history;
use super::limits;
use crate::channel::json::{self, JsonText, JsonView};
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

    /// Hands over what a request holds, oldest first.
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>));

    fn entries<'a>(&self, request: JsonView<'a>) -> Result<Vec<HistoryItem<'a>>, Fault> {
        let (mut entries, most) = (Vec::new(), limits::entries(request.source().len()));
        self.visit(request, &mut |entry| entries.extend((entries.len() <= most).then_some(entry)));
        if entries.len() > most { Err(Fault::TooManyEntries) } else { Ok(entries) }
    }

    /// The reply with text in the place of each refused call, if there was one.
    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault>;

    fn events(&self) -> Box<dyn ReplyStream>;
}

/// One streamed reply.
pub trait ReplyStream {
    fn role(&mut self, frame: &Frame) -> FrameRole;

    /// Judges the calls in frames that were held, and gives the frames to send instead.
    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Result<Vec<Frame>, Fault>;

    /// Makes a frame that is about to be sent agree with what was refused.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault>;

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
    /// More of a call that has had its verdict.
    Late,
    Other,
}

pub trait Judge {
    /// Why the call must not run, if it must not.
    fn refusal(&mut self, call: &ToolCall) -> Option<String>;

    /// The provider may keep this reply under this id.
    fn stored_as(&mut self, response: &str);

    /// The provider's copy still holds a refused call, so a request that continues it must bring this result.
    fn owe(&mut self, result: Value);

    /// Fails unless what cannot be judged may pass.
    fn tolerate(&self, fault: Fault) -> Result<(), Fault>;
}

fn check_calls(count: usize) -> Result<(), Fault> {
    if count > limits::MAX_CALLS { Err(Fault::TooManyCalls) } else { Ok(()) }
}

#[derive(Clone, Debug)]
pub struct ToolCall {
    pub id: String,
    pub tool: String,
    pub arguments: Json,
    /// The same however a client spaces the arguments, or orders their keys.
    pub hash: JsonHash,
}

impl ToolCall {
    pub fn new(id: &str, tool: &str, arguments: Json) -> Self {
        let hash = json_hash(&(id, tool, arguments.root().is_string(), arguments.digest()));
        Self { id: id.to_owned(), tool: tool.to_owned(), arguments, hash }
    }

    /// The arguments that are strings.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.arguments.root().members().filter_map(|(_, value)| value.as_str())
    }
}

/// Its hash stands for it, so that a large call is read once however often it is looked up.
impl Serialize for ToolCall {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.hash.serialize(serializer)
    }
}

fn arguments(written: JsonView) -> Json {
    if written.is_string() || written.is_null() {
        spelled(&written.text())
    } else {
        written.to_json()
    }
}

/// Arguments that are not sound JSON are judged as text, since a client may repair them and run the tool.
fn spelled(text: &str) -> Json {
    if text.trim().is_empty() {
        return json!({}).into();
    }
    json::read(text.as_bytes()).map_or_else(|_| text.into(), JsonView::to_json)
}

pub enum HistoryItem<'a> {
    Prompt(Cow<'a, str>),
    Call(ToolCall),
    Result(ResultSlot<'a>),
}

fn prompts(content: JsonView<'_>) -> impl Iterator<Item = HistoryItem<'_>> {
    history::texts(content).map(HistoryItem::Prompt)
}

fn is_prompt(role: JsonView) -> bool {
    matches!(&*role.text(), "user" | "system" | "developer")
}

/// Where a request holds a result.
pub struct ResultSlot<'a> {
    pub id: Cow<'a, str>,
    pub is_error: bool,
    /// The message, block or item that has the result as its `member`.
    pub holder: JsonView<'a>,
    pub member: &'static str,
}

/// One server-sent event.
pub struct Frame {
    /// The bytes as received, until the data is changed.
    raw: Option<Vec<u8>>,
    name: Option<String>,
    data: JsonText,
}

impl Frame {
    pub fn read(event: &SseEvent) -> Result<Self, String> {
        let data = match event.data.as_deref().map(<[u8]>::trim_ascii) {
            _ if event.stray => return Err("it is not a stream of events".into()),
            None | Some(b"") => JsonView::NULL.into(),
            Some(b"[DONE]") => chat::DONE.into(),
            Some(data) => json::read(data).map_err(|error| error.to_string())?.into(),
        };
        Ok(Self { raw: Some(event.raw.clone()), name: event.name.clone(), data })
    }

    /// An event that is named after the `type` of its data.
    fn typed(data: Value) -> Self {
        Self { raw: None, name: data["type"].as_str().map(str::to_owned), data: data.into() }
    }

    fn get(&self, key: &str) -> JsonView<'_> {
        self.data.view().get(key)
    }

    fn kind(&self) -> Cow<'_, str> {
        self.get("type").as_str().unwrap_or(self.name.as_deref().unwrap_or_default().into())
    }

    /// Takes new data, if there is any.
    fn change(&mut self, data: Option<JsonText>) {
        if let Some(data) = data {
            (self.raw, self.data) = (None, data);
        }
    }

    fn set(&mut self, key: &str, value: impl Into<JsonText>) {
        self.change(Some(self.data.view().with(key, value)));
    }

    /// An error ends the stream. One that comes with more than the error is judged like any event.
    pub fn is_error(&self) -> bool {
        let has_content = |key: &str| self.data.view().member(key).is_some();
        (self.kind() == "error" || self.get("error").is_object())
            && self.data.view().is_object()
            && !["choices", "item", "response", "content_block", "delta"]
                .into_iter()
                .any(has_content)
            && !self.get("message").is_object()
    }

    pub fn write(self, output: &mut Vec<u8>) {
        let render =
            || SseEvent::render(self.name.as_deref(), None, self.data.view().source().as_bytes());
        output.extend(self.raw.unwrap_or_else(render));
    }
}
