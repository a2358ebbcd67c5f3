//! Tells which agent a process belongs to: by the probes, or by its ancestry where those were missing when it enrolled.

use anyhow::Result;
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::AgentId;

use super::ancestry::Ancestry;
use super::mode::Coverage;
use super::probes::{AgentFolders, Probes, Unit};
use crate::paths;

pub struct Tracker {
    /// Or why there are none.
    pub probes: Result<Probes, String>,
    /// Why probes that opened late do not have the configuration yet.
    pub unconfigured: Option<String>,
    ancestry: Ancestry,
}

impl Tracker {
    pub fn without_probes(cause: &str) -> Self {
        let ancestry = Ancestry::new(paths::run_folder().join("trees.json"));
        Self { probes: Err(cause.to_owned()), unconfigured: None, ancestry }
    }

    pub fn coverage(&self) -> Coverage {
        match (&self.probes, &self.unconfigured) {
            (Ok(probes), None) => probes.coverage.clone(),
            (Err(cause), _) | (_, Some(cause)) => Coverage::CallsOnly { cause: cause.clone() },
        }
    }

    /// How many running agents the probes do not follow, because they enrolled before those were loaded.
    pub fn unlabelled_trees(&self) -> usize {
        if self.probes.is_ok() { self.ancestry.trees() } else { 0 }
    }

    pub fn configure_ancestry(&mut self, launchers: &[String], units: &[Unit]) {
        // The probes adopt a unit's running processes.
        let units = if self.probes.is_ok() { &[] } else { units };
        self.ancestry
            .configure(launchers, units.iter().map(|it| (it.cgroup.clone(), it.agent)).collect());
    }

    /// Makes a process that is not guarded yet the root of a new tree. `folders` are from [`Probes::search`].
    pub fn enrol(
        &mut self,
        pid: u32,
        agent: AgentId,
        role: ProcessRole,
        folders: Option<AgentFolders>,
    ) -> Result<Peer> {
        match (&mut self.probes, folders) {
            (Ok(probes), Some(folders)) => probes.enrol(pid, agent, role, &folders),
            _ => self.ancestry.enrol(pid, agent, role),
        }
    }

    /// `None` for a live process that is not guarded. An error for one that is gone.
    pub fn identify(&mut self, pid: u32) -> Result<Option<Peer>> {
        match self.probes.as_mut().map(|probes| probes.identify(pid)) {
            Ok(Ok(None)) if self.ancestry.trees() > 0 => self.ancestry.identify(pid),
            Ok(labelled) => labelled,
            Err(_) => self.ancestry.identify(pid),
        }
    }

    /// Due every few seconds.
    pub fn tick(&mut self) -> Result<()> {
        self.ancestry.forget_ended();
        self.probes.as_mut().map_or(Ok(()), Probes::tick)
    }
}
