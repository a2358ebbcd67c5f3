//! One request and its reply, as the daemon hears of them. Everything here blocks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use serde_json::Value;

use super::api::{Api, HistoryItem, Judge, RequestManner, Responses, ToolCall};
use super::fault::Fault;
use super::follow_up::FollowUp;
use super::forgotten::{JsonHash, json_hash};
use super::limits::{MAX_CALLS, MAX_FOLLOWED_UP, MAX_TEXTS};
use super::request::{self, RequestSender};
use super::runtime::Runtime;
use super::session::GatewaySession;
use super::sessions::{Link, RequestHistory, SessionTable};
use crate::channel::client::Decision;
use crate::channel::json::{JsonText, JsonView};
use crate::channel::{json, lock};

pub struct ModelExchange {
    pub follow_up: FollowUp,
    runtime: Runtime,
    pub api: &'static dyn Api,
    manner: RequestManner,
    session: Arc<Mutex<GatewaySession>>,
    /// As it was last sent. Absent when the reply is one that the provider had kept.
    request: Option<Bytes>,
    /// The hash of the request's history.
    history: JsonHash,
    /// The id under which the provider keeps the latest reply.
    stored_as: Option<String>,
    /// A reply may hold several copies of one call.
    refusals: HashMap<JsonHash, Option<String>>,
    /// How many arguments of its calls are strings.
    texts: usize,
    /// The reason for the latest reply's last refusal, and whether any of its calls may run.
    last_reason: Option<String>,
    has_kept: bool,
    /// The daemon lacks something that the model has read.
    is_incomplete: bool,
}

impl ModelExchange {
    fn new(
        (follow_up, runtime): (FollowUp, Runtime),
        (api, manner): (&'static dyn Api, RequestManner),
        (session, history): (Arc<Mutex<GatewaySession>>, JsonHash),
    ) -> Self {
        Self {
            follow_up,
            runtime,
            api,
            manner,
            session,
            request: None,
            history,
            stored_as: None,
            refusals: HashMap::new(),
            texts: 0,
            last_reason: None,
            has_kept: false,
            is_incomplete: false,
        }
    }

    /// Reports the request's prompts and results, and gives the body to send on.
    pub fn open(
        mut follow_up: FollowUp,
        runtime: Runtime,
        api: &'static dyn Api,
        body: Bytes,
    ) -> Result<(Option<Self>, Bytes), Fault> {
        let read = || {
            let request =
                json::read(&body).map_err(|it| Fault::UnreadableRequest(it.to_string()))?;
            Ok((request, api.manner(request)?, api.entries(request)?))
        };
        let (request, manner, entries) = match read() {
            Ok(read) => read,
            Err(fault) => return runtime.tolerate(fault).map(|()| (None, body.clone())),
        };
        follow_up.is_streamed |= manner.is_streamed;
        let (sender, stored) = (
            RequestSender::of(&follow_up.headers),
            manner.conversation.as_deref().or(manner.previous.as_deref()),
        );
        let wanted = RequestHistory {
            name: sender.session,
            stored,
            is_shared: manner.previous.is_none(),
            entries: &entries,
        };
        let (shared, history) =
            SessionTable::find(&follow_up.gateway.sessions, &runtime.agent, &wanted);

        let (mut session, mut peer) = (lock(&shared), lock(&runtime.peer));
        peer.daemon.start_message(body.len());
        let is_known = session.report_to(&mut peer.daemon, runtime.daemon_instance);
        let reported =
            request::report((&mut session, &mut peer.daemon), (api, &sender), request, &entries);
        lock(&follow_up.gateway.sessions).link(&mut session, None);
        let latest =
            manner.previous.as_ref().and_then(|id| session.went_on_as.get(id)).map(String::as_str);
        let owed = latest.or(stored).and_then(|id| session.owed.get(id).cloned());
        let request = reported.changed.as_ref().map_or(request, JsonText::view);
        let changed = api.mend(request, latest, owed.unwrap_or_default()).or(reported.changed);
        drop((session, peer));

        let body = changed.map_or(body.clone(), |request| request.into_bytes().into());
        let mut exchange = Self::new((follow_up, runtime), (api, manner), (shared, history));
        (exchange.request, exchange.is_incomplete) =
            (Some(body.clone()), reported.is_incomplete || !is_known);
        Ok((Some(exchange), body))
    }

    /// For a reply that the provider has kept. Each of its calls has the verdict that it had, if that is remembered.
    pub fn retrieve(follow_up: FollowUp, runtime: Runtime, id: String) -> Self {
        let wanted =
            RequestHistory { name: None, stored: Some(&id), is_shared: true, entries: &[] };
        let found = SessionTable::find(&follow_up.gateway.sessions, &runtime.agent, &wanted);
        let is_known =
            lock(&found.0).report_to(&mut lock(&runtime.peer).daemon, runtime.daemon_instance);
        let manner = RequestManner { is_kept: true, ..RequestManner::default() };
        let mut exchange = Self::new((follow_up, runtime), (&Responses, manner), found);
        (exchange.stored_as, exchange.is_incomplete) = (Some(id), !is_known);
        exchange
    }

    pub fn whole_reply(&mut self, body: Bytes) -> Result<Bytes, Fault> {
        let reply = match json::read(&body) {
            Ok(reply) => reply,
            Err(error) => {
                return self.tolerate(Fault::UnreadableReply(error.to_string())).map(|()| body);
            }
        };
        let Some(judged) = self.api.judge_whole(reply, self)? else { return Ok(body) };
        let later = self.go_on(&|| (body.len() <= MAX_FOLLOWED_UP).then(|| reply.into()));
        let merged = later.map(|later| self.api.merge(judged.view(), later.view()));
        Ok(merged.unwrap_or(judged).into_bytes().into())
    }

    /// Tells the model why the calls of its reply did not run. Gives its next reply, as it came and as it is judged.
    fn ask_again(&mut self, reply: JsonView) -> Option<(JsonText, JsonText)> {
        let request = json::read(self.request.as_ref()?).ok()?;
        let request = Bytes::from(self.api.follow_up(request, reply, self)?.into_bytes());
        let next = self.follow_up.ask(self.api, request.clone())?;
        let (reason, stored_as) = (self.last_reason.take(), self.stored_as.take());
        let Ok(judged) = self.api.judge_whole(next.view(), self) else {
            (self.last_reason, self.stored_as) = (reason, stored_as);
            return None;
        };
        self.request = Some(request);
        Some((next.clone(), judged.unwrap_or(next)))
    }

    fn refused_all(&self) -> Option<String> {
        self.last_reason.clone().filter(|_| !self.has_kept)
    }

    fn link<'a>(&self, session: &mut GatewaySession, links: impl IntoIterator<Item = Link<'a>>) {
        lock(&self.follow_up.gateway.sessions).link(session, links);
    }

    fn judge(&mut self, call: &ToolCall) -> Option<String> {
        let key = self.stored_as.as_ref().map(|id| json_hash(&(id, call)));
        let session = &mut *lock(&self.session);
        if let Some(known) =
            key.filter(|_| self.request.is_none()).and_then(|key| session.verdicts.get(&key))
        {
            return known.clone();
        }
        self.texts += call.texts().count();
        let is_past_limit = self.refusals.len() >= MAX_CALLS || self.texts > MAX_TEXTS;
        let daemon = &mut lock(&self.runtime.peer).daemon;
        if is_past_limit || self.is_incomplete {
            let cause = match is_past_limit {
                true => "the reply holds too many calls or arguments",
                false => "the daemon was not told all that the model has read",
            };
            match daemon.unjudged_call(&cause) {
                Decision::Refuse { reason, .. } => return Some(reason),
                Decision::Proceed if is_past_limit => return None,
                Decision::Proceed => {}
            }
        }
        let refusal = session.call(daemon, call);
        key.into_iter().for_each(|key| session.keep_verdict(key, refusal.clone()));
        let links = Link::to_open_call(call).chain([Link::After(self.history, Some(&call.id))]);
        self.link(session, links.filter(|_| refusal.is_none()));
        refusal
    }
}

/// The prompts of a request that failed are the user's next attempt at that turn, and not another user's.
impl Drop for ModelExchange {
    fn drop(&mut self) {
        if let Some(previous) = self.manner.previous.as_ref().filter(|_| self.stored_as.is_none()) {
            lock(&self.session).note_stored(previous);
        }
    }
}

impl Judge for ModelExchange {
    fn refusal(&mut self, call: &ToolCall) -> Option<String> {
        let refusal = self.refusals.get(&call.hash).cloned().unwrap_or_else(|| self.judge(call));
        if self.refusals.len() < MAX_CALLS {
            self.refusals.insert(call.hash, refusal.clone());
        }
        self.has_kept |= refusal.is_none();
        self.last_reason = refusal.clone().or(self.last_reason.take());
        refusal
    }

    fn reason(&self, call: &ToolCall) -> String {
        self.refusals
            .get(&call.hash)
            .cloned()
            .flatten()
            .or(self.last_reason.clone())
            .unwrap_or_default()
    }

    fn has_read(&mut self, item: &HistoryItem) {
        let session = &mut *lock(&self.session);
        if let HistoryItem::Summary { key, .. } = item {
            session.add_own_summary(*key);
            return self.link(session, [Link::Summary(*key)]);
        }
        self.is_incomplete |= !session.has_read(&mut lock(&self.runtime.peer).daemon, item);
        self.link(session, None);
    }

    fn stored_as(&mut self, response: &str) {
        if self.stored_as.is_some() || !self.manner.is_kept {
            return;
        }
        let session = &mut *lock(&self.session);
        for id in self.manner.conversation.as_deref().into_iter().chain([response]) {
            session.owed.remove(id);
            session.note_stored(id);
            self.link(session, [Link::Stored(id)]);
        }
        self.stored_as = Some(response.into());
    }

    fn owe(&mut self, result: Value) {
        let session = &mut *lock(&self.session);
        self.stored_as
            .iter()
            .chain(&self.manner.conversation)
            .for_each(|id| session.owe(id, &result));
        self.link(session, None);
    }

    fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        self.runtime.tolerate(fault)
    }

    fn is_enforcing(&self) -> bool {
        self.runtime.enforcing
    }

    fn is_parsed(&self) -> bool {
        self.manner.is_parsed
    }

    fn go_on(&mut self, reply: &dyn Fn() -> Option<JsonText>) -> Option<JsonText> {
        self.refused_all()?;
        let (api, first_id, mut reply, mut later) =
            (self.api, self.stored_as.clone(), reply()?, None);
        let mut add = |more: JsonText| {
            let merged = later.take().map(|it: JsonText| api.merge(it.view(), more.view()));
            later = Some(merged.unwrap_or(more));
        };
        for _ in 0..self.follow_up.gateway.retries {
            let next = self.refused_all().and_then(|_| self.ask_again(reply.view()));
            let Some((raw, judged)) = next else { break };
            add(judged);
            reply = raw;
        }
        if let Some(reason) = self.refused_all().filter(|_| self.manner.is_parsed) {
            add(api.refusal_reply(reply.view(), &reason));
        }
        // A stream has told the client the first reply's id already.
        if let Some((first, latest)) = first_id.zip(self.stored_as.clone()).filter(|(a, b)| a != b)
        {
            lock(&self.session).note_going_on(first, latest);
        }
        later
    }
}
