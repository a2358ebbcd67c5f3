//! Model APIs name no session, so a request is tied to one by the history that it continues.
//!
//! A call's id proves nothing: some providers give the same to every conversation that starts alike.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use lru::LruCache;
use serde::Serialize;

use super::api::{HistoryItem, ToolCall};
use super::forgotten::{Forgotten, JsonHash, json_hash};
use super::history;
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
    /// The history of its latest request and, if the reply held calls, the id of one.
    After(JsonHash, Option<&'a str>),
    /// What the provider compacted it to.
    Summary(JsonHash),
    CallId(&'a str),
    /// An argument of an open call, which becomes a subagent's prompt.
    Argument(&'a str),
}

impl<'a> Link<'a> {
    pub fn to_open_call(call: &'a ToolCall) -> impl Iterator<Item = Self> {
        [Self::CallId(&call.id)].into_iter().chain(call.texts().map(Self::Argument))
    }
}

/// What a request says of the conversation that it continues.
pub struct RequestHistory<'a> {
    pub name: Option<&'a str>,
    pub stored: Option<&'a str>,
    /// All who name `stored` add to one conversation. A stored reply, on the other hand, can have several branches.
    pub is_shared: bool,
    pub entries: &'a [HistoryItem<'a>],
}

/// The hashes of a request's history.
struct HistoryHashes<'a> {
    whole: JsonHash,
    /// Of all before the model's last turn, with the id of that turn's first call.
    before_last_turn: Option<(JsonHash, Option<&'a str>)>,
}

impl<'a> RequestHistory<'a> {
    /// The model's own words are left out, since clients rewrite them.
    fn hashes(&self) -> HistoryHashes<'a> {
        let (mut whole, mut before_last_turn, mut is_in_turn) =
            (json_hash(&self.stored), None, false);
        for entry in self.entries {
            let was_in_turn = is_in_turn;
            is_in_turn = matches!(entry, HistoryItem::Turn | HistoryItem::Call(_))
                || (was_in_turn
                    && matches!(entry, HistoryItem::Fetched { .. } | HistoryItem::Summary { .. }));
            if is_in_turn && !was_in_turn {
                before_last_turn = Some((whole, None));
            }
            whole = match entry {
                HistoryItem::Turn | HistoryItem::Fetched { .. } => whole,
                HistoryItem::Summary { key, .. } => json_hash(&(whole, key)),
                HistoryItem::Instructions(text)
                | HistoryItem::Prompt(text)
                | HistoryItem::Attachment(text) => json_hash(&(whole, text)),
                HistoryItem::Call(call) => {
                    before_last_turn.iter_mut().for_each(|(_, id)| _ = id.get_or_insert(&*call.id));
                    json_hash(&(whole, call))
                }
                HistoryItem::Result(slot) => {
                    let content = slot.holder.get(slot.member);
                    let text = Some(String::from_iter(history::texts(content)))
                        .filter(|it| !it.is_empty());
                    json_hash(&(whole, &slot.id, text.as_deref().unwrap_or(content.source())))
                }
            };
        }
        HistoryHashes { whole, before_last_turn }
    }

    fn prompts(&self) -> impl Iterator<Item = &'a str> {
        self.entries
            .iter()
            .filter_map(|it| if let HistoryItem::Prompt(text) = it { Some(&**text) } else { None })
    }

    fn has_past(&self) -> bool {
        self.stored.is_some() || self.entries.iter().any(HistoryItem::shows_a_past)
    }
}

type SharedSession = Arc<Mutex<GatewaySession>>;

struct TableEntry {
    session: SharedSession,
    /// What it took when it was last linked.
    bytes: usize,
    /// The history of its latest request, and whether the reply to that held calls.
    history: JsonHash,
    has_called: bool,
}

/// A link is dropped only when its session forgets, which first saves what must still hold.
pub struct SessionTable {
    /// The numbers of the sessions, the latest last.
    links: HashMap<JsonHash, Vec<u64>>,
    sessions: LruCache<u64, TableEntry>,
    last_number: u64,
    bytes: usize,
    forgotten: Arc<Forgotten>,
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
        })
    }

    /// The session that a request continues, or a new one, with the hash of the request's history. A session is always
    /// locked before the table.
    pub fn find(
        table: &Mutex<Self>,
        agent: &str,
        request: &RequestHistory,
    ) -> (SharedSession, JsonHash) {
        let hashes = request.hashes();
        let parent = request.stored.and_then(|id| lock(table).latest(agent, Link::Stored(id)));
        let found = match request.name {
            Some(name) => lock(table).latest(agent, Link::Name(name)),
            None => Self::continued(table, agent, (request, &hashes), parent.as_ref()),
        };
        let is_new = found.is_none();
        let shared = found.unwrap_or_else(|| lock(table).start(agent, request.name));
        let mut session = lock(&shared);
        let is_own = parent.as_ref().is_some_and(|parent| Arc::ptr_eq(parent, &shared));
        session.has_unknown_past |=
            (is_new && request.has_past()) || (request.stored.is_some() && !is_own);
        if let Some((parent, id)) = parent.as_ref().zip(request.stored).filter(|_| is_new) {
            session.take_over(&lock(parent), id);
        }
        if session.bytes > MAX_SESSION {
            session.forget(MAX_SESSION / 4);
            let open: Vec<_> = session.open.values().map(|(_, call)| call.clone()).collect();
            let links =
                open.iter().flat_map(Link::to_open_call).chain(request.stored.map(Link::Stored));
            let mut table = lock(table);
            table.keep_links(|number, _| number != session.number);
            table.link(&mut session, links);
        }
        let orphan = request.stored.filter(|_| parent.is_none());
        orphan.into_iter().for_each(|id| session.note_stored(id));
        let mut table = lock(table);
        // A named session is never looked for by its history, which its subagents' requests do not share.
        let own = request.name.map_or(Link::After(hashes.whole, None), Link::Name);
        if let Some(entry) = table
            .sessions
            .get_mut(&session.number)
            .filter(|_| request.name.is_none() && !request.entries.is_empty())
        {
            (entry.history, entry.has_called) = (hashes.whole, false);
        }
        table.link(&mut session, [own].into_iter().chain(orphan.map(Link::Stored)));
        drop((table, session));
        (shared, hashes.whole)
    }

    /// The surest sign goes first.
    fn continued(
        table: &Mutex<Self>,
        agent: &str,
        (request, hashes): (&RequestHistory, &HistoryHashes),
        parent: Option<&SharedSession>,
    ) -> Option<SharedSession> {
        if let Some(id) = request.stored {
            let texts = request.entries.iter().filter_map(|entry| match entry {
                HistoryItem::Instructions(text) | HistoryItem::Prompt(text) => {
                    Some(json_hash(text))
                }
                _ => None,
            });
            let is_latest = |it: &&SharedSession| {
                request.is_shared || lock(it).has_not_gone_past(id, &HashSet::from_iter(texts))
            };
            return parent.filter(is_latest).cloned();
        }
        if !request.has_past() {
            let latest = |text| lock(table).latest(agent, Link::Argument(text));
            let delegating = request
                .prompts()
                .find_map(|text| latest(text).filter(|it| lock(it).delegates(text)));
            return delegating.or_else(|| Self::summarised(table, agent, request));
        }
        let next =
            hashes.before_last_turn.and_then(|it| lock(table).claim(agent, it, hashes.whole));
        let retried = || lock(table).repeated(agent, hashes.whole);
        next.or_else(retried)
            .or_else(|| Self::awaiting(table, agent, request))
            .or_else(|| Self::summarised(table, agent, request))
    }

    /// For a client that trims or rewrites its history: the one session that ever had the id of the request's last
    /// result, if that call is open and the session has had the user's prompts before it.
    fn awaiting(
        table: &Mutex<Self>,
        agent: &str,
        request: &RequestHistory,
    ) -> Option<SharedSession> {
        let (at, id) =
            request.entries.iter().enumerate().rev().find_map(|(at, entry)| match entry {
                HistoryItem::Result(slot) => Some((at, &*slot.id)),
                _ => None,
            })?;
        let is_unique = lock(table).links.get(&json_hash(&(agent, Link::CallId(id))))?.len() == 1;
        let found = lock(table).latest(agent, Link::CallId(id)).filter(|_| is_unique)?;
        let session = lock(&found);
        let earlier = RequestHistory { entries: &request.entries[..at], ..*request };
        let is_same = session.open.contains_key(id)
            && earlier
                .prompts()
                .all(|text| session.knows_prompt(crate::clients::typed_part(text).0));
        drop(session);
        is_same.then_some(found)
    }

    fn summarised(
        table: &Mutex<Self>,
        agent: &str,
        request: &RequestHistory,
    ) -> Option<SharedSession> {
        let mut keys = request.entries.iter().filter_map(|entry| match entry {
            HistoryItem::Summary { key, .. } => Some(*key),
            _ => None,
        });
        lock(table).latest(agent, Link::Summary(keys.next_back()?))
    }

    fn latest(&mut self, agent: &str, link: Link) -> Option<SharedSession> {
        let number = self.links.get(&json_hash(&(agent, link)))?.last()?;
        Some(self.sessions.get(number)?.session.clone())
    }

    /// Takes one of the sessions that wait at this point. They have had the same history, so any will do, but only once.
    fn claim(
        &mut self,
        agent: &str,
        (before, call): (JsonHash, Option<&str>),
        whole: JsonHash,
    ) -> Option<SharedSession> {
        let waiting = self.links.get_mut(&json_hash(&(agent, Link::After(before, call))))?;
        while let Some(number) = waiting.pop() {
            if let Some(entry) = self.sessions.get_mut(&number)
                && entry.history == before
                && entry.has_called == call.is_some()
            {
                entry.history = whole;
                return Some(entry.session.clone());
            }
        }
        None
    }

    /// The session whose latest request had this very history, as after a failure.
    fn repeated(&mut self, agent: &str, whole: JsonHash) -> Option<SharedSession> {
        let number = self.links.get(&json_hash(&(agent, Link::After(whole, None))))?.last()?;
        self.sessions
            .get(number)
            .filter(|entry| entry.history == whole)
            .map(|it| it.session.clone())
    }

    fn start(&mut self, agent: &str, name: Option<&str>) -> SharedSession {
        self.last_number += 1;
        let session = GatewaySession::new(self.last_number, agent, name, self.forgotten.clone());
        let session = Arc::new(Mutex::new(session));
        let entry = TableEntry {
            session: session.clone(),
            bytes: 0,
            history: JsonHash::default(),
            has_called: false,
        };
        self.sessions.put(self.last_number, entry);
        session
    }

    /// Adds the links, if any, and counts what the session now takes against the limit for all.
    pub fn link<'a>(
        &mut self,
        session: &mut GatewaySession,
        links: impl IntoIterator<Item = Link<'a>>,
    ) {
        let Some(entry) = self.sessions.get_mut(&session.number) else { return };
        for link in links {
            entry.has_called |=
                matches!(link, Link::After(history, Some(_)) if history == entry.history);
            let numbers = self.links.entry(json_hash(&(&session.agent, link))).or_default();
            if numbers.last() != Some(&session.number) {
                numbers.push(session.number);
                session.bytes += ENTRY_BYTES;
            }
        }
        self.bytes =
            self.bytes + session.bytes - std::mem::replace(&mut entry.bytes, session.bytes);
        if self.bytes > MAX_ALL {
            self.forget_idle();
        }
    }

    fn keep_links(&mut self, is_kept: impl Fn(u64, &LruCache<u64, TableEntry>) -> bool) {
        self.links.retain(|_, numbers| {
            numbers.retain(|number| is_kept(*number, &self.sessions));
            !numbers.is_empty()
        });
    }

    /// Frees a quarter of the limit at once, because dropping the links takes a pass over all of them.
    fn forget_idle(&mut self) {
        let idle = self.sessions.iter().rev().filter(|(_, it)| Arc::strong_count(&it.session) == 1);
        for number in Vec::from_iter(idle.map(|(number, _)| *number)) {
            if self.bytes > MAX_ALL / 4 * 3
                && let Some(entry) = self.sessions.pop(&number)
            {
                // No request holds it, so this cannot wait.
                lock(&entry.session).forget(0);
                self.bytes -= entry.bytes;
            }
        }
        self.keep_links(|number, sessions| sessions.contains(&number));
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

    fn find(
        table: &Mutex<SessionTable>,
        name: Option<&str>,
        stored: Option<&str>,
        entries: &[HistoryItem],
    ) -> SharedSession {
        SessionTable::find(
            table,
            "agent",
            &RequestHistory { name, stored, is_shared: false, entries },
        )
        .0
    }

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
        session.prompt(&mut daemon.client(), text, true);
        daemon.heard().pop().unwrap()["subagent"].take()
    }

    /// Fills the session `a` with records that must outlive it, and checks them after `forget`.
    fn stays_strict(forget: impl Fn(&Mutex<SessionTable>)) {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        {
            let shared = find(&table, Some("a"), None, &[]);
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

        let shared = find(&table, Some("a"), None, &[]);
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
            let shared = find(table, Some("a"), None, &[]);
            lock(&shared).owe("response", &"x".repeat(MAX_SESSION).into());
        });
    }

    #[test]
    fn the_longest_idle_session_is_forgotten_and_stays_strict() {
        stays_strict(|table| {
            let _busy = find(table, Some("busy"), None, &[]);
            for name in 0..200 {
                let shared = find(table, Some(&name.to_string()), None, &[]);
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
    fn an_unknown_or_forgotten_chain_of_stored_responses_does_not_start_afresh() {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        let heard = |stored| {
            let shared = find(&table, None, stored, &[]);
            lock(&shared).report_to(&mut daemon.client(), None);
            lock(&shared).bytes += MAX_ALL;
            lock(&table).link(&mut lock(&shared), None);
            daemon.heard_types()
        };
        assert_eq!(
            [heard(Some("first")), heard(None), heard(Some("first"))].map(|it| it.concat()),
            ["prompt", "", "prompt"]
        );
    }

    #[test]
    fn forgetting_keeps_an_open_call_and_repeats_no_id() {
        let (table, daemon) = (SessionTable::new(), Scripted::enforce());
        let first = find(&table, Some("a"), None, &[]);
        lock(&first).call(&mut daemon.client(), &call("1", "go"));
        lock(&first).bytes += MAX_SESSION;
        find(&table, Some("a"), None, &[]);
        let subagent = find(&table, None, None, &[HistoryItem::Prompt("go".into())]);
        assert!(Arc::ptr_eq(&first, &subagent));
        assert_eq!(result(&mut lock(&first), &daemon, "1", "done"), Handling::Pass);
        lock(&first).call(&mut daemon.client(), &call("1", "go"));
        let ids = Vec::from_iter(daemon.heard().iter().map(|message| message["id"].clone()));
        assert_eq!(ids, ["1", "1", "1#2"]);
    }
}
