//! All that is known of one agent, and its phase.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};
use jiff::Timestamp;
use lru::LruCache;

use super::action::{Action, AgentPolicy};
use super::calls::CallTable;
use super::contexts::Contexts;
use super::host::HostState;
use super::input::AgentInput;
use super::open_spans::OpenSpans;
use super::session::Session;
use super::story_draft::StoryDraft;
use crate::definitions::ChangedDefinitions;
use crate::effect_log::EffectLog;
use crate::egress::web_ports;
use crate::history::{Batch, Record};
use crate::ids::{CallNumber, ConnectionId, RequestId, SessionId, TreeId};
use crate::judgement::Policy;
use crate::layers::Layers;
use crate::profile::Neighbours;
use crate::protocol::Channel;
use crate::readiness::{self, Period};
use crate::secrets::KnownSecrets;
use crate::settings::AgentConfig;
use crate::status::{ChannelUse, ExemptionKind, Hour};
use crate::stored::{AgentRecord, LearningWindow};
use crate::unjudged::UnjudgedLog;

const KEPT_HOURS: usize = 14 * 24;
const KEPT_PERIODS: usize = 48;
const PERIOD_CALLS: u64 = readiness::WINDOW / 6;

pub struct Agent {
    pub record: AgentRecord,
    pub layers: Layers,
    pub policy: Policy,
    pub attendance: Attendance,
    /// Why the kernel does not have the current policy, and the last such cause that was logged.
    pub policy_error: Option<String>,
    pub logged_policy_error: Option<String>,
    pub sessions: LruCache<SessionId, Session, DefaultHashBuilder>,
    pub trees: HashMap<TreeId, Tree>,
    pub calls: CallTable,
    pub contexts: Contexts,
    /// The first waits for the store, and the rest wait for the first.
    pub waiting: VecDeque<AgentInput>,
    /// A task has one of its sessions, and all its inputs wait for that.
    pub is_working: bool,
    pub held: HeldBytes,
    /// The calls whose result may have been in a line that was refused.
    pub refused: HashMap<CallNumber, SessionId>,
    /// The connections whose latest line was refused while they had no call open.
    pub unread_lines: HashSet<ConnectionId>,
    pub lost_events: u64,
    pub unjudged: UnjudgedLog,
    pub last_uncalled_effect: Option<Timestamp>,
    /// Until then, a session that is loaded may lack something that the store has lost.
    pub in_doubt_until: Option<Timestamp>,
    pub unsaved: Unsaved,
    /// Whether the secrets of its environment are noted.
    pub notes_secrets: bool,
    pub secrets: KnownSecrets,
    /// Empty unless it is behind the egress proxy.
    pub web_ports: BTreeMap<u16, bool>,
    pub recorded_outbound: HashSet<u64>,
    pub spans: OpenSpans,
    /// The hashes of the paths that it has written while learning.
    pub made_files: HashSet<u64>,
}

/// What a user beside the agent can do about a denial.
#[derive(Clone, Copy, Default)]
pub struct Attendance {
    pub asks: bool,
    pub owner_approves: bool,
}

impl Attendance {
    pub fn is_attended(self) -> bool {
        self.asks || self.owner_approves
    }
}

/// One enrolment, and what its runtime does outside any call.
#[derive(Default)]
pub struct Tree {
    /// The session that it used last.
    pub session: SessionId,
    /// Those that its servers offered last, without naming a session.
    pub changed_definitions: ChangedDefinitions,
    pub neighbours: Neighbours,
    pub log: EffectLog,
    pub draft: StoryDraft,
    pub last_used: Timestamp,
}

/// What has yet to be handed to the store.
#[derive(Default)]
pub struct Unsaved {
    pub record: bool,
    pub baseline: bool,
    pub record_due: Timestamp,
    pub baseline_due: Timestamp,
    /// An operator's change is on its way to the disk, and a write of the former state would undo it.
    pub held_back: bool,
    /// Those that were used since the last tick.
    pub sessions: HashSet<SessionId>,
    pub batches: HashMap<SessionId, Batch>,
    /// About how many bytes of history, the effects in the logs included.
    pub history: usize,
}

impl Unsaved {
    pub fn add_record(&mut self, session: &SessionId, record: Record, bytes: usize) {
        self.batches.entry(session.clone()).or_default().records.push(record);
        self.history += bytes;
    }
}

/// What an agent held when it was last measured.
#[derive(Clone, Copy, Default)]
pub struct HeldBytes {
    pub droppable: usize,
    pub open: usize,
    /// It has had an input since.
    pub is_stale: bool,
}

impl Agent {
    pub fn new(record: AgentRecord, layers: Layers) -> Self {
        Self {
            record,
            layers,
            policy: Policy::default(),
            attendance: Attendance::default(),
            policy_error: None,
            logged_policy_error: None,
            sessions: LruCache::unbounded_with_hasher(Default::default()),
            trees: HashMap::new(),
            calls: CallTable::default(),
            contexts: Contexts::default(),
            waiting: VecDeque::new(),
            is_working: false,
            held: HeldBytes::default(),
            refused: HashMap::new(),
            unread_lines: HashSet::new(),
            lost_events: 0,
            unjudged: UnjudgedLog::default(),
            last_uncalled_effect: None,
            in_doubt_until: None,
            unsaved: Unsaved::default(),
            notes_secrets: false,
            secrets: KnownSecrets::default(),
            web_ports: BTreeMap::new(),
            recorded_outbound: HashSet::new(),
            spans: OpenSpans::default(),
            made_files: HashSet::new(),
        }
    }

    /// What is left of the time for which the agent was put into audit or learning.
    fn exempt_for(&self, kind: ExemptionKind, now: Timestamp) -> Duration {
        let exemption = self.record.exemption.as_ref().filter(|it| it.kind == kind);
        exemption.and_then(|it| it.until.duration_since(now).try_into().ok()).unwrap_or_default()
    }

    /// A profile needs no seal.
    fn is_sealed(&self) -> bool {
        self.record.sealed_at.is_some() || self.layers.profile.is_some()
    }

    pub fn is_learning(&self, now: Timestamp) -> bool {
        !self.is_sealed() || !self.exempt_for(ExemptionKind::Learning, now).is_zero()
    }

    pub fn is_enforced(&self, host: &HostState) -> bool {
        host.enforcing && self.exempt_for(ExemptionKind::Audit, host.now).is_zero()
    }

    /// Brings judgement and the kernel in line with the configuration, the baseline and the approvals.
    pub fn apply_policy(&mut self, host: &mut HostState, request: Option<RequestId>) {
        let config = host.settings.agent(&self.record.name);
        // A name that the configuration shares or enrols takes no profile from whoever ran it first.
        let is_users =
            self.record.name.contains('@') || config.is_none_or(AgentConfig::is_first_users);
        let profile = config.and_then(|it| it.profile).or(self.record.profile.filter(|_| is_users));
        self.attendance = Attendance {
            asks: config.and_then(|it| it.ask).unwrap_or(profile.is_some()),
            owner_approves: config.map_or(profile.is_some(), |it| it.owner_approves),
        };
        self.policy = config.map(|config| config.policy).unwrap_or_default();
        self.layers.combine(profile, config.and_then(|config| config.trust_prompts), host.now);
        self.logged_policy_error = self.policy_error.take();
        let proxied_as = host.settings.proxied_as(&self.record.name).map(str::to_owned);
        self.notes_secrets = config
            .and_then(|it| it.known_secrets)
            .unwrap_or(profile.is_some() || proxied_as.is_some());
        if !self.notes_secrets {
            self.secrets = KnownSecrets::default();
        }
        self.follow_web_ports(host);
        if !self.is_learning(host.now) {
            self.made_files = HashSet::new();
        }
        host.actions.push(Action::LoadPolicy(AgentPolicy {
            agent: self.record.id,
            sealed: self.is_sealed(),
            baseline: Arc::clone(self.layers.in_force()),
            audit_for: self.exempt_for(ExemptionKind::Audit, host.now),
            learn_for: self.exempt_for(ExemptionKind::Learning, host.now),
            proxied: proxied_as.map(|name| (name, self.web_ports.clone())),
            request,
        }));
    }

    /// Brings the ports that the kernel leads to the proxy in line with the baseline.
    fn follow_web_ports(&mut self, host: &HostState) {
        let (name, settings) = (&self.record.name, &host.settings);
        let ports = || {
            let mut ports = web_ports(self.layers.in_force(), settings.secret_hosts_of(name));
            ports.extend(settings.upstream_proxy.as_ref().map(|it| (it.1, true)));
            ports
        };
        self.web_ports = settings.proxied_as(name).map(|_| ports()).unwrap_or_default();
        self.recorded_outbound.clear();
    }

    /// Ends the approvals and the exemption whose time is up.
    pub fn expire(&mut self, host: &mut HostState) {
        let ended = self.record.exemption.take_if(|it| it.until <= host.now);
        let window = ended
            .as_ref()
            .filter(|it| it.kind == ExemptionKind::Learning)
            .and_then(|_| self.window());
        host.actions.extend(window.map(|it| Action::LogWindow(Box::new(it))));
        let ended = ended.is_some();
        self.unsaved.record |= ended;
        if ended || self.layers.expiry.is_some_and(|expiry| expiry <= host.now) {
            self.apply_policy(host, None);
        }
    }

    /// Its latest learning window.
    pub fn window(&self) -> Option<LearningWindow> {
        let AgentRecord { id, name, window, .. } = &self.record;
        Some(LearningWindow {
            agent: *id,
            name: name.clone(),
            start: (*window)?,
            learned: self.layers.learned().clone(),
        })
    }

    pub fn tree(&mut self, host: &HostState, id: TreeId) -> &mut Tree {
        let tree = self.trees.entry(id).or_insert_with(|| Tree {
            session: format!("run-{}-{:x}", host.boot(), id.0).as_str().into(),
            ..Tree::default()
        });
        tree.last_used = host.now;
        tree
    }

    /// The session that a message names or, if it names none, the one that its tree used last.
    pub fn enter_session(
        &mut self,
        host: &HostState,
        tree: TreeId,
        name: Option<&str>,
    ) -> SessionId {
        let tree = self.tree(host, tree);
        if let Some(name) = name.filter(|&name| name != &*tree.session) {
            tree.session = name.into();
        }
        tree.session.clone()
    }

    /// The turn that a session has reached. One that is not in memory counts from the start.
    pub fn turn(&self, session: &SessionId) -> u32 {
        self.sessions.peek(session).map_or(1, |session| session.memory.turn())
    }
}

impl AgentRecord {
    pub(super) fn heard(&mut self, channel: Channel, now: Timestamp) {
        match self.channels.iter_mut().find(|used| used.channel == channel) {
            Some(used) => used.last_seen = now,
            None => self.channels.push(ChannelUse { channel, last_seen: now }),
        }
    }

    /// Counts a new call towards the deviation rate.
    pub(super) fn count_call(&mut self, now: Timestamp) {
        let second = now.as_second();
        let start = Timestamp::from_second(second - second % 3600).unwrap_or(now);
        match self.history.last_mut().filter(|hour| hour.start == start) {
            Some(hour) => hour.calls += 1,
            None => self.history.push(Hour { start, calls: 1, deviating: 0 }),
        }
        match self.periods.last_mut().filter(|period| period.calls < PERIOD_CALLS) {
            Some(period) => period.calls += 1,
            None => self.periods.push(Period { start: second, calls: 1, deviating: 0 }),
        }
        self.history.drain(..self.history.len().saturating_sub(KEPT_HOURS));
        self.periods.drain(..self.periods.len().saturating_sub(KEPT_PERIODS));
    }

    /// Counts a call as deviating, unless `counted` says that it has been.
    pub(super) fn count_deviating(&mut self, counted: &mut bool) {
        if std::mem::replace(counted, true) {
            return;
        }
        if let Some(hour) = self.history.last_mut() {
            hour.deviating = hour.calls.min(hour.deviating + 1);
        }
        if let Some(period) = self.periods.last_mut() {
            period.deviating = period.calls.min(period.deviating + 1);
        }
    }
}
