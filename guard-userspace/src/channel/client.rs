//! The channels' end of the agents' socket. It blocks.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use guard_engine::json::Json;
use guard_engine::protocol::{
    AnswerReply, CallMessage, CallReply, Channel, MAX_LINE, Message, MessageEnvelope, Prompt,
    ResultReply, ToolResult, VERSION,
};
use guard_engine::redact;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::paths;

/// How long one request may take, reconnection included.
pub const DEADLINE: Duration = Duration::from_secs(5);
/// Under enforce, a request waits this long for a daemon that is restarting.
const RESTART_GRACE: Duration = Duration::from_secs(1);
/// In audit, a daemon that missed a deadline is left alone this long, so that it does not slow every call.
const REST: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error(
        "cannot reach the turnguard daemon at {}: {cause}\n  fix: see `systemctl status turnguard`",
        socket.display()
    )]
    Unreachable { socket: PathBuf, cause: io::Error },
    /// The daemon's own words, which may quote the message.
    #[error("{}", redact::text(.0))]
    Refused(String),
    #[error("it is larger than the {} MiB that can be judged", MAX_LINE >> 20)]
    TooLarge,
    #[error("its message holds too many results for calls of that size")]
    AllowanceSpent,
}

/// What a channel does with a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    Proceed,
    /// The reason is for the model.
    Refuse {
        reason: String,
        story: Option<String>,
        /// For the user.
        notice: Option<String>,
        /// A yes to it lets the call run all the same. Only a call that `can_ask` gets one.
        question: Option<String>,
    },
}

/// What a channel does with a result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Review {
    pub handling: Handling,
    /// Tells the model which of the call's effects the kernel denied.
    pub denied_effects: Option<String>,
    pub story: Option<String>,
    /// The same for the user.
    #[serde(skip)]
    pub notice: Option<String>,
    /// The replacement lacks a secret that the result holds.
    #[serde(skip)]
    pub masked: bool,
}

/// The part of a greeting that a process is started with.
#[derive(Default, Deserialize)]
pub struct StartVariables {
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Handling {
    #[default]
    Pass,
    /// The content that was sent, with its echoes marked.
    Replace(Json),
    /// The notice that stands in for the result.
    Withhold(String),
}

pub struct DaemonClient {
    socket: PathBuf,
    enforce_flag: PathBuf,
    deadline: Duration,
    greeting: Option<Vec<u8>>,
    variables: StartVariables,
    connection: Option<DaemonSocket>,
    resting_until: Option<Instant>,
    warned: bool,
    warning: Option<String>,
    /// The latest thing that passed unjudged while the daemon could not be told.
    untold: Option<String>,
    /// How many more bytes of arguments may go with the results of the message in hand.
    allowance: usize,
}

impl Default for DaemonClient {
    /// A client of this host's daemon. It connects at its first request.
    fn default() -> Self {
        Self::at(paths::agent_socket(), paths::enforce_flag(), DEADLINE)
    }
}

impl DaemonClient {
    pub fn at(socket: PathBuf, enforce_flag: PathBuf, deadline: Duration) -> Self {
        Self {
            socket,
            enforce_flag,
            deadline,
            greeting: None,
            variables: StartVariables::default(),
            connection: None,
            resting_until: None,
            warned: false,
            warning: None,
            untold: None,
            allowance: usize::MAX,
        }
    }

    /// A client of the same daemon and with the same greeting, on a connection of its own.
    pub fn another(&self) -> Self {
        let fresh = Self::at(self.socket.clone(), self.enforce_flag.clone(), self.deadline);
        Self { greeting: self.greeting.clone(), ..fresh }
    }

    /// Changes what later connections start with, and keeps the present one.
    pub fn set_greeting(&mut self, message: Message) {
        self.greeting = encode(message).ok();
    }

    /// Whether the host enforces. A flag that cannot be looked up counts as set.
    pub fn enforcing(&self) -> bool {
        self.enforce_flag.try_exists().unwrap_or(true)
    }

    /// Sends an `enrol` or `attach` now and, even if that fails, at the start of every later connection.
    pub fn greet(&mut self, message: Message) -> Result<(), DaemonError> {
        self.greeting = Some(encode(message)?);
        self.connection = None;
        self.connection = Some(self.connect(Instant::now() + self.deadline)?);
        Ok(())
    }

    /// Those of the latest greeting.
    pub fn take_variables(&mut self) -> StartVariables {
        std::mem::take(&mut self.variables)
    }

    /// Each result goes with its call's arguments. Without an allowance, a message of many results for one large call would
    /// take work in the square of its size.
    pub fn start_message(&mut self, bytes: usize) {
        self.allowance = MAX_LINE + 4 * bytes;
    }

    pub fn check_allowance(&self) -> Result<(), DaemonError> {
        if self.allowance == 0 { Err(DaemonError::AllowanceSpent) } else { Ok(()) }
    }

    /// Sends a message whose answer carries nothing.
    pub fn send(&mut self, message: Message) -> Result<(), DaemonError> {
        self.request::<IgnoredAny>(message).map(drop)
    }

    pub fn request<T: DeserializeOwned>(&mut self, message: Message) -> Result<T, DaemonError> {
        if let Message::Result(ToolResult { arguments, tool, .. }) = &message {
            self.check_allowance()?;
            let repeated = arguments.root().size() + tool.as_ref().map_or(0, String::len);
            self.allowance = self.allowance.saturating_sub(repeated);
        }
        let line = encode(message)?;
        let now = Instant::now();
        if self.resting_until.is_some_and(|until| now < until) && !self.enforcing() {
            return Err(self.unreachable(ErrorKind::TimedOut.into()));
        }
        let reply = self.exchange(&line, now + self.deadline).and_then(|line| self.decode(&line));
        let late = reply.is_err() && now.elapsed() >= self.deadline;
        self.resting_until = late.then(|| Instant::now() + REST);
        self.warned &= reply.is_err();
        if let Some(cause) = self.untold.take_if(|_| reply.is_ok()) {
            self.tell_unjudged(&cause);
        }
        reply
    }

    /// Asks about a call. Without an answer, it proceeds in audit and is refused under enforce.
    pub fn call(&mut self, call: CallMessage) -> Decision {
        match self.request::<CallReply>(Message::Call(call)) {
            Ok(CallReply { blocked: false, .. }) => Decision::Proceed,
            Ok(CallReply { reason, story, notice, question, .. }) => Decision::Refuse {
                notice,
                question,
                reason: reason.unwrap_or_else(|| "turnguard denied this call.".into()),
                story,
            },
            Err(error) => self.unjudged_call(&error),
        }
    }

    /// Passes on what the user said, and tells whether the call may run.
    pub fn answer(&mut self, session: Option<String>, id: String, allow: bool) -> bool {
        self.request::<AnswerReply>(Message::Answer { session, id, allow })
            .is_ok_and(|it| !it.blocked)
    }

    /// Hands in a result. Without an answer, it passes in audit and is withheld under enforce.
    pub fn result(&mut self, result: ToolResult) -> Review {
        match self.request::<ResultReply>(Message::Result(result)) {
            Ok(reply) => reply.into(),
            Err(error) => self.unjudged_result(&error),
        }
    }

    pub fn unjudged_call(&mut self, cause: &dyn std::fmt::Display) -> Decision {
        if self.tolerates(cause) {
            return Decision::Proceed;
        }
        let reason = format!("turnguard could not judge this call, so it did not run: {cause}");
        Decision::Refuse { reason, story: None, notice: None, question: None }
    }

    pub fn unjudged_result(&mut self, cause: &dyn std::fmt::Display) -> Review {
        if self.tolerates(cause) {
            return Review::default();
        }
        let notice = format!(
            "The tool ran, but turnguard could not inspect its result and withheld it: {cause}"
        );
        Review { handling: Handling::Withhold(notice), ..Review::default() }
    }

    /// Whether something unjudged may pass, as it may in audit. It then shows in `status`.
    pub fn tolerates(&mut self, cause: &dyn std::fmt::Display) -> bool {
        let audit = !self.enforcing();
        if audit {
            self.passes_unjudged(cause);
        }
        audit
    }

    /// Tells the daemon each time, and standard error once for each run of failures.
    pub fn passes_unjudged(&mut self, cause: &dyn std::fmt::Display) {
        let warning = format!("turnguard lets this pass unjudged: {cause}");
        if !std::mem::replace(&mut self.warned, true) {
            _ = writeln!(io::stderr(), "warning: {warning}");
        }
        self.tell_unjudged(&cause.to_string());
        self.warning = Some(warning);
    }

    /// The latest warning, for a client that would not show standard error.
    pub fn take_warning(&mut self) -> Option<String> {
        self.warning.take()
    }

    fn tell_unjudged(&mut self, cause: &str) {
        let text = cause.lines().next().unwrap_or_default();
        let text = &text[..text.floor_char_boundary(MAX_LINE / 16)];
        let deadline = Instant::now() + self.deadline / 4;
        let is_told = self.resting_until.is_none()
            && encode(Message::Unjudged { text: text.into() })
                .is_ok_and(|line| self.exchange(&line, deadline).is_ok());
        self.untold = (!is_told).then(|| text.into());
    }

    /// Closes a call that will have no result. If this is lost, the daemon closes it when it times out.
    pub fn cancel(&mut self, session: Option<String>, id: String) {
        _ = self.send(Message::Cancel { session, id: Some(id), spares_subagents: false });
    }

    /// Hands in text that the model reads and that no user is known to have written. Empty text says that it has read
    /// something which the channel did not see.
    pub fn untrusted(
        &mut self,
        session: Option<String>,
        channel: Channel,
        text: &str,
    ) -> Result<(), DaemonError> {
        self.send(Message::Prompt(Prompt { session, text: text.into(), subagent: true, channel }))
    }

    fn exchange(&mut self, line: &[u8], deadline: Instant) -> Result<Vec<u8>, DaemonError> {
        // The daemon may have restarted since a kept connection was last used, so if it fails, a new one is tried.
        if let Some(mut kept) = self.connection.take()
            && let Ok(reply) = kept.exchange(line, deadline)
        {
            self.connection = Some(kept);
            return Ok(reply);
        }
        let mut fresh = self.connect(deadline)?;
        let reply = fresh.exchange(line, deadline).map_err(|cause| self.unreachable(cause))?;
        self.connection = Some(fresh);
        Ok(reply)
    }

    fn connect(&mut self, deadline: Instant) -> Result<DaemonSocket, DaemonError> {
        let give_up = deadline.min(Instant::now() + RESTART_GRACE);
        let pause = RESTART_GRACE / 20;
        let mut connection = loop {
            match DaemonSocket::open(&self.socket, deadline) {
                Ok(connection) => break connection,
                Err(_) if Instant::now() + pause < give_up && self.enforcing() => {
                    thread::sleep(pause);
                }
                Err(cause) => return Err(self.unreachable(cause)),
            }
        };
        if let Some(greeting) = &self.greeting {
            let reply = connection.exchange(greeting, deadline);
            self.variables = self.decode(&reply.map_err(|cause| self.unreachable(cause))?)?;
        }
        Ok(connection)
    }

    fn decode<T: DeserializeOwned>(&self, line: &[u8]) -> Result<T, DaemonError> {
        #[derive(Deserialize)]
        struct ReplyStatus {
            ok: bool,
            #[serde(default)]
            error: String,
        }
        let garbled = |cause: serde_json::Error| self.unreachable(cause.into());
        match serde_json::from_slice(line).map_err(garbled)? {
            ReplyStatus { ok: true, .. } => serde_json::from_slice(line).map_err(garbled),
            ReplyStatus { error, .. } => Err(DaemonError::Refused(error)),
        }
    }

    fn unreachable(&self, cause: io::Error) -> DaemonError {
        let cause = match cause.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                io::Error::new(ErrorKind::TimedOut, format!("no answer in {:?}", self.deadline))
            }
            _ => cause,
        };
        DaemonError::Unreachable { socket: self.socket.clone(), cause }
    }
}

impl From<ResultReply> for Review {
    fn from(reply: ResultReply) -> Self {
        let handling = match (reply.withheld, reply.content) {
            (true, notice) => {
                let notice = notice.as_ref().and_then(|notice| notice.root().as_str());
                Handling::Withhold(notice.unwrap_or("turnguard withheld this result.").into())
            }
            (false, Some(content)) => Handling::Replace(content),
            (false, None) => Handling::Pass,
        };
        Self {
            handling,
            denied_effects: reply.denied_effects,
            story: reply.story,
            notice: reply.notice,
            masked: reply.masked,
        }
    }
}

fn encode(message: Message) -> Result<Vec<u8>, DaemonError> {
    let mut line =
        serde_json::to_vec(&MessageEnvelope { v: VERSION, message }).map_err(|cause| {
            DaemonError::Refused(format!("cannot write the message as JSON: {cause}"))
        })?;
    line.push(b'\n');
    if line.len() > MAX_LINE { Err(DaemonError::TooLarge) } else { Ok(line) }
}

struct DaemonSocket(BufReader<UnixStream>);

impl DaemonSocket {
    fn open(socket: &std::path::Path, deadline: Instant) -> io::Result<Self> {
        let family = AddressFamily::UNIX;
        let unconnected = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let stream = UnixStream::from(unconnected);
        // `connect` waits while the daemon's backlog is full, for as long as the send timeout allows.
        stream.set_write_timeout(Some(time_left(deadline)?))?;
        net::connect(&stream, &SocketAddrUnix::new(socket)?)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn exchange(&mut self, mut line: &[u8], deadline: Instant) -> io::Result<Vec<u8>> {
        while !line.is_empty() {
            self.0.get_ref().set_write_timeout(Some(time_left(deadline)?))?;
            match self.0.get_mut().write(line) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                written => line = &line[written?..],
            }
        }
        let mut reply = Vec::new();
        self.0.get_ref().set_read_timeout(Some(time_left(deadline)?))?;
        self.0.read_until(b'\n', &mut reply)?;
        if reply.ends_with(b"\n") {
            Ok(reply)
        } else {
            Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection"))
        }
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::channel::scripted::Scripted;

    fn call(argument: &str) -> CallMessage {
        CallMessage { arguments: json!([argument]).into(), ..CallMessage::default() }
    }

    fn refusal(decision: Decision) -> String {
        let Decision::Refuse { reason, .. } = decision else { panic!("the call proceeded") };
        reason
    }

    #[test]
    fn without_a_daemon_audit_proceeds_and_enforce_refuses_with_the_reason() {
        let audit = Scripted::audit().dead();
        assert_eq!(audit.client().call(call("")), Decision::Proceed);
        assert_eq!(audit.client().result(ToolResult::default()), Review::default());

        let enforce = Scripted::enforce().dead();
        let mut client = enforce.client_with(Duration::from_millis(200));
        assert!(refusal(client.call(call(""))).contains("cannot reach the turnguard daemon"));
        assert!(matches!(client.result(ToolResult::default()).handling, Handling::Withhold(_)));
    }

    #[test]
    fn a_silent_daemon_is_given_up_at_the_deadline_and_only_audit_then_leaves_it_alone() {
        let deadline = Duration::from_millis(500);
        let enforce = Scripted::enforce();
        let mut client = enforce.client_with(deadline);
        assert!(refusal(client.call(call("K_SILENCE"))).contains("no answer in 500ms"));
        assert_eq!(refusal(client.call(call("K_DENY"))), "REASON");

        let audit = Scripted::audit();
        let mut client = audit.client_with(deadline);
        assert_eq!(client.call(call("K_SILENCE")), Decision::Proceed);
        assert_eq!(client.call(call("K_DENY")), Decision::Proceed);
    }

    #[test]
    fn a_lost_connection_is_made_again_and_greeted_again() {
        let daemon = Scripted::enforce();
        let mut client = daemon.client();
        let enrol = Message::Enrol(guard_engine::protocol::Enrolment::default());
        client.greet(enrol).unwrap();
        assert_eq!(client.call(call("K_HANG_UP")), Decision::Proceed);
        assert_eq!(client.call(call("")), Decision::Proceed);
        assert_eq!(daemon.heard_types(), ["enrol", "call", "enrol", "call"]);
    }

    #[test]
    fn a_call_too_large_to_judge_is_refused_under_enforce() {
        let daemon = Scripted::enforce();
        assert!(refusal(daemon.client().call(call(&"x".repeat(MAX_LINE)))).contains("16 MiB"));
    }
}
