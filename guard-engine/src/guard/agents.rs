//! The host's agents by id and by name, and who may run each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use super::access::Caller;
use super::agent::Agent;
use super::host::HostState;
use super::saving;
use crate::ids::{AgentId, TreeId};
use crate::layers::Layers;
use crate::pods::Container;
use crate::profile::Profile;
use crate::settings::{AgentConfig, AgentName};
use crate::stored::AgentRecord;
use crate::story::Approval;

/// Ids are below this, which is the size of the kernel's table.
pub const MAX_AGENTS: u32 = 4096;
/// And for each namespace.
const NAMES_PER_USER: usize = 256;

#[derive(Default)]
pub struct Agents(pub BTreeMap<AgentId, Agent>);

impl Agents {
    pub fn get(&mut self, id: AgentId) -> Result<&mut Agent> {
        let fix = "fix: start the agent again";
        self.0
            .get_mut(&id)
            .with_context(|| format!("the daemon's state does not know this agent\n  {fix}"))
    }

    pub fn named(&self, name: &str) -> Result<&Agent> {
        self.0.values().find(|agent| agent.record.name == name).with_context(|| {
            format!("there is no agent {name:?}\n  fix: `turnguard status` lists the agents")
        })
    }

    /// Newest first.
    pub fn approvals(&self) -> Vec<Approval> {
        let all = self.0.values().flat_map(|agent| &agent.layers.approvals);
        let mut all: Vec<_> = all.map(|(approval, _)| approval.clone()).collect();
        all.sort_by_key(|approval| std::cmp::Reverse(approval.id));
        all
    }

    /// Adds those of these agents that are new, all or none. They start learning.
    pub fn introduce(&mut self, host: &mut HostState, names: &[&AgentName]) -> Result<()> {
        for id in self.add_unstored(host, names)? {
            saving::save_record(self.get(id)?, host);
        }
        Ok(())
    }

    /// Like [`introduce`](Self::introduce), but does not tell the store. Returns the new ids.
    pub fn add_unstored(
        &mut self,
        host: &mut HostState,
        names: &[&AgentName],
    ) -> Result<Vec<AgentId>> {
        let known = BTreeSet::from_iter(self.0.values().map(|agent| agent.record.name.as_str()));
        let new = BTreeSet::from_iter(names.iter().filter(|name| !known.contains(name.as_str())));
        let last = self.0.last_key_value().map_or(0, |(id, _)| id.0);
        ensure!(
            last as usize + new.len() < MAX_AGENTS as usize,
            "a host has at most {} agents\n  fix: use one of the names that `turnguard status` lists",
            MAX_AGENTS - 1
        );
        let ids = Vec::from_iter((last + 1..).map(AgentId).take(new.len()));
        for (&id, name) in ids.iter().zip(new) {
            let record = AgentRecord {
                id,
                name: name.to_string(),
                reports_starts: true,
                ..AgentRecord::default()
            };
            self.0
                .entry(id)
                .or_insert(Agent::new(record, Layers::default()))
                .apply_policy(host, None);
        }
        Ok(ids)
    }

    pub fn take_containers(
        &mut self,
        host: &mut HostState,
        containers: Vec<(TreeId, Container)>,
    ) -> BTreeMap<String, Result<AgentId, String>> {
        host.pods = containers.iter().map(|(tree, it)| (*tree, it.pod.clone())).collect();
        let taken = containers.into_iter().map(|(_, it)| {
            let agent = self.claim_for_pod(host, &it).map_err(|error| format!("{error:#}"));
            (it.id, agent)
        });
        taken.collect()
    }

    /// The name is root's from then on, so no user of the node can teach its baseline.
    fn claim_for_pod(&mut self, host: &mut HostState, container: &Container) -> Result<AgentId> {
        let (name, start) = (&container.agent, format!("{}.", container.pod.namespace));
        let others = self
            .0
            .values()
            .map(|it| &it.record.name)
            .filter(|it| it.starts_with(&start) && *it != name.as_str());
        ensure!(
            others.count() < NAMES_PER_USER || self.named(name.as_str()).is_ok(),
            "its namespace has introduced {NAMES_PER_USER} agents on this node\n  fix: use one of their names"
        );
        self.introduce(host, &[name])?;
        let agent = self.get(self.named(name.as_str())?.record.id)?;
        ensure!(
            agent.record.owner.is_none_or(|uid| uid == 0),
            "the agent {name} belongs to a user of this node\n  fix: choose another name"
        );
        if agent.record.owner.replace(0).is_none() {
            saving::save_record(agent, host);
        }
        Ok(agent.record.id)
    }

    /// The name of the agent that a user gets. Under a profile no two users share one, and none takes over an agent
    /// that has learned or was sealed without it.
    fn name_for(
        &self,
        host: &HostState,
        (name, profile): (&AgentName, Option<Profile>),
        uid: u32,
    ) -> AgentName {
        let (own, config) = (name.of_user(uid), host.settings.agents.get(name));
        let agent = self.named(name.as_str()).ok();
        let is_free = agent.is_none_or(|it| it.record.owner.is_none_or(|owner| owner == uid));
        let is_unused =
            agent.is_none_or(|it| it.record.owner.is_none() && it.record.sealed_at.is_none());
        let is_shared = match (agent.and_then(|it| it.layers.profile), profile) {
            (Some(_), _) if !is_free => {
                profile.is_none()
                    && config.is_none_or(|it| it.profile.is_none())
                    && self.named(own.as_str()).is_err()
            }
            (None, Some(_)) => is_unused && config.is_none_or(AgentConfig::is_first_users),
            _ => true,
        };
        if is_shared { name.clone() } else { own }
    }

    /// The agent of this name, if the caller may run it. `probes_fault` says why probes that are wanted are missing.
    pub fn claim(
        &mut self,
        host: &mut HostState,
        (asked, profile): (&AgentName, Option<Profile>),
        caller: &Caller,
        probes_fault: Option<String>,
    ) -> Result<&Agent> {
        let name = &self.name_for(host, (asked, profile), caller.uid);
        let config = host.settings.agent(name.as_str());
        let owner = self.named(name.as_str()).ok().and_then(|it| it.record.owner);
        let is_permitted = match config.and_then(|config| config.users.as_ref()) {
            Some(listed) => caller.is_among(listed),
            // A unit is enrolled by its cgroup, so no user becomes its owner by being first.
            None if config.is_some_and(|config| config.enrolled_cgroup().is_some()) => false,
            None => owner.is_none_or(|owner| owner == caller.uid),
        };
        ensure!(
            (caller.privileged || is_permitted)
                && (!name.as_str().contains('@') || *name == name.of_user(caller.uid)),
            "the agent {asked} belongs to another user\n  fix: choose another name, or list this user in `users` under [agents.{asked}]"
        );
        let profile = profile.filter(|_| config.is_none_or(|it| it.profile.is_none()));
        if self.named(name.as_str()).is_err() && !caller.privileged {
            let fix = format!("fix: add [agents.{name}] to the configuration, and reload it");
            ensure!(
                !host.enforcing || profile.or(config.and_then(|it| it.profile)).is_some(),
                "under enforce, only root or the configuration introduces an agent without a profile\n  {fix}, or pass --profile coding"
            );
            let owned = self.0.values().filter(|it| it.record.owner == Some(caller.uid)).count();
            ensure!(
                owned < NAMES_PER_USER,
                "this user has introduced {NAMES_PER_USER} agents\n  {fix}"
            );
        }
        self.introduce(host, &[name])?;
        let agent = self.get(self.named(name.as_str())?.record.id)?;
        let fault = probes_fault.or_else(|| agent.policy_error.clone()).filter(|_| host.enforcing);
        // Even if it cannot start now, it must not be left as an agent that learns.
        if profile.is_some() && agent.record.profile != profile {
            (agent.record.profile, agent.record.owner) = (profile, Some(caller.uid));
            agent.apply_policy(host, None);
            saving::save_record(agent, host);
        }
        if let Some(cause) = fault {
            bail!(
                "the host enforces, but the policy of {name} is not in the kernel: {cause}\n  fix: see `turnguard doctor`"
            );
        }
        if agent.record.owner.is_none() {
            agent.record.owner = Some(caller.uid);
            saving::save_record(agent, host);
        }
        Ok(agent)
    }
}
