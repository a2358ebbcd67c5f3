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
