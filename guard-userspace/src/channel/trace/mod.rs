//! Recorded sessions, in each format that `learn` and `replay` read.

mod anthropic;
mod claude_code;
mod codex;
mod documents;
mod error;
mod messages;
mod otlp;
mod session;
#[cfg(test)]
mod tests;

use std::io::{self, Read};

use self::claude_code::ClaudeTranscripts;
pub use self::claude_code::is_side_folder;
use self::codex::CodexRollouts;
use self::documents::{TraceDocument, TraceDocuments};
pub use self::error::TraceError;
use self::error::{MAX_GATHERED, quoted};
use self::otlp::OtlpExports;
pub use self::session::TraceSession;
use crate::channel::json::JsonView;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum TraceFormat {
    Messages,
    ClaudeCode,
    Codex,
    Otlp,
}

impl TraceFormat {
    fn of(document: JsonView) -> Option<Self> {
        if messages::recognises(document) {
            Some(Self::Messages)
        } else if otlp::recognises(document) {
            Some(Self::Otlp)
        } else if codex::recognises(document) {
            Some(Self::Codex)
        } else {
            claude_code::recognises(document).then_some(Self::ClaudeCode)
        }
    }
}

/// Files with the same one hold parts of the same sessions, and are read by one [`TraceReader`].
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct TraceGroup(TraceFormat, String);

impl TraceGroup {
    /// `None` for a file that stands alone. Its faults are left for the reader to name.
    pub fn of(input: impl Read) -> Option<Self> {
        let mut documents = TraceDocuments::new(input).ok()?;
        while let (_, TraceDocument::Whole(document)) = documents.read().ok()?? {
            let (format, session) = match TraceFormat::of(document) {
                Some(format @ TraceFormat::Otlp) => return Some(Self(format, String::new())),
                Some(format @ TraceFormat::Codex) => (format, Some(codex::session_of(document)?)),
                Some(format @ TraceFormat::ClaudeCode) => {
                    (format, claude_code::session_of(document))
                }
                None if is_record(document) => continue,
                _ => return None,
            };
            if let Some(session) = session {
                return Some(Self(format, session));
            }
        }
        None
    }
}

/// Claude Code's releases add kinds of bookkeeping, and one may come first in a file.
fn is_record(document: JsonView) -> bool {
    let [kind, message, role] = document.pick(["type", "message", "role"]);
    kind.is_string() && message.is_null() && role.is_null()
}

pub struct TraceFile<'a> {
    name: String,
    documents: TraceDocuments<'a>,
    format: Option<TraceFormat>,
    /// The line of the first record that came before the format was known.
    undecided: Option<usize>,
    line: usize,
}

impl<'a> TraceFile<'a> {
    pub fn new(name: String, input: impl Read + 'a) -> io::Result<Self> {
        let documents = TraceDocuments::new(input)?;
        Ok(Self { name, documents, format: None, undecided: None, line: 0 })
    }

    /// Its name, and the line that was read last.
    pub fn place(&self) -> String {
        format!("{}:{}", self.name, self.line)
    }

    /// Whether anything so far has shown it to be a trace.
    pub fn is_recognised(&self) -> bool {
        self.format.is_some()
    }
}

#[derive(Default)]
pub struct TraceReader {
    /// Replaces the name of every session's agent.
    agent: Option<String>,
    claude_code: ClaudeTranscripts,
    codex: CodexRollouts,
    otlp: OtlpExports,
    gathered: usize,
    warnings: Vec<String>,
}

impl TraceReader {
    pub fn new(agent: Option<String>) -> Self {
        Self { agent, ..Self::default() }
    }

    /// The file's next session that stands by itself. Those that take many records come from [`finish`](Self::finish).
    pub fn read(&mut self, file: &mut TraceFile) -> Result<Option<TraceSession>, TraceError> {
        let outcome = self.next_session(file);
        if matches!(outcome, Err(TraceError::Unreadable(_) | TraceError::TooLong)) {
            file.line = file.documents.line();
        }
        Ok(outcome?.map(|session| named(session, self.agent.as_deref())))
    }

    /// The remaining sessions, and warnings about all that was read.
    pub fn finish(mut self) -> (Vec<TraceSession>, Vec<String>) {
        let of_spans = self.otlp.finish(&mut self.warnings);
        let all = self.claude_code.finish().chain(self.codex.finish()).chain(of_spans);
        (all.map(|session| named(session, self.agent.as_deref())).collect(), self.warnings)
    }

    fn next_session(&mut self, file: &mut TraceFile) -> Result<Option<TraceSession>, TraceError> {
        let TraceFile { name, documents, format, undecided, line } = file;
        while let Some((number, document)) = documents.read()? {
            *line = number;
            let document = match document {
                TraceDocument::Whole(document) => document,
                TraceDocument::Broken { cause, is_cut, is_open, is_object } => {
                    match format {
                        None if !is_object => return Err(TraceError::Foreign(cause)),
                        // A client that crashed goes on in the same file when it is resumed.
                        Some(TraceFormat::ClaudeCode) if is_cut => self.claude_code.lose_record(),
                        Some(TraceFormat::Codex) if is_cut => self.codex.lose_record(),
                        Some(_) if is_cut && is_open => {}
                        None | Some(TraceFormat::Messages) => {
                            return Err(TraceError::Malformed(cause));
                        }
                        Some(_) => return Err(TraceError::BadRecord(cause)),
                    }
                    self.warnings.push(format!(
                        "{name}:{line}: the line is cut short, and is left out\n  fix: if it is still being written, run this again later"
                    ));
                    continue;
                }
            };
            let known = match format.or_else(|| TraceFormat::of(document)) {
                Some(known) => known,
                None if is_record(document) => {
                    undecided.get_or_insert(number);
                    continue;
                }
                None => {
                    let cause = format!("{} is no session", quoted(document.source()));
                    return Err(TraceError::Foreign(cause));
                }
            };
            if format.replace(known).is_none() {
                self.claude_code.begin_file(name);
                self.codex.begin_file(name);
                *undecided = undecided.filter(|_| known != TraceFormat::ClaudeCode);
                if undecided.is_some() {
                    break;
                }
            }
            match known {
                TraceFormat::Messages => {
                    let place = format!("{name}:{line}");
                    let session = messages::session(document, place, self.agent.is_some());
                    return session.map(Some).map_err(TraceError::Malformed);
                }
                TraceFormat::ClaudeCode => self.claude_code.add(document),
                TraceFormat::Codex => self.codex.add(document),
                TraceFormat::Otlp => self.otlp.add(document),
            }
            .map_err(TraceError::BadRecord)?;
            self.gathered += document.source().len();
            if self.gathered > MAX_GATHERED {
                return Err(TraceError::TooMuch);
            }
        }
        let Some(first) = *undecided else { return Ok(None) };
        *line = first;
        Err(TraceError::Foreign("this record is of no known format".into()))
    }
}

fn named(mut session: TraceSession, agent: Option<&str>) -> TraceSession {
    if let Some(agent) = agent {
        (session.recording.agent, session.names_agent) = (agent.into(), true);
    }
    session
}
