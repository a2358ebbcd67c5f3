//! Carries out each request.

use std::collections::VecDeque;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use guard_common::egress::STAND_IN_PORT;
use guard_engine::effects::{self, escape};
use guard_engine::egress::ProxyClient;
use guard_engine::guard::ProcessRole;
use guard_engine::ids::AgentId;
use guard_engine::pods::Container;
use guard_engine::secrets::{NamedSecret, secrets_among};
use procfs::process::Process;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::line_file::LineFile;
use super::request::{
    GatewayClient, HelperRequest, Housekeeping, OpenedProbes, Relatives, WirePeer,
};
use super::visitors::Visitors;
use super::{egress_files, loopback};
use crate::config::Config;
use crate::kernel::{self, LentMaps, Probes, ProxiedConnection, Tracker, Unit, code_pages, leads};
use crate::locks::locked;
use crate::{containers, last_valid, paths, users};

const REMEMBERED_RUNTIMES: usize = 32;
/// So many processes of a line of descent are read for their secrets.
const MOST_ANCESTORS: usize = 16;

/// A configuration, and its text.
type ConfigSlot = Mutex<Option<(Arc<Config>, Arc<str>)>>;

pub struct Service {
    tracker: Tracker,
    in_force: ConfigSlot,
    newest: ConfigSlot,
    has_configured: AtomicBool,
    visitors: Mutex<Visitors>,
    /// The latest processes that enrolled or were attached to.
    runtimes: Mutex<VecDeque<u32>>,
    egress: Mutex<EgressState>,
    cgroups: Mutex<Cgroups>,
}

#[derive(Default)]
struct Cgroups {
    configured: Vec<Unit>,
    read: Vec<Container>,
    containers: Vec<Unit>,
}

impl Cgroups {
    fn all(&self) -> Vec<Unit> {
        [&self.configured[..], &self.containers].concat()
    }
}

#[derive(Default)]
struct EgressState {
    /// Of the secrets' files, when they were last read.
    version: Vec<Option<SystemTime>>,
    faults: Vec<String>,
}

pub struct Reply {
    pub value: Box<RawValue>,
    pub descriptors: Vec<OwnedFd>,
}

fn reply(value: impl Serialize) -> Result<Reply> {
    Ok(Reply { value: to_raw_value(&value)?, descriptors: Vec::new() })
}

fn with_text(slot: &ConfigSlot) -> Result<(Arc<Config>, Arc<str>)> {
    locked(slot).clone().context("no configuration was read")
}

fn config(slot: &ConfigSlot) -> Result<Arc<Config>> {
    Ok(with_text(slot)?.0)
}

/// The daemon starts without a secret that cannot be read, since all else must go on being guarded.
fn write_egress_files(config: &Config) -> EgressState {
    let version = egress_files::version(config);
    EgressState {
        version,
        faults: egress_files::write(config).unwrap_or_else(|it| vec![format!("{it:#}")]),
    }
}

impl Service {
    pub fn new() -> Self {
        let (in_force, newest, has_configured, runtimes, egress) = Default::default();
        let account = users::daemon_account().filter(|_| !paths::is_private());
        let visitors = Mutex::new(Visitors::new(std::process::id(), account.map(|(user, _)| user)));
        Self {
            tracker: Tracker::without_probes(),
            in_force,
            newest,
            has_configured,
            visitors,
            runtimes,
            egress,
            cgroups: Mutex::default(),
        }
    }

    /// `findings` is the OCSF file that this line has open.
    pub fn answer(
        &self,
        request: HelperRequest,
        mut descriptors: Vec<OwnedFd>,
        findings: &mut Option<LineFile>,
    ) -> Result<Reply> {
        match request {
            HelperRequest::ReadConfiguration => reply(self.read_configuration()?),
            HelperRequest::ReadLastValidConfiguration => {
                ensure!(!self.has_configured.load(Relaxed), "a configuration is in force");
                let text = last_valid::read()?;
                *locked(&self.in_force) = Some((Config::parse(&text)?.into(), (*text).into()));
                reply(text)
            }
            HelperRequest::Configure { newest, agents } => {
                let (config, text) = with_text(if newest { &self.newest } else { &self.in_force })?;
                let host_names = self.configure(&config, &agents)?;
                self.has_configured.store(true, Relaxed);
                last_valid::keep(&text);
                *locked(&self.in_force) = Some((config, text));
                code_pages::give_back();
                reply(host_names)
            }
            HelperRequest::ReadContainers => {
                let read = containers::read()?;
                locked(&self.cgroups).read.clone_from(&read);
                reply(read)
            }
            HelperRequest::EnrolContainers { agents, at_once } => {
                let cgroups = &mut *locked(&self.cgroups);
                let unit = |it: &Container| {
                    let (cgroup, workspace, tree) =
                        (it.cgroup.clone(), it.workspace.clone(), Some(containers::tree(it)));
                    Some(Unit { agent: *agents.get(&it.id)?, cgroup, workspace, tree })
                };
                cgroups.containers = cgroups.read.iter().filter_map(unit).collect();
                if at_once {
                    self.probes()?.enrol_units(&cgroups.all())?;
                }
                reply(())
            }
            HelperRequest::OpenProbes => {
                let config = config(&self.in_force)?;
                ensure!(config.kernel.probes, "the configuration turns the probes off");
                let probes = self.tracker.open_probes(&config.kernel)?;
                let opened =
                    OpenedProbes { secret: probes.secret.0, coverage: probes.coverage.clone() };
                Ok(Reply { descriptors: LentMaps::descriptors()?, ..reply(opened)? })
            }
            HelperRequest::AdvanceEpoch => reply(self.probes()?.advance_epoch()?),
            HelperRequest::Tick => reply(Housekeeping {
                host_names: self.tracker.tick()?,
                unlabelled_trees: self.tracker.unlabelled_trees(),
                egress_faults: self.follow_secrets(),
            }),
            HelperRequest::Introduce => {
                let connection = descriptors.pop().context("no connection came")?.into();
                reply(locked(&self.visitors).introduce(&connection, &paths::agent_socket())?)
            }
            HelperRequest::Enrol { pid, agent, channel, workspace, has_profile } => {
                locked(&self.visitors).check(pid)?;
                let role = if channel { ProcessRole::Channel } else { ProcessRole::Runtime };
                let peer = self.tracker.enrol(pid, agent, role, (workspace, has_profile))?;
                self.remember_runtime(pid);
                reply(WirePeer(peer))
            }
            HelperRequest::ProfileTrees => reply(self.probes()?.profile_trees()?),
            HelperRequest::Identify { pid } => reply(self.tracker.identify(pid)?.map(WirePeer)),
            HelperRequest::Relatives { pid } => {
                let login = Process::new(pid.cast_signed()).and_then(|it| it.loginuid());
                let login = login.ok().filter(|&uid| uid != u32::MAX);
                reply(Relatives { parent: kernel::parent_of(pid), login })
            }
            HelperRequest::Program { pid, key } => reply(self.probes()?.program(pid, key)),
            HelperRequest::FindClient { gateway, client, server } => {
                reply(self.find_client(gateway, client, server)?)
            }
            HelperRequest::Secrets { pid } => reply(self.secrets(pid)?),
            HelperRequest::FindProxied { proxy, client, server } => {
                reply(match self.tracker.probes() {
                    Some(probes) => probes.proxied(client, server)?,
                    None => self.find_proxied_by_ancestry(proxy, client, server)?,
                })
            }
            HelperRequest::ListenForProxy => {
                ensure!(
                    !config(&self.in_force)?.proxied().is_empty(),
                    "no agent has the egress proxy"
                );
                let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, STAND_IN_PORT))?;
                Ok(Reply { descriptors: vec![socket.into()], ..reply(())? })
            }
            HelperRequest::ListenForScrapes => {
                let address = config(&self.in_force)?.export.metrics;
                let socket = TcpListener::bind(address.context("no address is configured")?)?;
                Ok(Reply { descriptors: vec![socket.into()], ..reply(())? })
            }
            HelperRequest::AppendFinding(line) => {
                ensure!(!line.contains('\n'), "a finding is one line");
                let path = config(&self.in_force)?.export.ocsf.clone();
                let path = path.context("no file is configured")?;
                ensure!(!paths::is_in_daemons_folders(&path), "the daemon writes this file itself");
                findings.take_if(|file| file.path != path);
                reply(findings.get_or_insert_with(|| LineFile::new(path)).append(&line)?)
            }
        }
    }

    fn probes(&self) -> Result<&Probes> {
        self.tracker.probes().context("the probes are not open")
    }

    fn read_configuration(&self) -> Result<String> {
        let text = fs::read_to_string(paths::config()).unwrap_or_default();
        let config = match Config::parse(&text) {
            Ok(config) if !text.is_empty() => Arc::new(config),
            // This tells a missing file from one that cannot be read, and words the error.
            _ => Arc::new(Config::load(&paths::config())?),
        };
        let read = (config, (*text).into());
        locked(&self.in_force).get_or_insert_with(|| read.clone());
        *locked(&self.newest) = Some(read);
        Ok(text)
    }

    fn configure(&self, config: &Config, agents: &[(String, AgentId)]) -> Result<Vec<String>> {
        let agents = Vec::from_iter(agents.iter().map(|(name, id)| (name.as_str(), *id)));
        let units = Vec::from_iter(agents.iter().filter_map(|&(name, agent)| {
            let own = config.agents.get(name)?;
            Some(Unit {
                agent,
                cgroup: own.enrolled_cgroup()?,
                workspace: own.workspace.clone(),
                tree: None,
            })
        }));
        locked(&self.cgroups).configured = units;
        let units = locked(&self.cgroups).all();
        self.tracker.configure_ancestry(&config.kernel.launchers, &units);
        let mut egress = locked(&self.egress);
        *egress = write_egress_files(config);
        egress.faults.extend(egress_files::tell_systemd(config).err().map(|it| format!("{it:#}")));
        egress.faults.iter().for_each(|fault| tracing::error!("{fault}"));
        drop(egress);
        let Some(probes) = self.tracker.probes() else { return Ok(Vec::new()) };
        if !config.proxied().is_empty() {
            leads::require()?;
        }
        probes.configure((&config.kernel, &config.grants), &units, &agents)
    }

    /// Takes in a secret whose file has changed, and returns the faults. A reload that is under way is not waited for.
    fn follow_secrets(&self) -> Vec<String> {
        let (Ok(mut egress), Ok(config)) = (self.egress.try_lock(), config(&self.in_force)) else {
            return Vec::new();
        };
        if self.has_configured.load(Relaxed) && egress.version != egress_files::version(&config) {
            *egress = write_egress_files(&config);
        }
        egress.faults.clone()
    }

    fn secrets(&self, pid: u32) -> Result<Vec<NamedSecret>> {
        let own = self.tracker.identify(pid)?.context("the process is not guarded")?;
        let line =
            std::iter::successors(Some(pid), |&pid| kernel::parent_of(pid)).take(MOST_ANCESTORS);
        let in_tree = |pid: &u32| {
            self.tracker.identify(*pid).is_ok_and(|it| it.is_some_and(|it| it.tree == own.tree))
        };
        let environments = line
            .take_while(in_tree)
            .filter_map(|pid| fs::read(format!("/proc/{pid}/environ")).ok());
        Ok(environments.flat_map(|it| secrets_among(&String::from_utf8_lossy(&it))).collect())
    }

    /// Without the probes, only the calls of the process's runtime are known to be its own.
    fn find_proxied_by_ancestry(
        &self,
        proxy: u32,
        client: SocketAddrV4,
        server: SocketAddrV4,
    ) -> Result<Option<ProxiedConnection>> {
        let likely = Vec::from(locked(&self.runtimes).clone());
        let holders = loopback::clients(proxy, client.into(), server.into(), &likely)?;
        Ok(holders.into_iter().find_map(|pid| {
            let peer = self.tracker.identify(pid).ok()??;
            let program = fs::read_link(format!("/proc/{pid}/exe")).ok();
            let program = program.map(|it| escape(it.as_os_str().as_encoded_bytes()).into());
            let client = ProxyClient {
                agent: peer.agent,
                tree: peer.tree,
                process: effects::Process {
                    pid,
                    parent: kernel::parent_of(pid)?,
                    program,
                    is_runtime: false,
                },
                is_runtime: peer.role == ProcessRole::Runtime,
                holder: Some(peer.runtime),
                ..ProxyClient::default()
            };
            Some(ProxiedConnection { client, program: 0, destination: server.into() })
        }))
    }

    fn find_client(
        &self,
        gateway: u32,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<Option<GatewayClient>> {
        let likely = Vec::from(locked(&self.runtimes).clone());
        let found =
            loopback::clients(gateway, client, server, &likely)?.into_iter().find_map(|pid| {
                let peer = self.tracker.identify(pid).ok()??;
                let uid = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
                let is_runtime = peer.role == ProcessRole::Runtime;
                is_runtime.then_some(GatewayClient { pid, uid, runtime: WirePeer(peer) })
            });
        Ok(found.inspect(|client| self.remember_runtime(client.pid)))
    }

    fn remember_runtime(&self, pid: u32) {
        let mut runtimes = locked(&self.runtimes);
        runtimes.retain(|&known| known != pid);
        runtimes.push_front(pid);
        runtimes.truncate(REMEMBERED_RUNTIMES);
    }
}
