//! Follows agents' processes and their effects through the probes.

use std::collections::HashMap as Entries;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya_log::EbpfLogger;
use guard_common::event::EventCounters;
use guard_common::hash::Secret;
use guard_common::label::{Actor, Identity, role};
use guard_common::marks::Marks;
use guard_common::policy::state;
use guard_engine::guard::{AgentPolicy, KernelEvent, Peer, ProcessRole};
use guard_engine::ids::{AgentId, HolderId, TreeId};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::compile::file_key;
use super::decode::EventDecoder;
use super::fixed::{FixedRules, InodeMarker, MarkScope};
use super::mode::{self, Coverage};
use super::pins::{self, StateMap};
use super::policy::PolicyMaps;
use super::request::{LabelRequests, TaskId};
use super::settings::{Grant, KernelSettings};
use super::{folders, hosts, load, loaded, units};

/// A flood must not keep the daemon from its sockets. This is more than the ring buffer holds by default.
const MAX_EVENTS_AT_ONCE: usize = 1 << 16;
/// How long a start or a reload waits for the search for credentials.
const SYSTEM_SEARCH: Duration = Duration::from_secs(10);
/// An enrolment waits less, since a channel gives up after five seconds.
const ENROLMENT_SEARCH: Duration = Duration::from_secs(4);

/// An agent that the configuration enrols.
pub struct Unit {
    pub agent: AgentId,
    /// A unit's name, or a path below the cgroup root.
    pub cgroup: String,
    pub workspace: Option<PathBuf>,
}

/// The home and the workspace of a process that is about to be enrolled.
#[derive(Default)]
pub struct AgentFolders {
    home: Option<PathBuf>,
    workspace: Option<PathBuf>,
}

pub struct Probes {
    secret: Secret,
    pub coverage: Coverage,
    state: StateMap,
    requests: LabelRequests,
    pub policies: PolicyMaps,
    events: RingBuf<MapData>,
    counters: Array<MapData, EventCounters>,
    decoder: EventDecoder,
    log: EbpfLogger<&'static dyn log::Log>,
    fixed: Arc<FixedRules>,
    homes: Vec<PathBuf>,
    hosts_version: [Option<SystemTime>; 2],
}

impl Probes {
    /// Loads the probes if they are missing or of another build. It takes seconds.
    pub fn load(settings: &KernelSettings) -> Result<()> {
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
        Ok(())
    }

    /// Adopts the pinned probes.
    pub fn open(settings: &KernelSettings) -> Result<Self> {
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
        Ok(probes)
    }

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
            actor: Actor { agent: unit.agent.0, role: role::RUNTIME, ..Actor::default() },
            workspace: self.folder_key(
                unit.workspace
                    .as_deref()
                    .filter(|folder| folders::may_be_workspace(folder, &self.homes)),
            ),
            ..Identity::default()
        };
        let templates: Vec<(&str, Identity)> =
            units.iter().map(|unit| (&*unit.cgroup, template(unit))).collect();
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

    /// Applies the fixed rules, their grants and the enrolled units, and returns the search for credentials to wait for.
    /// `agents` gives the ids of the names in `grants`.
    pub fn configure(
        &mut self,
        (settings, grants): (&KernelSettings, &[Grant]),
        units: &[Unit],
        agents: &[(&str, AgentId)],
        homes: Vec<PathBuf>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        for map in load::stale_sizes(settings) {
            tracing::warn!(
                "the map {map} keeps its old size until a reboot or `turnguard probes unload`"
            );
        }
        self.homes = homes;
        self.fixed =
            Arc::new(FixedRules::compile(self.secret, settings, grants, agents, &self.homes)?);
        pins::replace(&mut pins::open("GRANTS")?, &self.fixed.grants)
            .context("there are too many grants")?;
        pins::replace(&mut pins::open("NAMES")?, &self.fixed.names)
            .context("there are too many credentials or homes")?;
        self.read_hosts()?;
        self.drop_configured_marks(settings)?;
        self.state.advance_epoch()?;
        let workspaces = units.iter().filter_map(|unit| unit.workspace.clone());
        let folders = self.homes.iter().cloned().chain(workspaces).collect();
        self.enrol_units(units)?;
        let scope = MarkScope { system: true, folders, environment: None };
        Ok(InodeMarker::run(Arc::clone(&self.fixed), scope, Instant::now() + SYSTEM_SEARCH))
    }

    /// Finds a process's folders and marks the credentials in them, on other threads.
    pub fn search(
        &self,
        pid: u32,
        uid: u32,
        workspace: PathBuf,
    ) -> impl Future<Output = Result<AgentFolders>> + use<> {
        let (fixed, homes) = (Arc::clone(&self.fixed), self.homes.clone());
        let find = move || {
            let (variables, own_home) = (folders::path_variables(pid), folders::home_of(uid));
            let named = variables.iter().find(|(name, _)| name == "HOME");
            let home = named.and_then(|(_, home)| folders::as_home(home)).or(own_home.clone());
            let mut folders: Vec<PathBuf> = home.iter().chain(&own_home).cloned().collect();
            let is_workspace =
                [&folders, &homes].iter().all(|it| folders::may_be_workspace(&workspace, it));
            let workspace = is_workspace.then_some(workspace);
            folders.extend(workspace.clone());
            folders.dedup();
            let scope = MarkScope { system: false, folders, environment: Some((variables, uid)) };
            (AgentFolders { home, workspace }, scope)
        };
        async {
            let deadline = Instant::now() + ENROLMENT_SEARCH;
            let fix = "fix: check the name service, and the file system of the home";
            let found = timeout_at(deadline, spawn_blocking(find)).await;
            let (found, scope) = found
                .with_context(|| format!("cannot find the user's home in time\n  {fix}"))??;
            InodeMarker::run(fixed, scope, deadline).await.map(|()| found)
        }
    }

    /// Labels a process that is not guarded yet, as the root of a new tree.
    pub fn enrol(
        &mut self,
        pid: u32,
        agent: AgentId,
        role: ProcessRole,
        folders: &AgentFolders,
    ) -> Result<Peer> {
        let role = if role == ProcessRole::Channel { role::CHANNEL } else { role::RUNTIME };
        let holder = pins::random()?;
        // A unit's tree has its cgroup's id, a small number. Bit 62 keeps this one apart, and within an `i64`.
        let tree = pins::random()? >> 2 | 1 << 62;
        let program =
            self.folder_key(std::fs::read_link(format!("/proc/{pid}/exe")).ok().as_deref());
        let identity = Identity {
            actor: Actor { agent: agent.0, role, tree, program, ..Actor::default() },
            holder,
            runtime: holder,
            workspace: self.folder_key(folders.workspace.as_deref()),
            home: self.folder_key(folders.home.as_deref()),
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

    pub fn identify(&mut self, pid: u32) -> Result<Option<Peer>> {
        Ok(self.requests.identify(TaskId::leader(pid))?.as_ref().map(peer))
    }

    pub fn set_policy(&mut self, policy: &AgentPolicy) -> Result<()> {
        let footprints =
            policy.baseline.footprints().map(|(_, it)| it).chain([policy.baseline.runtime()]);
        footprints.flat_map(|it| it.rules()).for_each(|rule| self.decoder.meet_rule(rule));
        self.policies.set_policy(policy)
    }

    /// Every event recorded so far, oldest first.
    pub fn drain(&mut self) -> impl Iterator<Item = KernelEvent> {
        let next = || self.events.next().map(|bytes| self.decoder.decode(&bytes));
        std::iter::from_fn(next).take(MAX_EVENTS_AT_ONCE).flatten()
    }

    /// Becomes readable for a deviation or a filling buffer. Other events wait for the next [`drain`](Self::drain).
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// How many of the agent's events were lost, and actions refused for a full map, since the probes were loaded.
    pub fn lost(&self, agent: AgentId) -> u64 {
        self.counters.get(&agent.0, 0).map_or(0, |counters| counters.lost)
    }

    /// Due every few seconds.
    pub fn tick(&mut self) -> Result<()> {
        self.log.flush();
        if self.hosts_version != hosts::version() {
            self.read_hosts()?;
        }
        self.policies.sweep_if_due()
    }
}

fn peer(identity: &Identity) -> Peer {
    let role = match identity.actor.role {
        role::RUNTIME | role::LAUNCHER => ProcessRole::Runtime,
        role::CHANNEL => ProcessRole::Channel,
        _ => ProcessRole::Tool,
    };
    let Identity { actor, holder, runtime, .. } = *identity;
    let (agent, tree) = (AgentId(actor.agent), TreeId(actor.tree));
    Peer { agent, tree, role, holder: HolderId(holder), runtime: HolderId(runtime) }
}
