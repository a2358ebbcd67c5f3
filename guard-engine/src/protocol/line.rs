//! Reads one line of the agents' socket.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{CallMessage, Channel, Enrolment, Message, Prompt, ToolResult, VERSION};
use crate::json::{Json, JsonBuilder};
use crate::redact;

/// A parser's complaint may quote its input.
const LONGEST_COMPLAINT: usize = 300;
const LONGEST_WITHOUT_ARGUMENTS: usize = 1 << 20;
const LONGEST_SURROUNDINGS: usize = 64 << 10;
const OF_A_CALL: [&str; 10] = [
    "v",
    "type",
    "session",
    "session_id",
    "sessionId",
    "id",
    "tool",
    "channel",
    "arguments",
    "can_ask",
];
const FIX: &str = "fix: send one JSON object a line, as docs/socket.md describes";

/// Every field of every message, since a tagged enum would first build a tree of the whole line.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct LineFields<'a> {
    v: u32,
    #[serde(rename = "type")]
    kind: Option<MessageKind>,
    session: Option<String>,
    #[serde(borrow, alias = "sessionId")]
    session_id: Option<&'a RawValue>,
    id: Option<String>,
    tool: Option<String>,
    #[serde(default)]
    channel: Option<&'a RawValue>,
    #[serde(default)]
    subagent: bool,
    #[serde(default)]
    is_error: bool,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "present")]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    /// What other APIs call the arguments.
    #[serde(borrow, alias = "args", alias = "params", alias = "parameters", alias = "tool_input")]
    input: Option<&'a RawValue>,
    #[serde(default)]
    can_ask: bool,
    #[serde(default)]
    spares_subagents: bool,
    #[serde(default)]
    was_read: bool,
    allow: Option<bool>,
    #[serde(borrow)]
    profile: Option<&'a RawValue>,
    #[serde(default)]
    can_survey: bool,
    #[serde(borrow)]
    surroundings: Option<&'a RawValue>,
    agent: Option<String>,
    workspace: Option<PathBuf>,
    client: Option<SocketAddr>,
    server: Option<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum MessageKind {
    Enrol,
    Attach,
    Start,
    Schedule,
    Unjudged,
    Prompt,
    Call,
    Answer,
    Result,
    Cancel,
    Tools,
}

/// Unlike an `Option` of its own, it tells null from a missing field.
fn present<'de, D: serde::Deserializer<'de>>(field: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(field).map(Some)
}

fn invalid(error: serde_json::Error) -> anyhow::Error {
    let complaint: String = error.to_string().chars().take(LONGEST_COMPLAINT).collect();
    anyhow!("this is not a valid message: {}\n  {FIX}", redact::text(&complaint))
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.with_context(|| format!("this is not a valid message: missing field `{name}`\n  {FIX}"))
}

fn text_of(field: Option<&RawValue>) -> Result<String> {
    let text = Json::from(required(field, "text")?).root().as_str().map(str::to_owned);
    text.with_context(|| format!("this is not a valid message: `text` is no string\n  {FIX}"))
}

/// It is parsed into a tree, so it may be no longer than a sender that is not enrolled can make it.
fn of_enrolment<T: DeserializeOwned>(field: Option<&RawValue>) -> Result<Option<T>> {
    let text = field.map_or("null", RawValue::get);
    ensure!(text.len() <= LONGEST_SURROUNDINGS, "this enrolment is too long\n  {FIX}");
    serde_json::from_str(text).map_err(invalid)
}

/// Whatever a call says that it sends is judged, under any name and in a string too.
fn arguments_of(fields: &LineFields, line: &str) -> Result<Json> {
    let is_empty = |json: &Json| json.root().size() == 0;
    let mut given = [fields.arguments, fields.input].into_iter().flatten().map(Json::from);
    let arguments = match (given.next(), given.next()) {
        (Some(first), Some(second)) => {
            ensure!(
                is_empty(&first) || is_empty(&second) || first == second,
                "this message has two sets of arguments\n  fix: send one, as `arguments`"
            );
            if is_empty(&first) { second } else { first }
        }
        (Some(only), None) => only,
        _ if fields.kind == Some(MessageKind::Call) => other_members(line)?,
        _ => Json::default(),
    };
    let text = arguments.root().as_str().filter(|it| it.trim_start().starts_with(['{', '[']));
    Ok(text.and_then(|text| Json::parse(text).ok()).unwrap_or(arguments))
}

fn other_members(line: &str) -> Result<Json> {
    ensure!(
        line.len() <= LONGEST_WITHOUT_ARGUMENTS,
        "this call has no `arguments`\n  fix: send them under that name"
    );
    let (whole, mut others) = (Json::parse(line).map_err(invalid)?, JsonBuilder::default());
    let mut members = whole.root().members().filter(|(key, _)| !OF_A_CALL.contains(key)).peekable();
    if members.peek().is_some() {
        others.open_object();
    }
    for (key, value) in members {
        others.string(key);
        others.node(value);
    }
    Ok(others.finish())
}

pub fn parse_line(line: &[u8]) -> Result<Message> {
    let message = message_of(line)?;
    // The guard compares these digests, and a value keeps its own.
    match &message {
        Message::Call(call) => _ = call.arguments.digest(),
        Message::Result(result) => _ = (result.content.digest(), result.arguments.digest()),
        _ => {}
    }
    Ok(message)
}

fn message_of(line: &[u8]) -> Result<Message> {
    let line = String::from_utf8_lossy(line);
    let line = line.trim_start_matches('\u{feff}');
    ensure!(
        line.trim_start().starts_with('{'),
        "this is not a valid message: it is no object\n  {FIX}"
    );
    let fields: LineFields = serde_json::from_str(line).map_err(invalid)?;
    let arguments = arguments_of(&fields, line)?;
    let LineFields { v, session, id, tool, subagent, is_error, .. } = fields;
    ensure!(
        v == VERSION,
        "this daemon speaks version {VERSION}, not {v}\n  fix: send \"v\":{VERSION}"
    );
    let session = session.or_else(|| serde_json::from_str(fields.session_id?.get()).ok());
    let channel = fields.channel.map(RawValue::get);
    let named_channel =
        || channel.map_or(Ok(Channel::Socket), serde_json::from_str).map_err(invalid);
    Ok(match required(fields.kind, "type")? {
        MessageKind::Enrol => Message::Enrol(Enrolment {
            agent: required(fields.agent, "agent")?,
            workspace: required(fields.workspace, "workspace")?,
            channel: channel.map_or(Ok(false), serde_json::from_str).map_err(invalid)?,
            profile: of_enrolment(fields.profile)?,
            can_survey: fields.can_survey,
            surroundings: of_enrolment(fields.surroundings)?,
        }),
        MessageKind::Attach => Message::Attach {
            client: required(fields.client, "client")?,
            server: required(fields.server, "server")?,
        },
        MessageKind::Start => Message::Start { session },
        MessageKind::Schedule => Message::Schedule { text: text_of(fields.text)? },
        MessageKind::Unjudged => Message::Unjudged { text: text_of(fields.text)? },
        MessageKind::Prompt => {
            let text = text_of(fields.text)?;
            Message::Prompt(Prompt { session, text, subagent, channel: named_channel()? })
        }
        MessageKind::Call => Message::Call(CallMessage {
            session,
            id: required(id, "id")?,
            tool: required(tool, "tool")?,
            arguments,
            channel: named_channel()?,
            can_ask: fields.can_ask,
            subagent,
        }),
        MessageKind::Answer => Message::Answer {
            session,
            id: required(id, "id")?,
            allow: required(fields.allow, "allow")?,
        },
        MessageKind::Result => Message::Result(ToolResult {
            session,
            id: required(id, "id")?,
            content: required(fields.content, "content")?.into(),
            is_error,
            channel: named_channel()?,
            tool,
            arguments,
            was_read: fields.was_read,
        }),
        MessageKind::Cancel => {
            Message::Cancel { session, id, spares_subagents: fields.spares_subagents }
        }
        MessageKind::Tools => {
            let tools = Json::from(required(fields.tools, "tools")?);
            ensure!(
                tools.root().is_array(),
                "this is not a valid message: `tools` is no array\n  {FIX}"
            );
            Message::Tools { session, tools }
        }
    })
}
