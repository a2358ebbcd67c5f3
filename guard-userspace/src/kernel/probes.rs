//! Follows agents' processes and their effects through the probes.

use std::collections::HashMap as Entries;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya_log::EbpfLogger;
use guard_common::event::EventCounters;
use guard_common::hash::Secret;
use guard_common::label::{Actor, Identity, role};
use guard_common::marks::Marks;
use guard_common::policy::state;

use super::compile::file_key;
use super::decode::EventDecoder;
use super::fixed::{FixedRules, InodeMarker, MarkScope};
use super::pins::{self, StateMap};
use super::policy::PolicyMaps;
use super::request::{LabelRequests, TaskId};
use super::{
    AgentId, AgentPolicy, Coverage, Enrolment, Grant, KernelEvent, KernelSettings, OpenCalls, Peer,
    ProcessRole, Tracker, Unit,
};
use super::{folders, hosts, load, loaded, mode, units};

/// A flood must not keep the daemon from its sockets. This is more than the ring buffer holds by default.
const MAX_EVENTS_AT_ONCE: usize = 1 << 16;

struct Probes {
    secret: Secret,
    coverage: Coverage,
    state: StateMap,
    requests: LabelRequests,
    policies: PolicyMaps,
    events: RingBuf<MapData>,
    counters: Array<MapData, EventCounters>,
    decoder: EventDecoder,
    log: EbpfLogger<&'static dyn log::Log>,
    fixed: Arc<FixedRules>,
    homes: Vec<PathBuf>,
    hosts_version: [Option<SystemTime>; 2],
}

/// Adopts the pinned probes, after loading them if they are missing or of another build.
pub fn open(settings: &KernelSettings) -> Result<Box<dyn Tracker>> {
    load::require_host_pids()?;
    if !load::is_current()? {
        // Loading parses the kernel's BTF. In a process of its own, that memory is given back.
        let arguments = ["probes", "load", &serde_json::to_string(settings)?];
        let loader = Command::new("/proc/self/exe")
            .args(arguments)
            .output()
            .context("cannot start the probes' loader")?;
        let errors = String::from_utf8_lossy(&loader.stderr);
        ensure!(loader.status.success(), "{}", errors.trim().trim_start_matches("error: "));
    }
    let state = StateMap::open()?;
    let (secret, coverage) = (state.secret()?, mode::coverage()?);
    let kind = if coverage == Coverage::Full { "lsm" } else { "fentry" };
    let logging_probe = pins::folder("links").join(format!("{kind}_task_alloc"));
    let mut probes = Probes {
        secret,
        coverage,
        state,
        requests: LabelRequests::open()?,
        policies: PolicyMaps::open(secret)?,
        events: pins::open("EVENTS")?,
        counters: pins::open("COUNTERS")?,
        decoder: EventDecoder::new(secret),
        log: EbpfLogger::init_from_id(loaded::program_id(&logging_probe)?)?,
        fixed: Arc::new(FixedRules::compile(secret, settings, &[], &[], &[])?),
        homes: Vec::new(),
        hosts_version: [None; 2],
    };
    probes.identify(std::process::id())?;
    Ok(Box::new(probes))
}

impl Probes {
    fn folder_key(&self, folder: Option<&Path>) -> u64 {
        folder.map_or(0, |folder| file_key(self.secret, folder))
    }

    fn read_hosts(&mut self) -> Result<()> {
        self.hosts_version = hosts::version();
        let known = hosts::read(self.secret, &self.fixed.addresses);
        known.names.iter().for_each(|name| self.decoder.meet_host(name));
        pins::replace(&mut pins::open("HOSTS")?, &known.addresses)?;
        self.state.advance_epoch()
    }

    /// Marks outlast the rule that made them, so those of the configuration go when its list changes.
    fn drop_configured_marks(&mut self, settings: &KernelSettings) -> Result<()> {
        let list = self.secret.name(settings.credentials.join("\0").as_bytes());
        if self.state.get(state::CONFIGURED_CREDENTIALS)? != list {
            let mut marks: HashMap<MapData, u64, Marks> = pins::open("MARKS")?;
            pins::remove_where(&mut marks, |marks| marks.flags & Marks::CONFIGURED != 0)?;
        }
        self.state.set(state::CONFIGURED_CREDENTIALS, list)
    }

    fn enrol_units(&mut self, units: &[Unit]) -> Result<()> {
        let template = |unit: &Unit| Identity {
            actor: Actor { agent: unit.agent, role: role::RUNTIME, ..Actor::default() },
            workspace: self.folder_key(
                unit.workspace.filter(|folder| folders::may_be_workspace(folder, &self.homes)),
            ),
            ..Identity::default()
        };
        let templates: Vec<(&str, Identity)> =
            units.iter().map(|unit| (unit.cgroup, template(unit))).collect();
        let entries: Entries<u64, Identity> = templates
            .iter()
            .map(|(cgroup, identity)| (units::unit_key(self.secret, cgroup), *identity))
            .collect();
        pins::replace(&mut pins::open("UNITS")?, &entries)?;
        self.state.set(state::HAS_UNITS, units.len() as u64)?;
        templates.into_iter().try_for_each(|(cgroup, identity)| {
            units::adopt(self.secret, &mut self.requests, &self.fixed, cgroup, identity)
        })
    }
}

fn peer(identity: &Identity) -> Peer {
    let role = match identity.actor.role {
        role::RUNTIME | role::LAUNCHER => ProcessRole::Runtime,
        role::CHANNEL => ProcessRole::Channel,
        _ => ProcessRole::Tool,
    };
    let Identity { actor, holder, runtime, .. } = *identity;
    Peer { agent: actor.agent, tree: actor.tree, role, holder, runtime }
}

impl Tracker for Probes {
    fn coverage(&self) -> Coverage {
        self.coverage.clone()
    }

    fn configure(
        &mut self,
        settings: &KernelSettings,
        grants: &[Grant],
        units: &[Unit],
        agents: &[(&str, AgentId)],
    ) -> Result<()> {
        for map in load::stale_sizes(settings) {
            tracing::warn!(
                "the map {map} keeps its old size until a reboot or `turnguard probes unload`"
            );
        }
        self.homes = folders::homes();
        self.fixed =
            Arc::new(FixedRules::compile(self.secret, settings, grants, agents, &self.homes)?);
        pins::replace(&mut pins::open("GRANTS")?, &self.fixed.grants)
            .context("there are too many grants")?;
        pins::replace(&mut pins::open("NAMES")?, &self.fixed.names)
            .context("there are too many credentials or homes")?;
        self.read_hosts()?;
        self.drop_configured_marks(settings)?;
        self.state.advance_epoch()?;
        let workspaces = units.iter().filter_map(|unit| unit.workspace.map(Path::to_owned));
        let folders = self.homes.iter().cloned().chain(workspaces).collect();
        self.enrol_units(units)?;
        InodeMarker::run(
            Arc::clone(&self.fixed),
            MarkScope { system: true, folders, environment: None },
        )
    }

    fn enrol(&mut self, pid: u32, enrolment: &Enrolment) -> Result<Peer> {
        let variables = folders::path_variables(pid);
        let own_home = folders::home_of(enrolment.uid);
        let home = variables
            .iter()
            .find(|(name, _)| name == "HOME")
            .and_then(|(_, home)| folders::as_home(home))
            .or(own_home.clone());
        let mut folders: Vec<PathBuf> = home.iter().chain(&own_home).cloned().collect();
        let is_workspace = folders::may_be_workspace(enrolment.workspace, &folders)
            && folders::may_be_workspace(enrolment.workspace, &self.homes);
        let workspace = is_workspace.then_some(enrolment.workspace);
        folders.extend(workspace.map(Path::to_owned));
        folders.dedup();
        InodeMarker::run(
            Arc::clone(&self.fixed),
            MarkScope { system: false, folders, environment: Some((variables, enrolment.uid)) },
        )?;

        let role =
            if enrolment.role == ProcessRole::Channel { role::CHANNEL } else { role::RUNTIME };
        let holder = pins::random()?;
        // A unit's tree has its cgroup's id, a small number. Bit 62 keeps this one apart, and within an `i64`.
        let tree = pins::random()? >> 2 | 1 << 62;
        let program =
            self.folder_key(std::fs::read_link(format!("/proc/{pid}/exe")).ok().as_deref());
        let identity = Identity {
            actor: Actor { agent: enrolment.agent, role, tree, program, ..Actor::default() },
            holder,
            runtime: holder,
            workspace: self.folder_key(workspace),
            home: self.folder_key(home.as_deref()),
            ..Identity::default()
        };
        ensure!(
            self.requests.enrol(TaskId::leader(pid), identity)?,
            "the process is guarded already"
        );
        for thread in units::threads(pid) {
            // A thread may end meanwhile.
            let _ = self.requests.enrol(TaskId { pid, thread }, identity);
        }
        Ok(peer(&identity))
    }

    fn identify(&mut self, pid: u32) -> Result<Option<Peer>> {
        Ok(self.requests.identify(TaskId::leader(pid))?.as_ref().map(peer))
    }

    fn set_calls(&mut self, agent: AgentId, holder: u64, calls: Option<&OpenCalls>) -> Result<()> {
        self.policies.set_calls(agent, holder, calls)
    }

    fn set_policy(&mut self, agent: AgentId, policy: &AgentPolicy) -> Result<()> {
        let footprints =
            policy.tools.iter().map(|(_, footprint)| *footprint).chain([policy.runtime]);
        footprints
            .flat_map(|footprint| footprint.rules())
            .for_each(|rule| self.decoder.meet_rule(rule));
        self.policies.set_policy(agent, policy)
    }

    fn drain(&mut self, handle: &mut dyn FnMut(KernelEvent)) {
        for _ in 0..MAX_EVENTS_AT_ONCE {
            let Some(event) = self.events.next().map(|bytes| self.decoder.decode(&bytes)) else {
                break;
            };
            event.into_iter().for_each(&mut *handle);
        }
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn lost(&self, agent: AgentId) -> u64 {
        self.counters.get(&agent, 0).map_or(0, |counters| counters.lost)
    }

    fn tick(&mut self) -> Result<()> {
        self.log.flush();
        if self.hosts_version != hosts::version() {
            self.read_hosts()?;
        }
        self.policies.sweep_if_due()
    }
}
