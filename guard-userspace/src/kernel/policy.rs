//! Keeps each agent's rules and open calls in the probes' maps.

use std::collections::{HashMap as Entries, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData};
use guard_common::hash::{Secret, chain};
use guard_common::key;
use guard_common::label::{Calls, MAX_TOOLS};
use guard_common::policy::{AgentEntry, Permit};
use guard_engine::effects::EffectRule;
use guard_engine::guard::{AgentPolicy, MAX_AGENTS, MAX_OPEN_TOOLS, OpenCalls};
use guard_engine::ids::{AgentId, ContextId, HolderId};
use rustix::time::{ClockId, clock_gettime};

use super::compile::{Permits, compile};
use super::pins;

/// A probe that read the old generation just before a swap may still be looking its rules up.
const GRACE: Duration = Duration::from_secs(1);

const _: () =
    assert!(MAX_AGENTS == guard_common::policy::MAX_AGENTS && MAX_OPEN_TOOLS == MAX_TOOLS);

pub struct PolicyMaps {
    secret: Secret,
    agents: Array<MapData, AgentEntry>,
    rules: HashMap<MapData, u64, Permit>,
    open_calls: HashMap<MapData, u64, Calls>,
    /// The keys of the grants in each context that has any.
    call_grants: Entries<ContextId, Vec<u64>>,
    /// When entries that no policy or call owns any more can be swept. Those of an earlier daemon are such entries.
    sweep_at: Option<Instant>,
}

impl PolicyMaps {
    pub fn open(secret: Secret) -> Result<Self> {
        let (agents, rules, mut open_calls) =
            (pins::open("AGENTS")?, pins::open("RULES")?, pins::open("OPEN_CALLS")?);
        // No result can close the calls that an earlier daemon left open.
        pins::remove_where(&mut open_calls, |_| true)?;
        Ok(Self {
            secret,
            agents,
            rules,
            open_calls,
            call_grants: Entries::new(),
            sweep_at: Some(Instant::now() + GRACE),
        })
    }

    /// Swaps in an agent's policy atomically. Until its first policy, everything that an agent does lacks precedent.
    pub fn set_policy(&mut self, policy: &AgentPolicy) -> Result<()> {
        let (AgentId(id), baseline) = (policy.agent, &policy.baseline);
        let tools = baseline
            .footprints()
            .map(|(name, footprint)| (key::tool(self.secret, name), footprint));
        let mut scopes: Vec<(u32, Permits)> = Vec::new();
        if policy.sealed {
            for (tool, footprint) in tools.chain([(key::RUNTIME, baseline.runtime())]) {
                scopes.push((tool, compile(self.secret, footprint.rules())));
            }
        }
        // The same policy has the same generation, so a restart writes nothing.
        let entries = scopes.iter().flat_map(|(tool, permits)| {
            permits.iter().flat_map(|((program, target), access)| {
                [(*tool).into(), *program, *target, *access]
            })
        });
        let generation = entries.fold(chain(self.secret.0[0], id.into()), chain);

        let mut agent = self.agents.get(&id, 0)?;
        let mut written = Ok(());
        if agent.generation != generation {
            written = scopes.iter().try_for_each(|(tool, permits)| {
                self.insert(key::tool_scope(generation, *tool), generation, permits, &mut |_| ())
            });
            self.sweep_at = Some(Instant::now() + GRACE);
        }
        // With no room for the new rules, the old ones stay, or none: the agent never goes on unjudged.
        if written.is_ok() {
            agent.generation = generation;
        }
        agent.audit_until = deadline(policy.audit_for);
        agent.learn_until =
            if policy.sealed { deadline(policy.learn_for) } else { AgentEntry::FOREVER };
        self.agents.set(id, agent, 0)?;
        written
    }

    /// If that fails, no call is open on the holder.
    pub fn open_calls(&mut self, open: &OpenCalls) -> Result<()> {
        let mut tools = Vec::from_iter(open.tools.iter().map(|tool| key::tool(self.secret, tool)));
        tools.sort_unstable();
        let flags = (u32::from(open.shared) * Calls::SHARED)
            | (u32::from(open.overlapping) * Calls::OVERLAPPING)
            | (u32::from(!open.grants.is_empty()) * Calls::HAS_GRANTS);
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
            let fix = "fix: raise `max_open_calls` under [kernel]";
            self.open_calls
                .insert(holder, calls, 0)
                .with_context(|| format!("the kernel has no room for another open call\n  {fix}"))
        };
        write().inspect_err(|_| self.close_calls(open.holder))
    }

    pub fn close_calls(&mut self, holder: HolderId) {
        let _ = self.open_calls.remove(&holder.0);
    }

    /// Makes these the grants of a context. One that stays is never missing meanwhile.
    pub fn set_grants(
        &mut self,
        agent: AgentId,
        context: ContextId,
        grants: &[EffectRule],
    ) -> Result<()> {
        let (scope, mut keys) = (key::call_scope(self.secret, context.0), Vec::new());
        let written =
            self.insert(scope, context.0, &compile(self.secret, grants), &mut |it| keys.push(it));
        let (before, kept) =
            (self.call_grants.remove(&context), HashSet::<_>::from_iter(keys.iter().copied()));
        if !keys.is_empty() {
            self.call_grants.insert(context, keys);
        }
        if let Some(before) = before {
            before
                .iter()
                .filter(|key| !kept.contains(key))
                .for_each(|key| drop(self.rules.remove(key)));
            self.advance_epoch(agent.0)?;
        }
        written
    }

    fn insert(
        &mut self,
        scope: u64,
        owner: u64,
        permits: &Permits,
        inserted: &mut dyn FnMut(u64),
    ) -> Result<()> {
        for (&(program, target), &access) in permits {
            let key = key::rule(scope, program, target);
            self.rules.insert(key, Permit { owner, access }, 0).context(
                "the kernel has no room for the rules\n  fix: raise `max_rules` under [kernel]",
            )?;
            inserted(key);
        }
        Ok(())
    }

    /// A child that outlives its call must lose the call's grants, cached ones too.
    fn advance_epoch(&mut self, id: u32) -> Result<()> {
        let agent = self.agents.get(&id, 0)?;
        Ok(self.agents.set(id, AgentEntry { epoch: agent.epoch + 1, ..agent }, 0)?)
    }

    pub fn sweep_if_due(&mut self) -> Result<()> {
        if self.sweep_at.take_if(|due| *due <= Instant::now()).is_none() {
            return Ok(());
        }
        let generations =
            (0..MAX_AGENTS).map(|id| self.agents.get(&id, 0).map(|agent| agent.generation));
        let contexts = self.call_grants.keys().map(|context| Ok(context.0));
        let owners: HashSet<u64> = generations.chain(contexts).collect::<Result<_, _>>()?;
        if pins::remove_where(&mut self.rules, |permit| !owners.contains(&permit.owner))? {
            pins::StateMap::open()?.advance_epoch()?;
        }
        Ok(())
    }
}

fn deadline(after: Duration) -> u64 {
    if after.is_zero() {
        return 0;
    }
    let now = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    u64::try_from(now.saturating_add(after).as_nanos()).unwrap_or(AgentEntry::FOREVER)
}
