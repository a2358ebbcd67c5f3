//! The state of one host, and the one function through which it changes.

mod access;
mod action;
mod agent;
mod agent_status;
mod agents;
mod calls;
mod changes;
mod clock;
mod closing;
mod contexts;
mod host;
mod input;
mod inspection;
mod joining;
mod leads;
mod loading;
mod masking;
mod on_call;
mod on_events;
mod on_message;
mod on_outbound;
mod on_result;
mod on_tools;
mod open_spans;
mod planning;
mod profiles;
mod questions;
mod room;
mod saving;
mod session;
mod spans;
mod stories;
mod story_draft;
mod story_index;
#[cfg(test)]
pub(crate) mod tests;
mod trials;
mod wording;
mod work;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lru::LruCache;

pub use self::access::{Caller, Peer, ProcessRole, Right};
pub use self::action::{Action, AgentPolicy, Answer, CallGrants, OpenCalls, Task};
use self::agent::Agent;
use self::agents::Agents;
pub use self::agents::MAX_AGENTS;
pub use self::calls::MAX_OPEN_TOOLS;
use self::changes::ChangeQueue;
use self::host::HostState;
pub use self::host::Use;
pub use self::input::*;
pub use self::saving::IDLE_SESSION;
use self::story_index::StoryIndex;
pub use self::story_index::{FOLDED_DEVIATIONS, FOLDING};
pub use self::work::LONGEST_AT_ONCE;
use crate::baseline::Baselines;
use crate::ids::{AgentId, SessionId, StoryId, TreeId};
use crate::layers::Layers;
use crate::protocol::Message;
use crate::settings::{AgentName, Settings};
use crate::status::AgentStatus;
use crate::stored::{LearningWindow, Loaded, Restored};
use crate::story::Approval;

/// An agent's history is handed to the store at the next tick, or once about this much waits. A call may have to share
/// its processor with that write, so it is kept well under a millisecond.
const BATCH_BYTES: usize = 48 << 10;
const KEPT_USERS: NonZeroUsize = NonZeroUsize::new(256).expect("it is not zero");
const TICKS_PER_CLEANING: u64 = 30;

pub struct Guard {
    host: HostState,
    agents: Agents,
    changes: ChangeQueue,
    /// The connected proxies that enrolled themselves, with the session of each.
    proxies: Vec<(AgentId, Proxy, SessionId)>,
    ticks: u64,
}

impl Guard {
    /// No call is open in a new guard. Its first input should be [`Input::Configure`].
    pub fn new(purpose: Use, settings: Settings, restored: Restored, now: Timestamp) -> Self {
        let Restored { agents, mut approvals, mut recent_stories, last_story, last_context } =
            restored;
        let tried =
            BTreeSet::from_iter(approvals.iter().filter(|it| it.0.is_trial).map(|it| it.0.story));
        recent_stories.retain(|it| !tried.contains(&it.1));
        let agents = agents.into_iter().map(|(record, baseline)| {
            let own = approvals.extract_if(.., |(approval, _)| approval.agent == record.name);
            let layers = Layers::new(baseline, own.collect());
            (record.id, Agent::new(record, layers))
        });
        let host = HostState {
            now,
            actions: Vec::new(),
            settings,
            enforcing: false,
            purpose,
            unstored_contexts: Vec::new(),
            growth: 0,
            open_share: None,
            pods: Default::default(),
            users: LruCache::new(KEPT_USERS),
            stories: StoryIndex::new(last_story, recent_stories),
            // The clock covers the numbers that a crash kept from the store.
            last_number: last_context.0.max(now.as_nanosecond().try_into().unwrap_or(0)),
        };
        let (changes, proxies, ticks) = Default::default();
        Self { host, agents: Agents(agents.collect()), changes, proxies, ticks }
    }

    /// Everything that happens enters here: a channel's message, a kernel event, an operator's request, a tick.
    pub fn handle(&mut self, input: Input, now: Timestamp) -> Vec<Action> {
        self.host.now = now;
        let Self { host, agents, .. } = self;
        match input {
            Input::Agent(id, input) => self.enqueue(id, input),
            Input::Loaded(id, loaded) => {
                if let Ok(agent) = agents.get(id) {
                    let is_session = matches!(loaded, Loaded::Session(..));
                    loading::take_in(agent, host, loaded);
                    // It is not checked again, since what the store lacked is still missing.
                    if !is_session && let Some(input) = agent.waiting.pop_front() {
                        apply(agent, host, input);
                    }
                    run_waiting(agent, host);
                }
            }
            Input::Worked(id, outcome) => {
                if let Ok(agent) = agents.get(id) {
                    work::finish(agent, host, outcome);
                    run_waiting(agent, host);
                }
            }
            Input::ClockMoved(by) => clock::moved(agents, host, by),
            Input::Claim { request, name, profile, caller, probes_fault } => {
                let claimed = agents.claim(host, (&name, profile), &caller, probes_fault);
                let answer = claimed.map(|it| Answer::Claimed(it.record.id, it.layers.profile));
                host.actions.push(Action::Answer(request, answer));
            }
            Input::Enrolled { request, peer, surroundings } => {
                let enrol = |agent| {
                    profiles::enrol(agent, host, (request, peer.tree), surroundings.map(|it| *it))
                };
                let answer = agents.get(peer.agent).map(enrol).map(|()| Answer::Done);
                host.actions.push(Action::Answer(request, answer));
            }
            Input::Greet { request, peer, name, proxy } => {
                let greeting = self.greet(peer, name, proxy);
                self.host.actions.push(Action::Answer(request, greeting));
            }
            Input::Change { request, change, by } => {
                self.changes.push(agents, host, (request, change, by))
            }
            Input::Committed(outcome) => self.changes.committed(agents, host, outcome),
            Input::Configure(request, settings) => {
                let outcome = self.configure(settings).map(|()| Answer::Done);
                self.host.actions.push(Action::Answer(request, outcome));
            }
            Input::Containers(request, containers) => {
                let taken = agents.take_containers(host, containers);
                host.actions.push(Action::Answer(request, Ok(Answer::Containers(taken))));
            }
            Input::RunsAs(tree, uid) => _ = host.users.put(tree, uid),
            Input::Enforcing(enforcing) => host.enforcing = enforcing,
            Input::Tick => self.tick(),
            Input::Flush => self.save(false),
            Input::Stop => {
                agents.0.values_mut().for_each(|agent| closing::cancel(agent, host, |_| true));
                agents.0.values_mut().for_each(|agent| spans::export(agent, host, true));
                self.save(true);
            }
            Input::EndSession(id, name) => {
                if let Ok(agent) = agents.get(id) {
                    closing::cancel(agent, host, |call| call.session == name);
                    agent.unsaved.sessions.remove(&name);
                    agent.sessions.pop(&name);
                    agent.calls.drop_closed(|session| *session == name);
                }
            }
            Input::OpenFailed { agent, opening: Some((request, number)), error } => {
                let error = error.context("cannot open the call in the kernel");
                host.actions.push(Action::Answer(request, Err(error)));
                if let Ok(agent) = agents.get(agent) {
                    closing::cancel(agent, host, |call| call.number == number);
                    // Its sender may try again under the same id.
                    agent.calls.forget_ids(number);
                }
            }
            Input::OpenFailed { error, .. } => {
                host.actions.push(Action::LogError(format!(
                    "cannot close a call in the kernel: {error:#}"
                )));
            }
            Input::PolicyFailed { agent, request, error } => {
                if let Ok(agent) = agents.get(agent) {
                    let cause = agent.policy_error.insert(format!("{error:#}"));
                    if agent.logged_policy_error.as_ref() != Some(cause) {
                        let name = &agent.record.name;
                        host.actions.push(Action::LogError(format!(
                            "cannot load the policy of {name}: {cause}"
                        )));
                    }
                }
                let error =
                    error.context("the change is stored, but the kernel keeps the former policy");
                host.actions.extend(request.map(|request| Action::Answer(request, Err(error))));
            }
            Input::WritesLost => {
                // What memory still holds is written again.
                for agent in agents.0.values_mut() {
                    (agent.unsaved.record, agent.unsaved.baseline) = (true, true);
                }
            }
            Input::StoriesGone(stories) => host.stories.forget(stories),
            Input::SessionsLost(name) => {
                for agent in agents.0.values_mut().filter(|agent| agent.record.name == name) {
                    agent.in_doubt_until = Some(now + IDLE_SESSION);
                }
            }
        }
        if self.host.growth > room::MEASURING_STEP {
            room::make(&mut self.agents, &mut self.host);
        }
        std::mem::take(&mut self.host.actions)
    }

    /// Whether an input waits for the store, or for a task.
    pub fn is_waiting(&self) -> bool {
        self.changes.is_busy()
            || self.agents.0.values().any(|agent| agent.is_working || !agent.waiting.is_empty())
    }

    pub fn settings(&self) -> &Settings {
        &self.host.settings
    }

    pub fn agent_names(&self) -> impl Iterator<Item = (&str, AgentId)> {
        self.agents.0.iter().map(|(id, agent)| (agent.record.name.as_str(), *id))
    }

    /// Whether the guard should be told of the secrets in this agent's environment.
    pub fn notes_secrets(&self, agent: AgentId) -> bool {
        self.agents.0.get(&agent).is_some_and(|it| it.notes_secrets)
    }

    /// Why the kernel does not have this agent's policy.
    pub fn policy_error(&self, agent: AgentId) -> Option<String> {
        self.agents.0.get(&agent)?.policy_error.clone()
    }

    pub fn is_proxied(&self, agent: AgentId) -> bool {
        self.agents.0.get(&agent).is_some_and(|it| !it.web_ports.is_empty())
    }

    /// The agents whose stories this user may read and approve, as their owner.
    pub fn approvable_by(&self, uid: u32) -> Vec<String> {
        let own = self
            .agents
            .0
            .values()
            .filter(|it| it.record.owner == Some(uid) && it.attendance.owner_approves);
        own.map(|it| it.record.name.clone()).collect()
    }

    /// The agents that other users run under a profile, of which this one is told nothing.
    pub fn hidden_from(&self, uid: u32) -> Vec<String> {
        let others =
            self.agents.0.values().filter(|it| it.record.owner.is_some_and(|owner| owner != uid));
        others.filter(|it| it.layers.profile.is_some()).map(|it| it.record.name.clone()).collect()
    }

    /// By name.
    pub fn statuses(&self, now: Timestamp) -> Vec<AgentStatus> {
        let statuses =
            self.agents.0.values().map(|it| agent_status::of(it, &self.host.settings, now));
        let mut statuses: Vec<_> = statuses.collect();
        statuses.sort_by(|one, other| one.name.cmp(&other.name));
        statuses
    }

    /// Newest first.
    pub fn approvals(&self, agent: Option<&str>) -> Vec<Approval> {
        let mut approvals = self.agents.approvals();
        approvals.retain(|approval| agent.is_none_or(|name| approval.agent == name));
        approvals
    }

    pub fn knows_user(&self, tree: TreeId) -> bool {
        self.host.users.contains(&tree)
    }

    pub fn approved_stories(&self, now: Timestamp) -> BTreeSet<StoryId> {
        let all = self.agents.0.values().flat_map(|agent| &agent.layers.approvals);
        all.filter(|it| it.0.holds(now)).map(|it| it.0.story).collect()
    }

    /// The agent's id, and the number of the undo point before its latest change.
    pub fn latest_change(&self, name: &str) -> Result<(AgentId, u64)> {
        let record = &self.agents.named(name)?.record;
        let number = record.undoable.last().with_context(|| format!("{name} has no change left to undo\n  fix: `turnguard baseline import` brings back an exported baseline"))?;
        Ok((record.id, *number))
    }

    pub fn window(&self, name: &str) -> Result<LearningWindow> {
        self.agents.named(name)?.window().with_context(|| format!("{name} has had no learning window\n  fix: `turnguard agent learn {name} --for 1h` starts one"))
    }

    /// With the approvals that were given for good.
    pub fn baselines(&self, agent: Option<&str>) -> Result<Baselines> {
        let agents = match agent {
            Some(name) => vec![self.agents.named(name)?],
            None => self.agents.0.values().collect(),
        };
        Ok(agents.into_iter().map(|it| (it.record.name.clone(), it.layers.lasting())).collect())
    }

    fn enqueue(&mut self, id: AgentId, input: AgentInput) {
        if let AgentInput::Disconnected(connection) = &input {
            self.proxies.retain(|(_, proxy, _)| proxy.connection != *connection);
        }
        let mut agent = self.agents.get(id);
        if let AgentInput::Message(speaker, message) = &input {
            agent = match on_message::check_names(message).and(agent) {
                Err(error) => {
                    self.host.actions.push(Action::Answer(speaker.request, Err(error)));
                    if matches!(message, Message::Prompt(_) | Message::Result(_)) {
                        self.enqueue(id, AgentInput::Unreadable(speaker.connection));
                    }
                    return;
                }
                known => known,
            };
        }
        let Ok(agent) = agent else { return };
        agent.waiting.push_back(input);
        if agent.waiting.len() == 1 {
            run_waiting(agent, &mut self.host);
        }
    }

    fn greet(
        &mut self,
        peer: Peer,
        name: Option<AgentName>,
        proxy: Option<Proxy>,
    ) -> Result<Answer> {
        let agent = self.agents.get(peer.agent)?;
        let own = agent.record.name.clone();
        if let Some(name) = name {
            ensure!(
                own == name.as_str() || AgentName::shared_part(&own) == name.as_str(),
                "this process belongs to the agent {own}, and cannot become {name}\n  fix: pass --agent {own}"
            );
        }
        if let Some(new) = proxy {
            // The proxies that one client starts share a session, while any of them is connected.
            self.proxies.retain(|(_, proxy, _)| proxy.connection != new.connection);
            let sibling = self.proxies.iter().find(|(agent, it, _)| {
                (*agent, it.uid, it.parent) == (peer.agent, new.uid, new.parent)
            });
            let shared = if agent.trees.contains_key(&peer.tree) { None } else { sibling };
            let session = agent.enter_session(&self.host, peer.tree, shared.map(|it| &*it.2));
            self.proxies.push((peer.agent, new, session));
        }
        Ok(Answer::Greeting { agent: own, enforcing: agent.is_enforced(&self.host) })
    }

    /// Settings that are refused change nothing.
    fn configure(&mut self, settings: Settings) -> Result<()> {
        let names = Vec::from_iter(settings.agents.keys().chain(&settings.granted));
        self.agents.introduce(&mut self.host, &names)?;
        self.host.settings = settings;
        self.agents.0.values_mut().for_each(|agent| agent.apply_policy(&mut self.host, None));
        Ok(())
    }

    fn tick(&mut self) {
        let host = &mut self.host;
        let overdue = host.now - host.settings.call_timeout;
        for agent in self.agents.0.values_mut() {
            agent.expire(host);
            closing::cancel(agent, host, |call| call.open().is_some_and(|it| it.since <= overdue));
            spans::export(agent, host, false);
        }
        self.save(false);
        if self.host.growth > 0 {
            room::make(&mut self.agents, &mut self.host);
        }
        self.ticks += 1;
        if self.ticks.is_multiple_of(TICKS_PER_CLEANING) {
            for agent in self.agents.0.values_mut() {
                saving::drop_old(agent, &mut self.host);
                if !agent.is_working {
                    agent.calls.drop_closed(|session| !agent.sessions.contains(session));
                }
                if agent.policy_error.is_some() {
                    agent.apply_policy(&mut self.host, None);
                }
            }
        }
    }

    /// Hands everything that waits to the store: counters and baselines only when they are due, or `at_once`.
    fn save(&mut self, at_once: bool) {
        let host = &mut self.host;
        host.actions.extend(host.stories.take_repeats().map(Action::Store));
        for agent in self.agents.0.values_mut() {
            saving::save_history(agent, host);
            saving::save_sessions(agent, host);
            saving::save_state(agent, host, at_once);
        }
    }
}

/// Applies an agent's inputs in their order, until one needs something from the store.
fn run_waiting(agent: &mut Agent, host: &mut HostState) {
    while !agent.is_working
        && let Some(input) = agent.waiting.pop_front()
    {
        let Some(input) = masking::mask(agent, host, input) else { return };
        if let Some(load) = loading::missing(agent, host, &input) {
            agent.waiting.push_front(input);
            return host.actions.push(Action::Load(agent.record.id, load));
        }
        apply(agent, host, input);
    }
}

fn apply(agent: &mut Agent, host: &mut HostState, input: AgentInput) {
    match input {
        AgentInput::Message(speaker, message) => {
            return apply(agent, host, AgentInput::Masked(speaker, message, BTreeSet::new()));
        }
        AgentInput::Masked(speaker, message, secrets) => {
            if let Err(error) = on_message::on_message(agent, host, speaker, (message, secrets)) {
                host.actions.push(Action::Answer(speaker.request, Err(error)));
            }
        }
        AgentInput::Secrets(found) => agent.secrets.add(found),
        AgentInput::Outbound { request, client, outbound, stage } => {
            let passage = on_outbound::on_outbound(agent, host, &client, (outbound, stage));
            host.actions.push(Action::Answer(request, Ok(Answer::Passage(passage))));
        }
        AgentInput::Events { events, boot } => on_events::on_events(agent, host, events, boot),
        AgentInput::Unreadable(connection) => on_result::on_unreadable(agent, host, connection),
        AgentInput::EventsLost(total) => on_events::on_events_lost(agent, total),
        AgentInput::TimeSpent(time) => {
            agent.record.counters.decision_micros += time.as_micros() as u64
        }
        AgentInput::Disconnected(connection) => {
            agent.unread_lines.remove(&connection);
            closing::cancel(agent, host, |call| {
                call.reports()
                    .iter()
                    .chain(call.question().map(|it| &it.report))
                    .any(|it| it.connection == connection && !it.channel.is_shared())
            })
        }
    }
    if agent.unsaved.history > BATCH_BYTES {
        host.actions.extend(host.stories.take_repeats().map(Action::Store));
        saving::save_history(agent, host);
        saving::drop_old(agent, host);
    }
}
