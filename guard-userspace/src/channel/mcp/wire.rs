//! JSON-RPC's envelope, and the messages that the proxy writes itself.

use serde_json::{Value, json};

use crate::channel::json;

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
        id: &'a Value,
        method: &'a str,
    },
    Notification {
        method: &'a str,
    },
    /// The id is null when the sender could not read the request.
    Response {
        id: &'a Value,
    },
}

/// `None` for anything that two readers could take for different kinds.
pub fn kind(message: &Value) -> Option<RpcKind<'_>> {
    let id = &message["id"];
    let outcomes = ["result", "error"].iter().filter(|key| !message[key].is_null()).count();
    match (&message["method"], id) {
        (_, Value::Bool(_) | Value::Array(_) | Value::Object(_)) => None,
        (Value::String(_), _) if outcomes > 0 => None,
        (Value::String(method), Value::Null) => Some(RpcKind::Notification { method }),
        (Value::String(method), _) => Some(RpcKind::Request { id, method }),
        (Value::Null, _) if outcomes == 1 || message.get("result") == Some(&Value::Null) => {
            Some(RpcKind::Response { id })
        }
        _ => None,
    }
}

/// One line or body: a message, or a batch of them.
pub struct RpcFrame {
    pub messages: Vec<Value>,
    batch: bool,
}

impl RpcFrame {
    pub fn parse(bytes: &[u8]) -> Result<Self, (Code, String)> {
        let frame = match json::parse(bytes) {
            Ok(Value::Array(messages)) => Self { messages, batch: true },
            Ok(message) => Self { messages: vec![message], batch: false },
            Err(cause) => return Err((Code::Unparsable, format!("it is not valid JSON: {cause}"))),
        };
        if frame.messages.is_empty() || frame.messages.iter().any(|one| kind(one).is_none()) {
            return Err((Code::Invalid, "it is not a JSON-RPC message".into()));
        }
        Ok(frame)
    }

    /// Other messages in this frame's form, or `None` if there are none.
    pub fn pack(&self, mut messages: Vec<Value>) -> Option<Value> {
        if self.batch && !messages.is_empty() { Some(messages.into()) } else { messages.pop() }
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
