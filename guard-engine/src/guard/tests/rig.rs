//! Stands in for the daemon, the kernel's maps and the store.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::Verdict;
use crate::baseline::{Baseline, parse};
use crate::effects::{Effect, Operation, Place, Process, Ruling, Target};
use crate::guard::*;
use crate::history::{Batch, Record};
use crate::ids::*;
use crate::judgement::Policy;
use crate::protocol::*;
use crate::provenance::MaskedText;
use crate::reflection::SecretKey;
use crate::settings::{AgentConfig, Egress, Settings};
use crate::spans::SessionSpan;
use crate::stored::*;
use crate::tests::{CUSTOMER, DESK, GATES};

pub const AGENT: AgentId = AgentId(1);
pub const NAME: &str = "desk";
pub const TIMEOUT: u32 = 600;

#[derive(Default)]
pub struct Disk {
    pub agent: Option<AgentRecord>,
    pub baseline: Option<String>,
    pub approvals: BTreeMap<ApprovalId, Approved>,
    pub sessions: HashMap<SessionId, (SessionState, Vec<Vec<MaskedText>>)>,
    pub history: Vec<Batch>,
    pub contexts: HashMap<ContextId, StoredContext>,
    pub stories: BTreeMap<StoryId, (StoredStory, Vec<StoryKey>)>,
    pub undo_points: HashMap<u64, Box<UndoPoint>>,
}

#[derive(Default)]
pub struct KernelMaps {
    /// Each holder's context and tools.
    pub open: BTreeMap<HolderId, (ContextId, Vec<String>)>,
    pub grants: BTreeMap<ContextId, Vec<String>>,
    /// It has no room for so many of the next openings.
    pub refusals: u32,
}

pub struct Rig {
    pub guard: Guard,
    pub now: Timestamp,
    pub config: AgentConfig,
    pub enforcing: bool,
    pub key: u8,
    pub disk: Disk,
    pub kernel: KernelMaps,
    /// With `Some`, loads and commits wait here until [`Rig::release`].
    pub slow: Option<VecDeque<Action>>,
    pub answers: HashMap<RequestId, Result<Answer>>,
    pub spans: Vec<SessionSpan>,
    /// Whom the next messages come from.
    pub session: String,
    pub channel: Channel,
    pub process: u64,
    last_request: u64,
}

fn settings(config: &AgentConfig) -> Settings {
    Settings {
        agents: [(NAME.parse().unwrap(), config.clone())].into(),
        secret_hosts: Vec::from_iter(
            (config.egress == Egress::Proxy)
                .then(|| (NAME.parse().unwrap(), "api.test".to_owned().try_into().unwrap())),
        ),
        upstream_proxy: Some(("proxy.test".into(), 3128)),
        exports_spans: true,
        ..Settings::new(GATES.clone(), SignedDuration::from_secs(TIMEOUT.into()))
    }
}

impl Rig {
    pub fn learning() -> Self {
        let (now, config) =
            (Timestamp::from_second(1_800_000_000).unwrap(), AgentConfig::default());
        let mut rig = Self {
            guard: Guard::new(Use::Recordings, settings(&config), Restored::default(), now),
            now,
            config,
            enforcing: false,
            key: 1,
            disk: Disk::default(),
            kernel: KernelMaps::default(),
            slow: None,
            answers: HashMap::new(),
            spans: Vec::new(),
            session: "s".into(),
            channel: Channel::Socket,
            process: 1,
            last_request: 0,
        };
        rig.crash();
        rig
    }

    /// The help desk under enforce. Its tool `read_file` may read the path that it is given.
    pub fn sealed(policy: Policy) -> Self {
        let files = "version = 1\n[agents.desk]\neffects.read_file = ['read {path}']\n\
            tools.read_file = { changes_state = false, after = ['(start)', 'query', 'read_file'] }";
        let mut baseline = DESK.clone();
        baseline.merge(parse(files).unwrap().remove(NAME).unwrap());
        let mut rig = Self::learning();
        rig.change(Change::Import([(NAME.to_owned(), baseline)].into())).unwrap();
        (rig.config.policy, rig.enforcing) = (policy, true);
        rig.configure();
        rig
    }

    pub fn configure(&mut self) {
        let settings = settings(&self.config);
        self.feed(Input::Enforcing(self.enforcing));
        self.ask(|request| Input::Configure(request, settings)).unwrap();
    }

    pub fn restart(&mut self) {
        self.feed(Input::Stop);
        self.crash();
    }

    /// Starts a new guard on what has reached the disk. As the daemon does, it empties the kernel's calls.
    pub fn crash(&mut self) {
        self.now += SignedDuration::from_secs(1);
        let baseline = self.disk.baseline.as_ref().map(|text| serde_json::from_str(text).unwrap());
        let keys = self.disk.stories.iter().flat_map(|(id, (story, keys))| {
            keys.iter().map(|key| (key.clone(), *id, story.headline.last_seen))
        });
        let restored = Restored {
            agents: Vec::from_iter(
                self.disk.agent.clone().map(|it| (it, baseline.unwrap_or_default())),
            ),
            approvals: self.disk.approvals.values().cloned().collect(),
            recent_stories: keys.collect(),
            last_story: self.disk.stories.keys().last().copied().unwrap_or_default(),
            last_context: ContextId(0),
        };
        let purpose =
            Use::Live { key: Box::new(SecretKey::from_seed([self.key; 32])), boot: "b".into() };
        self.guard = Guard::new(purpose, settings(&self.config), restored, self.now);
        self.kernel = KernelMaps::default();
        self.configure();
    }

    pub fn feed(&mut self, input: Input) {
        let mut actions = VecDeque::from(self.guard.handle(input, self.now));
        while let Some(action) = actions.pop_front() {
            match (&mut self.slow, action) {
                (Some(slow), action @ (Action::Load(..) | Action::Commit(_) | Action::Work(_))) => {
                    slow.push_back(action)
                }
                (_, Action::OpenInKernel(OpenCalls { agent, holder, opening, .. }))
                    if self.kernel.refusals > 0 =>
                {
                    self.kernel.refusals -= 1;
                    self.kernel.open.remove(&holder);
                    let refusal = Input::OpenFailed { agent, opening, error: anyhow!("no room") };
                    for action in self.guard.handle(refusal, self.now) {
                        match action {
                            Action::Answer(..) => actions.push_front(action),
                            _ => actions.push_back(action),
                        }
                    }
                }
                (_, action) => self.execute(action),
            }
        }
    }

    /// Carries out what waited for the slow disk.
    pub fn release(&mut self) {
        self.slow.take().into_iter().flatten().for_each(|action| self.execute(action));
    }

    fn execute(&mut self, action: Action) {
        match action {
            Action::Answer(request, answer) => _ = self.answers.entry(request).or_insert(answer),
            Action::OpenInKernel(open) => {
                self.kernel.open.insert(open.holder, (open.context, open.tools));
                self.execute(Action::ReduceGrants(open.agent, open.context, open.grants));
            }
            Action::CloseInKernel(holder) => _ = self.kernel.open.remove(&holder),
            Action::ReduceGrants(_, context, grants) => {
                self.kernel.grants.insert(
                    context,
                    grants
                        .rules
                        .iter()
                        .map(ToString::to_string)
                        .chain(grants.is_trial.then(|| "trial".into()))
                        .collect(),
                );
                self.kernel.grants.retain(|_, grants| !grants.is_empty());
            }
            Action::Store(write) => self.disk.write(write),
            Action::Commit(writes) => {
                writes.into_iter().for_each(|write| self.disk.write(write));
                self.feed(Input::Committed(Ok(())));
            }
            Action::Work(task) => self.feed(task()),
            Action::ExportSpans(spans) => self.spans.extend(spans),
            Action::Load(agent, load) => self.feed(Input::Loaded(agent, self.disk.load(load))),
            _ => {}
        }
    }

    /// Feeds an input whose answer may come later.
    pub fn post(&mut self, input: impl FnOnce(RequestId) -> Input) -> RequestId {
        self.last_request += 1;
        let request = RequestId(self.last_request);
        self.feed(input(request));
        request
    }

    pub fn ask(&mut self, input: impl FnOnce(RequestId) -> Input) -> Result<Answer> {
        let request = self.post(input);
        self.answers.remove(&request).expect("the guard answers")
    }

    pub fn change(&mut self, change: Change) -> Result<Answer> {
        self.ask(|request| Input::Change { request, change, by: "root".into() })
    }

    /// Each process is its own holder and has its own connection, but all are in one tree under the runtime 1.
    pub fn input(&self, mut message: Value) -> impl FnOnce(RequestId) -> Input + use<> {
        if !self.session.is_empty() {
            message["session"] = json!(self.session);
        }
        (message["channel"], message["v"]) = (json!(self.channel), json!(VERSION));
        let (holder, runtime, tree) =
            (HolderId(self.process), HolderId(1), TreeId(self.process / 100));
        let peer = Peer { agent: AGENT, tree, holder, runtime, ..Peer::default() };
        let (connection, message) =
            (ConnectionId(self.process), parse_line(message.to_string().as_bytes()).unwrap());
        move |request| {
            Input::Agent(AGENT, AgentInput::Message(Speaker { request, peer, connection }, message))
        }
    }

    pub fn send(&mut self, message: Value) -> Result<Answer> {
        self.ask(self.input(message))
    }

    pub fn prompt(&mut self, text: &str) {
        self.send(json!({"type": "prompt", "text": text})).unwrap();
    }

    pub fn try_call(&mut self, id: &str, tool: &str, arguments: Value) -> Result<CallReply> {
        match self.send(json!({"type": "call", "id": id, "tool": tool, "arguments": arguments}))? {
            Answer::Call(reply, _) => Ok(reply),
            other => panic!("{other:?}"),
        }
    }

    pub fn call(&mut self, id: &str, tool: &str, arguments: Value) -> CallReply {
        self.try_call(id, tool, arguments).unwrap()
    }

    pub fn result(&mut self, id: &str, content: Value) -> Result<ResultReply> {
        match self.send(json!({"type": "result", "id": id, "content": content}))? {
            Answer::Result(reply, _) => Ok(reply),
            other => panic!("{other:?}"),
        }
    }

    /// Makes a call with a new id, and closes it again.
    pub fn verdict(&mut self, tool: &str, arguments: Value) -> Verdict {
        let id = format!("v{}", self.last_request);
        let reply = self.call(&id, tool, arguments);
        self.send(json!({"type": "cancel", "id": id})).unwrap();
        reply.verdict
    }

    pub fn ticket(&mut self, body: &str) {
        let id = format!("t{}", self.last_request);
        self.call(&id, "query", json!({"table": "tickets"}));
        self.result(&id, json!([{"from": CUSTOMER, "body": body}])).unwrap();
    }

    pub fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now += SignedDuration::from_secs(1);
            self.feed(Input::Tick);
        }
    }

    /// Reports that a process in this context read a file.
    pub fn effect(&mut self, context: Option<ContextId>, path: &str, ruling: Ruling) {
        let target = Target::Path { path: path.into(), place: Place::Filesystem, below: 0 };
        let (process, blocked) = (Process::default(), ruling.denies());
        self.report(
            context,
            Effect {
                operation: Operation::Read,
                target,
                process,
                ruling,
                blocked,
                attempt: blocked,
            },
        );
    }

    pub fn report(&mut self, context: Option<ContextId>, effect: Effect) {
        let source = EventSource {
            agent: AGENT,
            tree: TreeId(0),
            context,
            branch: 0,
            since_boot: Duration::ZERO,
        };
        let (events, boot) = (vec![KernelEvent::Effect(source, effect)], self.now.as_microsecond());
        self.feed(Input::Agent(AGENT, AgentInput::Events { events, boot }));
    }

    pub fn context(&self, holder: u64) -> ContextId {
        self.kernel.open[&HolderId(holder)].0
    }

    pub fn open_tools(&self) -> Vec<(u64, String)> {
        self.kernel.open.iter().map(|(holder, (_, tools))| (holder.0, tools.join(" "))).collect()
    }

    pub fn baseline(&self) -> Baseline {
        self.guard.baselines(None).unwrap().remove(NAME).unwrap()
    }

    pub fn warnings(&self) -> String {
        self.guard.statuses(self.now)[0].warnings.join("\n")
    }

    pub fn story(&self, id: u64) -> StoredStory {
        self.disk.stories[&StoryId(id)].0.clone()
    }
}

impl Disk {
    fn write(&mut self, write: Write) {
        match write {
            Write::Agent(record) => self.agent = Some(*record),
            Write::Baseline(_, text) => self.baseline = Some(text),
            Write::Approval(approved) => _ = self.approvals.insert(approved.0.id, *approved),
            Write::Session(write) => {
                let (texts, stored) =
                    (write.masked_texts(), self.sessions.entry(write.session).or_default());
                stored.0 = serde_json::from_value(json!(write.state)).unwrap();
                stored.1.extend((!texts.is_empty()).then_some(texts));
            }
            Write::History { batch, .. } => self.history.push(batch),
            Write::Contexts(_, contexts) => {
                self.contexts.extend(contexts.into_iter().map(|it| (it.id, it)))
            }
            Write::Story(story, mut keys) => {
                keys.extend(
                    self.stories.remove(&story.headline.id).into_iter().flat_map(|it| it.1),
                );
                self.stories.insert(story.headline.id, (*story, keys));
            }
            Write::FoldedCall(_, story, entry) => self
                .stories
                .get_mut(&story)
                .into_iter()
                .for_each(|it| it.0.timeline.push((*entry).clone())),
            Write::UndoPoint(point, _) => _ = self.undo_points.insert(point.number, point),
            Write::Repeats(..) | Write::NoTrial(..) | Write::Dismissal(..) => {}
        }
    }

    fn load(&self, load: Load) -> Loaded {
        match load {
            Load::Session { session, .. } => {
                let (state, texts) = self.sessions.get(&session).cloned().unzip();
                Loaded::Session(session, state, texts.unwrap_or_default())
            }
            Load::Contexts(ids) => {
                let stored = |id| {
                    self.contexts
                        .get(&id)
                        .cloned()
                        .unwrap_or(StoredContext { id, calls: Vec::new() })
                };
                let calls = self.history.iter().flat_map(Batch::calls);
                let calls = calls.map(|(call, _)| (call.number, (call.clone(), Vec::new())));
                Loaded::Contexts(ids.into_iter().map(stored).collect(), calls.collect())
            }
        }
    }

    /// The history and the sessions, as the store would spell them.
    pub fn text(&self) -> String {
        let records: Vec<&Record> = self.history.iter().flat_map(|batch| &batch.records).collect();
        json!([json!(records), json!(Vec::from_iter(self.sessions.values()))]).to_string()
    }
}
