//! Which calls are open on which process, and what each context that the kernel reports stood for.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Result, ensure};
use guard_engine::effects::{Argument, Effect, EffectRule};
use guard_engine::judgement::Deviation;
use guard_engine::protocol::Channel;
use guard_engine::story::Entry;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::case::Case;
use super::host::Host;
use crate::kernel::{AgentId, MAX_OPEN_TOOLS, OpenCalls};
use crate::store::{CallRecord, ContextRecord, EffectLog, OpenCall, WriteKind};

const MAX_OPEN_ON_HOLDER: usize = 256;
const MAX_OPEN: usize = 2048;
const MAX_OPEN_BYTES: usize = 64 << 20;
/// Closed calls and their contexts stay in memory within these bounds, and are read back from the store after.
const KEPT_CLOSED: usize = 256;
const KEPT_CONTEXTS: usize = 1024;
const KEPT_FOR: SignedDuration = SignedDuration::from_secs(60);

pub type ConnectionId = u64;

pub struct Call {
    pub record: CallRecord,
    pub session: Arc<str>,
    pub deviations: Vec<Deviation>,
    pub whole_arguments: Vec<Argument>,
    /// Present until the call closes.
    pub open: Option<Open>,
    pub log: EffectLog,
    pub case: Case,
    /// The effects that failed, in words for the model.
    pub refusals: Vec<String>,
    /// It has been counted towards the deviation rate.
    pub deviated: bool,
    /// The results of its turn, for a call that was read back from the store.
    pub stored_results: Vec<Entry>,
    pub last_used: Timestamp,
}

pub struct Open {
    pub arguments: Value,
    pub bytes: usize,
    pub grants: Vec<EffectRule>,
    /// The agent's count of lost events when the call opened.
    pub lost: u64,
    /// Learned at the close, if none was lost.
    pub lessons: Vec<Effect>,
    /// One for each channel that has seen the call.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Copy)]
pub struct Seat {
    pub holder: u64,
    pub channel: Channel,
    pub connection: ConnectionId,
}

impl Call {
    pub fn new(record: CallRecord, session: Arc<str>, now: Timestamp) -> Self {
        Self {
            record,
            session,
            deviations: Vec::new(),
            whole_arguments: Vec::new(),
            open: None,
            log: EffectLog::default(),
            case: Case::default(),
            refusals: Vec::new(),
            deviated: false,
            stored_results: Vec::new(),
            last_used: now,
        }
    }

    pub fn tool(&self) -> &str {
        &self.record.entry.tool
    }
}

pub struct Context {
    pub calls: Vec<OpenCall>,
    pub branches: HashMap<u32, Branch>,
    pub last_used: Timestamp,
}

/// A child that took a shared context.
pub struct Branch {
    /// The calls that it may run. None at all means the runtime's own work.
    pub calls: Vec<u64>,
    /// Its id or command was seen, so no later program changes the answer.
    pub matched: bool,
}

struct Holder {
    calls: Vec<OpenCall>,
    context: u64,
    last_used: Timestamp,
}

#[derive(Default)]
pub struct Ledger {
    /// By serial number.
    pub calls: BTreeMap<u64, Call>,
    pub open: BTreeSet<u64>,
    open_bytes: usize,
    closed: VecDeque<u64>,
    holders: HashMap<u64, Holder>,
    contexts: BTreeMap<u64, Context>,
}

impl Ledger {
    pub fn open_calls(&self) -> impl Iterator<Item = (&Call, &Open)> {
        let calls = self.open.iter().filter_map(|serial| self.calls.get(serial));
        calls.filter_map(|call| Some((call, call.open.as_ref()?)))
    }

    /// Whether one more call fits on a holder.
    pub fn check_room(&self, holder: u64, tool: &str, bytes: usize) -> Result<()> {
        let fix = "fix: send the results of the open calls, or cancel them";
        let seated = self.holders.get(&holder).map_or(&[][..], |holder| &holder.calls);
        ensure!(
            seated.len() < MAX_OPEN_ON_HOLDER,
            "{MAX_OPEN_ON_HOLDER} calls are open in this process\n  {fix}"
        );
        let tools = self.tools(seated);
        ensure!(
            tools.len() < MAX_OPEN_TOOLS || tools.contains(&tool),
            "calls of {MAX_OPEN_TOOLS} different tools are open in this process\n  {fix}"
        );
        ensure!(
            self.open.len() < MAX_OPEN && self.open_bytes + bytes <= MAX_OPEN_BYTES,
            "this agent has too many open calls\n  {fix}"
        );
        Ok(())
    }

    pub fn oldest_shared_call(&self, holder: u64) -> Option<u64> {
        let seated = &self.holders.get(&holder)?.calls;
        seated.iter().find(|call| call.channel.is_shared()).map(|call| call.serial)
    }

    pub fn add(&mut self, call: Call) {
        let serial = call.record.serial;
        match &call.open {
            Some(open) => {
                self.open.insert(serial);
                self.open_bytes += open.bytes;
            }
            None => self.closed.push_back(serial),
        }
        self.calls.insert(serial, call);
    }

    /// Tells the kernel that an open call runs on a holder.
    pub fn seat(
        &mut self,
        host: &mut Host,
        agent: AgentId,
        serial: u64,
        seat: Seat,
        now: Timestamp,
    ) -> Result<()> {
        let Some(Call { open: Some(open), session, .. }) = self.calls.get_mut(&serial) else {
            return Ok(());
        };
        open.seats.push(seat);
        let holder = self.holders.entry(seat.holder).or_insert_with(|| {
            host.writer.write(WriteKind::Routine, 32, move |store| {
                store.set_holder(seat.holder, Some(agent))
            });
            Holder { calls: Vec::new(), context: 0, last_used: now }
        });
        holder.calls.retain(|call| call.serial != serial);
        holder.calls.push(OpenCall { serial, session: Arc::clone(session), channel: seat.channel });
        self.publish(host, agent, seat.holder, now)
    }

    /// Takes a call off all its holders.
    pub fn close(
        &mut self,
        host: &mut Host,
        agent: AgentId,
        serial: u64,
        now: Timestamp,
    ) -> Option<Open> {
        let call = self.calls.get_mut(&serial)?;
        let open = call.open.take()?;
        call.last_used = now;
        self.open.remove(&serial);
        self.open_bytes -= open.bytes;
        self.closed.push_back(serial);
        for seat in &open.seats {
            if let Some(holder) = self.holders.get_mut(&seat.holder) {
                holder.calls.retain(|call| call.serial != serial);
            }
            if let Err(error) = self.publish(host, agent, seat.holder, now) {
                tracing::error!("cannot close a call in the kernel: {error:#}");
            }
        }
        Some(open)
    }

    fn tools(&self, seated: &[OpenCall]) -> Vec<&str> {
        let mut tools: Vec<_> =
            seated.iter().filter_map(|it| self.calls.get(&it.serial)).map(Call::tool).collect();
        tools.sort_unstable();
        tools.dedup();
        tools
    }

    fn publish(&mut self, host: &mut Host, agent: AgentId, id: u64, now: Timestamp) -> Result<()> {
        let Some(holder) = self.holders.get_mut(&id) else { return Ok(()) };
        holder.last_used = now;
        if holder.calls.is_empty() {
            holder.context = 0;
            return host.tracker.set_calls(agent, id, None);
        }
        holder.context = host.serial();
        let (context, calls) = (holder.context, holder.calls.clone());
        let open = calls.iter().filter_map(|call| self.calls.get(&call.serial)?.open.as_ref());
        let open_calls = OpenCalls {
            context,
            tools: &self.tools(&calls),
            grants: &open.flat_map(|open| open.grants.clone()).collect::<Vec<_>>(),
            shared: calls.iter().any(|call| call.channel.is_shared()),
            overlapping: calls.len() > 1,
        };
        host.tracker.set_calls(agent, id, Some(&open_calls))?;
        host.unstored_contexts.push(ContextRecord { id: context, calls: calls.clone() });
        self.contexts.insert(context, Context { calls, branches: HashMap::new(), last_used: now });
        Ok(())
    }

    /// A context whose calls are all in memory. It has none if the store knows nothing of it.
    pub fn context(
        &mut self,
        host: &Host,
        agent: &str,
        id: u64,
        now: Timestamp,
    ) -> (&mut Context, &BTreeMap<u64, Call>) {
        let context = self.contexts.entry(id).or_insert_with(|| {
            let stored = host.reader.context(id).ok().flatten();
            let calls = stored.map(|context| context.calls).unwrap_or_default();
            Context { calls, branches: HashMap::new(), last_used: now }
        });
        context.last_used = now;
        context.calls.retain(|seated| {
            if let Some(call) = self.calls.get_mut(&seated.serial) {
                call.last_used = now;
                return true;
            }
            let Ok(Some((record, stored_results))) = host.reader.call(agent, seated) else {
                return false;
            };
            let call =
                Call { stored_results, ..Call::new(record, Arc::clone(&seated.session), now) };
            self.calls.insert(seated.serial, call);
            self.closed.push_back(seated.serial);
            true
        });
        (context, &self.calls)
    }

    /// Whatever is dropped must have been handed to the store.
    pub fn drop_idle(&mut self, host: &Host, now: Timestamp) {
        let since = now - KEPT_FOR;
        let mut surplus = 0..self.closed.len().saturating_sub(KEPT_CLOSED);
        self.closed.retain(|serial| {
            let kept = surplus.next().is_none()
                && self.calls.get(serial).is_some_and(|call| call.last_used > since);
            if !kept {
                self.calls.remove(serial);
            }
            kept
        });
        self.holders.retain(|&id, holder| {
            let kept = !holder.calls.is_empty() || holder.last_used > since;
            if !kept {
                host.writer.write(WriteKind::Routine, 32, move |store| store.set_holder(id, None));
            }
            kept
        });
        let mut surplus = 0..self.contexts.len().saturating_sub(KEPT_CONTEXTS);
        let current: BTreeSet<u64> = self.holders.values().map(|holder| holder.context).collect();
        self.contexts.retain(|id, context| {
            let runs = || context.calls.iter().any(|call| self.open.contains(&call.serial));
            current.contains(id)
                || (surplus.next().is_none() && (context.last_used > since || runs()))
        });
    }
}
