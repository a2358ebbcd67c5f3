//! Model APIs name no session, so a request is tied to one by what it repeats of earlier replies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use lru::LruCache;
use serde::Serialize;

use super::api::{HistoryItem, ToolCall};
use super::forgotten::{Forgotten, JsonHash, json_hash};
use super::session::{ENTRY_BYTES, GatewaySession, MAX_SESSION};
use crate::channel::lock;

/// Past this many bytes in all, the sessions that have been idle longest are forgotten.
const MAX_ALL: usize = 64 << 20;

/// Something in a request that shows which session it continues.
#[derive(Clone, Copy, Serialize)]
pub enum Link<'a> {
    /// The client's own name for it.
    Name(&'a str),
    /// A response or conversation that the provider keeps.
    Stored(&'a str),
    Call(&'a ToolCall),
    CallId(&'a str),
    /// An argument of an open call, which becomes a subagent's prompt.
    Argument(&'a str),
}

impl<'a> Link<'a> {
    pub fn to_open_call(call: &'a ToolCall) -> impl Iterator<Item = Self> {
        [Self::Call(call), Self::CallId(&call.id)]
            .into_iter()
            .chain(call.texts().map(Self::Argument))
    }
}

/// A link is dropped only when its session forgets, which first saves what must still hold.
pub struct SessionTable {
    links: HashMap<JsonHash, u64>,
    /// By number, with the bytes that each took when it was last linked.
    sessions: LruCache<u64, (Arc<Mutex<GatewaySession>>, usize)>,
    last_number: u64,
    bytes: usize,
    forgotten: Arc<Forgotten>,
    has_forgotten_a_session: bool,
}

impl SessionTable {
    pub fn new() -> Mutex<Self> {
        let (links, forgotten) = Default::default();
        Mutex::new(Self {
            links,
            sessions: LruCache::unbounded(),
            last_number: 0,
            bytes: 0,
            forgotten,
            has_forgotten_a_session: false,
        })
    }

    /// The session that a request continues, or a new one. A session is always locked before the table.
    pub fn find(
        table: &Mutex<Self>,
        agent: &str,
        name: Option<&str>,
        stored: Option<&str>,
        entries: &[HistoryItem],
    ) -> Arc<Mutex<GatewaySession>> {
        let find = |link: Link| {
            let (key, table) = (json_hash(&(agent, link)), &mut *lock(table));
            Some(table.sessions.get(table.links.get(&key)?)?.0.clone())
        };
        let has_calls = entries.iter().any(|entry| matches!(entry, HistoryItem::Call(_)));
        let by_entry = |entry: &HistoryItem| match entry {
            HistoryItem::Call(call) => find(Link::Call(call)),
            HistoryItem::Result(slot) if !has_calls => find(Link::CallId(&slot.id)),
            HistoryItem::Prompt(text) if !has_calls => {
                find(Link::Argument(text)).filter(|parent| lock(parent).delegates(text))
            }
            _ => None,
        };
        let found = match name {
            Some(name) => find(Link::Name(name)),
            None => (stored.and_then(|id| find(Link::Stored(id))))
                .or_else(|| entries.iter().rev().find_map(by_entry)),
        };
        let is_orphan = found.is_none() && name.is_none() && stored.is_some();
        let shared = found.unwrap_or_else(|| lock(table).start(agent, name));
        let mut session = lock(&shared);
        session.has_unknown_past |= is_orphan && lock(table).has_forgotten_a_session;
        if session.bytes > MAX_SESSION {
            session.forget(MAX_SESSION / 4);
            let open: Vec<_> = session.open.values().map(|(_, call)| call.clone()).collect();
            let links = open.iter().flat_map(Link::to_open_call).chain(stored.map(Link::Stored));
            let mut table = lock(table);
            table.links.retain(|_, number| *number != session.number);
            table.link(&mut session, links);
        }
        lock(table).link(&mut session, name.map(Link::Name));
        drop(session);
        shared
    }

    fn start(&mut self, agent: &str, name: Option<&str>) -> Arc<Mutex<GatewaySession>> {
        self.last_number += 1;
        let session = GatewaySession::new(self.last_number, agent, name, self.forgotten.clone());
        self.sessions
            .get_or_insert(self.last_number, || (Arc::new(Mutex::new(session)), 0))
            .0
            .clone()
    }

    /// Adds the links, if any, and counts what the session now takes against the limit for all.
    pub fn link<'a>(
        &mut self,
        session: &mut GatewaySession,
        links: impl IntoIterator<Item = Link<'a>>,
    ) {
        for link in links {
            let key = json_hash(&(&session.agent, link));
            if self.links.insert(key, session.number) != Some(session.number) {
                session.bytes += ENTRY_BYTES;
            }
        }
        if let Some((_, counted)) = self.sessions.get_mut(&session.number) {
            self.bytes = self.bytes + session.bytes - std::mem::replace(counted, session.bytes);
        }
        if self.bytes > MAX_ALL {
            self.forget_idle();
        }
    }

    /// Frees a quarter of the limit at once, because dropping the links takes a pass over all of them.
    fn forget_idle(&mut self) {
        let idle = self.sessions.iter().rev().filter(|(_, (it, _))| Arc::strong_count(it) == 1);
        for number in Vec::from_iter(idle.map(|(number, _)| *number)) {
            if self.bytes > MAX_ALL / 4 * 3
                && let Some((session, counted)) = self.sessions.pop(&number)
            {
                // No request holds it, so this cannot wait.
                lock(&session).forget(0);
                self.bytes -= counted;
                self.has_forgotten_a_session = true;
            }
        }
        self.links.retain(|_, number| self.sessions.contains(number));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::api::{Api, Chat};
    use super::*;
    use crate::channel::client::Handling;
    use crate::channel::json::JsonText;
    use crate::channel::scripted::Scripted;

    fn call(id: &str, text: &str) -> ToolCall {
        ToolCall::new(id, "task", json!({"text": text}).into())
    }

    /// Hands in a result whose call the request does not repeat.
    fn result(session: &mut GatewaySession, daemon: &Scripted, id: &str, text: &str) -> Handling {
        let request = JsonText::from(json!({"messages": [{"role": "tool", "tool_call_id": id}]}));
        let [HistoryItem::Result(slot)] = &Chat.entries(request.view()).unwrap()[..] else {
            panic!()
        };
        session.result(&mut daemon.client(), slot, JsonText::from(text).view(), None, true).handling
    }

    fn is_subagents(session: &mut GatewaySession, daemon: &Scripted, text: &str) -> Value {
        session.prompt(&mut daemon.client(), text);
        daemon.heard().pop().unwrap()["subagent"].take()
    }

    /// Fills the session `a` with records that must outlive it, and checks them after `forget`.
    fn stays_strict(forget: impl Fn(&Mutex<SessionTable>)) {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        {
            let shared = SessionTable::find(&table, "agent", Some("a"), None, &[]);
            let session = &mut *lock(&shared);
            for call in [call("1", "seen"), call("2", "not yet seen")] {
                assert_eq!(session.call(&mut daemon.client(), &call), None);
            }
            assert_eq!(is_subagents(session, &daemon, "seen"), true);
            assert_eq!(is_subagents(session, &daemon, "typed"), false);
            assert_eq!(
                result(session, &daemon, "1", "K_HOLD"),
                Handling::Withhold("NOTICE".into())
            );
        }
        forget(&table);

        let shared = SessionTable::find(&table, "agent", Some("a"), None, &[]);
        let session = &mut *lock(&shared);
        assert!(session.open.is_empty() && session.bytes < 4096);
        for (text, by_model) in [("seen", true), ("not yet seen", true), ("typed", false)] {
            assert_eq!(is_subagents(session, &daemon, text), by_model, "{text}");
        }
        for (id, text) in [("1", "K_HOLD"), ("2", "harmless")] {
            assert!(matches!(result(session, &daemon, id, text), Handling::Withhold(_)), "{id}");
        }
        assert!(daemon.heard().is_empty(), "a daemon that is asked again could let them pass");
        assert_eq!(result(session, &daemon, "3", "harmless"), Handling::Pass);
    }

    #[test]
    fn a_session_over_its_limit_forgets_and_stays_strict() {
        stays_strict(|table| {
            let shared = SessionTable::find(table, "agent", Some("a"), None, &[]);
            lock(&shared).owe("response", &"x".repeat(MAX_SESSION).into());
        });
    }

    #[test]
    fn the_longest_idle_session_is_forgotten_and_stays_strict() {
        stays_strict(|table| {
            let _busy = SessionTable::find(table, "agent", Some("busy"), None, &[]);
            for name in 0..200 {
                let shared = SessionTable::find(table, "agent", Some(&name.to_string()), None, &[]);
                let session = &mut *lock(&shared);
                session.bytes += 1 << 20;
                lock(table).link(session, None);
            }
            let table = lock(table);
            assert!(table.bytes <= MAX_ALL && table.links.len() <= 65);
            assert!(table.sessions.contains(&2));
        });
    }

    #[test]
    fn a_forgotten_chain_of_stored_responses_does_not_start_afresh() {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        let heard = |stored| {
            let shared = SessionTable::find(&table, "agent", None, stored, &[]);
            lock(&shared).report_to(&mut daemon.client(), None);
            lock(&shared).bytes += MAX_ALL;
            lock(&table).link(&mut lock(&shared), None);
            daemon.heard_types()
        };
        assert_eq!([heard(Some("first")), heard(None)], [[""; 0]; 2]);
        assert_eq!(heard(Some("first")), ["result"]);
    }

    #[test]
    fn forgetting_keeps_an_open_call_and_repeats_no_id() {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        let first = SessionTable::find(&table, "agent", Some("a"), None, &[]);
        lock(&first).call(&mut daemon.client(), &call("1", "go"));
        lock(&first).bytes += MAX_SESSION;
        SessionTable::find(&table, "agent", Some("a"), None, &[]);
        let subagent =
            SessionTable::find(&table, "agent", None, None, &[HistoryItem::Prompt("go".into())]);
        assert!(Arc::ptr_eq(&first, &subagent));
        assert_eq!(result(&mut lock(&first), &daemon, "1", "done"), Handling::Pass);
        lock(&first).call(&mut daemon.client(), &call("1", "go"));
        let ids = Vec::from_iter(daemon.heard().iter().map(|message| message["id"].clone()));
        assert_eq!(ids, ["1", "1", "1#2"]);
    }
}
