//! What becomes of each MCP message, whatever carries it. The client's are here, and the server's in `answers`.

mod answers;

use std::num::NonZeroUsize;

use lru::LruCache;
use serde_json::{Value, json};

use super::call::McpCall;
use super::pending::{Awaited, PendingRequests, key};
use super::questions::{self, AskingStyle, HeldCall, HeldCalls};
use super::resumption::Resumptions;
use super::session::ClientSession;
use super::tasks::{self, McpTasks};
use super::wire::{self, Code, Outgoing, RpcFrame, RpcKind, RpcMessage, is_call, request_id};
use crate::channel::client::{DaemonClient, Decision};
use crate::channel::json::{JsonText, JsonView, Outline};
use crate::channel::unique_id;
use crate::clients;

/// How many of the agent's own call ids are remembered, to tell a retry from a first attempt.
const REMEMBERED_IDS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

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

/// Serves one client.
pub struct Relay {
    pub(super) daemon: DaemonClient,
    pub(super) session: ClientSession,
    pub(super) pending: PendingRequests,
    pub(super) resumptions: Resumptions,
    tasks: McpTasks,
    used_ids: LruCache<String, ()>,
    held: HeldCalls,
    /// The latest `initialize` said that the client shows forms.
    pub(super) shows_forms: bool,
    /// Set by each `initialize`.
    pub(super) is_initializing: bool,
    /// Why an answer was just dropped whose request cannot be told. Whoever may be waiting for it must be failed.
    pub(super) lost: Option<String>,
}

impl Relay {
    pub fn new(daemon: DaemonClient) -> Self {
        let (session, pending, resumptions, tasks, held, lost) = Default::default();
        let used_ids = LruCache::new(REMEMBERED_IDS);
        let (shows_forms, is_initializing) = (false, false);
        Self {
            daemon,
            session,
            pending,
            resumptions,
            tasks,
            used_ids,
            held,
            shows_forms,
            is_initializing,
            lost,
        }
    }

    /// Takes the client out of its process tree's session.
    pub(super) fn separate(&mut self) {
        self.tasks.move_to(self.session.separate());
    }

    /// Whether something that cannot be judged may pass.
    pub(super) fn tolerates(&mut self, cause: &str) -> bool {
        self.daemon.tolerates(&cause)
    }

    /// A batch passes or is refused whole, so that its bytes never change.
    pub fn client_sent(&mut self, scope: &str, bytes: &[u8]) -> Outgoing {
        let frame = match RpcFrame::parse(bytes) {
            Ok(frame) => frame,
            Err((code, cause)) => {
                let outline = Outline::of(bytes);
                if !self.tolerates(&format!("a message of the client: {cause}")) {
                    let id = outline.view().get("id").to_id();
                    if request_id(&outline).is_none() && !id.is_null() && wire::may_be_answer(bytes)
                    {
                        // The server waits for this answer, and the client's call for the server.
                        return Outgoing::Substitute(
                            wire::error(&id, code, &wire::not_relayed(&cause)).into(),
                        );
                    }
                    return Outgoing::Answer(
                        wire::unrelayed_request(&outline, code, &cause).into(),
                    );
                }
                let id = request_id(&outline)
                    .filter(|id| self.pending.make_room(&mut self.daemon, id).is_ok());
                self.abandon(scope, &id);
                id.iter().for_each(|id| self.pending.expect(scope, id, Awaited::Other));
                return Outgoing::Forward(Vec::from_iter(id));
            }
        };
        if let [message] = &frame.messages[..]
            && let Some(resumed) =
                self.held.resume((&mut self.daemon, &mut self.pending), scope, message)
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
                    return Outgoing::Ask(token, request.into());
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
            return frame.pack(answers.collect()).map_or(Outgoing::Drop, Outgoing::Answer);
        }
        Outgoing::Forward(admitted)
    }

    /// The client has given the call up, or has gone.
    pub(super) fn withdraw_question(&mut self, token: &str) {
        self.held.withdraw(&mut self.daemon, token);
    }

    fn admit(&mut self, scope: &str, message: &RpcMessage, may_ask: bool) -> Result<(), Hold> {
        let params = message.params;
        match &message.kind {
            RpcKind::Request { id, method } => {
                if self.pending.awaits(scope, id) {
                    self.refuse_under_enforce(id, "its id belongs to an unanswered request")?;
                    self.abandon(scope, [id]);
                }
                self.pending.make_room(&mut self.daemon, id)?;
                self.session.is_used |= method.starts_with("tasks/");
                let awaited = match &**method {
                    method if is_call(method) => {
                        self.open((scope, id), method, message, may_ask)?
                    }
                    "initialize" => {
                        self.is_initializing = true;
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
                self.pending.expect(scope, id, awaited);
            }
            RpcKind::Notification { method } if method == "notifications/cancelled" => {
                let id = params.get("requestId").to_id();
                let asked = self.held.token_of(&key(scope, &id));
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
        Err(wire::error(id, Code::Invalid, &wire::not_relayed(cause)))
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
        // A stranger's ids could be another's.
        let meta = if self.session.is_stranger { JsonView::NULL } else { meta };
        let meta = |path: &[&str]| path.iter().try_fold(meta, |at, key| at.member(key))?.as_str();
        let session = clients::ALL.iter().find_map(|it| meta(it.mcp_session?)).map(String::from);
        let own_id = clients::ALL.iter().find_map(|client| meta(client.mcp_call?));
        let call = McpCall {
            session: session.or_else(|| self.session.name.clone()),
            id: self.call_id(own_id.as_deref()),
            tool: tool.into(),
            arguments: arguments.into_json(),
            from_tool: method == "tools/call",
        };
        let decision = match self.session.enter(&mut self.daemon, &call.session) {
            Ok(()) => call.judge(&mut self.daemon, style.is_some()),
            Err(cause) => self.daemon.unjudged_call(&cause),
        };
        let Decision::Refuse { reason, story, question, .. } = decision else {
            return Ok(Awaited::Outcome(call));
        };
        let refusal = match call.from_tool {
            true => {
                json!({"jsonrpc": "2.0", "id": id, "result": wire::tool_error(&reason, story.as_deref())})
            }
            false => wire::error(id, Code::Refused, &reason),
        };
        let Some((style, question)) = style.zip(question) else { return Err(refusal.into()) };
        let request = message.whole.into();
        let held = HeldCall { key: key(scope, id), id: id.clone(), call, request, refusal };
        let token = self.held.hold(&mut self.daemon, held);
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
        let ids = self.pending.abandon_where(&mut self.daemon, |own, _| own == scope);
        ids.iter().map(|id| wire::error(id, Code::NoAnswer, text)).collect()
    }

    pub(super) fn abandon<'a>(
        &mut self,
        scope: &str,
        ids: impl IntoIterator<Item = &'a Value>,
    ) -> Vec<Value> {
        self.pending.abandon(&mut self.daemon, scope, ids)
    }
}
