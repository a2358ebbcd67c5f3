//! What only root can do with the probes: open them, give them the fixed rules, and read and give labels.

mod rules;
mod search;

use std::collections::{HashMap as Entries, HashSet};
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use aya_log::EbpfLogger;
use guard_common::hash::Secret;
use guard_common::label::{Actor, Identity, Label, role};
use guard_common::policy::state;
use guard_engine::effects::{Place, escape};
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::{AgentId, HolderId, TreeId};

use self::rules::RuleSource;
use self::search::GateState;
use super::compile::{file_key, path_key};
use super::fixed::FixedRules;
use super::lent::LentMaps;
use super::mode::{self, Coverage};
use super::pins::{self, StateMap};
use super::proxied::{ProxiedConnection, ProxiedSockets};
use super::request::{LabelRequests, TaskId};
use super::settings::KernelSettings;
use super::{cgroups, folders, load, loaded, units, watches};
use crate::locks::locked;

/// How long an enrolment waits for the search for credentials. A channel gives up after five seconds.
const ENROLMENT_SEARCH: Duration = Duration::from_secs(4);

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

    /// That of a process which is still in it.
    fn workspace_of(&self, pid: u32, identity: &Identity) -> Option<PathBuf> {
        let current = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
        current
            .ancestors()
            .find(|it| self.folder_key(Some(it)) == identity.workspace)
            .map(Into::into)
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
