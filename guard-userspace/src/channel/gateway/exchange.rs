//! One request and its reply, as the daemon hears of them. Everything here blocks.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, header};
use guard_engine::protocol::{Greeting, Message};
use serde_json::Value;

use super::Gateway;
use super::api::{Api, HistoryItem, Judge, ToolCall};
use super::fault::Fault;
use super::forgotten::JsonHash;
use super::history;
use super::limits::{MAX_CALLS, MAX_TEXTS};
use super::session::GatewaySession;
use super::sessions::{Link, SessionTable};
use crate::channel::client::{self, DaemonClient, Decision};
use crate::channel::json::{JsonText, JsonView};
use crate::channel::{http, json, lock};
use crate::clients;

/// Names a session for any client, and takes precedence over the clients' own headers.
const SESSION_HEADER: &str = "x-turnguard-session";

/// The process at the other end of one TCP connection.
pub struct TcpPeer {
    client: SocketAddr,
    server: SocketAddr,
    daemon: DaemonClient,
    agent: Option<String>,
}

impl TcpPeer {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        Self { client, server, daemon: DaemonClient::default(), agent: None }
    }

    fn attach(&mut self) -> Result<Greeting, client::DaemonError> {
        let attach = || Message::Attach { client: self.client, server: self.server };
        if self.agent.is_none() {
            self.daemon.greet(attach())?;
        }
        self.daemon.request(attach())
    }
}

/// A peer that is an enrolled agent's runtime, or that audit serves unidentified.
pub struct Runtime {
    peer: Arc<Mutex<TcpPeer>>,
    agent: String,
    enforcing: bool,
    daemon_instance: Option<u32>,
}

impl Runtime {
    /// With the daemon down, audit serves a process that it cannot identify, unless the gateway would add its API key.
    pub fn identify(peer: Arc<Mutex<TcpPeer>>, holds_key: bool) -> Result<Self, Fault> {
        let mut known = lock(&peer);
        let (enforcing, daemon_instance) = match known.attach() {
            Ok(Greeting { agent, enforcing, instance }) => {
                known.agent = Some(agent);
                (enforcing, Some(instance))
            }
            Err(client::DaemonError::Refused(cause)) => return Err(Fault::NotEnrolled(cause)),
            Err(cause) if holds_key && known.agent.is_none() => return Err(Fault::Daemon(cause)),
            Err(cause) if known.daemon.tolerates(&cause) => (false, None),
            Err(cause) => return Err(Fault::Daemon(cause)),
        };
        let agent = known.agent.clone().unwrap_or_default();
        drop(known);
        Ok(Self { peer, agent, enforcing, daemon_instance })
    }

    /// What cannot be judged passes in audit, with a warning.
    pub fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        if self.enforcing {
            return Err(fault);
        }
        fault.warn();
        Ok(())
    }
}

pub struct ModelExchange {
    gateway: Arc<Gateway>,
    runtime: Runtime,
    pub api: &'static dyn Api,
    session: Arc<Mutex<GatewaySession>>,
    streamed: bool,
    /// The ids under which the provider keeps this reply.
    stored_as: Vec<String>,
    conversation: Option<String>,
    /// A reply may hold several copies of one call.
    refusals: HashMap<JsonHash, Option<String>>,
    /// How many arguments of its calls are strings.
    texts: usize,
}

impl ModelExchange {
    /// Reports the request's prompts and results, and gives the body to send on.
    pub fn open(
        gateway: Arc<Gateway>,
        runtime: Runtime,
        api: &'static dyn Api,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<(Option<Self>, Bytes), Fault> {
        let read = || {
            let request =
                json::read(&body).map_err(|it| Fault::UnreadableRequest(it.to_string()))?;
            let members =
                request.pick(["background", "stream", "conversation", "previous_response_id"]);
            if members[0].is_true() {
                return Err(Fault::Background);
            }
            Ok((request, members, api.entries(request)?))
        };
        let (request, [_, streamed, conversation, previous], entries) = match read() {
            Ok(read) => read,
            Err(fault) => return runtime.tolerate(fault).map(|()| (None, body.clone())),
        };
        let conversation = conversation.as_str().or(conversation.get("id").as_str());
        let stored = conversation.clone().or(previous.as_str());
        let stored = stored.as_deref();
        let known = clients::ALL.iter().flat_map(|client| client.session_headers);
        let name = [&SESSION_HEADER]
            .into_iter()
            .chain(known)
            .find_map(|&name| headers.get(name)?.to_str().ok());
        let session = SessionTable::find(&gateway.sessions, &runtime.agent, name, stored, &entries);

        let exchange = Self {
            gateway,
            runtime,
            api,
            session,
            streamed: streamed.is_true(),
            stored_as: Vec::new(),
            conversation: conversation.map(String::from),
            refusals: HashMap::new(),
            texts: 0,
        };
        let changed = exchange.report(request, &entries);
        let owed = stored.and_then(|id| lock(&exchange.session).owed.get(id).cloned());
        let request = changed.as_ref().map_or(request, JsonText::view);
        let changed =
            history::with_in_front(request, api.list(), owed.unwrap_or_default()).or(changed);
        Ok((Some(exchange), changed.map_or(body.clone(), |request| request.into_bytes().into())))
    }

    /// Some servers stream without saying so, and some answer a request for a stream in one piece.
    pub fn expects_events(&self, reply: &HeaderMap) -> bool {
        let kind = reply.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        http::is_event_stream(reply) || (self.streamed && !kind.is_some_and(|k| k.contains("json")))
    }

    pub fn whole_reply(&mut self, body: Bytes) -> Result<Bytes, Fault> {
        match json::read(&body) {
            Ok(reply) => {
                let changed = self.api.judge_whole(reply, self)?;
                Ok(changed.map_or(body, |reply| reply.into_bytes().into()))
            }
            Err(error) => self.tolerate(Fault::UnreadableReply(error.to_string())).map(|()| body),
        }
    }

    /// Returns the request, if a result in it must change.
    fn report<'a>(&self, request: JsonView<'a>, entries: &[HistoryItem<'a>]) -> Option<JsonText> {
        let (session, daemon) = (&mut *lock(&self.session), &mut lock(&self.runtime.peer).daemon);
        daemon.start_message(request.source().len());
        session.report_to(daemon, self.runtime.daemon_instance);
        let mut latest = HashMap::new();
        for (position, entry) in entries.iter().enumerate() {
            if let HistoryItem::Result(slot) = entry {
                latest.insert(&*slot.id, position);
            }
        }
        let (mut calls, mut links) = (HashMap::new(), Vec::new());
        let mut changes = Vec::new();
        for (position, entry) in entries.iter().enumerate() {
            match entry {
                HistoryItem::Prompt(text) => session.prompt(daemon, text),
                HistoryItem::Call(call) => {
                    links.push(Link::Call(call));
                    calls.insert(&*call.id, call);
                }
                HistoryItem::Result(slot) => {
                    let content = slot.holder.get(slot.member);
                    let is_latest = latest.get(&*slot.id) == Some(&position);
                    let call = calls.get(&*slot.id).copied();
                    let review = session.result(daemon, slot, content, call, is_latest);
                    if let Some(new) = history::reviewed(content, &review, self.api.text_type()) {
                        changes.push((slot.holder, slot.holder.with(slot.member, new)));
                    }
                }
            }
        }
        lock(&self.gateway.sessions).link(session, links);
        request.replace(changes)
    }
}

impl Judge for ModelExchange {
    fn refusal(&mut self, call: &ToolCall) -> Option<String> {
        let key = call.hash;
        if let Some(refusal) = self.refusals.get(&key) {
            return refusal.clone();
        }
        self.texts += call.texts().count();
        if self.refusals.len() >= MAX_CALLS || self.texts > MAX_TEXTS {
            let cause = "the reply holds too many calls or arguments";
            return match lock(&self.runtime.peer).daemon.unjudged_call(&cause) {
                Decision::Refuse { reason, .. } => Some(reason),
                Decision::Proceed => None,
            };
        }
        let session = &mut *lock(&self.session);
        let refusal = session.call(&mut lock(&self.runtime.peer).daemon, call);
        let links = refusal.is_none().then(|| Link::to_open_call(call));
        lock(&self.gateway.sessions).link(session, links.into_iter().flatten());
        self.refusals.insert(key, refusal.clone());
        refusal
    }

    fn stored_as(&mut self, response: &str) {
        if self.stored_as.is_empty() {
            self.stored_as =
                self.conversation.take().into_iter().chain([response.into()]).collect();
            let session = &mut *lock(&self.session);
            for id in &self.stored_as {
                session.owed.remove(id);
                lock(&self.gateway.sessions).link(session, [Link::Stored(id)]);
            }
        }
    }

    fn owe(&mut self, result: Value) {
        let session = &mut *lock(&self.session);
        self.stored_as.iter().for_each(|id| session.owe(id, &result));
        lock(&self.gateway.sessions).link(session, None);
    }

    fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        self.runtime.tolerate(fault)
    }
}
