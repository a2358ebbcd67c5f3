//! Runs recorded sessions through the same [`Guard::handle`] as live ones, with no store and no kernel behind it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};

use crate::baseline::Baseline;
use crate::guard::{Action, AgentInput, Answer, Guard, Input, Peer, Speaker, Use};
use crate::ids::{AgentId, RequestId};
use crate::json::Json;
use crate::judgement::{Judgement, Policy};
use crate::profile::{Profile, RemoteFinder};
use crate::protocol::{CallMessage, Channel, Message, Prompt, ToolResult};
use crate::reflection::{GateVerdict, Gates};
use crate::settings::{AgentConfig, AgentName, Settings};
use crate::stored::{AgentRecord, Restored};

/// A replayer has one agent and one session at a time, so their names mean nothing.
const NAME: &str = "recorded";
const AGENT: AgentId = AgentId(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Recording {
    pub id: String,
    pub agent: String,
    pub events: Vec<RecordedStep>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RecordedStep {
    Prompt(String),
    /// Text that the model read, which is neither the user's nor a result. Empty text stands for a past that is not recorded.
    Untrusted(String),
    Call {
        id: String,
        tool: String,
        arguments: Json,
    },
    Result {
        id: String,
        content: Json,
    },
}

pub struct Replayed {
    pub id: String,
    pub tool: String,
    pub judgement: Judgement,
    /// `None` when the call has no result.
    pub reflection: Option<GateVerdict>,
    pub withheld: bool,
}

/// Plays one agent's sessions in audit, since the recorded model ran every call and read every result.
pub struct Replayer {
    guard: Guard,
    has_profile: bool,
    now: Timestamp,
}

impl Replayer {
    /// With a policy it judges by the baseline. Without one it adds to the baseline, and holds nothing back.
    pub fn new(
        baseline: Baseline,
        policy: Option<Policy>,
        gates: Arc<Gates>,
        now: Timestamp,
    ) -> Self {
        Self::with_profile(baseline, (policy, None), gates, now)
    }

    pub fn with_profile(
        baseline: Baseline,
        (policy, profile): (Option<Policy>, Option<Profile>),
        gates: Arc<Gates>,
        now: Timestamp,
    ) -> Self {
        let config =
            AgentConfig { policy: policy.unwrap_or_default(), profile, ..AgentConfig::default() };
        let agents = [(AgentName(NAME.into()), config)].into();
        let settings = Settings { agents, ..Settings::new(gates, SignedDuration::ZERO) };
        let sealed_at = policy.map(|_| now);
        let record =
            AgentRecord { id: AGENT, name: NAME.to_owned(), sealed_at, ..AgentRecord::default() };
        let restored = Restored { agents: vec![(record, baseline)], ..Restored::default() };
        let guard = Guard::new(Use::Recordings, settings.clone(), restored, now);
        let mut replayer = Self { guard, has_profile: profile.is_some(), now };
        replayer.execute(Input::Configure(RequestId::default(), settings));
        replayer
    }

    pub fn play(&mut self, steps: Vec<RecordedStep>) -> Result<Vec<Replayed>> {
        if self.has_profile {
            self.enrol(&steps);
        }
        let (mut calls, mut unanswered) = (Vec::<Replayed>::new(), HashMap::new());
        for step in steps {
            let (session, channel) = (Some(NAME.to_owned()), Channel::Trace);
            match step {
                RecordedStep::Prompt(text) => {
                    self.send(Message::Prompt(Prompt { session, text, subagent: false, channel }))?;
                }
                RecordedStep::Untrusted(text) => {
                    self.send(Message::Prompt(Prompt { session, text, subagent: true, channel }))?;
                }
                RecordedStep::Call { id, tool, arguments } => {
                    let call = CallMessage {
                        session,
                        id: id.clone(),
                        tool: tool.clone(),
                        arguments,
                        channel,
                        ..CallMessage::default()
                    };
                    if let Answer::Call(_, Some(judgement)) = self.send(Message::Call(call))? {
                        unanswered.insert(id.clone(), calls.len());
                        calls.push(Replayed {
                            id,
                            tool,
                            judgement,
                            reflection: None,
                            withheld: false,
                        });
                    }
                }
                RecordedStep::Result { id, content } => {
                    // With a tool's name, even an empty one, a result enters the session whether or not its call is known.
                    let (position, tool) = (unanswered.remove(&id), Some(String::new()));
                    let result =
                        ToolResult { session, id, content, channel, tool, ..ToolResult::default() };
                    if let Answer::Result(_, Some((verdict, action))) =
                        self.send(Message::Result(result))?
                        && let Some(at) = position
                    {
                        (calls[at].reflection, calls[at].withheld) =
                            (Some(verdict), action.withholds());
                    }
                }
            }
        }
        self.execute(Input::EndSession(AGENT, NAME.into()));
        Ok(calls)
    }

    /// With all that it has learned.
    pub fn baseline(&self) -> Baseline {
        self.guard.baselines(None).unwrap_or_default().remove(NAME).unwrap_or_default()
    }

    fn enrol(&mut self, steps: &[RecordedStep]) {
        let mut finder = RemoteFinder::default();
        for step in steps {
            match step {
                RecordedStep::Prompt(_) | RecordedStep::Untrusted(_) => {}
                RecordedStep::Call { id, arguments, .. } => finder.call(id, arguments.root()),
                RecordedStep::Result { id, content } => finder.result(id, content.root()),
            }
        }
        let (peer, surroundings) =
            (Peer { agent: AGENT, ..Peer::default() }, Some(Box::new(finder.finish())));
        self.execute(Input::Enrolled { request: RequestId::default(), peer, surroundings });
    }

    fn send(&mut self, message: Message) -> Result<Answer> {
        let peer = Peer { agent: AGENT, ..Peer::default() };
        let input = AgentInput::Message(Speaker { peer, ..Speaker::default() }, message);
        self.execute(Input::Agent(AGENT, input)).context("the engine gave no answer")?
    }

    fn execute(&mut self, input: Input) -> Option<Result<Answer>> {
        self.guard.handle(input, self.now).into_iter().find_map(|action| match action {
            Action::Answer(_, answer) => Some(answer),
            Action::Load(agent, load) => self.execute(Input::Loaded(agent, load.not_found())),
            Action::Work(task) => self.execute(task()),
            _ => None,
        })
    }
}
