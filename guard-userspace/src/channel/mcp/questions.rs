//! Puts the daemon's question to the user through the client, as an elicitation.

use serde_json::{Value, json};

use crate::channel::json::JsonView;

/// Starts the ids and the states that are the proxy's own.
pub const OWN: &str = "turnguard/";
const MODERN_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";

/// How a client can be asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AskingStyle {
    /// By a request of the proxy's own, up to revision 2025-11-25.
    Request,
    /// By a result that has the client repeat its call with the answer.
    InputRequired,
}

/// An empty capability means forms, as it did before there were modes.
pub fn shows_forms(capabilities: JsonView) -> bool {
    capabilities.member("elicitation").is_some_and(|it| {
        !it.is_null() && (it.member("form").is_some() || it.member("url").is_none())
    })
}

/// `has_declared` says that the client's `initialize` had the capability.
pub fn style(meta: JsonView, has_declared: bool) -> Option<AskingStyle> {
    match meta.member(MODERN_CAPABILITIES) {
        Some(own) => shows_forms(own).then_some(AskingStyle::InputRequired),
        None => has_declared.then_some(AskingStyle::Request),
    }
}

/// A client may accept a form with no fields by itself, so the yes is a field that is required and starts as false.
fn form(question: &str) -> Value {
    let allow = json!({"type": "boolean", "title": "Allow", "default": false});
    json!({"message": question, "requestedSchema": {"type": "object", "properties": {"allow": allow}, "required": ["allow"]}})
}

pub fn request(token: &str, question: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": token, "method": "elicitation/create", "params": form(question)})
}

pub fn input_required(id: &Value, token: &str, question: &str) -> Value {
    let requests = json!({"turnguard": {"method": "elicitation/create", "params": form(question)}});
    json!({"jsonrpc": "2.0", "id": id, "result": {"resultType": "input_required", "inputRequests": requests, "requestState": token}})
}

pub fn is_yes(result: JsonView) -> bool {
    result.get("action").as_str().as_deref() == Some("accept")
        && result.get("content").get("allow").is_true()
}
