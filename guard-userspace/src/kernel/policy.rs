//! Keeps each agent's rules in the probes' maps. A large policy takes long, so this is shared between threads.

use std::collections::{HashMap as Entries, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, MapData};
use guard_common::hash::{Secret, chain};
use guard_common::key;
use guard_common::policy::{AgentEntry, Permit, access};
use guard_engine::guard::{AgentPolicy, MAX_AGENTS};
use guard_engine::ids::{AgentId, TreeId};
use guard_engine::profile::TreeRules;
use rustix::time::{ClockId, clock_gettime};

use super::compile::{Permits, add_exceptions, add_web_ports, compile, file_key};
use super::decode::RuleNames;
use super::pins;
use crate::locks::locked;
use crate::paths;

/// A probe that read the old generation just before a swap may still be looking its rules up.
const GRACE: Duration = Duration::from_secs(1);

const _: () = assert!(MAX_AGENTS == guard_common::policy::MAX_AGENTS);

/// No lock is held for longer than one entry takes, because the deciding thread takes them too.
pub struct PolicyMaps {
    pub(super) secret: Secret,
    agents: Mutex<Array<MapData, AgentEntry>>,
    rules: OwnedFd,
    /// The contexts that have grants among the rules.
    pub(super) contexts: Mutex<HashSet<u64>>,
    /// When entries that no policy or call owns any more can be swept. Those of an earlier daemon are such entries.
    sweep_at: Mutex<Option<Instant>>,
    /// The trees that have rules, each with whether it had no process when that was last checked.
    trees: Mutex<Entries<u64, bool>>,
}

/// One thread's handle on the rules.
pub(super) struct RuleMap(HashMap<MapData, u64, Permit>);

impl RuleMap {
    pub fn insert(
        &mut self,
        scope: u64,
        owner: u64,
        permits: &Permits,
        inserted: &mut dyn FnMut(u64),
    ) -> Result<()> {
        for (&(program, target), &access) in permits {
            let key = key::rule(scope, program, target);
            self.0.insert(key, Permit { owner, access }, 0).context(
                "the kernel has no room for the rules\n  fix: raise `max_rules` under [kernel]",
            )?;
            inserted(key);
        }
        Ok(())
    }

    /// Says whether it removed anything.
    fn remove_where(&mut self, is_stale: impl Fn(&Permit) -> bool) -> bool {
        let stale = self.0.iter().flatten().filter(|(_, permit)| is_stale(permit));
        let stale: HashSet<u64> = stale.map(|(key, _)| key).collect();
        stale.iter().for_each(|key| self.remove(*key));
        !stale.is_empty()
    }

    /// Another thread may have removed it already.
    pub fn remove(&mut self, key: u64) {
        let _ = self.0.remove(&key);
    }
}

impl PolicyMaps {
    pub(super) fn adopt(secret: Secret, agents: OwnedFd, rules: OwnedFd) -> Result<Self> {
        let (agents, contexts) = (Mutex::new(pins::adopt(agents)?), Mutex::default());
        let sweep_at = Mutex::new(Some(Instant::now() + GRACE));
        Ok(Self { secret, agents, rules, contexts, sweep_at, trees: Mutex::default() })
    }

    pub(super) fn rules(&self) -> Result<RuleMap> {
        pins::adopt(self.rules.try_clone()?).map(RuleMap)
    }

    pub fn names(&self, AgentPolicy { baseline, .. }: &AgentPolicy) -> RuleNames {
        let footprints = baseline.footprints().map(|(_, it)| it).chain([baseline.runtime()]);
        RuleNames::of(self.secret, footprints.flat_map(|it| it.rules_beyond_files()))
    }

    /// Swaps in an agent's policy atomically. Until its first policy, everything that an agent does lacks precedent.
    pub fn set_policy(&self, policy: &AgentPolicy) -> Result<()> {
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
        if let Some((name, ports)) = &policy.proxied {
            if !policy.sealed {
                scopes.push((key::RUNTIME, Permits::new()));
            }
            // An agent that was sealed before it got the proxy must still read its certificates.
            let folder = file_key(self.secret, &paths::egress_files_of(name));
            for (tool, permits) in &mut scopes {
                *permits.entry((0, folder)).or_default() |=
                    u64::from(access::READ) << Permit::CHILDREN;
                if *tool == key::RUNTIME {
                    add_web_ports(self.secret, ports, permits);
                }
            }
        }
        // The same policy has the same generation, so a restart writes nothing.
        let entries = scopes.iter().flat_map(|(tool, permits)| {
            permits.iter().flat_map(|((program, target), access)| {
                [(*tool).into(), *program, *target, *access]
            })
        });
        let generation = entries.fold(chain(self.secret.0[0], id.into()), chain);

        let is_new = locked(&self.agents).get(&id, 0)?.generation != generation;
        let mut written = Ok(());
        if is_new {
            let mut rules = self.rules()?;
            written = scopes.iter().try_for_each(|(tool, permits)| {
                rules.insert(key::tool_scope(generation, *tool), generation, permits, &mut |_| ())
            });
            *locked(&self.sweep_at) = Some(Instant::now() + GRACE);
        }
        let mut agents = locked(&self.agents);
        let mut agent = agents.get(&id, 0)?;
        // With no room for the new rules, the old ones stay, or none: the agent never goes on unjudged.
        if written.is_ok() {
            agent.generation = generation;
        }
        agent.audit_until = deadline(policy.audit_for);
        agent.learn_until =
            if policy.sealed { deadline(policy.learn_for) } else { AgentEntry::FOREVER };
        agents.set(id, agent, 0)?;
        written
    }

    /// Adds to what a profile permits one tree.
    pub fn add_tree_rules(&self, TreeId(tree): TreeId, added: &TreeRules) -> Result<()> {
        locked(&self.trees).insert(tree, false);
        let (mut rules, mut closed) = (self.rules()?, Permits::new());
        add_exceptions(self.secret, &added.exceptions, &mut closed);
        // The exceptions go first, so that a full map never leaves a rule without them.
        let [all, runtime] = [&added.all, &added.runtime].map(|it| compile(self.secret, it));
        for (of_runtime, mut permits) in [(false, closed), (false, all), (true, runtime)] {
            let scope = key::tree_scope(self.secret, tree, of_runtime);
            for (&(program, target), access) in &mut permits {
                let known = rules.0.get(&key::rule(scope, program, target), 0);
                *access |= Permit::OF_TREE | known.map_or(0, |it| it.access);
            }
            rules.insert(scope, tree, &permits, &mut |_| ())?;
        }
        Ok(())
    }

    pub fn has_trees(&self) -> bool {
        !locked(&self.trees).is_empty()
    }

    /// Removes the rules of trees that have ended. A tree must be missing twice, since a list can miss one that forks.
    pub fn sweep_trees(&self, running: &HashSet<u64>) -> Result<()> {
        let has_ended = |tree: &u64, was_missing: &mut bool| {
            std::mem::replace(was_missing, !running.contains(tree)) && *was_missing
        };
        let ended: HashSet<u64> =
            locked(&self.trees).extract_if(has_ended).map(|it| it.0).collect();
        if !ended.is_empty() {
            self.rules()?.remove_where(|permit| ended.contains(&permit.owner));
        }
        Ok(())
    }

    /// A child that outlives its call must lose the call's grants, cached ones too.
    pub(super) fn advance_epoch(&self, AgentId(id): AgentId) -> Result<()> {
        let mut agents = locked(&self.agents);
        let agent = agents.get(&id, 0)?;
        Ok(agents.set(id, AgentEntry { epoch: agent.epoch + 1, ..agent }, 0)?)
    }

    pub fn is_sweep_due(&self) -> bool {
        locked(&self.sweep_at).is_some_and(|due| due <= Instant::now())
    }

    /// Says whether it removed anything. No sealed agent's policy may be set meanwhile.
    pub fn sweep_if_due(&self) -> Result<bool> {
        if locked(&self.sweep_at).take_if(|due| *due <= Instant::now()).is_none() {
            return Ok(false);
        }
        let generation = |id| locked(&self.agents).get(&id, 0).map(|agent| agent.generation);
        let generations: HashSet<u64> =
            (0..MAX_AGENTS).map(generation).collect::<Result<_, _>>()?;
        let is_owned =
            |owner| generations.contains(&owner) || locked(&self.contexts).contains(&owner);
        Ok(self.rules()?.remove_where(|permit| {
            let of_tree = permit.access & Permit::OF_TREE != 0;
            if of_tree {
                locked(&self.trees).entry(permit.owner).or_default();
            }
            !of_tree && !is_owned(permit.owner)
        }))
    }
}

fn deadline(after: Duration) -> u64 {
    if after.is_zero() {
        return 0;
    }
    let now = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    u64::try_from(now.saturating_add(after).as_nanos()).unwrap_or(AgentEntry::FOREVER)
}
