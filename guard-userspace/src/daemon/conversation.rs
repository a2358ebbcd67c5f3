//! What the daemon remembers of one session, beside the engine's own memory.

use std::collections::{HashMap, VecDeque};

use guard_engine::baseline::Baseline;
use guard_engine::excerpt;
use guard_engine::judgement::Deviation;
use guard_engine::protocol::{CallReply, Channel, ResultReply};
use guard_engine::reflection::Prompts;
use guard_engine::session::Session;
use guard_engine::story::{Detail, Entry, Quote, ResultEntry};
use jiff::Timestamp;
use serde_json::Value;

use crate::store::Batch;

/// An id is known as repeated for this many calls.
const REMEMBERED_IDS: usize = 4096;
/// The latest results that a story can show, and how much of each.
const SHOWN_RESULTS: usize = 16;
const SHOWN_BYTES: usize = 8 << 10;
const SEEN_BYTES: usize = 256;
const PROMPT_BYTES: usize = 2 << 20;

pub struct Conversation {
    pub engine: Session,
    pub prompts: Prompts,
    pub batch: Batch,
    pub last_used: Timestamp,
    /// The turns that passed before a restart, or before the session was last dropped from memory.
    earlier_turns: u32,
    seen: HashMap<String, Seen>,
    seen_order: VecDeque<String>,
    results: VecDeque<Shown>,
    prompt_bytes: usize,
    reply_bytes: usize,
}

/// One id that a channel has used.
#[derive(Clone)]
pub struct Seen {
    pub serial: u64,
    pub tree: u64,
    pub channel: Channel,
    pub tool: String,
    /// Absent for a call that was missed.
    pub reply: Option<(Fingerprint, CallReply)>,
    pub answer: Option<Answer>,
}

#[derive(Clone)]
pub struct Answer {
    pub time: Timestamp,
    pub turn: u32,
    pub channel: Channel,
    /// Of the content, for the one channel that sends it again.
    pub content: Option<Fingerprint>,
    pub reply: ResultReply,
}

pub type Fingerprint = [u8; 32];

/// A result whose content is clipped, and not yet redacted.
#[derive(Clone)]
pub struct Shown {
    pub time: Timestamp,
    pub turn: u32,
    pub call: String,
    pub entry: ResultEntry,
    content: Value,
}

impl Shown {
    pub fn new(
        time: Timestamp,
        turn: u32,
        call: &str,
        entry: ResultEntry,
        content: &Value,
    ) -> Self {
        Self {
            time,
            turn,
            call: call.to_owned(),
            entry,
            content: excerpt::clip(content, SHOWN_BYTES),
        }
    }

    pub fn to_entry(&self) -> Entry {
        let entry =
            ResultEntry { content: Some(excerpt::shown(&self.content)), ..self.entry.clone() };
        let call = Some(self.call.clone());
        Entry { time: self.time, turn: self.turn, call, detail: Detail::Result(entry) }
    }
}

impl Conversation {
    /// A session that had results before stays exposed, although their text is gone.
    pub fn new(earlier_turns: u32, baseline: &Baseline, now: Timestamp) -> Self {
        let mut engine = Session::default();
        if earlier_turns > 0 {
            engine.result(baseline, "", &Value::Null, &[]);
        }
        let mut batch = Batch::default();
        batch.turn = earlier_turns;
        Self {
            engine,
            prompts: Prompts::default(),
            batch,
            last_used: now,
            earlier_turns,
            seen: HashMap::new(),
            seen_order: VecDeque::new(),
            results: VecDeque::new(),
            prompt_bytes: 0,
            reply_bytes: 0,
        }
    }

    pub fn turn(&self) -> u32 {
        self.earlier_turns.saturating_add(self.engine.turn())
    }

    pub fn prompt(&mut self, text: &str, subagent: bool) {
        self.engine.prompt(text, subagent);
        self.prompts.push(text);
        self.prompt_bytes = (self.prompt_bytes + 4 * text.len()).min(PROMPT_BYTES);
    }

    pub fn seen(&self, id: &str) -> Option<&Seen> {
        self.seen.get(id)
    }

    pub fn remember(&mut self, id: &str, seen: Seen) {
        self.reply_bytes += seen.reply_bytes();
        let mut replaced = self.seen.insert(id.to_owned(), seen);
        if replaced.is_none() {
            self.seen_order.push_back(id.to_owned());
            let oldest = self.seen_order.pop_front_if(|_| self.seen.len() > REMEMBERED_IDS);
            replaced = oldest.and_then(|id| self.seen.remove(&id));
        }
        self.reply_bytes -= replaced.map_or(0, |seen| seen.reply_bytes());
    }

    pub fn show(&mut self, result: Shown) {
        if self.results.len() == SHOWN_RESULTS {
            self.results.pop_front();
        }
        self.results.push_back(result);
    }

    /// Where a story starts: at the results that supplied the deviations' values or, without any, at those of the turn.
    pub fn opening(&self, turn: u32, deviations: &[Deviation]) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut explained = false;
        for deviation in deviations {
            let denied = deviation.verdict == guard_engine::Verdict::Deny;
            let source = deviation.origin.source();
            let Some(source) = source.filter(|_| denied || deviation.origin.is_untrusted_text())
            else {
                continue;
            };
            explained |= denied;
            let listed =
                entries.iter().position(|entry| entry.call.as_ref() == Some(&source.result));
            let at = listed.unwrap_or_else(|| {
                entries.push(self.result(&source.result, &source.tool));
                entries.len() - 1
            });
            let quote =
                Quote::of_source(source, deviation.value.as_deref().unwrap_or(&deviation.tool));
            // Each passage is quoted once, for its gravest deviation.
            let passage = |quote: &Quote| [&*quote.before, &quote.span, &quote.after].concat();
            if let Detail::Result(result) = &mut entries[at].detail
                && result.quotes.iter().all(|shown| passage(shown) != passage(&quote))
            {
                result.quotes.push(quote);
            }
        }
        for result in self.results.iter().filter(|result| !explained && result.turn == turn) {
            if !entries.iter().any(|entry| entry.call.as_ref() == Some(&result.call)) {
                entries.push(result.to_entry());
            }
        }
        entries.sort_by_key(|entry| entry.time);
        entries
    }

    /// One that is no longer kept is shown by its quotes alone.
    fn result(&self, call: &str, tool: &str) -> Entry {
        let kept = self.results.iter().rfind(|result| result.call == call);
        kept.map(Shown::to_entry).unwrap_or_else(|| {
            let oldest = self.results.front();
            let (time, turn) =
                oldest.map_or((self.last_used, self.turn()), |it| (it.time, it.turn));
            let answer = self.seen(call).and_then(|seen| seen.answer.as_ref());
            let reflection =
                answer.map(|answer| answer.reply.reflection.clone()).unwrap_or_default();
            let (time, turn) = answer.map_or((time, turn), |answer| (answer.time, answer.turn));
            let entry = ResultEntry { tool: tool.to_owned(), reflection, ..ResultEntry::default() };
            Entry { time, turn, call: Some(call.to_owned()), detail: Detail::Result(entry) }
        })
    }

    /// About how much memory the session holds.
    pub fn bytes(&self) -> usize {
        let shown: usize = self.results.iter().map(|it| it.entry.bytes.min(SHOWN_BYTES)).sum();
        self.engine.bytes()
            + self.prompt_bytes
            + self.reply_bytes
            + shown
            + SEEN_BYTES * self.seen.len()
    }
}

impl Seen {
    fn reply_bytes(&self) -> usize {
        self.answer
            .as_ref()
            .and_then(|answer| answer.reply.content.as_ref())
            .map_or(0, excerpt::size)
    }
}
