//! The requests that await the server's answer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::call::McpCall;
use super::wire::{self, Code};
use crate::channel::client::DaemonClient;

/// The most requests that may await an answer.
const MAX_PENDING: usize = 4096;
/// At that limit, requests older than this are given up.
const STALE: Duration = Duration::from_secs(3600);

pub enum Awaited {
    Outcome(McpCall),
    Tools,
    /// The reply to `tasks/result`.
    TaskOutcome(String),
    /// The state of one task, or of a list of them.
    TaskState,
    Other,
}

pub struct PendingRequest {
    pub id: Value,
    since: Instant,
    pub awaited: Awaited,
    /// The stream that carries its answer, if the client can resume that.
    pub stream: Option<String>,
}

/// A request's id is unique only within its scope: the stdio connection, an HTTP session, or one stateless POST.
pub type RequestKey = (String, String);

pub fn key(scope: &str, id: &Value) -> RequestKey {
    let whole = id.as_f64().filter(|_| id.is_f64()).and_then(whole_number);
    (scope.into(), whole.map_or_else(|| id.to_string(), |it| it.to_string()))
}

fn whole_number(number: f64) -> Option<i64> {
    Some(number as i64).filter(|whole| *whole as f64 == number)
}

#[derive(Default)]
pub struct PendingRequests(BTreeMap<RequestKey, PendingRequest>);

impl PendingRequests {
    pub fn make_room(&mut self, daemon: &mut DaemonClient, id: &Value) -> Result<(), Value> {
        if self.0.len() >= MAX_PENDING {
            self.abandon_where(daemon, |_, pending| pending.since.elapsed() > STALE);
        }
        if self.0.len() < MAX_PENDING {
            return Ok(());
        }
        let cause =
            format!("{MAX_PENDING} requests already await the server's answer through turnguard");
        Err(wire::error(id, Code::NoAnswer, &cause))
    }

    pub fn expect(&mut self, scope: &str, id: &Value, awaited: Awaited) {
        let pending =
            PendingRequest { id: id.clone(), since: Instant::now(), awaited, stream: None };
        self.0.insert(key(scope, id), pending);
    }

    pub fn awaits(&self, scope: &str, id: &Value) -> bool {
        self.0.contains_key(&key(scope, id))
    }

    /// The id of the request that an answer is for. Some servers answer 1 as "1", or "1" as 1.
    pub fn answered_by(&self, scope: &str, id: &Value) -> Option<Value> {
        let respelled = || match id {
            Value::String(text) => text.parse().ok().and_then(whole_number).map(Value::from),
            _ => id.is_number().then(|| key(scope, id).1.into()),
        };
        let found = self.0.get(&key(scope, id)).or_else(|| self.0.get(&key(scope, &respelled()?)));
        found.map(|pending| pending.id.clone())
    }

    pub fn take(&mut self, scope: &str, id: &Value) -> Option<PendingRequest> {
        self.0.remove(&key(scope, id))
    }

    pub fn newest_call(&self, scope: &str) -> Option<&McpCall> {
        let calls = self.0.iter().filter_map(|(key, pending)| match &pending.awaited {
            Awaited::Outcome(call) if key.0 == scope => Some((pending.since, call)),
            _ => None,
        });
        calls.max_by_key(|(since, _)| *since).map(|(_, call)| call)
    }

    pub fn set_stream(&mut self, scope: &str, ids: &[Value], stream: &str) {
        for id in ids {
            if let Some(pending) = self.0.get_mut(&key(scope, id)) {
                pending.stream = Some(stream.into());
            }
        }
    }

    pub fn on_stream(&self, stream: &str) -> Vec<Value> {
        let own = self.0.values().filter(|it| it.stream.as_deref() == Some(stream));
        own.map(|pending| pending.id.clone()).collect()
    }

    /// Closes the calls of those that are still unanswered, and returns their ids.
    pub fn abandon<'a>(
        &mut self,
        daemon: &mut DaemonClient,
        scope: &str,
        ids: impl IntoIterator<Item = &'a Value>,
    ) -> Vec<Value> {
        ids.into_iter().filter_map(|id| Some(self.take(scope, id)?.close(daemon))).collect()
    }

    pub fn abandon_where(
        &mut self,
        daemon: &mut DaemonClient,
        test: impl Fn(&str, &PendingRequest) -> bool,
    ) -> Vec<Value> {
        let removed = self.0.extract_if(.., |key, pending| test(&key.0, pending));
        removed.map(|(_, pending)| pending.close(daemon)).collect()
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
