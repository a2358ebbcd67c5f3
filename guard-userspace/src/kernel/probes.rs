//! What only root can do with the probes: open them, give them the fixed rules, and read and give labels.

use std::collections::{BTreeSet, HashMap as Entries, HashSet};
use std::fs::File;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use aya_log::EbpfLogger;
use guard_common::hash::Secret;
use guard_common::label::{Actor, Identity, Label, role};
use guard_common::marks::Marks;
use guard_common::policy::state;
use guard_engine::effects::{Place, escape};
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::{AgentId, HolderId, TreeId};

use super::compile::{file_key, path_key};
use super::fixed::{FixedRules, InodeMarker, MarkScope};
use super::gate::Gate;
use super::hosts::ResolvedSocket;
use super::lent::LentMaps;
use super::mode::{self, Coverage};
use super::pins::{self, StateMap};
use super::proxied::{ProxiedConnection, ProxiedSockets};
use super::request::{LabelRequests, TaskId};
use super::settings::{Grant, KernelSettings};
use super::{ancestry, cgroups, folders, hosts, load, loaded, units, watches};
use crate::locks::locked;
use crate::paths;

/// How long a start or a reload waits for the search for credentials.
const SYSTEM_SEARCH: Duration = Duration::from_secs(10);
/// An enrolment waits less, since a channel gives up after five seconds.
const ENROLMENT_SEARCH: Duration = Duration::from_secs(4);

/// `$WORKSPACE` in a grant stands for so many of the latest.
const KEPT_WORKSPACES: usize = 256;

/// A cgroup whose processes are an agent.
#[derive(Clone, PartialEq, Eq)]
pub struct Unit {
    pub agent: AgentId,
    /// A unit's name, or a path below the cgroup root.
    pub cgroup: String,
    pub workspace: Option<PathBuf>,
    /// Present for a pod's container, whose workspace is not among the host's folders.
    pub tree: Option<TreeId>,
}

/// The home and the workspace of a process that is about to be enrolled.
struct AgentFolders {
    home: Option<PathBuf>,
    workspace: Option<PathBuf>,
}

/// What the fixed rules are compiled from.
#[derive(Default)]
struct RuleSource {
    settings: KernelSettings,
    grants: Vec<Grant>,
    agents: Vec<(String, AgentId)>,
    /// The homes of users who have run an agent. A directory service is not listed, so it may have no other sign of them.
    met_homes: BTreeSet<PathBuf>,
    /// Those of the enrolled units.
    workspaces: Vec<PathBuf>,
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

#[derive(Default)]
struct GateState {
    /// Made when it is first needed, and then kept.
    gate: Option<Arc<Gate>>,
    is_up: bool,
}

pub struct Probes {
    pub secret: Secret,
    pub coverage: Coverage,
    /// Only for reading labels, which every message waits for.
    requests: Mutex<LabelRequests>,
    proxied: Mutex<ProxiedSockets>,
    log: Mutex<EbpfLogger<&'static dyn log::Log>>,
    fixed: Mutex<Arc<FixedRules>>,
    source: Mutex<RuleSource>,
    homes: Mutex<Vec<PathBuf>>,
    hosts_version: Mutex<[Option<SystemTime>; 3]>,
    gate: Mutex<GateState>,
    enrolled: Mutex<Vec<Unit>>,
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
            if !errors.is_empty() {
                tracing::warn!("{}", errors.trim());
            }
        }
        Ok(())
    }

    /// Adopts the pinned probes.
    pub fn open(settings: &KernelSettings) -> Result<Self> {
        let (secret, coverage) = (StateMap::open()?.secret()?, mode::coverage()?);
        let logging_probe = pins::folder("links").join("lsm_task_alloc");
        let probes = Probes {
            secret,
            coverage,
            requests: Mutex::new(LabelRequests::open()?),
            proxied: Mutex::new(ProxiedSockets::open()?),
            log: Mutex::new(EbpfLogger::init_from_id(loaded::program_id(&logging_probe)?)?),
            fixed: Mutex::new(Arc::new(FixedRules::compile(secret, settings, &[], &[], &[])?)),
            source: Mutex::default(),
            homes: Mutex::default(),
            hosts_version: Mutex::default(),
            gate: Mutex::default(),
            enrolled: Mutex::default(),
        };
        // Probes that cannot be lent are of no use, and would label processes for which no policy is ever loaded.
        LentMaps::descriptors()?;
        probes.identify(std::process::id())?;
        Ok(probes)
    }

    fn folder_key(&self, folder: Option<&Path>) -> u64 {
        folder.map_or(0, |folder| file_key(self.secret, folder))
    }

    fn fixed(&self) -> Arc<FixedRules> {
        Arc::clone(&locked(&self.fixed))
    }

    /// Voids every cached verdict.
    pub fn advance_epoch(&self) -> Result<()> {
        StateMap::open()?.advance_epoch()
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

    /// Replaces the enrolled cgroups, and labels what runs already in the new ones.
    pub fn enrol_units(&self, units: &[Unit]) -> Result<()> {
        self.meet_workspaces(
            units.iter().filter_map(|it| Some((it.agent, it.workspace.clone()?))).collect(),
        )?;
        let (mut enrolled, homes) = (locked(&self.enrolled), &locked(&self.homes).clone());
        let template = |unit: &Unit| Identity {
            actor: Actor {
                agent: unit.agent.0,
                role: role::RUNTIME,
                tree: unit.tree.unwrap_or_default().0,
                ..Actor::default()
            },
            workspace: self.folder_key(
                unit.workspace.as_deref().filter(|folder| folders::may_be_workspace(folder, homes)),
            ),
            ..Identity::default()
        };
        let entries = Entries::from_iter(
            units.iter().map(|it| (units::unit_key(self.secret, &it.cgroup), template(it))),
        );
        for unit in units.iter().filter(|it| !enrolled.contains(it)) {
            watches::watch(&cgroups::lasting_parent(&unit.cgroup))?;
        }
        pins::replace(&mut pins::open("UNITS")?, &entries)?;
        StateMap::open()?.set(state::HAS_UNITS, units.len() as u64)?;
        let (mut requests, fixed) = (LabelRequests::open()?, self.fixed());
        for unit in units.iter().filter(|it| !enrolled.contains(it)) {
            units::adopt(self.secret, &mut requests, &fixed, &unit.cgroup, template(unit))?;
        }
        *enrolled = units.to_vec();
        Ok(())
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
    fn meet_home(&self, home: PathBuf) -> Result<()> {
        if locked(&self.homes).contains(&home) {
            return Ok(());
        }
        let mut source = locked(&self.source);
        source.met_homes.insert(home);
        self.apply_fixed_rules(&source)?;
        self.advance_epoch()
    }

    /// Makes the grants with `$WORKSPACE` hold in these too, and looks their patterns up again.
    fn meet_workspaces(&self, met: Vec<(AgentId, PathBuf)>) -> Result<()> {
        let mut source = locked(&self.source);
        if source.grants.iter().any(Grant::needs_expanding)
            && source.expand(met, locked(&self.homes).clone())
        {
            self.apply_fixed_rules(&source)?;
            self.advance_epoch()?;
        }
        Ok(())
    }

    /// That of a process which is still in it.
    fn workspace_of(&self, pid: u32, identity: &Identity) -> Option<PathBuf> {
        let current = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
        current
            .ancestors()
            .find(|it| self.folder_key(Some(it)) == identity.workspace)
            .map(Into::into)
    }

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

    fn mark(&self, scope: MarkScope, deadline: Instant) -> Result<()> {
        let state = locked(&self.gate);
        let gate = state.gate.clone().filter(|_| state.is_up);
        drop(state);
        InodeMarker::run((self.fixed(), gate), scope, deadline)
    }

    fn search_host(&self) -> Result<()> {
        let workspaces = locked(&self.source).workspaces.clone();
        let folders = [&locked(&self.homes)[..], &workspaces].concat();
        let scope = MarkScope { system: true, folders, workspaces, environment: None };
        self.mark(scope, Instant::now() + SYSTEM_SEARCH)
    }

    /// Without BPF LSM, has the gate up while the host enforces or is about to, and down otherwise, so that audit makes
    /// no process wait. Says whether it is up, for which it has searched the host.
    pub fn follow_mode(&self) -> bool {
        let follow = || {
            let flag = File::options()
                .read(true)
                .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
                .open(paths::enforce_flag());
            let mut state = locked(&self.gate);
            if flag.is_err() && !mode::is_enforcing()? {
                state.is_up = false;
                state.gate.as_deref().map(Gate::release_all).transpose()?;
                return anyhow::Ok(false);
            }
            let gate = state.gate.clone().map_or_else(|| Gate::new().map(Arc::new), Ok)?;
            *state = GateState { gate: Some(Arc::clone(&gate)), is_up: true };
            drop(state);
            self.search_host()?;
            self.search_for_running_agents()?;
            flag.into_iter().try_for_each(|flag| gate.hold(flag))?;
            Ok(true)
        };
        matches!(self.coverage, Coverage::WithoutLsm { .. })
            && follow()
                .inspect_err(|error| tracing::error!("the gate is not up: {error:#}"))
                .unwrap_or(false)
    }

    /// The gate's marks end with the helper, and in audit there are none.
    fn search_for_running_agents(&self) -> Result<()> {
        let mut searched = HashSet::new();
        for (pid, identity) in mode::guarded_processes()? {
            let current = || {
                fs::read_link(format!("/proc/{pid}/cwd"))
                    .ok()
                    .filter(|_| identity.actor.role == role::RUNTIME)
            };
            let Some(workspace) = self.workspace_of(pid, &identity).or_else(current) else {
                continue;
            };
            if searched.insert((identity.home, workspace.clone())) {
                // The process may end meanwhile.
                let _ = self.search(pid, workspace);
            }
        }
        Ok(())
    }

    /// Finds a process's folders and marks the credentials in them.
    fn search(&self, pid: u32, workspace: PathBuf) -> Result<AgentFolders> {
        let (uid, homes) = (ancestry::user_of(pid)?, locked(&self.homes).clone());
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
            let workspaces = Vec::from_iter(workspace.clone());
            let scope = MarkScope {
                system: false,
                folders,
                workspaces,
                environment: Some((variables, uid)),
            };
            (AgentFolders { home, workspace }, scope, own_home)
        };
        let deadline = Instant::now() + ENROLMENT_SEARCH;
        let fix = "fix: check the name service, and the file system of the home";
        let (found, scope, own_home) = within(ENROLMENT_SEARCH, find)
            .with_context(|| format!("cannot find the user's home in time\n  {fix}"))?;
        own_home.map_or(Ok(()), |home| self.meet_home(home))?;
        self.mark(scope, deadline).map(|()| found)
    }

    /// Labels a process that is not guarded yet, as the root of a new tree, once its folders are searched.
    pub fn enrol(
        &self,
        pid: u32,
        agent: AgentId,
        role: ProcessRole,
        (workspace, has_profile): (PathBuf, bool),
    ) -> Result<Peer> {
        self.meet_workspaces(vec![(agent, workspace.clone())])?;
        let (folders, mut requests) = (self.search(pid, workspace)?, LabelRequests::open()?);
        let role = if role == ProcessRole::Channel { role::CHANNEL } else { role::RUNTIME };
        let holder = pins::random()?;
        let tree = Actor::new_tree(pins::random()?, has_profile);
        let program = self.folder_key(fs::read_link(format!("/proc/{pid}/exe")).ok().as_deref());
        let identity = Identity {
            actor: Actor { agent: agent.0, role, tree, program, ..Actor::default() },
            holder,
            runtime: holder,
            workspace: self.folder_key(folders.workspace.as_deref()),
            home: self.folder_key(folders.home.as_deref()),
            ..Identity::default()
        };
        watches::watch(&cgroups::of_process(pid))?;
        ensure!(requests.enrol(TaskId::leader(pid), identity)?, "the process is guarded already");
        for thread in units::threads(pid) {
            // A thread may end meanwhile.
            let _ = requests.enrol(TaskId { pid, thread }, identity);
        }
        Ok(peer(&identity))
    }

    pub fn identify(&self, pid: u32) -> Result<Option<Peer>> {
        Ok(locked(&self.requests).identify(TaskId::leader(pid))?.as_ref().map(peer))
    }

    pub fn proxied(
        &self,
        client: SocketAddrV4,
        server: SocketAddrV4,
    ) -> Result<Option<ProxiedConnection>> {
        locked(&self.proxied).take(client, server)
    }

    /// The trees with a profile that have a process.
    pub fn profile_trees(&self) -> Result<HashSet<u64>> {
        let tasks: HashMap<MapData, u64, Label> = pins::open("TASKS")?;
        let actors = tasks.iter().flatten().map(|(_, label)| label.identity.actor);
        Ok(actors.filter(Actor::has_profile).map(|actor| actor.tree).collect())
    }

    /// The path of the program that a process runs, if it has this key.
    pub fn program(&self, pid: u32, key: u64) -> Option<String> {
        let running = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
        let path = running.as_os_str().as_bytes();
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        (path_key(self.secret, Place::Filesystem, path) == key).then(|| escape(path))
    }

    /// Due every few seconds. Returns the names in the hosts file, if that has changed.
    pub fn tick(&self) -> Result<Vec<String>> {
        locked(&self.log).flush();
        let is_current = *locked(&self.hosts_version) == hosts::version();
        if is_current { Ok(Vec::new()) } else { self.read_hosts() }
    }
}

/// For work that may wait for a name service or a dead mount.
fn within<T: Send + 'static>(
    time: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(done.send(work()))).ok()?;
    outcome.recv_timeout(time).ok()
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
