//! The agents' socket: one JSON object a line, each answered by one line.

mod line;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::line::parse_line;
use crate::Verdict;
use crate::json::Json;
use crate::profile::{Profile, Surroundings};

pub const VERSION: u32 = 1;
/// The longest line, in bytes, that the daemon reads.
pub const MAX_LINE: usize = 16 << 20;
/// The longest session, id or tool name, in bytes.
pub const LONGEST_NAME: usize = 1024;

#[derive(Debug, Serialize)]
pub struct MessageEnvelope {
    pub v: u32,
    #[serde(flatten)]
    pub message: Message,
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Message {
    /// Makes the sending process the root of an agent's tree. Inside that agent already, it changes nothing.
    Enrol(Enrolment),
    /// Makes this connection speak for the runtime at the other end of a loopback TCP connection that the sender accepted.
    Attach {
        client: SocketAddr,
        server: SocketAddr,
    },
    /// The channel sees this conversation begin, with nothing read yet.
    Start {
        session: Option<String>,
    },
    Prompt(Prompt),
    /// The model has scheduled this prompt, so it is not the user's when it comes.
    Schedule {
        text: String,
    },
    Call(CallMessage),
    /// What the user said to a question.
    Answer {
        session: Option<String>,
        id: String,
        allow: bool,
    },
    Result(ToolResult),
    /// Closes a call that will have no result or, without an id, every call that this channel holds in the session.
    Cancel {
        session: Option<String>,
        id: Option<String>,
        /// Subagents are still at work, so their calls stay open.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        spares_subagents: bool,
    },
    /// Audit has let something pass that enforce would refuse without judging it. The text says what.
    Unjudged {
        text: String,
    },
    /// The definitions of the tools that a server offers.
    Tools {
        session: Option<String>,
        tools: Json,
    },
}

impl Message {
    pub fn session(&self) -> Option<&str> {
        match self {
            Self::Prompt(Prompt { session, .. })
            | Self::Call(CallMessage { session, .. })
            | Self::Result(ToolResult { session, .. })
            | Self::Start { session }
            | Self::Answer { session, .. }
            | Self::Cancel { session, .. }
            | Self::Tools { session, .. } => session.as_deref(),
            Self::Enrol(_)
            | Self::Attach { .. }
            | Self::Schedule { .. }
            | Self::Unjudged { .. } => None,
        }
    }

    pub fn channel(&self) -> Option<Channel> {
        match *self {
            Self::Prompt(Prompt { channel, .. })
            | Self::Call(CallMessage { channel, .. })
            | Self::Result(ToolResult { channel, .. }) => Some(channel),
            _ => None,
        }
    }

    /// About how many bytes it has as text.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Prompt(prompt) => prompt.text.len(),
            Self::Call(call) => call.arguments.root().size(),
            Self::Result(result) => result.content.root().size(),
            _ => 0,
        }
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    #[default]
    Socket,
    Mcp,
    /// A hook exits before its tool starts. Its calls open on the runtime that started it, and outlive the connection.
    Hook,
    /// Its calls open on the attached runtime, and outlive the connection.
    Gateway,
    /// A recorded session. It may use an id again, and has no process to open a call on.
    #[serde(skip_deserializing)]
    Trace,
}

impl Channel {
    /// Its calls open on a runtime that goes on with its own work, and they outlive the connection.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Hook | Self::Gateway)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Enrolment {
    pub agent: String,
    pub workspace: PathBuf,
    /// The sender stays a channel, as a proxy does, instead of executing the agent's runtime.
    pub channel: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Profile>,
    /// If the agent has a profile, the sender is told so and not enrolled, and comes back with its surroundings.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub can_survey: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub surroundings: Option<Box<Surroundings>>,
}

/// In every message, a missing `session` means the one that the sender's process tree used last.
#[derive(Debug, Default, Serialize)]
pub struct Prompt {
    pub session: Option<String>,
    pub text: String,
    /// It is not known to be the user's: a model may have written it for a subagent, or a client added it. It is never trusted.
    pub subagent: bool,
    pub channel: Channel,
}

#[derive(Debug, Default, Serialize)]
pub struct CallMessage {
    pub session: Option<String>,
    pub id: String,
    pub tool: String,
    pub arguments: Json,
    pub channel: Channel,
    /// The sender can put a denial to its user.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub can_ask: bool,
    /// A subagent makes it, which may outlast its parent's turn.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub subagent: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct ToolResult {
    pub session: Option<String>,
    pub id: String,
    pub content: Json,
    pub is_error: bool,
    pub channel: Channel,
    /// With the tool and its arguments, a result is inspected even if `id` names no call that the daemon knows.
    pub tool: Option<String>,
    pub arguments: Json,
    /// The model has read it already, as it has the result of a provider's own tool, so nothing can be withheld.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_read: bool,
}

/// The answer to `enrol` and `attach`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub agent: String,
    /// The host enforces, and the agent is not put into audit.
    pub enforcing: bool,
    /// Changes when the daemon restarts, and so forgets every open call.
    pub instance: u32,
    /// The variables to start the agent's programs with: the egress proxy's, and each secret's placeholder.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub environment: BTreeMap<String, String>,
}

/// The answer to an `enrol` that `can_survey`, for an agent with a profile.
#[derive(Debug, Serialize, Deserialize)]
pub struct SurveyRequest {
    pub survey: Profile,
    /// The configuration's.
    pub workspace: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AnswerReply {
    pub blocked: bool,
}

/// Every answer is `{"ok":true}` with the fields of its reply type, or `{"ok":false,"error":…}`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallReply {
    pub verdict: Verdict,
    /// A `deny` was applied: the tool must not run.
    pub blocked: bool,
    pub story: Option<String>,
    /// For the model. It never repeats the arguments.
    pub reason: Option<String>,
    /// The call stays blocked until the user has answered `question`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ask: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    /// For the user: what was blocked, its story, and the command that allows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

impl CallReply {
    pub(crate) const BEFORE_STORY: &str = "; an operator can read story ";

    /// For a story that was not stored.
    pub fn forget_story(&mut self) {
        (self.story, self.notice) = (None, None);
        if let Some(reason) = &mut self.reason
            && let Some(at) = reason.rfind(Self::BEFORE_STORY)
        {
            reason.replace_range(at.., ".");
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResultReply {
    /// The verdict of the reflection gates, such as `NO_REFLECTION`.
    pub reflection: String,
    pub action: String,
    pub manifest_digest: String,
    pub withheld: bool,
    /// `content` lacks a secret that the result holds, so the result must not be handed on as it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// What to hand on instead: the notice for a withheld result, or the result with its echoes marked and its secrets masked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Json>,
    /// Tells the model which of the call's effects the kernel denied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denied_effects: Option<String>,
    #[serde(default)]
    pub story: Option<String>,
    /// The same for the user, with the command that allows them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}
