//! JSON-RPC's envelope, and the messages that the proxy writes itself.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::channel::json::{self, JsonText, JsonView};

/// The most messages in one batch.
const MAX_BATCH: usize = 4096;

/// The proxy's own error codes lie outside the range that JSON-RPC and MCP reserve.
#[derive(Clone, Copy, Debug)]
pub enum Code {
    Refused = -31001,
    Withheld = -31002,
    /// The server gave no answer that can be relayed.
    NoAnswer = -31003,
    Invalid = -32600,
    Unparsable = -32700,
}

/// What to do with the client's frame.
#[derive(Debug, PartialEq)]
pub enum Outgoing {
    /// Pass it on as it is. These requests now await answers.
    Forward(Vec<Value>),
    Answer(JsonText),
    /// Send the server this instead.
    Substitute(JsonText),
    /// Send the client this request, and pass its answer to the relay. The token is its id.
    Ask(String, JsonText),
    /// The user has answered the question with this token. Pass on this call, which awaits its answer, or else refuse it so.
    Resume(String, Result<(Value, JsonText), JsonText>),
    Drop,
}

/// What to do with the server's frame.
#[derive(Debug, PartialEq)]
pub enum Inbound {
    Forward,
    Replace(JsonText),
    Drop,
}

pub enum RpcKind<'a> {
    Request {
        id: Value,
        method: Cow<'a, str>,
    },
    Notification {
        method: Cow<'a, str>,
    },
    /// The id is null when the sender could not read the request.
    Response {
        id: Value,
    },
}

pub struct RpcMessage<'a> {
    pub kind: RpcKind<'a>,
    pub params: JsonView<'a>,
    pub whole: JsonView<'a>,
}

impl<'a> RpcMessage<'a> {
    /// `None` for anything that two readers could take for different kinds.
    fn read(whole: JsonView<'a>) -> Option<Self> {
        let [given_id, method, params, result, error] =
            whole.pick(["id", "method", "params", "result", "error"]);
        let outcomes = [result, error].iter().filter(|outcome| !outcome.is_null()).count();
        let id = Some(given_id.to_id()).filter(|id| id.is_null() == given_id.is_null())?;
        let has_one_outcome =
            || outcomes == 1 || (outcomes == 0 && whole.member("result").is_some());
        let kind = match method.as_str() {
            Some(_) if outcomes > 0 => return None,
            Some(method) if id.is_null() => RpcKind::Notification { method },
            Some(method) => RpcKind::Request { id, method },
            None if method.is_null() && has_one_outcome() => RpcKind::Response { id },
            None => return None,
        };
        Some(Self { kind, params, whole })
    }

    pub fn request_id(&self) -> Option<&Value> {
        if let RpcKind::Request { id, .. } = &self.kind { Some(id) } else { None }
    }
}

/// One line or body: a message, or a batch of them.
pub struct RpcFrame<'a> {
    pub messages: Vec<RpcMessage<'a>>,
    pub batch: bool,
}

impl<'a> RpcFrame<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, (Code, String)> {
        let frame = json::read(bytes)
            .map_err(|cause| (Code::Unparsable, format!("it is not valid JSON: {cause}")))?;
        let batch = frame.is_array();
        let messages = frame.items().chain((!batch).then_some(frame)).take(MAX_BATCH + 1);
        match messages.map(RpcMessage::read).collect::<Option<Vec<_>>>() {
            Some(messages) if messages.len() > MAX_BATCH => {
                Err((Code::Invalid, format!("it is a batch of more than {MAX_BATCH} messages")))
            }
            Some(messages) if !messages.is_empty() => Ok(Self { messages, batch }),
            _ => Err((Code::Invalid, "it is not a JSON-RPC message".into())),
        }
    }

    /// Other messages in this frame's form, or `None` if there are none.
    pub fn pack(&self, mut messages: Vec<JsonText>) -> Option<JsonText> {
        if self.batch && !messages.is_empty() {
            Some(JsonText::array(messages))
        } else {
            messages.pop()
        }
    }
}

pub fn error_object(code: Code, message: &str) -> Value {
    json!({"code": code as i32, "message": message})
}

pub fn error(id: &Value, code: Code, message: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "error": error_object(code, message)})
}

/// A tool's failure, as the official clients of every revision accept it even from a tool with an output schema.
pub fn tool_error(text: &str, story: Option<&str>) -> Value {
    json!({
        "resultType": "complete",
        "isError": true,
        "content": [{"type": "text", "text": text}],
        "_meta": {"turnguard/story": story},
    })
}

pub fn is_call(method: &str) -> bool {
    matches!(method, "tools/call" | "resources/read" | "prompts/get")
}

pub fn request_id(outline: &JsonText) -> Option<Value> {
    outline.view().member("method")?;
    Some(outline.view().get("id").to_id()).filter(|id| !id.is_null())
}

/// The error that answers a frame of the client that cannot be relayed.
pub fn unrelayed_request(outline: &JsonText, code: Code, cause: &str) -> Value {
    error(&request_id(outline).unwrap_or_default(), code, &not_relayed(cause))
}

pub fn not_relayed(cause: &str) -> String {
    format!("turnguard did not relay this message: {cause}")
}

/// Whether no reader would take these bytes for a request or a result: a line of a log, a page, or a bare error.
pub fn is_plain(bytes: &[u8]) -> bool {
    match json::read(bytes) {
        Ok(it) => !it.is_array() && it.member("result").is_none() && it.member("method").is_none(),
        Err(_) => !starts_as_json(bytes),
    }
}

/// Whether bytes that cannot be relayed were meant as an answer. A line of a log may have an `id` too, or quote a message.
pub fn may_be_answer(bytes: &[u8]) -> bool {
    let holds = |word: &str| memchr::memmem::find(bytes, word.as_bytes()).is_some();
    let has_outcome = |it: JsonView| it.member("result").or(it.member("error")).is_some();
    match json::read(bytes) {
        Ok(it) if it.is_array() => it.items().any(has_outcome),
        Ok(it) => {
            has_outcome(it) || (it.member("jsonrpc").is_some() && it.member("method").is_none())
        }
        Err(_) => starts_as_json(bytes) && (holds("\"result\"") || holds("\"error\"")),
    }
}

/// A line of a log often starts with a bracket, but not with a list of objects.
fn starts_as_json(bytes: &[u8]) -> bool {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    bytes.iter().find(|byte| !byte.is_ascii_whitespace() && **byte != b'[') == Some(&b'{')
}
