//! Reads one line of the agents' socket.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{CallMessage, Channel, Message, Prompt, ToolResult, VERSION};
use crate::json::Json;
use crate::redact;

/// A parser's complaint may quote its input.
const LONGEST_COMPLAINT: usize = 300;
const FIX: &str = "fix: send one JSON object a line, as docs/socket.md describes";

/// Every field of every message, since a tagged enum would first build a tree of the whole line.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct LineFields<'a> {
    v: u32,
    #[serde(rename = "type")]
    kind: Option<MessageKind>,
    session: Option<String>,
    id: Option<String>,
    tool: Option<String>,
    #[serde(default)]
    channel: Option<&'a RawValue>,
    #[serde(default)]
    subagent: bool,
    #[serde(default, alias = "isError")]
    is_error: bool,
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "present")]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    agent: Option<String>,
    workspace: Option<PathBuf>,
    client: Option<SocketAddr>,
    server: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum MessageKind {
    Enrol,
    Attach,
    Prompt,
    Call,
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

pub fn parse_line(line: &[u8]) -> Result<Message> {
    let line = String::from_utf8_lossy(line);
    let line = line.trim_start_matches('\u{feff}');
    ensure!(
        line.trim_start().starts_with('{'),
        "this is not a valid message: it is no object\n  {FIX}"
    );
    let fields: LineFields = serde_json::from_str(line).map_err(invalid)?;
    let LineFields { v, session, id, tool, subagent, is_error, .. } = fields;
    ensure!(
        v == VERSION,
        "this daemon speaks version {VERSION}, not {v}\n  fix: send \"v\":{VERSION}"
    );
    let channel = fields.channel.map(RawValue::get);
    let named_channel =
        || channel.map_or(Ok(Channel::Socket), serde_json::from_str).map_err(invalid);
    Ok(match required(fields.kind, "type")? {
        MessageKind::Enrol => Message::Enrol {
            agent: required(fields.agent, "agent")?,
            workspace: required(fields.workspace, "workspace")?,
            channel: channel.map_or(Ok(false), serde_json::from_str).map_err(invalid)?,
        },
        MessageKind::Attach => Message::Attach {
            client: required(fields.client, "client")?,
            server: required(fields.server, "server")?,
        },
        MessageKind::Prompt => {
            let text = Json::from(required(fields.text, "text")?);
            let Some(text) = text.root().as_str().map(str::to_owned) else {
                bail!("this is not a valid message: `text` is no string\n  {FIX}")
            };
            Message::Prompt(Prompt { session, text, subagent, channel: named_channel()? })
        }
        MessageKind::Call => Message::Call(CallMessage {
            session,
            id: required(id, "id")?,
            tool: required(tool, "tool")?,
            arguments: fields.arguments.map(Json::from).unwrap_or_default(),
            channel: named_channel()?,
        }),
        MessageKind::Result => Message::Result(ToolResult {
            session,
            id: required(id, "id")?,
            content: required(fields.content, "content")?.into(),
            is_error,
            channel: named_channel()?,
            tool,
            arguments: fields.arguments.map(Json::from).unwrap_or_default(),
        }),
        MessageKind::Cancel => Message::Cancel { session, id },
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
