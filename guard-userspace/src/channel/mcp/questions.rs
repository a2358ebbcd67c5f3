//! Puts the daemon's question to the user through the client, as an elicitation.

use std::num::NonZeroUsize;

use lru::LruCache;
use serde_json::{Value, json};

use super::call::McpCall;
use super::pending::{Awaited, PendingRequests, RequestKey};
use super::wire::{self, Code, Outgoing, RpcKind, RpcMessage, is_call};
use crate::channel::client::DaemonClient;
use crate::channel::json::{JsonText, JsonView};
use crate::channel::unique_id;

/// Past so many open questions, the oldest can only be answered with a no.
const MOST_QUESTIONS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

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

/// A call that awaits the user's answer.
pub struct HeldCall {
    pub key: RequestKey,
    pub id: Value,
    pub call: McpCall,
    pub request: JsonText,
    /// The result or the error that refuses it.
    pub refusal: Value,
}

/// By token.
pub struct HeldCalls(LruCache<String, HeldCall>);

impl Default for HeldCalls {
    fn default() -> Self {
        Self(LruCache::new(MOST_QUESTIONS))
    }
}

impl HeldCalls {
    /// Returns its token.
    pub fn hold(&mut self, daemon: &mut DaemonClient, held: HeldCall) -> String {
        let token = format!("{OWN}{}", unique_id());
        self.0
            .push(token.clone(), held)
            .into_iter()
            .for_each(|(_, oldest)| oldest.call.cancel(daemon));
        token
    }

    pub fn token_of(&self, key: &RequestKey) -> Option<String> {
        self.0.iter().find(|(_, held)| held.key == *key).map(|(token, _)| token.clone())
    }

    pub fn withdraw(&mut self, daemon: &mut DaemonClient, token: &str) {
        self.0.pop(token).into_iter().for_each(|held| held.call.cancel(daemon));
    }

    /// If the message answers a question of the proxy's. What goes on is the call that was judged, and never its repeat.
    pub fn resume(
        &mut self,
        (daemon, pending): (&mut DaemonClient, &mut PendingRequests),
        scope: &str,
        message: &RpcMessage,
    ) -> Option<Outgoing> {
        let (token, result, repeat) = match &message.kind {
            RpcKind::Response { id } => {
                (id.as_str()?.to_owned(), message.whole.get("result"), None)
            }
            RpcKind::Request { id, method } if is_call(method) => {
                let answer = message.params.get("inputResponses").get("turnguard");
                (message.params.get("requestState").as_str()?.into_owned(), answer, Some(id))
            }
            _ => return None,
        };
        token.strip_prefix(OWN)?;
        let Some(HeldCall { id, call, request, mut refusal, key: own }) = self.0.pop(&token) else {
            let gone = |id| {
                wire::error(
                    id,
                    Code::Refused,
                    "turnguard's question is no longer open, so the call did not run.",
                )
            };
            return Some(repeat.map_or(Outgoing::Drop, |id| Outgoing::Answer(gone(id).into())));
        };
        let (id, scope) = repeat.map_or((id, &*own.0), |id| (id.clone(), scope));
        let is_yes = is_yes(result) && !pending.awaits(scope, &id);
        if !daemon.answer(call.session.clone(), call.id.clone(), is_yes) {
            refusal["id"] = id;
            return Some(if repeat.is_some() {
                Outgoing::Answer(refusal.into())
            } else {
                Outgoing::Resume(token, Err(refusal.into()))
            });
        }
        pending.expect(scope, &id, Awaited::Outcome(call));
        let request =
            if repeat.is_some() { request.view().with("id", id.clone()) } else { request };
        Some(Outgoing::Resume(token, Ok((id, request))))
    }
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

fn is_yes(result: JsonView) -> bool {
    result.get("action").as_str().as_deref() == Some("accept")
        && result.get("content").get("allow").is_true()
}
