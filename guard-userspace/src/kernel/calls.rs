//! Keeps the open calls and their grants in the probes' maps.

use std::collections::{HashMap as Entries, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData};
use guard_common::hash::Secret;
use guard_common::key;
use guard_common::label::{Calls, MAX_TOOLS, POSTED_CONTEXTS, posting};
use guard_engine::guard::{CallGrants, MAX_OPEN_TOOLS, OpenCalls};
use guard_engine::ids::{AgentId, ContextId, HolderId};

use super::compile::compile;
use super::pins;
use super::policy::{PolicyMaps, RuleMap};
use crate::locks::locked;

const _: () = assert!(MAX_OPEN_TOOLS == MAX_TOOLS);

pub struct CallMaps {
    secret: Secret,
    policies: Arc<PolicyMaps>,
    rules: RuleMap,
    open_calls: HashMap<MapData, u64, Calls>,
    posted: Array<MapData, u64>,
    /// The keys of the grants in each context that has any.
    call_grants: Entries<ContextId, Vec<u64>>,
}

impl CallMaps {
    pub fn adopt(policies: Arc<PolicyMaps>, open_calls: OwnedFd, posted: OwnedFd) -> Result<Self> {
        let (mut open_calls, mut posted): (_, Array<_, u64>) =
            (pins::adopt(open_calls)?, pins::adopt(posted)?);
        // No result can close the calls that an earlier daemon left open.
        (0..POSTED_CONTEXTS).try_for_each(|slot| posted.set(slot, 0, 0))?;
        pins::remove_where(&mut open_calls, |_| true)?;
        let (secret, rules) = (policies.secret, policies.rules()?);
        Ok(Self { secret, policies, rules, open_calls, posted, call_grants: Entries::new() })
    }

    /// It comes before the change that it tells of, so that no process keeps its old calls if the daemon dies between the two.
    fn post(&mut self, holder: u64, context: u64) -> Result<()> {
        let (slot, word) = posting(holder, context);
        Ok(self.posted.set(slot, word, 0)?)
    }

    /// If that fails, no call is open on the holder.
    pub fn open_calls(&mut self, open: &OpenCalls) -> Result<()> {
        let mut tools = Vec::from_iter(open.tools.iter().map(|tool| key::tool(self.secret, tool)));
        tools.sort_unstable();
        let flags = (u32::from(open.shared) * Calls::SHARED)
            | (u32::from(open.overlapping) * Calls::OVERLAPPING)
            | (u32::from(open.edits) * Calls::EDITS)
            | (u32::from(open.runs_git) * Calls::RUNS_GIT)
            | (u32::from(open.grants.is_trial) * Calls::TRIAL)
            | (u32::from(!open.grants.rules.is_empty()) * Calls::HAS_GRANTS);
        let (context, holder, count) = (open.context.0, open.holder.0, tools.len() as u32);
        let mut calls = Calls { context, holder, flags, count, ..Calls::default() };
        let mut write = || {
            let fix = "fix: let some finish first";
            let room = calls.tools.get_mut(..tools.len());
            room.with_context(|| {
                format!(
                    "one process has calls of more than {MAX_TOOLS} different tools open\n  {fix}"
                )
            })?
            .copy_from_slice(&tools);
            self.set_grants(open.agent, open.context, &open.grants)?;
            self.post(holder, context)?;
            let fix = "fix: raise `max_open_calls` under [kernel]";
            self.open_calls
                .insert(holder, calls, 0)
                .with_context(|| format!("the kernel has no room for another open call\n  {fix}"))
        };
        write().inspect_err(|_| self.close_calls(open.holder))
    }

    pub fn close_calls(&mut self, holder: HolderId) {
        let _ = self.post(holder.0, 0);
        let _ = self.open_calls.remove(&holder.0);
    }

    /// Makes these the grants of a context. One that stays is never missing meanwhile.
    pub fn set_grants(
        &mut self,
        agent: AgentId,
        context: ContextId,
        grants: &CallGrants,
    ) -> Result<()> {
        let (scope, mut keys) = (key::call_scope(self.secret, context.0), Vec::new());
        // Named before its entries exist, so that no sweep takes them for leftovers.
        locked(&self.policies.contexts).insert(context.0);
        let mut permits = compile(self.secret, &grants.rules);
        permits.extend(grants.is_trial.then_some(((0, key::TRIAL), 1)));
        let written = self.rules.insert(scope, context.0, &permits, &mut |it| keys.push(it));
        let (before, kept) =
            (self.call_grants.remove(&context), HashSet::<_>::from_iter(keys.iter().copied()));
        if keys.is_empty() {
            locked(&self.policies.contexts).remove(&context.0);
        } else {
            self.call_grants.insert(context, keys);
        }
        if let Some(before) = before {
            before.iter().filter(|key| !kept.contains(key)).for_each(|key| self.rules.remove(*key));
            self.policies.advance_epoch(agent)?;
        }
        written
    }
}
