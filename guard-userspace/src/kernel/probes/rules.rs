//! Keeps the fixed rules, their grants and the hosts file in the probes' maps, as homes and workspaces turn up.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use guard_common::marks::Marks;
use guard_common::policy::state;
use guard_engine::ids::AgentId;

use super::{ENROLMENT_SEARCH, Probes, Unit, within};
use crate::kernel::fixed::FixedRules;
use crate::kernel::hosts::{self, ResolvedSocket};
use crate::kernel::pins::{self, StateMap};
use crate::kernel::settings::{Grant, KernelSettings};
use crate::kernel::{ancestry, folders, load, mode};
use crate::locks::locked;

/// `$WORKSPACE` in a grant stands for so many of the latest.
const KEPT_WORKSPACES: usize = 256;

/// What the fixed rules are compiled from.
#[derive(Default)]
pub struct RuleSource {
    settings: KernelSettings,
    grants: Vec<Grant>,
    agents: Vec<(String, AgentId)>,
    /// The homes of users who have run an agent. A directory service is not listed, so it may have no other sign of them.
    met_homes: BTreeSet<PathBuf>,
    /// Those of the enrolled units.
    pub workspaces: Vec<PathBuf>,
    /// Where each agent has run, latest last, and what the grants stand for there.
    met_workspaces: Vec<(AgentId, PathBuf)>,
    expanded: Vec<Grant>,
}

impl RuleSource {
    /// Says whether the grants stand for something else now.
    fn expand(&mut self, met: Vec<(AgentId, PathBuf)>, homes: Vec<PathBuf>) -> bool {
        self.met_workspaces.retain(|it| !met.contains(it));
        self.met_workspaces
            .extend(met.into_iter().filter(|it| folders::may_be_workspace(&it.1, &homes)));
        self.met_workspaces.drain(..self.met_workspaces.len().saturating_sub(KEPT_WORKSPACES));
        let (grants, workspaces) = (self.grants.clone(), self.met_workspaces.clone());
        let plain = self
            .grants
            .iter()
            .filter(|it| !it.needs_expanding())
            .flat_map(|it| it.expand(&[], &[]));
        let all = within(ENROLMENT_SEARCH / 4, move || {
            Vec::from_iter(grants.iter().flat_map(|it| it.expand(&workspaces, &homes)))
        });
        let all = all.unwrap_or_else(|| {
            tracing::warn!("the grants with `$WORKSPACE` or a pattern could not be looked up in time, and are left out");
            plain.collect()
        });
        std::mem::replace(&mut self.expanded, all) != self.expanded
    }
}

impl Probes {
    /// Applies the fixed rules, their grants and the enrolled units, and searches for credentials. `agents` gives the ids of
    /// the names in `grants`. Returns the names in the hosts file.
    pub fn configure(
        &self,
        (settings, grants): (&KernelSettings, &[Grant]),
        units: &[Unit],
        agents: &[(&str, AgentId)],
    ) -> Result<Vec<String>> {
        for map in load::stale_sizes(settings) {
            tracing::warn!(
                "the map {map} keeps its old size until a reboot or `turnguard probes unload`"
            );
        }
        let running = within(ENROLMENT_SEARCH, || {
            let users =
                mode::runtimes().into_iter().flatten().flat_map(|(pid, _)| ancestry::user_of(pid));
            Vec::from_iter(BTreeSet::from_iter(users).into_iter().filter_map(folders::home_of))
        });
        let mut source = locked(&self.source);
        (source.settings, source.grants) = (settings.clone(), grants.to_vec());
        source.agents = agents.iter().map(|&(name, id)| (name.to_owned(), id)).collect();
        source.met_homes.extend(running.unwrap_or_default());
        let on_host = units.iter().filter(|it| it.tree.is_none());
        source.workspaces = on_host.filter_map(|unit| unit.workspace.clone()).collect();
        let running =
            grants.iter().any(Grant::needs_expanding).then(mode::guarded_processes).transpose()?;
        let met = running
            .into_iter()
            .flatten()
            .filter_map(|(pid, it)| Some((AgentId(it.actor.agent), self.workspace_of(pid, &it)?)));
        let homes = Vec::from_iter(&source.met_homes | &BTreeSet::from_iter(folders::homes()));
        source.expand(Vec::from_iter(BTreeSet::from_iter(met)), homes);
        self.apply_fixed_rules(&source)?;
        drop(source);
        let host_names = self.read_hosts()?;
        self.drop_configured_marks(settings)?;
        self.advance_epoch()?;
        locked(&self.enrolled).clear();
        self.enrol_units(units)?;
        if !self.follow_mode() {
            self.search_host()?;
        }
        Ok(host_names)
    }

    fn apply_fixed_rules(&self, source: &RuleSource) -> Result<()> {
        let RuleSource { settings, expanded: grants, agents, met_homes, .. } = source;
        let agents = Vec::from_iter(agents.iter().map(|(name, id)| (name.as_str(), *id)));
        let homes = Vec::from_iter(met_homes | &BTreeSet::from_iter(folders::homes()));
        let fixed = Arc::new(FixedRules::compile(self.secret, settings, grants, &agents, &homes)?);
        *locked(&self.fixed) = Arc::clone(&fixed);
        pins::replace(&mut pins::open("GRANTS")?, &fixed.grants)
            .context("there are too many grants")?;
        pins::replace(&mut pins::open("NAMES")?, &fixed.names)
            .context("there are too many credentials or homes")?;
        *locked(&self.homes) = homes;
        Ok(())
    }

    /// Makes the rules that start with `~/` hold in this home too.
    pub(super) fn meet_home(&self, home: PathBuf) -> Result<()> {
        if locked(&self.homes).contains(&home) {
            return Ok(());
        }
        let mut source = locked(&self.source);
        source.met_homes.insert(home);
        self.apply_fixed_rules(&source)?;
        self.advance_epoch()
    }

    /// Makes the grants with `$WORKSPACE` hold in these too, and looks their patterns up again.
    pub(super) fn meet_workspaces(&self, met: Vec<(AgentId, PathBuf)>) -> Result<()> {
        let mut source = locked(&self.source);
        if source.grants.iter().any(Grant::needs_expanding)
            && source.expand(met, locked(&self.homes).clone())
        {
            self.apply_fixed_rules(&source)?;
            self.advance_epoch()?;
        }
        Ok(())
    }

    /// Returns the names that it met.
    fn read_hosts(&self) -> Result<Vec<String>> {
        let mut version = locked(&self.hosts_version);
        *version = hosts::version();
        let known = hosts::read(self.secret, &self.fixed().addresses);
        pins::replace(&mut pins::open("HOSTS")?, &known.addresses)?;
        let falls_back = ResolvedSocket::of_host() == ResolvedSocket::WithFallback;
        StateMap::open()?.set(state::FALLS_BACK_TO_DNS, falls_back.into())?;
        self.advance_epoch().map(|()| known.names)
    }

    /// Marks outlast the rule that made them, so those of the configuration go when its list changes.
    fn drop_configured_marks(&self, settings: &KernelSettings) -> Result<()> {
        let mut state = StateMap::open()?;
        let list = self.secret.name(settings.credentials.join("\0").as_bytes());
        if state.get(state::CONFIGURED_CREDENTIALS)? != list {
            let mut marks: HashMap<MapData, u64, Marks> = pins::open("MARKS")?;
            pins::remove_where(&mut marks, |marks| marks.flags & Marks::CONFIGURED != 0)?;
        }
        state.set(state::CONFIGURED_CREDENTIALS, list)
    }

    /// Due every few seconds. Returns the names in the hosts file, if that has changed.
    pub fn tick(&self) -> Result<Vec<String>> {
        locked(&self.log).flush();
        let is_current = *locked(&self.hosts_version) == hosts::version();
        if is_current { Ok(Vec::new()) } else { self.read_hosts() }
    }
}
