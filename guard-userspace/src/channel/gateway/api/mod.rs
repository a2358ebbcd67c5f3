//! Where each model API keeps its prompts, calls and results.

mod chat;
mod gemini;
mod messages;
mod responses;

use std::borrow::Cow;

use guard_engine::json::Json;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

pub use chat::Chat;
pub use gemini::Gemini;
pub use messages::Messages;
pub use responses::Responses;

use super::fault::Fault;
use super::forgotten::{JsonHash, json_hash};
use super::frame::Frame;
use super::limits;
use crate::channel::json::{self, JsonText, JsonView};

pub trait Api: Sync {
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

    fn manner(&self, request: JsonView) -> Result<RequestManner, Fault>;

    /// The request as the provider must have it after earlier refusals, if that differs. `previous` replaces the id of
    /// the reply that it continues, and `owed` are the results that the provider still expects.
    fn mend(
        &self,
        _request: JsonView,
        _previous: Option<&str>,
        _owed: Vec<Value>,
    ) -> Option<JsonText> {
        None
    }

    /// The reply without each refused call, if there was one. Its reason takes its place, unless the text is parsed.
    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault>;

    fn events(&self) -> Box<dyn ReplyStream>;

    /// The whole reply that a stream spells.
    fn assemble(&self, frames: &[Frame]) -> Option<JsonText>;

    /// The request that answers each call of this reply with its refusal.
    fn follow_up(&self, request: JsonView, reply: JsonView, judge: &dyn Judge) -> Option<JsonText>;

    /// A reply that holds only a refusal, in the form that a client does not parse.
    fn refusal_reply(&self, like: JsonView, reason: &str) -> JsonText;

    /// One reply of two, both judged already. It ends as the later does.
    fn merge(&self, first: JsonView, later: JsonView) -> JsonText;
}

/// How a request wants to be answered.
#[derive(Default)]
pub struct RequestManner {
    pub is_streamed: bool,
    /// The client parses the reply's text, so no other text may stand there.
    pub is_parsed: bool,
    /// The provider's copy of the conversation, or of the reply that this continues.
    pub conversation: Option<String>,
    pub previous: Option<String>,
    /// The provider may keep the reply, for a later request to continue.
    pub is_kept: bool,
}

/// One streamed reply.
pub trait ReplyStream {
    fn role(&mut self, frame: &Frame) -> FrameRole;

    /// Judges the calls in frames that were held, and gives the frames to send instead.
    fn judge_held(&mut self, held: Vec<Frame>, judge: &mut dyn Judge) -> Result<Vec<Frame>, Fault>;

    /// Makes a frame that is about to be sent agree with what was refused.
    fn amend(&mut self, frame: &mut Frame, judge: &mut dyn Judge) -> Result<(), Fault>;

    /// The last frames, amended already, with a later reply put in before the end.
    fn splice(&mut self, last: Vec<Frame>, later: JsonView) -> Vec<Frame>;

    /// Whether the reply reached its end.
    fn ended(&self) -> bool;

    fn keep_alive(&self) -> Frame {
        Frame::comment()
    }
}

pub enum FrameRole {
    /// Part of a call: it and all that follows are held.
    Call,
    /// The held calls are complete.
    Boundary,
    /// The same, and the reply has no more to say.
    End,
    /// More of a call that has had its verdict.
    Late,
    Other,
}

pub trait Judge {
    /// Why the call must not run, if it must not.
    fn refusal(&mut self, call: &ToolCall) -> Option<String>;

    /// Why a call of a reply whose calls were all refused did not run.
    fn reason(&self, call: &ToolCall) -> String;

    /// The reply holds something that the provider has given the model, and that may have steered its calls.
    fn has_read(&mut self, _item: &HistoryItem) {}

    /// The provider may keep this reply under this id.
    fn stored_as(&mut self, _response: &str) {}

    /// The provider's copy still holds a refused call, so a request that continues it must bring this result.
    fn owe(&mut self, _result: Value) {}

    /// Fails unless what cannot be judged may pass.
    fn tolerate(&self, fault: Fault) -> Result<(), Fault>;

    fn is_enforcing(&self) -> bool;

    /// Whether the client parses the reply's text.
    fn is_parsed(&self) -> bool;

    /// If every call of the reply was refused, what the model says once it is told so, judged already.
    fn go_on(&mut self, _reply: &dyn Fn() -> Option<JsonText>) -> Option<JsonText> {
        None
    }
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
    /// Of the system or the developer.
    Instructions(Cow<'a, str>),
    Prompt(Cow<'a, str>),
    /// A document, an image or the like. It is empty if the gateway cannot read it.
    Attachment(Cow<'a, str>),
    /// A turn of the model starts here.
    Turn,
    Call(ToolCall),
    Result(ResultSlot<'a>),
    /// What one of the provider's own tools returned.
    Fetched {
        id: Cow<'a, str>,
        tool: Cow<'a, str>,
        content: JsonView<'a>,
    },
    /// Stands for earlier turns that the provider has compacted.
    Summary {
        key: JsonHash,
        text: Cow<'a, str>,
    },
}

impl<'a> HistoryItem<'a> {
    const UNREADABLE: Self = Self::Attachment(Cow::Borrowed(""));

    /// Whether it shows that the conversation began before this request.
    pub fn shows_a_past(&self) -> bool {
        matches!(self, Self::Turn | Self::Result(_))
    }

    fn summary(block: JsonView<'a>) -> Option<Self> {
        let [text, hidden] = block.pick(["content", "encrypted_content"]).map(JsonView::text);
        let key = [&text, &hidden].into_iter().find(|it| !it.is_empty()).map(json_hash)?;
        Some(Self::Summary { key, text })
    }
}

/// A string, or a list of parts.
fn visit_content<'a>(
    (role, content): (&str, JsonView<'a>),
    visit: &mut dyn FnMut(HistoryItem<'a>),
) {
    content
        .items()
        .chain(content.is_string().then_some(content))
        .for_each(|part| visit(prompt_part(role, part)));
}

fn prompt_part<'a>(role: &str, part: JsonView<'a>) -> HistoryItem<'a> {
    let [text, source, content] = part.pick(["text", "source", "content"]);
    match (part.as_str().or(text.as_str()), role) {
        (Some(text), "user") => HistoryItem::Prompt(text),
        (Some(text), _) => HistoryItem::Instructions(text),
        (None, _) if source.get("type") == "text" => {
            HistoryItem::Attachment(source.get("data").text())
        }
        (None, _) => {
            let inner =
                [content, source.get("content")].into_iter().flat_map(super::history::texts);
            HistoryItem::Attachment(Vec::from_iter(inner).join("\n").into())
        }
    }
}

fn is_prompt(role: &str) -> bool {
    matches!(role, "user" | "system" | "developer")
}

/// A list with the items of both.
fn joined(first: JsonView, second: impl IntoIterator<Item = JsonText>) -> JsonText {
    JsonText::array(first.items().map(JsonText::from).chain(second))
}

/// `later` with the counts under `key` of both replies added up, since the provider bills both.
fn with_usage(first: JsonView, later: JsonView, key: &str) -> JsonText {
    fn add(first: JsonView, later: JsonView, depth: u8) -> JsonText {
        match (first.as_u64(), later.as_u64()) {
            (Some(first), Some(later)) => json!(first.saturating_add(later)).into(),
            _ if later.is_null() => first.into(),
            _ if later.is_object() && depth > 0 && later.source().len() < 4096 => JsonText::object(
                later
                    .members()
                    .map(|(key, own)| (key.clone(), add(first.get(&key), own, depth - 1))),
            ),
            _ => later.into(),
        }
    }
    match add(first.get(key), later.get(key), 2) {
        none if none.view().is_null() => later.into(),
        sum => later.with(key, sum),
    }
}

/// Where a request holds a result.
pub struct ResultSlot<'a> {
    pub id: Cow<'a, str>,
    pub is_error: bool,
    /// The message, block or item that has the result as its `member`.
    pub holder: JsonView<'a>,
    pub member: &'static str,
}
