//! Recorded sessions: one JSON object a line, with messages in OpenAI's chat format, plain or gzipped.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use guard_engine::replay::{RecordedStep, Recording};
use serde::Deserialize;
use serde_json::Value;

/// The longest session, in bytes.
pub const MAX_LINE: usize = 256 << 20;
const GZIP: u8 = 0x1f;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("{0}\n  fix: check that the file is a whole trace in UTF-8, plain or gzipped")]
    Unreadable(#[from] io::Error),
    #[error("the session is longer than {} MiB\n  fix: split it into several", MAX_LINE >> 20)]
    TooLong,
    #[error(
        "{}\n  fix: write one session a line, as {{\"id\", \"agent\", \"messages\"}}, with messages in OpenAI's chat format",
        .0.replace(char::is_control, " ")
    )]
    Malformed(String),
}

pub struct TraceReader<'a> {
    input: Box<dyn BufRead + 'a>,
    text: String,
    line: usize,
}

impl<'a> TraceReader<'a> {
    pub fn new(input: impl Read + 'a) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(64 << 10, input);
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            [GZIP, ..] => Box::new(BufReader::with_capacity(64 << 10, MultiGzDecoder::new(input))),
            _ => Box::new(input),
        };
        Ok(Self { input, text: String::new(), line: 0 })
    }

    /// The number of the line that was read last.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn read(&mut self) -> Result<Option<Recording>, TraceError> {
        loop {
            self.text.clear();
            self.line += 1;
            match self.input.by_ref().take(MAX_LINE as u64 + 1).read_line(&mut self.text)? {
                0 => return Ok(None),
                length if length > MAX_LINE => return Err(TraceError::TooLong),
                _ => {}
            }
            let text = self.text.trim_start_matches('\u{feff}').trim_end();
            if !text.is_empty() {
                return recording(text).map(Some).map_err(TraceError::Malformed);
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a session")]
struct TraceLine {
    id: TraceId,
    agent: String,
    messages: Vec<TraceMessage>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an id must be a string or a number")]
enum TraceId {
    Text(String),
    Number(serde_json::Number),
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct TraceMessage {
    role: String,
    #[serde(default)]
    content: Value,
    tool_calls: Option<Vec<TraceCall>>,
    tool_call_id: Option<TraceId>,
    /// The older form of a call. Its result has the role `function`, and neither has an id.
    function_call: Option<TraceFunction>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool call")]
struct TraceCall {
    id: TraceId,
    #[serde(alias = "custom")]
    function: TraceFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a name")]
struct TraceFunction {
    name: String,
    #[serde(default, alias = "input")]
    arguments: Value,
}

impl From<TraceId> for String {
    fn from(id: TraceId) -> Self {
        match id {
            TraceId::Text(text) => text,
            TraceId::Number(number) => number.to_string(),
        }
    }
}

impl TraceFunction {
    fn into_call(self, id: String) -> RecordedStep {
        // What a model wrote is judged even when it is not JSON.
        let parsed = self.arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        RecordedStep::Call {
            id,
            tool: self.name,
            arguments: parsed.unwrap_or(self.arguments).into(),
        }
    }
}

fn recording(text: &str) -> Result<Recording, String> {
    let line: TraceLine = serde_json::from_str(text)
        .map_err(|error| error.to_string().replace(" at line 1 column ", " at column "))?;
    if line.agent.trim().is_empty() {
        return Err("the agent has no name".to_owned());
    }
    let mut events = Vec::with_capacity(line.messages.len());
    let mut unnamed_calls = 0;
    for (number, message) in (1..).zip(line.messages) {
        let fault = |cause: &str| format!("message {number} {cause}");
        let parts = message.content.as_array().map_or(&[][..], Vec::as_slice);
        if parts.iter().any(|part| part["type"] == "tool_use" || part["type"] == "tool_result") {
            return Err(fault("holds a call or result in Anthropic's format"));
        }
        match message.role.to_ascii_lowercase().as_str() {
            "system" | "developer" | "user" => {
                let texts = parts.iter().map(|part| part.get("text").unwrap_or(part));
                let texts = texts.chain([&message.content]).filter_map(Value::as_str);
                events.push(RecordedStep::Prompt(Vec::from_iter(texts).join("\n")));
            }
            "assistant" => {
                let calls = message.tool_calls.into_iter().flatten();
                events.extend(calls.map(|call| call.function.into_call(call.id.into())));
                if let Some(function) = message.function_call {
                    unnamed_calls += 1;
                    events.push(function.into_call(format!("function_{unnamed_calls}")));
                }
            }
            "tool" => {
                let id = message.tool_call_id.ok_or_else(|| fault("has no tool_call_id"))?;
                events
                    .push(RecordedStep::Result { id: id.into(), content: message.content.into() });
            }
            "function" => {
                let id = format!("function_{unnamed_calls}");
                events.push(RecordedStep::Result { id, content: message.content.into() });
            }
            role => return Err(fault(&format!("has the unknown role {role:.40?}"))),
        }
    }
    Ok(Recording { id: line.id.into(), agent: line.agent, events })
}
