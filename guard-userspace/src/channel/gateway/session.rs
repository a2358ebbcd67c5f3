//! What the gateway remembers of one session, so that the daemon hears each prompt and result once.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use guard_engine::protocol::{CallMessage, Channel, Message, Prompt, ResultReply, ToolResult};
use serde_json::{Value, json};

use super::api::{ResultSlot, ToolCall};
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
    /// It continues a stored response whose session was forgotten, and the daemon has not been told yet.
    pub has_unknown_past: bool,
    name: String,
    forgotten: Arc<Forgotten>,
    /// The prompts and results that one instance of the daemon has heard.
    reported: HashSet<JsonHash>,
    reported_to: Option<u32>,
    /// Whether the model wrote each prompt.
    prompts: HashMap<JsonHash, bool>,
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

    /// A daemon that has restarted must hear the history again.
    pub fn report_to(&mut self, daemon: &mut DaemonClient, daemon_instance: Option<u32>) {
        if self.has_unknown_past {
            // An empty result makes the session count as having read something.
            let (session, id) = (Some(self.name.clone()), self.unique_id(""));
            let (tool, channel) = (Some("(forgotten)".to_owned()), Channel::Gateway);
            let result = ToolResult { session, id, tool, channel, ..ToolResult::default() };
            self.has_unknown_past = daemon.send(Message::Result(result)).is_err();
        }
        if std::mem::replace(&mut self.reported_to, daemon_instance) != daemon_instance {
            self.reported.clear();
        }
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

    pub fn prompt(&mut self, daemon: &mut DaemonClient, text: &str) {
        let key = json_hash(&text);
        if text.is_empty() || self.reported.contains(&key) {
            return;
        }
        let delegated = self.delegates(text) || self.forgot(&StrictFact::ModelWrote(key));
        let subagent = *self.prompts.entry(key).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            delegated
        });
        let (session, text) = (Some(self.name.clone()), text.to_owned());
        let prompt = Prompt { session, text, subagent, channel: Channel::Gateway };
        // A prompt that is lost grants less trust, and the next request sends it again.
        if daemon.send(Message::Prompt(prompt)).is_ok() {
            self.reported.insert(key);
        }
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
        self.reported = HashSet::new();
        let open = self.open.values().map(|(_, call)| call_size(call));
        self.bytes = open.chain(self.owed.iter().map(|it| size(&it))).sum();
        if self.bytes > room {
            for (_, call) in self.open.values() {
                keep(StrictFact::LostCall(&call.id));
                call.texts().for_each(|text| keep(StrictFact::ModelWrote(json_hash(&text))));
            }
            (self.open, self.open_texts, self.owed, self.bytes) = Default::default();
        }
    }

    fn forgot(&self, fact: &StrictFact) -> bool {
        self.forgotten.holds(&self.agent, fact)
    }

    /// Some providers give the same id to a call in every turn, or none at all.
    fn unique_id(&mut self, id: &str) -> String {
        let uses = self.uses.entry(id.to_owned()).or_insert_with(|| {
            self.bytes += size(&id);
            self.forgotten_uses
        });
        *uses += 1;
        if *uses == 1 && !id.is_empty() { id.to_owned() } else { format!("{id}#{uses}") }
    }
}
