//! Feeds the engine its inputs, and carries out its actions. It decides nothing.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use guard_engine::effects::Effect;
use guard_engine::guard::{Action, AgentInput, Answer, Guard, Input, KernelEvent, OpenCalls};
use guard_engine::ids::{AgentId, ConnectionId, HolderId, RequestId, StoryId, TreeId};
use guard_engine::reflection::PublicKey;
use guard_engine::status::Gap;
use guard_engine::stored::{LearningWindow, Load, Loaded, Write};
use guard_engine::unjudged::UnjudgedLog;
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::clock::Clock;
use super::egress_watch::EgressWatch;
use super::export::Exporters;
use super::policies::{PolicyOutcome, PolicyQueue};
use super::tracker::RemoteTracker;
use crate::config::Config;
use crate::report::inert;
use crate::store::{Loader, Store, Writer};
use crate::{paths, users};

/// How long an input waits for the store. A channel gives up after five seconds.
const LOAD_PATIENCE: Duration = Duration::from_secs(4);

/// The journal gets so many lines of what a learning window taught.
const MOST_LOGGED_LINES: usize = 200;

pub type Shared = Rc<RefCell<Daemon>>;

pub struct Daemon {
    pub guard: Guard,
    pub config: Arc<Config>,
    /// Why the configuration file is not the one in force.
    pub config_error: Option<String>,
    pub config_warnings: Vec<String>,
    /// What the start found lost or damaged.
    pub state_warnings: Vec<String>,
    /// Of channels that belong to no agent.
    pub unenrolled: UnjudgedLog,
    pub egress: EgressWatch,
    /// By agent, why its ConfigMap is not in force.
    pub refused_baselines: BTreeMap<String, String>,
    /// An operator's request has used memory and code that agents have no need of.
    pub has_served_operator: bool,
    /// The processes whose environment has been read since the last reload.
    pub environments: HashSet<(TreeId, HolderId)>,
    /// The state folder was empty at this start. At a boot, enforce begins only after that.
    pub started_empty: bool,
    pub clock: Clock,
    /// Which of its privileges the daemon could not drop.
    pub unconfined: Option<String>,
    pub tracker: RemoteTracker,
    pub policies: Rc<PolicyQueue>,
    pub writer: Writer,
    pub loader: Loader,
    pub exporters: Exporters,
    pub key: PublicKey,
    pub enforce_flag: PathBuf,
    pub started: Timestamp,
    pub gaps: Vec<Gap>,
    /// The newest story that was handed to the store.
    pub newest_story: watch::Sender<StoryId>,
    /// Where actions that ran on another thread leave their outcome.
    pub outcomes: mpsc::UnboundedSender<Input>,
    pub requests: OpenRequests,
}

#[derive(Default)]
pub struct OpenRequests {
    last: RequestId,
    senders: HashMap<RequestId, oneshot::Sender<Result<Answer>>>,
    held: HashMap<RequestId, HeldAnswer>,
    /// The connections whose next answer waits for the writer.
    pub awaiting_writes: HashMap<ConnectionId, oneshot::Receiver<()>>,
}

/// A change is acknowledged only once the kernel has its policies.
#[derive(Default)]
struct HeldAnswer {
    policies: usize,
    answer: Option<Result<Answer>>,
}

impl OpenRequests {
    fn answer(&mut self, request: RequestId, answer: Result<Answer>) {
        if let Some(held) = self.held.get_mut(&request) {
            held.answer.get_or_insert(answer);
        } else if let Some(sender) = self.senders.remove(&request) {
            let _ = sender.send(answer);
        }
    }

    /// One of the request's policies is in the kernel.
    fn release(&mut self, request: RequestId) {
        let Some(mut held) = self.held.remove(&request) else { return };
        held.policies -= 1;
        if held.policies > 0 {
            self.held.insert(request, held);
        } else if let Some(answer) = held.answer {
            self.answer(request, answer);
        }
    }
}

/// Gives the engine an input that has an answer, and waits for that.
pub async fn ask(shared: &Shared, input: impl FnOnce(RequestId) -> Input) -> Result<Answer> {
    let (sender, answer) = oneshot::channel();
    {
        let daemon = &mut *shared.borrow_mut();
        daemon.requests.last.0 += 1;
        let request = daemon.requests.last;
        daemon.requests.senders.insert(request, sender);
        daemon.feed(Input::Enforcing(daemon.is_enforcing()));
        daemon.feed(input(request));
    }
    answer.await?
}

/// Returns once the engine has taken in all that the kernel has recorded, or the store has kept it waiting too long.
pub async fn catch_up(shared: &Shared) {
    shared.borrow_mut().drain(None);
    let idle = async {
        while shared.borrow().guard.is_waiting() {
            sleep(Duration::from_millis(1)).await;
        }
        let policies = Rc::clone(&shared.borrow().policies);
        policies.settled(None).await;
    };
    let _ = timeout(LOAD_PATIENCE, idle).await;
}

impl Daemon {
    /// A flag that cannot be looked up counts as set.
    pub fn is_enforcing(&self) -> bool {
        self.enforce_flag.try_exists().unwrap_or(true)
    }

    pub fn feed(&mut self, input: Input) {
        let (now, moved) = self.clock.read();
        let inputs = moved.into_iter().chain([input]);
        let mut actions = VecDeque::from_iter(inputs.flat_map(|it| self.guard.handle(it, now)));
        while let Some(action) = actions.pop_front() {
            let Err(refusal) = self.execute(action) else { continue };
            for action in self.guard.handle(*refusal, now) {
                match action {
                    Action::Answer(..) => actions.push_front(action),
                    _ => actions.push_back(action),
                }
            }
        }
    }

    /// Tells the engine what the store has lost and the kernel has recorded, and how many events the kernel has lost:
    /// of one agent, or else of all.
    pub fn drain(&mut self, only: Option<AgentId>) {
        self.drain_events();
        let Ok(maps) = &self.tracker.maps else { return };
        let agents = only
            .map_or_else(|| self.guard.agent_names().map(|(_, id)| id).collect(), |id| vec![id]);
        let losses = agents.into_iter().map(|agent| (agent, maps.lost(agent)));
        for (agent, lost) in Vec::from_iter(losses.filter(|&(_, lost)| lost > 0)) {
            self.feed(Input::Agent(agent, AgentInput::EventsLost(lost)));
        }
    }

    pub fn drain_events(&mut self) {
        self.writer.take_losses().into_iter().for_each(|loss| self.feed(loss));
        let mut by_agent = BTreeMap::<_, Vec<_>>::new();
        for event in self.tracker.maps.as_mut().map(|maps| maps.drain()).unwrap_or_default() {
            if let KernelEvent::Effect(source, Effect { ruling, process, .. }) = &event
                && ruling.denies()
                && !self.guard.knows_user(source.tree)
                && let Some(uid) =
                    users::of_process(process.pid).or_else(|| users::of_process(process.parent))
            {
                self.feed(Input::RunsAs(source.tree, uid));
            }
            by_agent.entry(event.source().agent).or_default().push(event);
        }
        for (agent, events) in by_agent {
            let since_boot =
                Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
            let boot = Timestamp::now().as_microsecond() - since_boot.as_micros() as i64;
            self.feed(Input::Agent(agent, AgentInput::Events { events, boot }));
        }
    }

    pub fn take_policy_outcome(&mut self, outcome: PolicyOutcome) {
        let PolicyOutcome { agent, request, written, names, superseded } = outcome;
        if let Ok(maps) = &mut self.tracker.maps {
            maps.decoder.meet_rules(names);
        }
        match (written, request) {
            (Ok(()), Some(request)) => self.requests.release(request),
            (Ok(()), None) => {}
            (Err(_), None) if superseded => {}
            (Err(error), request) => {
                self.requests.held.retain(|id, _| Some(*id) != request);
                self.feed(Input::PolicyFailed { agent, request, error });
            }
        }
    }

    /// The error tells the engine what the kernel has refused.
    fn execute(&mut self, action: Action) -> Result<(), Box<Input>> {
        match (action, &mut self.tracker.maps) {
            (Action::Answer(request, answer), _) => self.requests.answer(request, answer),
            (Action::AwaitWrites(connection), _) => {
                _ = self.requests.awaiting_writes.insert(connection, self.writer.session_settled())
            }
            (Action::OpenInKernel(open), Ok(maps)) => {
                let OpenCalls { agent, opening, .. } = open;
                maps.calls.open_calls(&open).map_err(|error| Input::OpenFailed {
                    agent,
                    opening,
                    error,
                })?;
            }
            (Action::CloseInKernel(holder), Ok(maps)) => maps.calls.close_calls(holder),
            (Action::ReduceGrants(agent, context, grants), Ok(maps)) => {
                if let Err(error) = maps.calls.set_grants(agent, context, &grants) {
                    tracing::error!("cannot withdraw a call's grants: {error:#}");
                }
            }
            (Action::LoadPolicy(policy), Ok(maps)) => {
                if let Some(request) = policy.request {
                    self.requests.held.entry(request).or_default().policies += 1;
                }
                self.policies.push(&maps.policies, policy);
            }
            (Action::AddTreeRules { tree, rules, request }, Ok(maps)) => {
                match (maps.policies.add_tree_rules(tree, &rules), request) {
                    (Ok(()), _) => {}
                    (Err(error), Some(request)) => self.requests.answer(request, Err(error)),
                    (Err(error), None) => tracing::error!("cannot open a new checkout: {error:#}"),
                }
            }
            (
                Action::OpenInKernel(_) | Action::CloseInKernel(_) | Action::AddTreeRules { .. },
                Err(_),
            )
            | (Action::ReduceGrants(..) | Action::LoadPolicy(_), Err(_)) => {}
            (Action::Store(write), _) => {
                if let Write::Story(story, _) = &write {
                    self.newest_story
                        .send_modify(|newest| *newest = story.headline.id.max(*newest));
                }
                self.writer.write(write);
            }
            (Action::Commit(writes), _) => {
                let (committed, outcomes) = (self.writer.commit(writes), self.outcomes.clone());
                spawn_local(async move { outcomes.send(Input::Committed(committed.await)) });
            }
            (Action::Load(agent, load), _) => self.load(agent, load),
            (Action::Work(task), _) => super::work::start(task, self.outcomes.clone()),
            (Action::Export(story), _) => self.exporters.announce(&story),
            (Action::ExportSpans(spans), _) => self.exporters.trace(spans),
            (Action::LogChange(change), _) => tracing::info!("{}", inert::line(&change)),
            (Action::LogWindow(window), _) => {
                _ = tokio::task::spawn_blocking(move || log_window(*window))
            }
            (Action::LogError(error), _) => tracing::error!("{error}"),
        }
        Ok(())
    }

    fn load(&self, agent: AgentId, load: Load) {
        let (loader, outcomes, failed) =
            (self.loader.clone(), self.outcomes.clone(), load.failed());
        let unstored = self.writer.unstored_state(&load);
        let loading = async move {
            let Some((state, settled)) = unstored else { return loader.load(load).await };
            // The session's last write may only be queued. If it is stuck or lost, its state says that texts are missing.
            let _ = timeout(LOAD_PATIENCE / 4, settled).await;
            let mut loaded = loader.load(load).await?;
            if let Loaded::Session(_, stored, _) = &mut loaded {
                *stored = Some(state);
            }
            Ok(loaded)
        };
        spawn_local(async move {
            let loaded = timeout(LOAD_PATIENCE, loading).await.map_err(Into::into).flatten();
            let loaded =
                loaded.inspect_err(|error| tracing::error!("cannot read the database: {error:#}"));
            outcomes.send(Input::Loaded(agent, loaded.unwrap_or(failed)))
        });
    }
}

fn log_window(window: LearningWindow) {
    let name = window.name.clone();
    match Store::reader(&paths::database()).and_then(|it| it.undo_point(window.agent, window.start))
    {
        Ok(start) => window
            .report(start)
            .to_string()
            .lines()
            .take(MOST_LOGGED_LINES)
            .for_each(|it| tracing::info!("{}", inert::line(it))),
        Err(error) => {
            tracing::warn!("cannot tell what the learning window of {name} taught: {error:#}")
        }
    }
}
