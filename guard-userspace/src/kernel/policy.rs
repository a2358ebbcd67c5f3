//! Keeps each agent's rules and open calls in the probes' maps.

use std::collections::{HashMap as Entries, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData};
use guard_common::hash::{Secret, chain};
use guard_common::key;
use guard_common::label::{Calls, MAX_TOOLS};
use guard_common::policy::{AgentEntry, Permit};
use rustix::time::{ClockId, clock_gettime};

use super::compile::{Permits, compile};
use super::{AgentId, AgentPolicy, MAX_AGENTS, OpenCalls, pins};

/// A probe that read the old generation just before a swap may still be looking its rules up.
const GRACE: Duration = Duration::from_secs(1);

pub struct PolicyMaps {
    secret: Secret,
    agents: Array<MapData, AgentEntry>,
    rules: HashMap<MapData, u64, Permit>,
    open_calls: HashMap<MapData, u64, Calls>,
    /// The keys of the per-call grants on each holder.
    call_grants: Entries<u64, Vec<u64>>,
    /// When entries that no policy or call owns any more can be swept. Those of an earlier daemon are such entries.
    sweep_at: Option<Instant>,
}

impl PolicyMaps {
    pub fn open(secret: Secret) -> Result<Self> {
        let (agents, rules, open_calls) =
            (pins::open("AGENTS")?, pins::open("RULES")?, pins::open("OPEN_CALLS")?);
        Ok(Self {
            secret,
            agents,
            rules,
            open_calls,
            call_grants: Entries::new(),
            sweep_at: Some(Instant::now() + GRACE),
        })
    }

    pub fn set_policy(&mut self, id: AgentId, policy: &AgentPolicy) -> Result<()> {
        let tools =
            policy.tools.iter().map(|(name, footprint)| (key::tool(self.secret, name), *footprint));
        let mut scopes: Vec<(u32, Permits)> = Vec::new();
        if policy.sealed {
            for (tool, footprint) in tools.chain([(key::RUNTIME, policy.runtime)]) {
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

    pub fn set_calls(&mut self, id: AgentId, holder: u64, open: Option<&OpenCalls>) -> Result<()> {
        let mut grants = Vec::new();
        let outcome = match open {
            Some(open) => self.open_on(holder, open, &mut grants),
            None => Ok(()),
        };
        if open.is_none() || outcome.is_err() {
            let _ = self.open_calls.remove(&holder);
        }
        let withdrawn = if grants.is_empty() {
            self.call_grants.remove(&holder)
        } else {
            self.call_grants.insert(holder, grants)
        };
        if let Some(keys) = withdrawn {
            keys.iter().for_each(|key| drop(self.rules.remove(key)));
            self.advance_epoch(id)?;
        }
        outcome
    }

    fn open_on(&mut self, holder: u64, open: &OpenCalls, grants: &mut Vec<u64>) -> Result<()> {
        let mut tools: Vec<u32> =
            open.tools.iter().map(|tool| key::tool(self.secret, tool)).collect();
        tools.sort_unstable();
        tools.dedup();
        ensure!(
            tools.len() <= MAX_TOOLS,
            "one process has calls of more than {MAX_TOOLS} different tools open\n  fix: let some finish first"
        );
        let scope = key::call_scope(self.secret, open.context);
        self.insert(scope, open.context, &compile(self.secret, open.grants), &mut |key| {
            grants.push(key)
        })?;

        let flag = |is_set: bool, flag: u32| u32::from(is_set) * flag;
        let flags = flag(open.shared, Calls::SHARED)
            | flag(open.overlapping, Calls::OVERLAPPING)
            | flag(!grants.is_empty(), Calls::HAS_GRANTS);
        let mut calls = Calls {
            context: open.context,
            holder,
            flags,
            count: tools.len() as u32,
            ..Calls::default()
        };
        calls.tools[..tools.len()].copy_from_slice(&tools);
        self.open_calls.insert(holder, calls, 0).context("the kernel has no room for another open call\n  fix: raise `max_open_calls` under [kernel]")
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
    fn advance_epoch(&mut self, id: AgentId) -> Result<()> {
        let agent = self.agents.get(&id, 0)?;
        Ok(self.agents.set(id, AgentEntry { epoch: agent.epoch + 1, ..agent }, 0)?)
    }

    pub fn sweep_if_due(&mut self) -> Result<()> {
        if self.sweep_at.take_if(|due| *due <= Instant::now()).is_none() {
            return Ok(());
        }
        let generations =
            (0..MAX_AGENTS).map(|id| self.agents.get(&id, 0).map(|agent| agent.generation));
        let contexts = self.open_calls.iter().map(|entry| entry.map(|(_, calls)| calls.context));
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
