//! The daemon's state, and what happens to it at a start, a reload, a tick and a stop.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::baseline::Baseline;
use guard_engine::redact;
use guard_engine::reflection::Gates;
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use super::agent::Agent;
use super::effects::Clock;
use super::export::Exporters;
use super::host::Host;
use super::messages::Sibling;
use super::shelf::Shelf;
use super::state_folder::{self, Lock};
use crate::admin::Gap;
use crate::config::{AgentName, Config};
use crate::kernel::{self, AgentId, Ancestry, KernelEvent, MAX_AGENTS, Tracker, Unit};
use crate::paths;
use crate::store::{AgentRow, Store, WriteKind, Writer};

/// An agent's history is handed to the store at the next tick, or once about this much waits. A call may
/// have to share its processor with that write, so it is kept well under a millisecond.
const BATCH_BYTES: usize = 48 << 10;
const SHOWN_GAPS: u32 = 10;
/// In ticks.
const HOUSEKEEPING: u64 = 5;
const CLEANING: u64 = 30;
const RETENTION: u64 = 600;

pub struct Core {
    pub host: Host,
    pub agents: BTreeMap<AgentId, Agent>,
    pub started: Timestamp,
    pub gaps: Vec<Gap>,
    /// Why the configuration file is not the one in force.
    pub config_error: Option<String>,
    pub reloaded: Rc<Notify>,
    pub siblings: Vec<Sibling>,
    /// The latest processes that enrolled or were attached to.
    pub runtimes: VecDeque<u32>,
    lock: Lock,
    known_failures: usize,
}

impl Core {
    pub fn open(config: Config) -> Result<Self> {
        let now = Timestamp::now();
        let (lock, gap) = Lock::take(now)?;
        let store = Store::open(&paths::database())?;
        let mut agents = BTreeMap::new();
        for (row, baseline) in store.agents()? {
            agents.insert(row.id, Agent::new(row, baseline));
        }
        for (approval, remedies) in store.approvals()? {
            let agent = agents.values_mut().find(|agent| agent.row.name == approval.agent);
            agent.into_iter().for_each(|agent| {
                agent.precedent.approvals.push((approval.clone(), remedies.clone()))
            });
        }
        let gaps = gap.into_iter().chain(store.gaps(SHOWN_GAPS)?).collect();
        let holders = store.holders()?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let mut host = Host {
            guard: Gates::new(&config.reflection)?,
            key: state_folder::host_key()?,
            tracker: tracker(&config.kernel),
            reader: Store::reader(&paths::database())?,
            shelf: Shelf::new(store.last_story()?, Exporters::new()?),
            enforce_flag: paths::enforce_flag(),
            boot: boot.chars().take(8).collect(),
            // The clock covers the numbers that a crash kept from the store.
            last_serial: store.last_context()?.max(now.as_nanosecond().try_into().unwrap_or(0)),
            unstored_contexts: Vec::new(),
            writer: Writer::spawn(store)?,
            config,
        };
        if let Some(gap) = gap {
            host.writer.write(WriteKind::Routine, 64, move |store| store.add_gap(&gap));
        }
        for (holder, agent) in holders {
            host.tracker.set_calls(agent, holder, None)?;
            host.writer.write(WriteKind::Routine, 32, move |store| store.set_holder(holder, None));
        }
        // The patterns are compiled now, so that the first call does not wait for them.
        redact::secrets("");
        let mut core = Self {
            host,
            agents,
            started: now,
            gaps,
            config_error: None,
            reloaded: Rc::default(),
            siblings: Vec::new(),
            runtimes: VecDeque::new(),
            lock,
            known_failures: 0,
        };
        core.configure(now)?;
        Ok(core)
    }

    pub fn id_of(&self, name: &str) -> Option<AgentId> {
        self.agents.values().find(|agent| agent.row.name == name).map(|agent| agent.row.id)
    }

    pub fn agent(&mut self, id: AgentId) -> Result<(&mut Agent, &mut Host)> {
        let agent = self
            .agents
            .get_mut(&id)
            .context("the daemon's state does not know this agent\n  fix: start the agent again")?;
        Ok((agent, &mut self.host))
    }

    /// The agent of this name, which starts learning if it is new.
    pub fn introduce(&mut self, name: &AgentName, now: Timestamp) -> Result<AgentId> {
        if let Some(id) = self.id_of(name.as_str()) {
            return Ok(id);
        }
        let id = self.agents.last_key_value().map_or(1, |(id, _)| id + 1);
        anyhow::ensure!(
            id < MAX_AGENTS,
            "this host has {} agents, which is the most\n  fix: use one of their names",
            MAX_AGENTS - 1
        );
        let row = AgentRow { id, name: name.to_string(), ..AgentRow::default() };
        let agent = self.agents.entry(id).or_insert(Agent::new(row.clone(), Baseline::default()));
        agent.apply(&mut self.host, now);
        self.host.writer.write(WriteKind::State, 256, move |store| store.save_agent(&row));
        Ok(id)
    }

    fn configure(&mut self, now: Timestamp) -> Result<()> {
        let config = self.host.config.clone();
        self.host.shelf.exporters.write_findings_to(config.export.ocsf.as_ref())?;
        self.agents.values_mut().for_each(|agent| agent.apply(&mut self.host, now));
        let mut cgroups = Vec::new();
        for (name, settings) in &config.agents {
            let id = self.introduce(name, now)?;
            cgroups.extend(
                settings
                    .enrolled_cgroup()
                    .map(|cgroup| (id, cgroup, settings.workspace.as_deref())),
            );
        }
        for name in config.grants.iter().filter_map(|grant| grant.agent.as_ref()) {
            self.introduce(&name.parse()?, now)?;
        }
        let units = cgroups.iter().map(|(agent, cgroup, workspace)| Unit {
            agent: *agent,
            cgroup,
            workspace: *workspace,
        });
        let names: Vec<_> =
            self.agents.values().map(|agent| (agent.row.name.as_str(), agent.row.id)).collect();
        self.host.tracker.configure(
            &config.kernel,
            &config.grants,
            &units.collect::<Vec<_>>(),
            &names,
        )
    }

    /// A configuration that is refused leaves the one in force as it is.
    pub fn reload(&mut self) -> Result<()> {
        let (now, before) = (Timestamp::now(), self.host.config.clone());
        let outcome = Config::load(&paths::config()).and_then(|config| {
            anyhow::ensure!(
                config.kernel.probes == before.kernel.probes,
                "`probes` changes only at a start\n  fix: run `systemctl restart turnguard`"
            );
            let guard = Gates::new(&config.reflection)?;
            self.host.config = config;
            if let Err(error) = self.configure(now) {
                self.host.config = before;
                return self.configure(now).and(Err(error));
            }
            self.host.guard = guard;
            Ok(())
        });
        let outcome = outcome.context("the configuration was not reloaded");
        self.config_error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        match &self.config_error {
            Some(error) => tracing::error!("{error}"),
            None => tracing::info!("reloaded the configuration"),
        }
        self.retain(now);
        self.reloaded.notify_one();
        outcome
    }

    /// Takes in everything that the kernel has recorded.
    pub fn drain(&mut self) {
        let (mut started, mut effects) = (Vec::new(), Vec::new());
        self.host.tracker.drain(&mut |event| match event {
            KernelEvent::Effect(origin, effect) => effects.push((origin, effect)),
            KernelEvent::Started { origin, strings } => started.push((origin, strings)),
        });
        if effects.is_empty() && started.is_empty() {
            return;
        }
        let now = Timestamp::now();
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let clock = Clock { now, boot: now.as_microsecond() - since_boot.as_micros() as i64 };
        // A branch's first effects come before the event that tells its call.
        for (origin, strings) in started {
            if let Some(agent) = self.agents.get_mut(&origin.agent) {
                agent.started(&self.host, origin, &strings, now);
            }
        }
        let (mut grown, mut scratch) = (Vec::new(), Vec::new());
        for (origin, effect) in effects {
            if let Some(agent) = self.agents.get_mut(&origin.agent)
                && let Some(party) =
                    agent.effect(&mut self.host, origin, effect, clock, &mut scratch)
            {
                grown.push((origin.agent, party));
            }
        }
        for (id, party) in grown {
            if let Ok((agent, host)) = self.agent(id) {
                agent.save_case(host, party);
            }
        }
        self.store_large_batches(now);
    }

    pub fn store_large_batches(&mut self, now: Timestamp) {
        for agent in self.agents.values_mut().filter(|agent| agent.unsaved.history > BATCH_BYTES) {
            self.host.store_contexts(now);
            self.host.shelf.flush(&self.host.writer);
            agent.store_history(&self.host, now);
            agent.drop_idle(&self.host, now);
        }
    }

    /// Hands everything that waits to the store: counters and baselines only when they are due, or `at_once`.
    pub fn store(&mut self, now: Timestamp, at_once: bool) {
        self.host.store_contexts(now);
        self.host.shelf.flush(&self.host.writer);
        for agent in self.agents.values_mut() {
            agent.store_history(&self.host, now);
            if let Err(error) = agent.store_state(&mut self.host, now, at_once) {
                tracing::error!("cannot store the baseline of {}: {error:#}", agent.row.name);
            }
        }
    }

    pub fn tick(&mut self, count: u64) {
        self.drain();
        let now = Timestamp::now();
        for agent in self.agents.values_mut() {
            agent.expire(&mut self.host, now);
            agent.close_overdue_calls(&mut self.host, now);
        }
        self.store(now, false);
        if count.is_multiple_of(HOUSEKEEPING) {
            self.lock.touch();
            self.recover();
            if let Err(error) = self.host.tracker.tick() {
                tracing::warn!("{error:#}");
            }
        }
        if count.is_multiple_of(CLEANING) {
            for agent in self.agents.values_mut() {
                agent.drop_idle(&self.host, now);
                if agent.policy_error.is_some() {
                    agent.apply(&mut self.host, now);
                }
            }
        }
        if count.is_multiple_of(RETENTION) || self.host.writer.wants_retention() {
            self.retain(now);
        }
    }

    fn retain(&mut self, now: Timestamp) {
        self.host.writer.retain(self.host.config.retention, now);
    }

    /// After a write was lost, what memory still holds is written again.
    fn recover(&mut self) {
        let failures = self.host.writer.failures();
        if std::mem::replace(&mut self.known_failures, failures) != failures {
            for agent in self.agents.values_mut() {
                (agent.unsaved.row, agent.unsaved.baseline) = (true, true);
            }
        }
    }

    pub fn stop(&mut self) {
        self.drain();
        let now = Timestamp::now();
        for agent in self.agents.values_mut() {
            agent.cancel_calls(&mut self.host, now, |_, _| true);
        }
        self.recover();
        self.store(now, true);
        if let Err(error) = self.host.writer.commit(|_| Ok(())) {
            tracing::error!("{error:#}");
        }
        self.lock.mark_stopped();
    }
}

fn tracker(settings: &kernel::KernelSettings) -> Box<dyn Tracker> {
    let cause = match settings.probes.then(|| kernel::open(settings)) {
        Some(Ok(probes)) => return probes,
        Some(Err(error)) => format!("{error:#}"),
        None => "the configuration turns the probes off".to_owned(),
    };
    tracing::warn!("effects are not judged: {cause}");
    Box::new(Ancestry::new(cause, paths::run_folder().join("trees.json")))
}
