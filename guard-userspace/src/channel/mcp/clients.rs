//! Tells the HTTP proxy's clients apart, and gives each a relay of its own.
//!
//! A client is a process, which the kernel names, and an `Mcp-Session-Id`. A process's only client is judged in the session
//! of its tree, as over stdio. Several get a session each.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use axum::http::HeaderValue;
use guard_engine::protocol::Message;
use lru::LruCache;
use serde::Deserialize;

use super::relay::Relay;
use crate::channel::client::{DaemonClient, DaemonError};
use crate::channel::lock;

/// Each may hold a connection to the daemon. One that is forgotten comes back as unknown.
const MOST_CLIENTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Once one of these is forgotten, no new session is fresh.
const MOST_PROCESSES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The daemon's name for a runtime of the agent. All other processes are `None`, and count as one.
type ProcessName = Option<String>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ClientKey {
    pub process: ProcessName,
    pub session: Option<HeaderValue>,
}

/// One TCP connection to the proxy.
#[derive(Clone)]
pub struct ClientLink {
    client: SocketAddr,
    server: SocketAddr,
    process: Arc<Mutex<Option<ProcessName>>>,
}

impl ClientLink {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        Self { client, server, process: Arc::default() }
    }

    pub fn attach(&self) -> Message {
        Message::Attach { client: self.client, server: self.server }
    }
}

pub struct HttpClients {
    /// Only asks who is at the end of a connection. It also keeps the proxy among those that share its session.
    daemon: DaemonClient,
    /// The proxy is the root of its tree, so no runtime's session is within a stranger's reach.
    is_alone: bool,
    relays: LruCache<ClientKey, Arc<Mutex<Relay>>>,
    /// The processes whose next session may go on with the conversation of one that has ended.
    interrupted: LruCache<ProcessName, ()>,
    has_forgotten: bool,
}

impl HttpClients {
    pub fn new(daemon: DaemonClient, is_alone: bool) -> Self {
        let (relays, interrupted) = (LruCache::new(MOST_CLIENTS), LruCache::new(MOST_PROCESSES));
        Self { daemon, is_alone, relays, interrupted, has_forgotten: false }
    }

    pub(super) fn identify(&mut self, link: &ClientLink) -> ProcessName {
        #[derive(Deserialize)]
        struct AttachReply {
            process: ProcessName,
        }
        let mut known = lock(&link.process);
        if known.is_none() {
            *known = match self.daemon.request::<AttachReply>(link.attach()) {
                Ok(reply) => Some(reply.process),
                Err(DaemonError::Refused(_)) => Some(None),
                Err(_) => None,
            };
        }
        known.clone().flatten()
    }

    /// No relay may be locked meanwhile, here or in the other methods.
    pub(super) fn relay(&mut self, key: &ClientKey) -> Arc<Mutex<Relay>> {
        let relay = self.relays.get(key).cloned().unwrap_or_else(|| self.add(key, true));
        self.keep_apart(&key.process);
        relay
    }

    /// The server has accepted an `initialize` of `opener`, and has named the session or not.
    pub(super) fn begin(
        &mut self,
        opener: &ClientKey,
        session: Option<HeaderValue>,
        shows_forms: bool,
    ) {
        let was_used = self.relays.peek(opener).is_some_and(|it| lock(it).session.is_used);
        if was_used || opener.session.is_some() {
            self.interrupt(&opener.process);
        }
        let key = ClientKey { process: opener.process.clone(), session };
        let has_past = self.is_interrupted(&key.process);
        match self.relays.peek(&key) {
            None => lock(&self.add(&key, has_past)).shows_forms = shows_forms,
            // Without an id, one stranger's start says nothing of the next request's sender.
            Some(relay) if key.session.is_none() && key.process.is_some() => {
                lock(relay).session.has_past = has_past;
            }
            Some(_) => {}
        }
        self.keep_apart(&key.process);
    }

    /// The client has closed its session. Some open a new one for each call of a conversation.
    pub(super) fn end(&mut self, key: &ClientKey) {
        self.fail(key);
        self.relays.pop(key);
    }

    /// The client has met an error, after which it may start over.
    pub(super) fn fail(&mut self, key: &ClientKey) {
        let has_read = |relay: &Arc<Mutex<Relay>>| {
            let session = &lock(relay).session;
            session.is_used || session.has_past
        };
        if key.session.is_some() && self.relays.peek(key).is_some_and(has_read) {
            self.interrupt(&key.process);
        }
    }

    fn add(&mut self, key: &ClientKey, has_past: bool) -> Arc<Mutex<Relay>> {
        let mut relay = Relay::new(self.daemon.another());
        relay.session.is_stranger = key.process.is_none();
        relay.session.has_past = has_past;
        // Its messages make its session the tree's latest, in which the runtime's other proxies are then judged.
        if relay.session.is_stranger && !self.is_alone {
            relay.session.has_past = true;
            relay.separate();
        }
        if self.is_interrupted(&key.process) {
            relay.separate();
        }
        let relay = Arc::new(Mutex::new(relay));
        if let Some((forgotten, _)) = self.relays.push(key.clone(), relay.clone()) {
            self.interrupt(&forgotten.process);
        }
        relay
    }

    fn keep_apart(&self, process: &ProcessName) {
        let own = || self.relays.iter().filter(|(key, _)| key.process == *process);
        // Every client starts with a request that has no id.
        let clients =
            own().filter(|(key, relay)| key.session.is_some() || lock(relay).session.is_used);
        if clients.count() > 1 {
            own().for_each(|(_, relay)| lock(relay).separate());
        } else if own().any(|(key, _)| key.session.is_some()) {
            // A call without an id would be a second client's.
            own()
                .filter(|(key, _)| key.session.is_none())
                .for_each(|(_, relay)| lock(relay).separate());
        }
    }

    fn interrupt(&mut self, process: &ProcessName) {
        let pushed_out = self.interrupted.push(process.clone(), ());
        self.has_forgotten |= pushed_out.is_some_and(|(other, ())| other != *process);
    }

    fn is_interrupted(&self, process: &ProcessName) -> bool {
        self.has_forgotten || self.interrupted.contains(process)
    }
}
