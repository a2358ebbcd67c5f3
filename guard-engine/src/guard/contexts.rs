//! What the kernel is told of the open calls. All of it is derived from the call table, and never edited.
//!
//! Each change to a holder's calls makes a new context. A child keeps the context that it was started in, so an earlier
//! context goes on holding the grants of those of its calls that are still open.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;

use super::action::{Action, CallGrants, OpenCalls};
use super::calls::{Call, CallTable, KEPT_FOR};
use super::host::HostState;
use crate::capability::Capability;
use crate::ids::{AgentId, CallNumber, ContextId, HolderId, RequestId};
use crate::stored::{ContextCall, StoredContext};

/// Past this many, contexts without grants leave memory. A later event of one has it read back from the store.
const KEPT_CONTEXTS: usize = 1024;
/// The most grants of one agent in the kernel, whose room all agents share. Past it, the oldest contexts lose theirs,
/// but for a holder's present one and the one that a call opened in.
const MOST_GRANTS: usize = 16_384;

pub struct Context {
    pub calls: Vec<ContextCall>,
    /// By the pid of the child that took a shared context.
    pub branches: HashMap<u32, Branch>,
    pub last_used: Timestamp,
    opened_for: Option<CallNumber>,
}

pub struct Branch {
    /// The calls that it may run. None at all means the runtime's own work.
    pub calls: Vec<CallNumber>,
    /// Its id or command was seen, so no later program changes the answer.
    pub matched: bool,
}

#[derive(Default)]
pub struct Contexts {
    all: BTreeMap<ContextId, Context>,
    present: HashMap<HolderId, ContextId>,
    /// How many grants the kernel holds for each context that has any.
    granted: BTreeMap<ContextId, usize>,
}

impl Contexts {
    pub fn get(&self, id: ContextId) -> Option<&Context> {
        self.all.get(&id)
    }

    pub fn present(&self, holder: HolderId) -> Option<ContextId> {
        self.present.get(&holder).copied()
    }

    pub fn is_trial(&self, id: ContextId, table: &CallTable) -> bool {
        self.get(id).is_some_and(|it| is_trial(table, &it.calls, it.opened_for))
    }

    pub fn get_mut(&mut self, id: ContextId) -> Option<&mut Context> {
        self.all.get_mut(&id)
    }

    pub fn restore(
        &mut self,
        StoredContext { id, calls }: StoredContext,
        now: Timestamp,
    ) -> &mut Context {
        let new = Context { calls, branches: HashMap::new(), last_used: now, opened_for: None };
        self.all.entry(id).or_insert(new)
    }

    /// Tells the kernel which calls are open on a holder now.
    pub fn update_holder(
        &mut self,
        host: &mut HostState,
        table: &CallTable,
        (agent, holder): (AgentId, HolderId),
        opening: Option<(RequestId, CallNumber)>,
    ) {
        let (mut calls, mut tools) = (Vec::new(), BTreeSet::new());
        for call in table.open_on(holder) {
            let report = call.reports().iter().rfind(|report| report.holder == Some(holder));
            let (number, session) = (call.number, call.session.clone());
            calls.extend(report.map(|it| ContextCall { number, session, channel: it.channel }));
            tools.insert(call.tool.clone());
        }
        if calls.is_empty() {
            self.present.remove(&holder);
            return host.actions.push(Action::CloseInKernel(holder));
        }
        let opened_for = opening.map(|(_, number)| number);
        let (context, grants) = (ContextId(host.next_number()), grants(table, &calls, opened_for));
        self.present.insert(holder, context);
        if grants.count() > 0 {
            self.granted.insert(context, grants.count());
        }
        let edits = tools.iter().any(|tool| Capability::of_name(tool) == Capability::Edit);
        let (tools, overlapping) = (tools.into_iter().collect(), calls.len() > 1);
        let shared = calls.iter().any(|call| call.channel.is_shared());
        let runs_git = table.open_on(holder).filter_map(Call::open).any(|it| it.runs_git);
        let open = OpenCalls {
            agent,
            holder,
            context,
            tools,
            grants,
            shared,
            overlapping,
            runs_git,
            edits,
            opening,
        };
        let stored = StoredContext { id: context, calls };
        host.unstored_contexts.push(stored.clone());
        self.restore(stored, host.now).opened_for = opened_for;
        self.limit_grants(host, table, agent);
        host.actions.push(Action::OpenInKernel(open));
    }

    /// Takes the grants of calls that have closed out of every context.
    pub fn update_grants(&mut self, host: &mut HostState, table: &CallTable, agent: AgentId) {
        self.granted.retain(|id, count| {
            let left = self
                .all
                .get(id)
                .map(|it| grants(table, &it.calls, it.opened_for))
                .unwrap_or_default();
            if std::mem::replace(count, left.count()) != *count {
                host.actions.push(Action::ReduceGrants(agent, *id, left));
            }
            *count > 0
        });
    }

    fn limit_grants(&mut self, host: &mut HostState, table: &CallTable, agent: AgentId) {
        let mut total: usize = self.granted.values().sum();
        self.granted.retain(|id, count| {
            let kept = total <= MOST_GRANTS
                || self.present.values().any(|present| present == id)
                || self.all.get(id).and_then(|it| table.get(it.opened_for?)?.open()).is_some();
            if !kept {
                total -= *count;
                host.actions.push(Action::ReduceGrants(agent, *id, CallGrants::default()));
            }
            kept
        });
    }

    /// They must have been handed to the store.
    pub fn drop_old(&mut self, table: &CallTable, now: Timestamp) {
        let mut surplus = 0..self.all.len().saturating_sub(KEPT_CONTEXTS);
        let present = BTreeSet::from_iter(self.present.values());
        let is_open =
            |call: &ContextCall| table.get(call.number).is_some_and(|it| it.open().is_some());
        self.all.retain(|id, it| {
            let in_use = || it.last_used > now - KEPT_FOR || it.calls.iter().any(is_open);
            present.contains(id)
                || self.granted.contains_key(id)
                || (surplus.next().is_none() && in_use())
        });
    }
}

fn grants(table: &CallTable, calls: &[ContextCall], opened_for: Option<CallNumber>) -> CallGrants {
    let open = calls.iter().filter_map(|call| table.get(call.number)?.open());
    CallGrants {
        rules: open.flat_map(|open| open.grants.clone()).collect(),
        is_trial: is_trial(table, calls, opened_for),
    }
}

/// The kernel cannot tell the calls of one context apart, so a trial holds only in one that it has opened alone.
fn is_trial(table: &CallTable, calls: &[ContextCall], opened_for: Option<CallNumber>) -> bool {
    calls.len() == 1
        && opened_for.and_then(|it| table.get(it)?.open()).is_some_and(|it| it.is_trial)
}
