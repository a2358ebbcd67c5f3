//! What becomes of each MCP message, whatever carries it.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use guard_engine::protocol::Message;
use lru::LruCache;
use serde_json::{Value, json};

use super::call::McpCall;
use super::content;
use super::tasks::{self, McpTasks};
use super::wire::{self, Code, RpcFrame, RpcKind};
use crate::channel::client::{DaemonClient, Decision, Handling};
use crate::channel::json::Outline;
use crate::channel::unique_id;
use crate::clients;

/// The most requests that may await an answer.
const MAX_PENDING: usize = 4096;
/// At that limit, requests older than this are given up.
const STALE: Duration = Duration::from_secs(3600);
/// How many of the agent's own call ids are remembered, to tell a retry from a first attempt.
const REMEMBERED_IDS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// What to do with the client's frame.
#[derive(Debug, PartialEq)]
pub enum Outbound {
    /// Pass it on as it is. These requests now await answers.
    Forward(Vec<Value>),
    Answer(Value),
    Drop,
}

/// What to do with the server's frame.
#[derive(Debug, PartialEq)]
pub enum Inbound {
    Forward,
    Replace(Value),
    Drop,
}

enum Awaited {
    Outcome(McpCall),
    Tools,
    /// The reply to `tasks/result`.
    TaskOutcome(String),
    /// The state of one task, or of a list of them.
    TaskState,
    Other,
}

struct PendingRequest {
    id: Value,
    since: Instant,
    awaited: Awaited,
}

/// A request's id is unique only within its scope: the stdio connection, an HTTP session, or one stateless POST.
type RequestKey = (String, String);

fn key(scope: &str, id: &Value) -> RequestKey {
    (scope.into(), id.to_string())
}

pub struct Relay {
    daemon: DaemonClient,
    pending: BTreeMap<RequestKey, PendingRequest>,
    tasks: McpTasks,
    used_ids: LruCache<String, ()>,
}

impl Relay {
    pub fn new(daemon: DaemonClient) -> Self {
        let (pending, tasks) = Default::default();
        Self { daemon, pending, tasks, used_ids: LruCache::new(REMEMBERED_IDS) }
    }

    /// Whether something that cannot be judged may pass.
    pub(super) fn tolerates(&mut self, cause: &str) -> bool {
        self.daemon.tolerates(&cause)
    }

    /// A batch passes or is refused whole, so that its bytes never change.
    pub(super) fn client_sent(&mut self, scope: &str, bytes: &[u8]) -> Outbound {
        let frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((code, cause)) => {
                let outline = Outline::of(bytes);
                if !self.tolerates(&format!("a message of the client: {cause}")) {
                    return Outbound::Answer(unrelayed_request(&outline, code, &cause));
                }
                let ids =
                    if self.pending.len() < MAX_PENDING { request_id(&outline) } else { None };
                ids.inspect(|id| self.expect(scope, id, Awaited::Other));
                return Outbound::Forward(ids.into_iter().cloned().collect());
            }
        };
        let mut admitted = Vec::new();
        for (index, message) in frame.messages.iter().enumerate() {
            let Err(refusal) = self.admit(scope, message) else {
                admitted.extend(request_id(message).cloned());
                continue;
            };
            self.abandon(scope, &admitted);
            let others = "turnguard refused another message of this batch, so none of it ran.";
            let with_batch = |id| wire::error(id, Code::Refused, others);
            let answers = frame.messages.iter().enumerate().filter_map(|(other, message)| {
                let id = request_id(message)?;
                Some(if other == index { refusal.clone() } else { with_batch(id) })
            });
            return frame.pack(answers.collect()).map_or(Outbound::Drop, Outbound::Answer);
        }
        Outbound::Forward(admitted)
    }

    /// The error is the answer that refuses the message.
    fn admit(&mut self, scope: &str, message: &Value) -> Result<(), Value> {
        let params = &message["params"];
        match wire::kind(message) {
            Some(RpcKind::Request { id, method }) => {
                if self.pending.contains_key(&key(scope, id)) {
                    self.refuse_under_enforce(id, "its id belongs to an unanswered request")?;
                    self.abandon(scope, [id]);
                }
                self.make_room(id)?;
                let awaited = match method {
                    "tools/call" | "resources/read" | "prompts/get" => {
                        self.open(id, method, params)?
                    }
                    "tools/list" => Awaited::Tools,
                    "tasks/result" => Awaited::TaskOutcome(tasks::id(params).unwrap_or("").into()),
                    "tasks/cancel" => {
                        self.tasks.cancel(&mut self.daemon, params);
                        Awaited::TaskState
                    }
                    "tasks/get" | "tasks/update" | "tasks/list" => Awaited::TaskState,
                    _ => Awaited::Other,
                };
                self.expect(scope, id, awaited);
            }
            Some(RpcKind::Notification { method: "notifications/cancelled" }) => {
                self.abandon(scope, [&params["requestId"]]);
            }
            Some(RpcKind::Notification {
                method: "tools/call" | "resources/read" | "prompts/get",
            }) => {
                self.refuse_under_enforce(&Value::Null, "it is a call without an id")?;
            }
            _ => {}
        }
        Ok(())
    }

    fn refuse_under_enforce(&mut self, id: &Value, cause: &str) -> Result<(), Value> {
        if self.tolerates(&format!("a message of the client: {cause}")) {
            return Ok(());
        }
        Err(wire::error(id, Code::Invalid, &not_relayed(cause)))
    }

    fn make_room(&mut self, id: &Value) -> Result<(), Value> {
        if self.pending.len() >= MAX_PENDING {
            self.abandon_where(|_, pending| pending.since.elapsed() > STALE);
        }
        if self.pending.len() < MAX_PENDING {
            return Ok(());
        }
        let cause =
            format!("{MAX_PENDING} requests already await the server's answer through turnguard");
        Err(wire::error(id, Code::NoAnswer, &cause))
    }

    fn expect(&mut self, scope: &str, id: &Value, awaited: Awaited) {
        let pending = PendingRequest { id: id.clone(), since: Instant::now(), awaited };
        self.pending.insert(key(scope, id), pending);
    }

    fn open(&mut self, id: &Value, method: &str, params: &Value) -> Result<Awaited, Value> {
        let given = params.get("arguments").filter(|given| !given.is_null());
        let given = || given.cloned().unwrap_or_else(|| json!({}));
        let (tool, arguments) = match (method, params["name"].as_str()) {
            ("resources/read", _) => (method, json!({"uri": params["uri"]})),
            ("prompts/get", name) => (method, json!({"name": name, "arguments": given()})),
            (_, Some(name)) => (name, given()),
            (_, None) => {
                self.refuse_under_enforce(id, "it names no tool")?;
                return Ok(Awaited::Other);
            }
        };
        let meta = |pointer: Option<&str>| params["_meta"].pointer(pointer?)?.as_str();
        let session = clients::ALL.iter().find_map(|it| meta(it.mcp_session)).map(String::from);
        let own_id = clients::ALL.iter().find_map(|client| meta(client.mcp_call));
        let call = McpCall {
            session,
            id: self.call_id(own_id),
            tool: tool.into(),
            arguments,
            from_tool: method == "tools/call",
        };
        match call.judge(&mut self.daemon) {
            Decision::Proceed => Ok(Awaited::Outcome(call)),
            Decision::Refuse { reason, story } if call.from_tool => {
                let result = wire::tool_error(&reason, story.as_deref());
                Err(json!({"jsonrpc": "2.0", "id": id, "result": result}))
            }
            Decision::Refuse { reason, .. } => Err(wire::error(id, Code::Refused, &reason)),
        }
    }

    /// A later round trip of one call repeats the agent's id. It gets a new id, so that the daemon judges its arguments too.
    fn call_id(&mut self, own_id: Option<&str>) -> String {
        match own_id {
            Some(id) if self.used_ids.put(id.into(), ()).is_none() => id.into(),
            _ => unique_id(),
        }
    }

    pub(super) fn server_sent(&mut self, scope: &str, bytes: &[u8]) -> Inbound {
        let mut frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((_, cause)) => {
                let failure = self.unrelayed_response(scope, &Outline::of(bytes), &cause);
                if self.tolerates(&format!("a message of the server: {cause}")) {
                    return Inbound::Forward;
                }
                eprintln!("warning: turnguard dropped a message of the server: {cause}");
                return failure.map_or(Inbound::Drop, Inbound::Replace);
            }
        };
        let mut changed = false;
        let mut messages = std::mem::take(&mut frame.messages);
        messages.retain_mut(|message| {
            let altered = self.inspect(scope, message);
            changed |= altered != Some(false);
            altered.is_some()
        });
        if !changed {
            return Inbound::Forward;
        }
        frame.pack(messages).map_or(Inbound::Drop, Inbound::Replace)
    }

    /// Whether the message was changed, or `None` to drop it.
    fn inspect(&mut self, scope: &str, message: &mut Value) -> Option<bool> {
        match wire::kind(message)? {
            RpcKind::Response { id } => match self.pending.remove(&key(scope, id)) {
                Some(pending) => Some(self.settle(pending.awaited, message)),
                None if id.is_null() && message["result"].is_null() => Some(false),
                // Enforce drops an answer to no request: a client that takes the id "7" for 7 would read it uninspected.
                None => (!self.daemon.enforcing()).then_some(false),
            },
            RpcKind::Request {
                method: method @ ("sampling/createMessage" | "elicitation/create"),
                ..
            } => {
                let cause = self.newest_call(scope);
                let text = (content::readable(&message["params"]), false);
                let review = McpCall::stand_in(method, cause).review(&mut self.daemon, text);
                let Handling::Withhold(notice) = review.handling else { return Some(false) };
                // The client answers an unknown method with an error, so the server does not wait for ever.
                message["method"] = "turnguard/withheld".into();
                message["params"] = json!({"message": notice});
                Some(true)
            }
            RpcKind::Notification {
                method: "notifications/tasks" | "notifications/tasks/status",
            } => Some(self.tasks.inspect_state(&mut self.daemon, &mut message["params"])),
            RpcKind::Request { .. } | RpcKind::Notification { .. } => Some(false),
        }
    }

    fn newest_call(&self, scope: &str) -> Option<&McpCall> {
        let calls = self.pending.iter().filter_map(|(key, pending)| match &pending.awaited {
            Awaited::Outcome(call) if key.0 == scope => Some((pending.since, call)),
            _ => None,
        });
        calls.max_by_key(|(since, _)| *since).map(|(_, call)| call)
    }

    fn settle(&mut self, awaited: Awaited, response: &mut Value) -> bool {
        let daemon = &mut self.daemon;
        match awaited {
            Awaited::Outcome(call) => {
                if let Some(state) = response.get_mut("result").and_then(tasks::created) {
                    return self.tasks.start(daemon, call, state);
                }
                let from_tool = call.from_tool;
                let review = call.review(daemon, content::outcome(response));
                content::apply(&review, from_tool, response)
            }
            Awaited::Tools => {
                if let Some(tools) = response["result"]["tools"].as_array() {
                    let tools =
                        Message::Tools { session: None, tools: Value::from(tools.clone()).into() };
                    if let Err(cause) = daemon.send(tools)
                        && !daemon.tolerates(&cause)
                    {
                        let text = format!("turnguard could not check the server's tools: {cause}");
                        *response = wire::error(&response["id"], Code::Withheld, &text);
                        return true;
                    }
                }
                false
            }
            Awaited::TaskOutcome(task) => self.tasks.inspect_outcome(daemon, &task, response),
            Awaited::TaskState => response.get_mut("result").is_some_and(|result| {
                let listed =
                    result.get_mut("tasks").and_then(Value::as_array_mut).into_iter().flatten();
                let changed = listed.map(|state| self.tasks.inspect_state(daemon, state));
                (changed.filter(|changed| *changed).count() > 0)
                    | self.tasks.inspect_state(daemon, result)
            }),
            Awaited::Other => false,
        }
    }

    /// The error that answers the request whose response cannot be relayed, if its outline tells which that is.
    pub(super) fn unrelayed_response(
        &mut self,
        scope: &str,
        outline: &Value,
        cause: &str,
    ) -> Option<Value> {
        let answered = if request_id(outline).is_none() { outline.get("id") } else { None };
        self.fail(scope, answered, &super::answer_not_relayed(cause)).pop()
    }

    /// Gives up on those of the requests that are still unanswered, and returns the errors that answer them.
    pub(super) fn fail<'a>(
        &mut self,
        scope: &str,
        ids: impl IntoIterator<Item = &'a Value>,
        text: &str,
    ) -> Vec<Value> {
        self.abandon(scope, ids).iter().map(|id| wire::error(id, Code::NoAnswer, text)).collect()
    }

    pub(super) fn fail_all(&mut self, scope: &str, text: &str) -> Vec<Value> {
        let ids = self.abandon_where(|key, _| key.0 == scope);
        ids.iter().map(|id| wire::error(id, Code::NoAnswer, text)).collect()
    }

    pub(super) fn awaits(&self, scope: &str, id: &Value) -> bool {
        self.pending.contains_key(&key(scope, id))
    }

    pub(super) fn abandon<'a>(
        &mut self,
        scope: &str,
        ids: impl IntoIterator<Item = &'a Value>,
    ) -> Vec<Value> {
        let removed = ids.into_iter().filter_map(|id| self.pending.remove(&key(scope, id)));
        removed.map(|pending| pending.close(&mut self.daemon)).collect()
    }

    fn abandon_where(&mut self, test: impl Fn(&RequestKey, &PendingRequest) -> bool) -> Vec<Value> {
        let removed = self.pending.extract_if(.., |key, pending| test(key, pending));
        removed.map(|(_, pending)| pending.close(&mut self.daemon)).collect()
    }
}

impl PendingRequest {
    fn close(self, daemon: &mut DaemonClient) -> Value {
        if let Awaited::Outcome(call) = self.awaited {
            call.cancel(daemon);
        }
        self.id
    }
}

fn request_id(message: &Value) -> Option<&Value> {
    message.get("method").and(message.get("id")).filter(|id| id.is_string() || id.is_number())
}

/// The error that answers a frame of the client that cannot be relayed.
pub(super) fn unrelayed_request(outline: &Value, code: Code, cause: &str) -> Value {
    let id = request_id(outline).unwrap_or(&Value::Null);
    wire::error(id, code, &not_relayed(cause))
}

fn not_relayed(cause: &str) -> String {
    format!("turnguard did not relay this message: {cause}")
}
