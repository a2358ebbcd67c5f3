//! One request and its reply, as the daemon hears of them. Everything here blocks.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::{HeaderMap, header};
use guard_engine::protocol::{
    CallMessage, Channel, Greeting, Message, Prompt, ResultReply, ToolResult,
};
use serde_json::{Map, Value};

use super::Gateway;
use super::api::{Api, Entry, Judge, Slot, ToolCall};
use super::fault::Fault;
use super::history::{self, Changes};
use super::sessions::{Fingerprint, Link, Session, fingerprint, lock};
use crate::channel::client::{self, Client, Decision, Review};
use crate::channel::{http, json};
use crate::clients;

/// Names a session for any client, and takes precedence over the clients' own headers.
const SESSION_HEADER: &str = "x-turnguard-session";

/// The process at the other end of one TCP connection.
pub struct Peer {
    client: SocketAddr,
    server: SocketAddr,
    daemon: Client,
    agent: Option<String>,
}

impl Peer {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        Self { client, server, daemon: Client::default(), agent: None }
    }

    fn attach(&mut self) -> Result<Greeting, client::Error> {
        let attach = || Message::Attach { client: self.client, server: self.server };
        if self.agent.is_none() {
            self.daemon.greet(attach())?;
        }
        self.daemon.request(attach())
    }
}

/// A peer that may be served.
pub struct Runtime {
    peer: Arc<Mutex<Peer>>,
    agent: String,
    enforcing: bool,
    daemon_instance: Option<u32>,
}

impl Runtime {
    /// With the daemon down, audit serves a stranger too, unless that would lend it the gateway's key.
    pub fn identify(peer: Arc<Mutex<Peer>>, holds_key: bool) -> Result<Self, Fault> {
        let mut known = lock(&peer);
        let (enforcing, daemon_instance) = match known.attach() {
            Ok(Greeting { agent, enforcing, instance }) => {
                known.agent = Some(agent);
                (enforcing, Some(instance))
            }
            Err(client::Error::Refused(cause)) => return Err(Fault::NotEnrolled(cause)),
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

pub struct Exchange {
    gateway: Arc<Gateway>,
    runtime: Runtime,
    pub api: &'static dyn Api,
    session: Arc<Mutex<Session>>,
    streamed: bool,
    /// The ids under which the provider keeps this reply.
    stored_as: Vec<String>,
    conversation: Option<String>,
    /// A reply may hold several copies of one call.
    refusals: HashMap<Fingerprint, Option<String>>,
}

impl Exchange {
    /// Reports the request's prompts and results, and gives the body to send on.
    pub fn open(
        gateway: Arc<Gateway>,
        runtime: Runtime,
        api: &'static dyn Api,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<(Option<Self>, Bytes), Fault> {
        let unreadable = |error: serde_json::Error| Fault::UnreadableRequest(error.to_string());
        let request = match json::parse(&body) {
            Ok(request) => request,
            Err(error) => return runtime.tolerate(unreadable(error)).map(|()| (None, body)),
        };
        if request["background"] == true {
            return runtime.tolerate(Fault::Background).map(|()| (None, body));
        }
        let conversation = &request["conversation"];
        let conversation = conversation.as_str().or(conversation["id"].as_str());
        let stored = conversation.or(request["previous_response_id"].as_str());
        let known = clients::ALL.iter().flat_map(|client| client.session_headers);
        let name = [&SESSION_HEADER]
            .into_iter()
            .chain(known)
            .find_map(|&name| headers.get(name)?.to_str().ok());
        let entries = api.entries(&request);
        let session = find_session(&gateway, &runtime.agent, name, stored, &entries);

        let exchange = Self {
            gateway,
            runtime,
            api,
            session,
            streamed: request["stream"] == true,
            stored_as: Vec::new(),
            conversation: conversation.map(str::to_owned),
            refusals: HashMap::new(),
        };
        let mut changes = exchange.report(&request[api.list()], &entries);
        let owed = stored.and_then(|id| lock(&exchange.session).owed.get(id).cloned());
        changes.in_front = owed.unwrap_or_default();
        let body = match changes.is_empty() {
            true => body,
            false => changes.apply(&body, api.list()).map_err(unreadable)?.into(),
        };
        Ok((Some(exchange), body))
    }

    pub fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        self.runtime.tolerate(fault)
    }

    /// Some servers stream without saying so, and some answer a request for a stream in one piece.
    pub fn expects_events(&self, reply: &HeaderMap) -> bool {
        let kind = reply.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        http::is_event_stream(reply) || (self.streamed && !kind.is_some_and(|k| k.contains("json")))
    }

    pub fn whole_reply(&mut self, body: Bytes) -> Result<Bytes, Fault> {
        match json::parse(&body) {
            Ok(mut reply) => {
                let changed = self.api.judge_whole(&mut reply, self);
                Ok(if changed { reply.to_string().into() } else { body })
            }
            Err(error) => self.tolerate(Fault::UnreadableReply(error.to_string())).map(|()| body),
        }
    }

    fn link(&self, link: Link) {
        self.gateway.sessions.link(&self.runtime.agent, link, &self.session);
    }

    fn report(&self, list: &Value, entries: &[Entry]) -> Changes {
        let (session, daemon) = (&mut *lock(&self.session), &mut lock(&self.runtime.peer).daemon);
        if session.reported_to != self.runtime.daemon_instance {
            session.reported_to = self.runtime.daemon_instance;
            session.reported.clear();
        }
        let mut latest = HashMap::new();
        for (position, entry) in entries.iter().enumerate() {
            if let Entry::Result(slot) = entry {
                latest.insert(slot.id, position);
            }
        }
        let mut calls = HashMap::new();
        let mut changes = Changes::default();
        for (position, entry) in entries.iter().enumerate() {
            match entry {
                Entry::Prompt(text) => report_prompt(session, daemon, text),
                Entry::Call(call) => {
                    self.link(Link::Call(call));
                    calls.insert(&*call.id, call);
                }
                Entry::Result(slot) => {
                    let content = slot.content(&list[slot.item]);
                    let is_latest = latest.get(slot.id) == Some(&position);
                    let open = is_latest.then(|| session.open.remove(slot.id)).flatten();
                    let call = calls.get(slot.id).copied();
                    let review = review(session, daemon, slot, content, call, open);
                    if let Some(new) = history::reviewed(content, &review, self.api.text_type()) {
                        let old = || list[slot.item].clone();
                        slot.set_content(
                            changes.replaced.entry(slot.item).or_insert_with(old),
                            new,
                        );
                    }
                }
            }
        }
        changes
    }
}

fn find_session(
    gateway: &Gateway,
    agent: &str,
    name: Option<&str>,
    stored: Option<&str>,
    entries: &[Entry],
) -> Arc<Mutex<Session>> {
    let find = |link: Link| gateway.sessions.find(agent, link);
    let has_calls = entries.iter().any(|entry| matches!(entry, Entry::Call(_)));
    let by_entry = |entry: &Entry| match entry {
        Entry::Call(call) => find(Link::Call(call)),
        Entry::Result(slot) if !has_calls => find(Link::CallId(slot.id)),
        Entry::Prompt(text) if !has_calls => {
            find(Link::Argument(text)).filter(|parent| lock(parent).delegates(text))
        }
        _ => None,
    };
    let found = match name {
        Some(name) => find(Link::Name(name)),
        None => (stored.and_then(|id| find(Link::Stored(id))))
            .or_else(|| entries.iter().rev().find_map(by_entry)),
    };
    let session = found.unwrap_or_else(|| Session::new(name));
    if let Some(name) = name {
        gateway.sessions.link(agent, Link::Name(name), &session);
    }
    session
}

fn report_prompt(session: &mut Session, daemon: &mut Client, text: &str) {
    let key = fingerprint(&text);
    if text.is_empty() || session.reported.contains(&key) {
        return;
    }
    let delegated = session.delegates(text);
    let subagent = *session.prompts.entry(key).or_insert(delegated);
    let prompt = Prompt {
        session: Some(session.name.clone()),
        text: text.to_owned(),
        subagent,
        channel: Channel::Gateway,
    };
    // A prompt that is lost grants less trust, and the next request sends it again.
    if daemon.send(Message::Prompt(prompt)).is_ok() {
        session.reported.insert(key);
    }
}

/// `call` is the request's copy of the call, and `open` is ours if this is its first result.
fn review(
    session: &mut Session,
    daemon: &mut Client,
    slot: &Slot,
    content: &Value,
    call: Option<&ToolCall>,
    open: Option<(String, ToolCall)>,
) -> Review {
    let content = history::inspected(content);
    let key = fingerprint(&(slot.id, call, &content));
    let earlier = session.reviews.get(&key).filter(|_| open.is_none()).cloned();
    if let Some(review) = earlier.as_ref().filter(|_| session.reported.contains(&key)) {
        return review.clone();
    }
    let (id, issued) = open.unzip();
    let call = call.or(issued.as_ref());
    let result = ToolResult {
        session: Some(session.name.clone()),
        id: id.unwrap_or_else(|| session.unique_id(slot.id)),
        content,
        is_error: slot.is_error,
        channel: Channel::Gateway,
        tool: Some(call.map_or("unknown", |call| &call.tool).to_owned()),
        arguments: call.map_or_else(|| Map::new().into(), |call| call.arguments.clone()),
    };
    match daemon.request::<ResultReply>(Message::Result(result)) {
        Ok(reply) => {
            let review = earlier.unwrap_or_else(|| reply.into());
            session.reported.insert(key);
            session.reviews.insert(key, review.clone());
            review
        }
        Err(error) => earlier.unwrap_or_else(|| daemon.unjudged_result(&error)),
    }
}

impl Judge for Exchange {
    fn refusal(&mut self, call: &ToolCall) -> Option<String> {
        let key = fingerprint(call);
        if let Some(refusal) = self.refusals.get(&key) {
            return refusal.clone();
        }
        let mut session = lock(&self.session);
        let id = session.unique_id(&call.id);
        let decision = lock(&self.runtime.peer).daemon.call(CallMessage {
            session: Some(session.name.clone()),
            id: id.clone(),
            tool: call.tool.clone(),
            arguments: call.arguments.clone(),
            channel: Channel::Gateway,
        });
        let refusal = match decision {
            Decision::Proceed => {
                session.open.insert(call.id.clone(), (id, call.clone()));
                let links = [Link::Call(call), Link::CallId(&call.id)].into_iter();
                links.chain(call.texts().map(Link::Argument)).for_each(|link| self.link(link));
                None
            }
            Decision::Refuse { reason, .. } => Some(reason),
        };
        self.refusals.insert(key, refusal.clone());
        refusal
    }

    fn stored_as(&mut self, response: &str) {
        if self.stored_as.is_empty() {
            self.stored_as =
                self.conversation.take().into_iter().chain([response.into()]).collect();
            for id in &self.stored_as {
                self.link(Link::Stored(id));
                lock(&self.session).owed.remove(id);
            }
        }
    }

    fn owe(&mut self, result: Value) {
        let mut session = lock(&self.session);
        for id in &self.stored_as {
            let owed = session.owed.entry(id.clone()).or_default();
            if !owed.contains(&result) {
                owed.push(result.clone());
            }
        }
    }
}
