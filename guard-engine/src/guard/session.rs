//! One session: what it has read, the results that a story can show, and how that reaches the store.

use std::collections::{HashSet, VecDeque};

use jiff::Timestamp;

use super::calls::CallTable;
use super::host::HostState;
use crate::baseline::Baseline;
use crate::budget::Budget;
use crate::consent::Consent;
use crate::definitions::ChangedDefinitions;
use crate::ids::{CallId, SessionId};
use crate::json::Json;
use crate::judgement::{Deviation, Source};
use crate::memory::SessionMemory;
use crate::provenance::{Mask, MaskedText, MaskedTexts, SentCall};
use crate::reflection::Prompts;
use crate::stored::{SessionState, SessionWrite, Write};
use crate::story::{Detail, Entry, Quote, ResultEntry};
use crate::{Verdict, excerpt};

/// The latest results that a story can show, and how much of each.
const SHOWN_RESULTS: usize = 16;
pub const SHOWN_BYTES: usize = 8 << 10;
const SESSION_BYTES: usize = 2 << 10;
/// So many messages of a session in one tick are each stored before their answer. The rest share the tick's write.
const WRITES_PER_TICK: u32 = 16;

#[derive(Default)]
pub struct Session {
    pub name: SessionId,
    pub memory: SessionMemory,
    pub prompts: Prompts,
    pub changed_definitions: ChangedDefinitions,
    pub consent: Consent,
    pub last_used: Timestamp,
    /// It cannot search part of what it has read.
    pub incomplete: bool,
    /// A result may have been refused, and has not been sent again.
    pub awaits_result: bool,
    pub unsaved: bool,
    results: VecDeque<RecentResult>,
    /// Absent for a session that is never stored.
    mask: Option<Mask>,
    /// What was last handed to the store.
    stored: SessionState,
    writes_this_tick: u32,
}

/// A result whose content is clipped, and not yet redacted.
pub struct RecentResult {
    time: Timestamp,
    turn: u32,
    call: CallId,
    entry: ResultEntry,
    content: Json,
}

impl RecentResult {
    pub fn to_entry(&self) -> Entry {
        let entry =
            ResultEntry { content: Some(excerpt::shown(&self.content)), ..self.entry.clone() };
        let call = Some(self.call.clone());
        Entry { time: self.time, turn: self.turn, call, detail: Detail::Result(entry) }
    }
}

impl Session {
    /// `in_doubt` says that the store has lost something, which may be of this session.
    pub fn restore(
        (name, mask): (SessionId, Option<Mask>),
        (state, texts): (Option<SessionState>, Vec<Vec<MaskedText>>),
        baseline: &Baseline,
        in_doubt: bool,
    ) -> Self {
        let Some(mask) = mask else { return Self { name, ..Self::default() } };
        let mask_check = mask.digest("");
        let mut stored = state.unwrap_or_default();
        let mut progress = stored.progress.clone();
        let recent = progress.text_age.old_writes() + 1..=stored.text_writes;
        let numbers = texts.iter().flatten().filter_map(|text| match text {
            MaskedText::Write(number) if recent.contains(number) => Some(number),
            _ => None,
        });
        let lacks_writes = HashSet::<_>::from_iter(numbers).len() < recent.clone().count();
        let has_other_mask = !recent.is_empty() && stored.mask_check != mask_check;
        // The first release stored no texts. Its sessions go on as they would have after its own restart.
        let predates_texts = stored.mask_check.is_empty() && progress.has_begun();
        let is_incomplete = std::mem::take(&mut stored.incomplete);
        if in_doubt || lacks_writes || has_other_mask || (is_incomplete && !predates_texts) {
            progress.text_age.lose(stored.text_writes);
        }
        progress.exposed |= is_incomplete || progress.text_age.lacks_text();
        stored.mask_check = mask_check;
        let earlier = (!texts.is_empty())
            .then(|| MaskedTexts::new(mask, texts.into_iter().flatten(), baseline));
        Self {
            name,
            incomplete: progress.text_age.lacks_text(),
            memory: SessionMemory::stored(progress, earlier),
            changed_definitions: stored.changed_definitions.clone(),
            consent: stored.consent.clone().unwrap_or_default(),
            mask: Some(mask),
            stored,
            ..Self::default()
        }
    }

    /// Stores the session now if its share of writes allows, and says whether it did.
    pub fn save_soon(&mut self, host: &mut HostState, agent: &str, baseline: &Baseline) -> bool {
        self.unsaved = true;
        let has_share = self.mask.is_some() && self.writes_this_tick < WRITES_PER_TICK;
        if has_share {
            self.writes_this_tick += 1;
            self.save(host, agent, baseline);
        }
        has_share
    }

    /// Stores what waits, and gives the session a new share of writes.
    pub fn flush(&mut self, host: &mut HostState, agent: &str, baseline: &Baseline) {
        if std::mem::take(&mut self.writes_this_tick) == WRITES_PER_TICK || self.unsaved {
            self.save(host, agent, baseline);
        }
    }

    fn save(&mut self, host: &mut HostState, agent: &str, baseline: &Baseline) {
        let Some(mask) = self.mask else { return };
        let mut parts = self.memory.take_unsaved(baseline).into_iter();
        self.unsaved = false;
        self.stored.progress = self.memory.progress.clone();
        self.stored.changed_definitions = self.changed_definitions.clone();
        self.stored.consent = self.consent.to_store();
        let mut number = self.stored.text_writes;
        // Each write counts them all, so that one which is cut off by a crash is missed.
        self.stored.text_writes += parts.len();
        let mut state = self.stored.clone();
        // Later messages now wait for the tick. If a crash comes first, this is how the next daemon knows.
        state.incomplete = self.writes_this_tick == WRITES_PER_TICK || self.awaits_result;
        for _ in 0..parts.len().max(1) {
            let mut texts = Vec::from_iter(parts.next());
            number += texts.len();
            texts.iter_mut().for_each(|part| part.number = number);
            let (agent, session, state) = (agent.to_owned(), self.name.clone(), state.clone());
            let (number, time) = (host.next_number(), host.now);
            let write = SessionWrite { number, agent, session, time, state, mask, texts };
            host.store(Write::Session(Box::new(write)));
        }
    }

    pub fn mark_used(&mut self, now: Timestamp) {
        (self.last_used, self.unsaved) = (now, true);
        if self.memory.progress.text_age.pass(now, self.stored.text_writes) {
            self.memory.start_day();
        }
        self.incomplete = self.memory.progress.text_age.lacks_text();
    }

    /// The model has read something that the session cannot search.
    pub fn lose_text(&mut self) {
        self.memory.progress.exposed = true;
        self.memory.progress.text_age.lose(self.stored.text_writes);
        (self.incomplete, self.unsaved) = (true, true);
    }

    pub fn read(&mut self, baseline: &Baseline, call: SentCall, content: &Json, budget: &Budget) {
        if !self.memory.result(baseline, call, content, budget) {
            self.lose_text();
        }
    }

    pub fn prompt(&mut self, baseline: &Baseline, text: &str, subagent: bool) {
        self.memory.prompt(baseline, text, subagent);
        self.prompts.push(text);
    }

    pub fn keep_result(
        &mut self,
        call: CallId,
        entry: ResultEntry,
        content: Json,
    ) -> &RecentResult {
        if self.results.len() == SHOWN_RESULTS {
            self.results.pop_front();
        }
        let (time, turn) = (self.last_used, self.memory.turn());
        self.results.push_back_mut(RecentResult { time, turn, call, entry, content })
    }

    /// Where a story starts: at the results that supplied the deviations' values or, without any, at those of the turn.
    pub fn opening(&self, calls: &CallTable, turn: u32, deviations: &[Deviation]) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut explained = false;
        for deviation in deviations {
            let denied = deviation.verdict == Verdict::Deny;
            let Some(source) = deviation.origin.source() else { continue };
            if !denied && !deviation.origin.is_untrusted_text() {
                continue;
            }
            explained |= denied;
            let listed = entries.iter().position(|it| it.call.as_ref() == Some(&source.result));
            let at = listed.unwrap_or_else(|| {
                entries.push(self.entry_of(calls, source));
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

    /// A result that is no longer kept is shown by its quotes alone.
    fn entry_of(&self, calls: &CallTable, Source { result: call, tool, .. }: &Source) -> Entry {
        if let Some(kept) = self.results.iter().rfind(|result| result.call == *call) {
            return kept.to_entry();
        }
        let known = calls.by_id(&self.name, call).and_then(|call| call.result());
        let (time, turn) = match (known, self.results.front()) {
            (Some(known), _) => (known.time, known.turn),
            (None, Some(oldest)) => (oldest.time, oldest.turn),
            (None, None) => (self.last_used, self.memory.turn()),
        };
        let reflection = known.map(|known| known.reply.reflection.clone()).unwrap_or_default();
        let entry = ResultEntry { tool: tool.clone(), reflection, ..ResultEntry::default() };
        Entry { time, turn, call: Some(call.clone()), detail: Detail::Result(entry) }
    }

    /// About how much memory the session holds.
    pub fn bytes(&self) -> usize {
        let shown: usize =
            self.results.iter().map(|it| it.content.bytes() + 2048 * it.entry.quotes.len()).sum();
        let own = SESSION_BYTES + self.results.capacity() * size_of::<RecentResult>();
        own + self.memory.bytes() + self.prompts.bytes() + self.consent.bytes() + shown
    }
}
