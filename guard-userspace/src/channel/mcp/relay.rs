//! What becomes of each MCP message, whatever carries it.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use guard_engine::protocol::Message;
use lru::LruCache;
use serde_json::{Value, json};

use super::call::McpCall;
use super::content;
use super::questions::{self, AskingStyle};
use super::tasks::{self, McpTasks};
use super::wire::{self, Code, RpcFrame, RpcKind, RpcMessage};
use crate::channel::client::{DaemonClient, Decision, Handling};
use crate::channel::json::{JsonText, JsonView, Outline};
use crate::channel::unique_id;
use crate::clients;

/// The most requests that may await an answer.
const MAX_PENDING: usize = 4096;
/// At that limit, requests older than this are given up.
const STALE: Duration = Duration::from_secs(3600);
/// The most tasks in one answer of a server.
const MAX_TASKS: usize = 16_384;
/// How many of the agent's own call ids are remembered, to tell a retry from a first attempt.
const REMEMBERED_IDS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// Past so many open questions, the oldest can only be answered with a no.
const MOST_QUESTIONS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// What to do with the client's frame.
#[derive(Debug, PartialEq)]
pub enum Outbound {
    /// Pass it on as it is. These requests now await answers.
    Forward(Vec<Value>),
    Answer(JsonText),
    /// Send the client this request, and pass its answer to [`Relay::client_sent`]. The token is its id.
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

/// A call that awaits the user's answer.
struct HeldCall {
    key: RequestKey,
    id: Value,
    call: McpCall,
    request: JsonText,
    /// The result or the error that refuses it.
    refusal: Value,
}

/// Why a message is not passed on.
enum Hold {
    Refused(Value),
    Asked(String, AskingStyle, Value),
}

impl From<Value> for Hold {
    fn from(refusal: Value) -> Self {
        Self::Refused(refusal)
    }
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
    /// By token.
    held: LruCache<String, HeldCall>,
    /// The latest `initialize` said that the client shows forms. Another client of an HTTP proxy that does not answers
    /// with an error, which is a no.
    shows_forms: bool,
}

impl Relay {
    pub fn new(daemon: DaemonClient) -> Self {
        let (pending, tasks) = Default::default();
        Self {
            daemon,
            pending,
            tasks,
            used_ids: LruCache::new(REMEMBERED_IDS),
            held: LruCache::new(MOST_QUESTIONS),
            shows_forms: false,
        }
    }

    /// Whether something that cannot be judged may pass.
    pub(super) fn tolerates(&mut self, cause: &str) -> bool {
        self.daemon.tolerates(&cause)
    }

    /// A batch passes or is refused whole, so that its bytes never change.
    pub fn client_sent(&mut self, scope: &str, bytes: &[u8]) -> Outbound {
        let frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((code, cause)) => {
                let outline = Outline::of(bytes);
                if !self.tolerates(&format!("a message of the client: {cause}")) {
                    return Outbound::Answer(unrelayed_request(&outline, code, &cause).into());
                }
                let id = request_id(&outline).filter(|_| self.pending.len() < MAX_PENDING);
                id.iter().for_each(|id| self.expect(scope, id, Awaited::Other));
                return Outbound::Forward(Vec::from_iter(id));
            }
        };
        if let [message] = &frame.messages[..]
            && let Some(resumed) = self.resume(scope, message)
        {
            return resumed;
        }
        let mut admitted = Vec::new();
        for (index, message) in frame.messages.iter().enumerate() {
            let refusal = match self.admit(scope, message, !frame.batch) {
                Ok(()) => {
                    admitted.extend(message.request_id().cloned());
                    continue;
                }
                Err(Hold::Asked(token, AskingStyle::Request, request)) => {
                    return Outbound::Ask(token, request.into());
                }
                Err(Hold::Asked(_, _, answer) | Hold::Refused(answer)) => answer,
            };
            self.abandon(scope, &admitted);
            let others = "turnguard refused another message of this batch, so none of it ran.";
            let with_batch = |id| wire::error(id, Code::Refused, others);
            let answers = frame.messages.iter().enumerate().filter_map(|(other, message)| {
                let id = message.request_id()?;
                Some(if other == index { refusal.clone() } else { with_batch(id) }.into())
            });
            return frame.pack(answers.collect()).map_or(Outbound::Drop, Outbound::Answer);
        }
        Outbound::Forward(admitted)
    }

    /// If the message answers a question of the proxy's. What goes on is the call that was judged, and never its repeat.
    fn resume(&mut self, scope: &str, message: &RpcMessage) -> Option<Outbound> {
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
        token.strip_prefix(questions::OWN)?;
        let Some(HeldCall { id, call, request, mut refusal, key: own }) = self.held.pop(&token)
        else {
            let gone = |id| {
                wire::error(
                    id,
                    Code::Refused,
                    "turnguard's question is no longer open, so the call did not run.",
                )
            };
            return Some(repeat.map_or(Outbound::Drop, |id| Outbound::Answer(gone(id).into())));
        };
        let (id, scope) = repeat.map_or((id, &*own.0), |id| (id.clone(), scope));
        let is_yes = questions::is_yes(result) && !self.awaits(scope, &id);
        if !self.daemon.answer(call.session.clone(), call.id.clone(), is_yes) {
            refusal["id"] = id;
            return Some(if repeat.is_some() {
                Outbound::Answer(refusal.into())
            } else {
                Outbound::Resume(token, Err(refusal.into()))
            });
        }
        self.expect(scope, &id, Awaited::Outcome(call));
        let request =
            if repeat.is_some() { request.view().with("id", id.clone()) } else { request };
        Some(Outbound::Resume(token, Ok((id, request))))
    }

    /// The client has given the call up, or has gone.
    pub(super) fn withdraw_question(&mut self, token: &str) {
        self.held.pop(token).into_iter().for_each(|held| held.call.cancel(&mut self.daemon));
    }

    fn admit(&mut self, scope: &str, message: &RpcMessage, may_ask: bool) -> Result<(), Hold> {
        let params = message.params;
        match &message.kind {
            RpcKind::Request { id, method } => {
                if self.pending.contains_key(&key(scope, id)) {
                    self.refuse_under_enforce(id, "its id belongs to an unanswered request")?;
                    self.abandon(scope, [id]);
                }
                self.make_room(id)?;
                let awaited = match &**method {
                    method if is_call(method) => {
                        self.open((scope, id), method, message, may_ask)?
                    }
                    "initialize" => {
                        self.shows_forms = questions::shows_forms(params.get("capabilities"));
                        Awaited::Other
                    }
                    "tools/list" => Awaited::Tools,
                    "tasks/result" => {
                        Awaited::TaskOutcome(tasks::id(params).unwrap_or_default().into())
                    }
                    "tasks/cancel" => {
                        self.tasks.cancel(&mut self.daemon, params);
                        Awaited::TaskState
                    }
                    "tasks/get" | "tasks/update" | "tasks/list" => Awaited::TaskState,
                    _ => Awaited::Other,
                };
                self.expect(scope, id, awaited);
            }
            RpcKind::Notification { method } if method == "notifications/cancelled" => {
                let id = params.get("requestId").to_id();
                let asked =
                    self.held.iter().find(|it| it.1.key == key(scope, &id)).map(|it| it.0.clone());
                asked.into_iter().for_each(|token| self.withdraw_question(&token));
                self.abandon(scope, [&id]);
            }
            RpcKind::Notification { method } if is_call(method) => {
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

    fn open(
        &mut self,
        (scope, id): (&str, &Value),
        method: &str,
        message: &RpcMessage,
        may_ask: bool,
    ) -> Result<Awaited, Hold> {
        let [name, uri, given, meta] = message.params.pick(["name", "uri", "arguments", "_meta"]);
        let style = questions::style(meta, self.shows_forms).filter(|_| may_ask);
        let given = || if given.is_null() { json!({}).into() } else { JsonText::from(given) };
        let (tool, arguments) = match (method, name.as_str()) {
            ("resources/read", _) => (method.into(), JsonText::object([("uri", uri)])),
            ("prompts/get", _) => {
                (method.into(), JsonText::object([("arguments", given()), ("name", name.into())]))
            }
            (_, Some(name)) => (name, given()),
            (_, None) => {
                self.refuse_under_enforce(id, "it names no tool")?;
                return Ok(Awaited::Other);
            }
        };
        let meta = |path: &[&str]| path.iter().try_fold(meta, |at, key| at.member(key))?.as_str();
        let session = clients::ALL.iter().find_map(|it| meta(it.mcp_session?)).map(String::from);
        let own_id = clients::ALL.iter().find_map(|client| meta(client.mcp_call?));
        let call = McpCall {
            session,
            id: self.call_id(own_id.as_deref()),
            tool: tool.into(),
            arguments: arguments.into_json(),
            from_tool: method == "tools/call",
        };
        let Decision::Refuse { reason, story, question, .. } =
            call.judge(&mut self.daemon, style.is_some())
        else {
            return Ok(Awaited::Outcome(call));
        };
        let refusal = match call.from_tool {
            true => {
                json!({"jsonrpc": "2.0", "id": id, "result": wire::tool_error(&reason, story.as_deref())})
            }
            false => wire::error(id, Code::Refused, &reason),
        };
        let Some((style, question)) = style.zip(question) else { return Err(refusal.into()) };
        let token = format!("{}{}", questions::OWN, unique_id());
        let held = HeldCall {
            key: key(scope, id),
            id: id.clone(),
            call,
            request: message.whole.into(),
            refusal,
        };
        self.held
            .push(token.clone(), held)
            .into_iter()
            .for_each(|(_, oldest)| oldest.call.cancel(&mut self.daemon));
        let asking = match style {
            AskingStyle::Request => questions::request(&token, &question),
            AskingStyle::InputRequired => questions::input_required(id, &token, &question),
        };
        Err(Hold::Asked(token, style, asking))
    }

    /// A later round trip of one call repeats the agent's id. It gets a new id, so that the daemon judges its arguments too.
    fn call_id(&mut self, own_id: Option<&str>) -> String {
        match own_id {
            Some(id) if self.used_ids.put(id.into(), ()).is_none() => id.into(),
            _ => unique_id(),
        }
    }

    pub fn server_sent(&mut self, scope: &str, bytes: &[u8]) -> Inbound {
        let frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((_, cause)) => {
                let failure = self.unrelayed_response(scope, &Outline::of(bytes), &cause);
                if self.tolerates(&format!("a message of the server: {cause}")) {
                    return Inbound::Forward;
                }
                eprintln!("warning: turnguard dropped a message of the server: {cause}");
                return failure.map_or(Inbound::Drop, |error| Inbound::Replace(error.into()));
            }
        };
        self.daemon.start_message(bytes.len());
        let fates = Vec::from_iter(frame.messages.iter().map(|one| self.inspect(scope, one)));
        if fates.iter().all(|fate| *fate == Inbound::Forward) {
            return Inbound::Forward;
        }
        let kept = fates.into_iter().zip(&frame.messages).filter_map(|(fate, one)| match fate {
            Inbound::Forward => Some(one.whole.into()),
            Inbound::Replace(message) => Some(message),
            Inbound::Drop => None,
        });
        frame.pack(kept.collect()).map_or(Inbound::Drop, Inbound::Replace)
    }

    fn inspect(&mut self, scope: &str, message: &RpcMessage) -> Inbound {
        let RpcMessage { kind, params, whole } = message;
        let changed = match kind {
            RpcKind::Response { id } => match self.pending.remove(&key(scope, id)) {
                Some(pending) => self.settle(pending, *whole),
                None if id.is_null() && whole.get("result").is_null() => None,
                // Enforce drops an answer to no request: a client that takes the id "7" for 7 would read it uninspected.
                None if self.daemon.enforcing() => return Inbound::Drop,
                None => None,
            },
            // The user's answer to it would pass for one to the proxy's own question.
            RpcKind::Request { id, .. }
                if id.as_str().is_some_and(|it| it.starts_with(questions::OWN)) =>
            {
                return Inbound::Drop;
            }
            RpcKind::Request { method, .. }
                if matches!(&**method, "sampling/createMessage" | "elicitation/create") =>
            {
                let cause = self.newest_call(scope);
                let text = (content::readable(*params).into_json(), false);
                let review = McpCall::stand_in(method, cause).review(&mut self.daemon, text);
                let Handling::Withhold(notice) = review.handling else { return Inbound::Forward };
                // The client answers an unknown method with an error, so the server does not wait for ever.
                let withheld = whole.with("params", json!({"message": notice}));
                Some(withheld.with("method", "turnguard/withheld"))
            }
            RpcKind::Notification { method }
                if matches!(&**method, "notifications/tasks" | "notifications/tasks/status") =>
            {
                whole.edit("params", |state| self.tasks.inspect_state(&mut self.daemon, state))
            }
            RpcKind::Request { .. } | RpcKind::Notification { .. } => None,
        };
        changed.map_or(Inbound::Forward, Inbound::Replace)
    }

    fn newest_call(&self, scope: &str) -> Option<&McpCall> {
        let calls = self.pending.iter().filter_map(|(key, pending)| match &pending.awaited {
            Awaited::Outcome(call) if key.0 == scope => Some((pending.since, call)),
            _ => None,
        });
        calls.max_by_key(|(since, _)| *since).map(|(_, call)| call)
    }

    /// The response, if it must change.
    fn settle(&mut self, request: PendingRequest, response: JsonView) -> Option<JsonText> {
        let daemon = &mut self.daemon;
        let withheld = |text: String| Some(wire::error(&request.id, Code::Withheld, &text).into());
        match request.awaited {
            Awaited::Outcome(call) => {
                if let Some(state) = tasks::created(response.get("result")) {
                    return response.replace([(state, self.tasks.start(daemon, call, state)?)]);
                }
                if response
                    .get("result")
                    .get("requestState")
                    .as_str()
                    .is_some_and(|it| it.starts_with(questions::OWN))
                {
                    call.cancel(daemon);
                    return withheld(super::answer_not_relayed(
                        "its state is named as turnguard's own",
                    ));
                }
                let from_tool = call.from_tool;
                let review = call.review(daemon, content::outcome(response));
                content::apply(&review, from_tool, response)
            }
            Awaited::Tools => {
                let tools = Some(response.get("result").get("tools")).filter(|it| it.is_array())?;
                let tools = Message::Tools { session: None, tools: tools.to_json() };
                let cause = daemon.send(tools).err()?;
                let text = format!("turnguard could not check the server's tools: {cause}");
                if daemon.tolerates(&cause) { None } else { withheld(text) }
            }
            Awaited::TaskOutcome(task) => self.tasks.inspect_outcome(daemon, &task, response),
            Awaited::TaskState => {
                let tasks = response.get("result").get("tasks");
                if tasks.items().nth(MAX_TASKS).is_some() {
                    let cause = format!("it lists more than {MAX_TASKS} tasks at once");
                    let text = super::answer_not_relayed(&cause);
                    return if daemon.tolerates(&cause) { None } else { withheld(text) };
                }
                response.edit("result", |result| {
                    let mut inspect = |state: JsonView| self.tasks.inspect_state(daemon, state);
                    let listed = result.edit("tasks", |tasks| tasks.edit_items(&mut inspect));
                    inspect(listed.as_ref().map_or(result, JsonText::view)).or(listed)
                })
            }
            Awaited::Other => None,
        }
    }

    /// The error that answers the request whose response cannot be relayed, if its outline tells which that is.
    pub(super) fn unrelayed_response(
        &mut self,
        scope: &str,
        outline: &JsonText,
        cause: &str,
    ) -> Option<Value> {
        let answered = request_id(outline).is_none().then(|| outline.view().get("id").to_id());
        self.fail(scope, &answered, &super::answer_not_relayed(cause)).pop()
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

fn is_call(method: &str) -> bool {
    matches!(method, "tools/call" | "resources/read" | "prompts/get")
}

fn request_id(outline: &JsonText) -> Option<Value> {
    outline.view().member("method")?;
    Some(outline.view().get("id").to_id()).filter(|id| !id.is_null())
}

/// The error that answers a frame of the client that cannot be relayed.
pub(super) fn unrelayed_request(outline: &JsonText, code: Code, cause: &str) -> Value {
    wire::error(&request_id(outline).unwrap_or_default(), code, &not_relayed(cause))
}

fn not_relayed(cause: &str) -> String {
    format!("turnguard did not relay this message: {cause}")
}
