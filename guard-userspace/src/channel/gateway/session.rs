//! What the gateway remembers of one session, so that the daemon hears each prompt and result once.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use guard_engine::protocol::{
    CallMessage, Channel, LONGEST_NAME, Message, Prompt, ResultReply, ToolResult,
};
use serde_json::{Value, json};

use super::api::{HistoryItem, ResultSlot, ToolCall};
use super::forgotten::{Forgotten, JsonHash, StrictFact, json_hash};
use super::history;
use crate::channel::client::{DaemonClient, Decision, Handling, Review};
use crate::channel::json::JsonView;

/// Past this many bytes, a session forgets its records before its next request.
pub const MAX_SESSION: usize = 8 << 20;
/// What one entry of a table costs, apart from its text.
pub const ENTRY_BYTES: usize = 256;

#[derive(Default)]
pub struct GatewaySession {
    /// Its key in the table of sessions.
    pub number: u64,
    pub agent: String,
    /// An estimate of the memory that its records and links take.
    pub bytes: usize,
    /// The gateway did not see it begin, and the daemon has not been told yet.
    pub has_unknown_past: bool,
    pub has_results: bool,
    name: String,
    forgotten: Arc<Forgotten>,
    /// The prompts and results that one instance of the daemon has heard.
    reported: HashSet<JsonHash>,
    reported_to: Option<u32>,
    /// Whether the model wrote each prompt.
    prompts: HashMap<JsonHash, bool>,
    /// The trusted prompts, oldest first.
    typed: Vec<JsonHash>,
    /// How many of those each stored reply comes after.
    stored: HashMap<String, usize>,
    /// The summaries that the provider made of this session, which hold nothing that it has not read.
    summaries: HashSet<JsonHash>,
    /// For a stored reply whose calls were all refused, the reply that the model gave when it was told.
    pub went_on_as: HashMap<String, String>,
    /// Of the calls in stored replies, which a client may fetch again.
    pub verdicts: HashMap<JsonHash, Option<String>>,
    /// The daemon's answers, so that history is rewritten the same way on every request.
    reviews: HashMap<JsonHash, Review>,
    /// Calls that await their result, by the model's id, with the id that the daemon knows.
    pub open: HashMap<String, (String, ToolCall)>,
    /// How many arguments of those calls have each text.
    open_texts: HashMap<JsonHash, u32>,
    /// For each stored response or conversation, the results that the provider expects for refused calls.
    pub owed: HashMap<String, Vec<Value>>,
    /// How often each of the model's ids was used. One that is missing was used at most `forgotten_uses` times.
    uses: HashMap<String, u32>,
    forgotten_uses: u32,
}

fn size(value: &impl serde::Serialize) -> usize {
    ENTRY_BYTES + serde_json::to_vec(value).map_or(0, |text| text.len())
}

fn call_size(call: &ToolCall) -> usize {
    ENTRY_BYTES + call.id.len() + call.tool.len() + call.arguments.bytes()
}

impl GatewaySession {
    pub fn new(number: u64, agent: &str, name: Option<&str>, forgotten: Arc<Forgotten>) -> Self {
        let random = || format!("gateway-{}", crate::channel::unique_id());
        let name = name.map_or_else(random, str::to_owned);
        let bytes = size_of::<Self>() + size(&name);
        Self { number, agent: agent.to_owned(), name, bytes, forgotten, ..Self::default() }
    }

    /// A daemon that has restarted must hear the history again. Says whether it knows what it must of the past.
    pub fn report_to(&mut self, daemon: &mut DaemonClient, daemon_instance: Option<u32>) -> bool {
        if std::mem::replace(&mut self.reported_to, daemon_instance) != daemon_instance {
            self.reported.clear();
        }
        self.has_unknown_past = self.has_unknown_past && !self.untrusted(daemon, "");
        !self.has_unknown_past
    }

    pub fn note_stored(&mut self, id: &str) {
        if self.stored.insert(id.to_owned(), self.typed.len()).is_none() {
            self.bytes += size(&id);
        }
    }

    pub fn note_going_on(&mut self, first: String, latest: String) {
        self.bytes += size(&(&first, &latest));
        self.went_on_as.insert(first, latest);
    }

    pub fn keep_verdict(&mut self, key: JsonHash, refusal: Option<String>) {
        self.bytes += size(&refusal);
        self.verdicts.insert(key, refusal);
    }

    pub fn add_own_summary(&mut self, key: JsonHash) {
        self.bytes += ENTRY_BYTES * usize::from(self.summaries.insert(key));
    }

    /// Whether it trusts no prompt but those before the stored reply, and these. Otherwise someone else may have
    /// continued that reply.
    pub fn has_not_gone_past(&self, id: &str, prompts: &HashSet<JsonHash>) -> bool {
        let since = self.stored.get(id).and_then(|count| self.typed.get(*count..));
        since.unwrap_or_default().iter().all(|prompt| prompts.contains(prompt))
    }

    pub fn knows_prompt(&self, text: &str) -> bool {
        text.is_empty() || self.prompts.contains_key(&json_hash(&text))
    }

    /// What the provider expects of a request that continues this reply, for a session that branches off there.
    pub fn take_over(&mut self, other: &Self, id: &str) {
        let latest = other.went_on_as.get(id);
        latest.into_iter().for_each(|latest| self.note_going_on(id.into(), latest.clone()));
        let id = latest.map_or(id, String::as_str);
        other.owed.get(id).into_iter().flatten().for_each(|result| self.owe(id, result));
    }

    /// Whether the model wrote `prompt`, as an argument of a call that is still running.
    pub fn delegates(&self, prompt: &str) -> bool {
        let key = json_hash(&prompt);
        self.prompts.get(&key) != Some(&false) && self.open_texts.contains_key(&key)
    }

    /// Takes the open call of this id, with the id that the daemon knows.
    fn close(&mut self, id: &str) -> Option<(String, ToolCall)> {
        let (id, call) = self.open.remove(id)?;
        self.bytes -= call_size(&call);
        for text in call.texts() {
            if let Entry::Occupied(mut uses) = self.open_texts.entry(json_hash(&text)) {
                *uses.get_mut() -= 1;
                if *uses.get() == 0 {
                    uses.remove();
                }
            }
        }
        Some((id, call))
    }

    /// Says whether the daemon has all that it must. A trusted prompt that is lost only grants less trust.
    pub fn prompt(&mut self, daemon: &mut DaemonClient, text: &str, may_be_users: bool) -> bool {
        let key = json_hash(&text);
        if text.is_empty() || self.reported.contains(&key) {
            return true;
        }
        let by_model =
            !may_be_users || self.delegates(text) || self.forgot(&StrictFact::ModelWrote(key));
        let subagent = *self.prompts.entry(key).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            self.typed.extend((!by_model).then_some(key));
            by_model
        });
        let (session, text) = (Some(self.name.clone()), text.to_owned());
        let prompt = Prompt { session, text, subagent, channel: Channel::Gateway };
        let is_told = daemon.send(Message::Prompt(prompt)).is_ok();
        self.reported.extend(is_told.then_some(key));
        is_told || !subagent
    }

    fn untrusted(&mut self, daemon: &mut DaemonClient, text: &str) -> bool {
        let key = json_hash(&("untrusted", text));
        self.once(key, |session| {
            daemon.untrusted(Some(session.name.clone()), Channel::Gateway, text).is_ok()
        })
    }

    /// Says whether this instance of the daemon has been told, now or before.
    fn once(&mut self, key: JsonHash, tell: impl FnOnce(&mut Self) -> bool) -> bool {
        let is_told = self.reported.contains(&key) || tell(self);
        self.bytes += ENTRY_BYTES * usize::from(is_told && self.reported.insert(key));
        is_told
    }

    /// Hands in what the model reads with no call of the agent's. Says whether the daemon has it.
    pub fn has_read(&mut self, daemon: &mut DaemonClient, item: &HistoryItem) -> bool {
        let (id, tool, content) = match item {
            HistoryItem::Summary { key, .. } if self.summaries.contains(key) => return true,
            HistoryItem::Summary { text, .. } | HistoryItem::Attachment(text) => {
                return self.untrusted(daemon, text);
            }
            HistoryItem::Fetched { id, tool, content } => (id, tool, history::inspected(*content)),
            _ => return true,
        };
        self.once(json_hash(&(id, content.digest())), |session| {
            // The call is open if the client had to approve it.
            let id = session.close(id).map_or_else(|| session.unique_id(id), |(id, _)| id);
            let result = ToolResult {
                session: Some(session.name.clone()),
                id,
                content,
                channel: Channel::Gateway,
                tool: Some(if tool.is_empty() { "unknown" } else { tool }.into()),
                was_read: true,
                ..ToolResult::default()
            };
            daemon.send(Message::Result(result)).is_ok()
        })
    }

    /// Why the call must not run, if it must not.
    pub fn call(&mut self, daemon: &mut DaemonClient, call: &ToolCall) -> Option<String> {
        let (session, id) = (Some(self.name.clone()), self.unique_id(&call.id));
        let (ToolCall { tool, arguments, .. }, channel) = (call.clone(), Channel::Gateway);
        let message = CallMessage {
            session,
            id: id.clone(),
            tool,
            arguments,
            channel,
            ..CallMessage::default()
        };
        if let Decision::Refuse { reason, .. } = daemon.call(message) {
            return Some(reason);
        }
        self.close(&call.id);
        self.bytes += call_size(call);
        call.texts().for_each(|text| *self.open_texts.entry(json_hash(&text)).or_default() += 1);
        self.open.insert(call.id.clone(), (id, call.clone()));
        None
    }

    /// `call` is the request's copy of the call. Only the latest result with an id can close the open call of that id.
    pub fn result(
        &mut self,
        daemon: &mut DaemonClient,
        slot: &ResultSlot,
        content: JsonView,
        call: Option<&ToolCall>,
        is_latest: bool,
    ) -> Review {
        self.has_results = true;
        let content = history::inspected(content);
        let key = json_hash(&(&slot.id, call, content.root().is_string(), content.digest()));
        let (id, issued) = if is_latest { self.close(&slot.id).unzip() } else { (None, None) };
        let earlier = if issued.is_none() { self.reviews.get(&key).cloned() } else { None };
        match &earlier {
            Some(review) if self.reported.contains(&key) => return review.clone(),
            // Judged again with less than was known the first time, it could pass.
            None if issued.is_none()
                && (self.forgot(&StrictFact::WithheldResult(key))
                    || (call.is_none() && self.forgot(&StrictFact::LostCall(&slot.id)))) =>
            {
                return daemon.unjudged_result(&"the gateway no longer remembers its call");
            }
            _ => {}
        }
        if let Err(error) = daemon.check_allowance() {
            return earlier.unwrap_or_else(|| daemon.unjudged_result(&error));
        }
        let call = call.or(issued.as_ref());
        let result = ToolResult {
            session: Some(self.name.clone()),
            id: id.unwrap_or_else(|| self.unique_id(&slot.id)),
            content,
            is_error: slot.is_error,
            channel: Channel::Gateway,
            tool: Some(call.map_or("unknown", |call| &call.tool).to_owned()),
            arguments: call.map_or_else(|| json!({}).into(), |call| call.arguments.clone()),
            was_read: false,
        };
        let review = match daemon.request::<ResultReply>(Message::Result(result)) {
            Ok(reply) => earlier.unwrap_or_else(|| reply.into()),
            Err(error) => return earlier.unwrap_or_else(|| daemon.unjudged_result(&error)),
        };
        self.bytes += size(&review);
        self.reported.insert(key);
        self.reviews.insert(key, review.clone());
        review
    }

    pub fn owe(&mut self, stored_as: &str, result: &Value) {
        let owed = self.owed.entry(stored_as.to_owned()).or_default();
        if !owed.contains(result) {
            self.bytes += size(&(stored_as, result));
            owed.push(result.clone());
        }
    }

    /// Forgets what a request's history can rebuild. Open calls and owed results stay if they fit in `room` bytes.
    pub fn forget(&mut self, room: usize) {
        let keep = |fact| self.forgotten.add(&self.agent, &fact);
        for (key, review) in std::mem::take(&mut self.reviews) {
            if matches!(review.handling, Handling::Withhold(_)) {
                keep(StrictFact::WithheldResult(key));
            }
        }
        let by_model = std::mem::take(&mut self.prompts).into_iter().filter(|(_, model)| *model);
        by_model.for_each(|(key, _)| keep(StrictFact::ModelWrote(key)));
        self.forgotten_uses =
            std::mem::take(&mut self.uses).into_values().fold(self.forgotten_uses, u32::max);
        (self.reported, self.typed, self.stored, self.summaries, self.verdicts) =
            Default::default();
        let open = self.open.values().map(|(_, call)| call_size(call));
        let owed = self.owed.iter().map(|it| size(&it));
        self.bytes = open.chain(owed).chain(self.went_on_as.iter().map(|it| size(&it))).sum();
        if self.bytes > room {
            for (_, call) in self.open.values() {
                keep(StrictFact::LostCall(&call.id));
                call.texts().for_each(|text| keep(StrictFact::ModelWrote(json_hash(&text))));
            }
            (self.open, self.open_texts, self.owed, self.went_on_as, self.bytes) =
                Default::default();
        }
    }

    fn forgot(&self, fact: &StrictFact) -> bool {
        self.forgotten.holds(&self.agent, fact)
    }

    /// Some providers give the same id to a call in every turn, or none at all. Some put a long signature into it.
    fn unique_id(&mut self, id: &str) -> String {
        let id = &*id[..id.floor_char_boundary(LONGEST_NAME / 2)].replace('\0', "");
        let uses = self.uses.entry(id.to_owned()).or_insert_with(|| {
            self.bytes += size(&id);
            self.forgotten_uses
        });
        *uses += 1;
        if *uses == 1 && !id.is_empty() { id.to_owned() } else { format!("{id}#{uses}") }
    }
}
