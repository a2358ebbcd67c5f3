//! Tells which agent a process belongs to: by the probes, or by its ancestry where those were missing when it enrolled.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::AgentId;

use super::ancestry::Ancestry;
use super::mode::{self, Coverage};
use super::probes::{Probes, Unit};
use super::settings::KernelSettings;
use super::stalls::Stalls;
use super::watches;
use crate::locks::locked;
use crate::paths;

/// Many threads use it at once, and none waits for another's search.
pub struct Tracker {
    probes: OnceLock<Arc<Probes>>,
    ancestry: Mutex<Ancestry>,
    stalls: Stalls,
}

impl Tracker {
    pub fn without_probes() -> Self {
        let ancestry = Mutex::new(Ancestry::new(paths::trees()));
        Self { probes: OnceLock::new(), ancestry, stalls: Stalls::default() }
    }

    pub fn probes(&self) -> Option<&Probes> {
        self.probes.get().map(Arc::as_ref)
    }

    /// It takes seconds if they have to be loaded.
    pub fn open_probes(&self, settings: &KernelSettings) -> Result<&Probes> {
        Probes::load(settings)?;
        let probes = Arc::new(Probes::open(settings)?);
        if self.probes().is_none() {
            watches::follow_agents()?;
            if matches!(probes.coverage, Coverage::WithoutLsm { .. }) {
                let own = Arc::clone(&probes);
                mode::watch_flag(move || _ = own.follow_mode())?;
            }
        }
        Ok(self.probes.get_or_init(|| probes))
    }

    /// How many running agents the probes do not follow, because they enrolled before those were loaded.
    pub fn unlabelled_trees(&self) -> usize {
        self.probes().map_or(0, |_| locked(&self.ancestry).trees())
    }

    pub fn configure_ancestry(&self, launchers: &[String], units: &[Unit]) {
        // The probes adopt a unit's running processes.
        let units = if self.probes().is_some() { &[] } else { units };
        let units = units.iter().map(|it| (it.cgroup.clone(), it.agent)).collect();
        locked(&self.ancestry).configure(launchers, units);
    }

    /// Makes a process that is not guarded yet the root of a new tree. With the probes, it first searches its folders.
    pub fn enrol(
        &self,
        pid: u32,
        agent: AgentId,
        role: ProcessRole,
        (workspace, has_profile): (PathBuf, bool),
    ) -> Result<Peer> {
        match self.probes() {
            Some(probes) => probes.enrol(pid, agent, role, (workspace, has_profile)),
            None => locked(&self.ancestry).enrol(pid, agent, role),
        }
    }

    /// `None` for a live process that is not guarded. An error for one that is gone.
    pub fn identify(&self, pid: u32) -> Result<Option<Peer>> {
        match self.probes().map(|probes| probes.identify(pid)) {
            Some(Ok(None)) if self.unlabelled_trees() > 0 => self.identify_by_ancestry(pid),
            Some(labelled) => labelled,
            None => self.identify_by_ancestry(pid),
        }
    }

    fn identify_by_ancestry(&self, pid: u32) -> Result<Option<Peer>> {
        let descent = locked(&self.ancestry).descent(pid)?;
        Ok(descent.map(|it| it.into_peer(&self.stalls)))
    }

    /// Due every few seconds. Returns the names in the hosts file, if that has changed.
    pub fn tick(&self) -> Result<Vec<String>> {
        locked(&self.ancestry).forget_ended();
        self.probes().map_or(Ok(Vec::new()), Probes::tick)
    }
}
