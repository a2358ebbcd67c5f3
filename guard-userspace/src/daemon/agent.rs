//! One agent's life in the daemon: its phase, its sessions and its counters.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use guard_engine::baseline::Baseline;
use guard_engine::judgement::{Deviation, Policy};
use guard_engine::protocol::Channel;
use guard_engine::readiness::{self, Period};
use jiff::{SignedDuration, Timestamp};

use super::case::Case;
use super::conversation::Conversation;
use super::host::Host;
use super::ledger::Ledger;
use super::precedent::Precedent;
use crate::admin::{ChannelUse, ExemptionKind, Hour};
use crate::kernel::AgentPolicy;
use crate::store::{AgentRow, EffectLog, WriteKind};

/// Past either, the session that was idle longest leaves memory.
const MAX_SESSIONS: usize = 1024;
const MAX_SESSION_BYTES: usize = 64 << 20;
const IDLE_SESSION: SignedDuration = SignedDuration::from_hours(24);
/// Counters are stored this often, and at a stop.
const COUNTER_INTERVAL: SignedDuration = SignedDuration::from_secs(30);
const KEPT_HOURS: usize = 14 * 24;
const KEPT_PERIODS: usize = 48;
const PERIOD_CALLS: u64 = readiness::WINDOW / 6;

pub struct Agent {
    pub row: AgentRow,
    pub precedent: Precedent,
    pub policy: Policy,
    /// Why the kernel does not have the current policy.
    pub policy_error: Option<String>,
    pub sessions: HashMap<Arc<str>, Conversation>,
    pub trees: HashMap<u64, Tree>,
    pub ledger: Ledger,
    /// By tool.
    pub changed_definitions: HashMap<String, Deviation>,
    pub last_uncalled_effect: Option<Timestamp>,
    pub unsaved: Unsaved,
}

/// One enrolment, and what its runtime does outside any call.
pub struct Tree {
    /// The session that it used last.
    pub session: Arc<str>,
    pub log: EffectLog,
    pub case: Case,
    pub last_used: Timestamp,
}

#[derive(Default)]
pub struct Unsaved {
    pub row: bool,
    pub baseline: bool,
    /// About how many bytes of history.
    pub history: usize,
    row_due: Timestamp,
    baseline_due: Timestamp,
}

impl Agent {
    pub fn new(row: AgentRow, baseline: Baseline) -> Self {
        Self {
            row,
            precedent: Precedent::new(baseline),
            policy: Policy::default(),
            policy_error: None,
            sessions: HashMap::new(),
            trees: HashMap::new(),
            ledger: Ledger::default(),
            changed_definitions: HashMap::new(),
            last_uncalled_effect: None,
            unsaved: Unsaved::default(),
        }
    }

    /// What is left of the time for which the agent was put into audit or learning.
    fn relief_left(&self, kind: ExemptionKind, now: Timestamp) -> Duration {
        let relief = self.row.relief.as_ref().filter(|relief| relief.kind == kind);
        relief.and_then(|it| it.until.duration_since(now).try_into().ok()).unwrap_or_default()
    }

    pub fn is_learning(&self, now: Timestamp) -> bool {
        self.row.sealed_at.is_none() || !self.relief_left(ExemptionKind::Learning, now).is_zero()
    }

    pub fn is_enforced(&self, host: &Host, now: Timestamp) -> bool {
        self.relief_left(ExemptionKind::Audit, now).is_zero() && host.enforcing()
    }

    /// Brings judgement and the kernel in line with the configuration, the baseline and the approvals.
    pub fn apply(&mut self, host: &mut Host, now: Timestamp) {
        let settings = host.config.agents.get(self.row.name.as_str());
        self.policy = settings.map(|settings| settings.policy).unwrap_or_default();
        self.precedent.trust_prompts = settings.and_then(|settings| settings.trust_prompts);
        self.precedent.refresh(now);
        let baseline = self.precedent.current();
        let policy = AgentPolicy {
            sealed: self.row.sealed_at.is_some(),
            runtime: baseline.runtime(),
            tools: baseline.footprints().collect(),
            audit_for: self.relief_left(ExemptionKind::Audit, now),
            learn_for: self.relief_left(ExemptionKind::Learning, now),
        };
        let error =
            host.tracker.set_policy(self.row.id, &policy).err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.policy_error) {
            tracing::error!("cannot load the policy of {}: {error}", self.row.name);
        }
        self.policy_error = error;
    }

    /// When an approval or a relief next runs out.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.row.relief.iter().map(|relief| relief.until).chain(self.precedent.expiry).min()
    }

    pub fn expire(&mut self, host: &mut Host, now: Timestamp) {
        if self.next_expiry().is_some_and(|expiry| expiry <= now) {
            self.unsaved.row |= self.row.relief.take_if(|relief| relief.until <= now).is_some();
            self.apply(host, now);
        }
    }

    pub fn tree(&mut self, host: &Host, id: u64, now: Timestamp) -> &mut Tree {
        let tree = self.trees.entry(id).or_insert_with(|| Tree {
            session: format!("run-{}-{id:x}", host.boot).into(),
            log: EffectLog::default(),
            case: Case::default(),
            last_used: now,
        });
        tree.last_used = now;
        tree
    }

    /// The session that a message names or, if it names none, the one that its tree used last.
    pub fn enter_session(
        &mut self,
        host: &Host,
        tree: u64,
        name: Option<&str>,
        now: Timestamp,
    ) -> Arc<str> {
        let tree = self.tree(host, tree, now);
        if let Some(name) = name.filter(|&name| name != &*tree.session) {
            tree.session = name.into();
        }
        Arc::clone(&tree.session)
    }

    /// Also gives the baseline, which most work on a session needs beside it.
    pub fn session(
        &mut self,
        host: &Host,
        name: &Arc<str>,
        now: Timestamp,
    ) -> (&mut Conversation, &mut Precedent) {
        if !self.sessions.contains_key(name) && self.sessions.len() >= MAX_SESSIONS {
            self.drop_idlest_session(host, now);
        }
        let session = self.sessions.entry(Arc::clone(name)).or_insert_with(|| {
            // A session that cannot be looked up may have had results.
            let turns =
                host.reader.last_turn(&self.row.name, name).map_or(1, Option::unwrap_or_default);
            Conversation::new(turns.try_into().unwrap_or(u32::MAX), self.precedent.current(), now)
        });
        session.last_used = now;
        (session, &mut self.precedent)
    }

    fn drop_idlest_session(&mut self, host: &Host, now: Timestamp) {
        let idlest = self.sessions.iter().min_by_key(|(_, session)| session.last_used);
        if let Some((name, mut session)) = idlest
            .map(|(name, _)| Arc::clone(name))
            .and_then(|name| self.sessions.remove_entry(&name))
        {
            store_batch(host, &self.row.name, &name, &mut session, now);
        }
    }

    pub fn heard(&mut self, channel: Channel, now: Timestamp) {
        self.unsaved.row = true;
        match self.row.channels.iter_mut().find(|used| used.channel == channel) {
            Some(used) => used.last_seen = now,
            None => self.row.channels.push(ChannelUse { channel, last_seen: now }),
        }
    }

    /// Counts a new call towards the deviation rate.
    pub fn count_call(&mut self, now: Timestamp) {
        let second = now.as_second();
        let start = Timestamp::from_second(second - second % 3600).unwrap_or(now);
        let AgentRow { history, periods, .. } = &mut self.row;
        match history.last_mut().filter(|hour| hour.start == start) {
            Some(hour) => hour.calls += 1,
            None => push_bounded(history, Hour { start, calls: 1, deviating: 0 }, KEPT_HOURS),
        }
        match periods.last_mut().filter(|period| period.calls < PERIOD_CALLS) {
            Some(period) => period.calls += 1,
            None => push_bounded(
                periods,
                Period { start: second, calls: 1, deviating: 0 },
                KEPT_PERIODS,
            ),
        }
    }

    pub fn count_deviating(&mut self) {
        if let Some(hour) = self.row.history.last_mut() {
            hour.deviating = hour.calls.min(hour.deviating + 1);
        }
        if let Some(period) = self.row.periods.last_mut() {
            period.deviating = period.calls.min(period.deviating + 1);
        }
    }

    pub fn store_history(&mut self, host: &Host, now: Timestamp) {
        if std::mem::take(&mut self.unsaved.history) == 0 {
            return;
        }
        let calls = self.ledger.calls.iter().filter(|(_, call)| call.log.unstored() > 0);
        for serial in calls.map(|(&serial, _)| serial).collect::<Vec<_>>() {
            self.batch_effects(host, serial, now);
        }
        let trees = self.trees.iter().filter(|(_, tree)| tree.log.unstored() > 0);
        for (id, name) in
            trees.map(|(&id, tree)| (id, Arc::clone(&tree.session))).collect::<Vec<_>>()
        {
            self.session(host, &name, now);
            if let Some((tree, session)) = self.trees.get_mut(&id).zip(self.sessions.get_mut(&name))
            {
                let turn = session.turn();
                session.batch.add_effects(turn, None, &mut std::mem::take(&mut tree.log));
            }
        }
        for (name, session) in &mut self.sessions {
            store_batch(host, &self.row.name, name, session, now);
        }
        let mut bytes: usize = self.sessions.values().map(Conversation::bytes).sum();
        while bytes > MAX_SESSION_BYTES && self.sessions.len() > 1 {
            self.drop_idlest_session(host, now);
            bytes = self.sessions.values().map(Conversation::bytes).sum();
        }
    }

    /// Moves a call's new effects to its session's batch.
    pub fn batch_effects(&mut self, host: &Host, serial: u64, now: Timestamp) {
        let call = self.ledger.calls.get(&serial).filter(|call| call.log.unstored() > 0);
        let Some(name) = call.map(|call| Arc::clone(&call.session)) else { return };
        self.session(host, &name, now);
        if let Some((call, session)) =
            self.ledger.calls.get_mut(&serial).zip(self.sessions.get_mut(&name))
        {
            session.batch.add_effects(call.record.turn, Some(&call.record.id), &mut call.log);
        }
    }

    /// Stores the counters and the baseline, if they changed and are due or `at_once`.
    pub fn store_state(&mut self, host: &mut Host, now: Timestamp, at_once: bool) -> Result<()> {
        if self.unsaved.baseline && (at_once || now >= self.unsaved.baseline_due) {
            let (id, text) = (self.row.id, serde_json::to_string(&self.precedent.learned)?);
            // A large baseline is written less often, so that learning costs the same at any size.
            let pause = SignedDuration::from_millis(i64::try_from(text.len() / 32)?);
            (self.unsaved.baseline, self.unsaved.baseline_due) = (false, now + pause);
            host.writer
                .write(WriteKind::Routine, text.len(), move |store| store.save_baseline(id, &text));
            if self.row.sealed_at.is_some() {
                self.apply(host, now);
            }
        }
        if self.unsaved.row && (at_once || now >= self.unsaved.row_due) {
            (self.unsaved.row, self.unsaved.row_due) = (false, now + COUNTER_INTERVAL);
            let row = self.row.clone();
            host.writer.write(WriteKind::Routine, 1024, move |store| store.save_agent(&row));
        }
        Ok(())
    }

    /// History must have been stored.
    pub fn drop_idle(&mut self, host: &Host, now: Timestamp) {
        let since = now - IDLE_SESSION;
        self.sessions.retain(|_, session| session.last_used > since);
        self.trees.retain(|_, tree| tree.last_used > since);
        if self.trees.len() > MAX_SESSIONS {
            let mut times: Vec<_> = self.trees.values().map(|tree| tree.last_used).collect();
            let oldest_kept = *times.select_nth_unstable(self.trees.len() - MAX_SESSIONS).1;
            self.trees.retain(|_, tree| tree.last_used >= oldest_kept);
        }
        self.ledger.drop_idle(host, now);
    }
}

fn store_batch(
    host: &Host,
    agent: &str,
    name: &Arc<str>,
    session: &mut Conversation,
    now: Timestamp,
) {
    if !session.batch.records.is_empty() {
        let (agent, name, batch) = (agent.to_owned(), Arc::clone(name), session.batch.take());
        let cargo = WriteKind::History { calls: batch.calls() };
        host.writer
            .write(cargo, batch.bytes(), move |store| store.add_batch(&agent, &name, now, &batch));
    }
}

fn push_bounded<T>(items: &mut Vec<T>, item: T, most: usize) {
    items.push(item);
    items.drain(..items.len().saturating_sub(most));
}
