//! Why a trace is refused.

use std::io;

use guard_engine::redact;

/// The longest line or pretty-printed file, in bytes.
pub const MAX_LINE: usize = 256 << 20;
/// The most bytes of records that are read before their sessions can be judged.
pub const MAX_GATHERED: usize = 2048 << 20;

const FORMATS: &str = "give a transcript of Claude Code or Codex, OTLP JSON, or one session a line as \
    {\"id\", \"agent\", \"messages\"}, with messages in OpenAI's or Anthropic's format";

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("{0}\n  fix: check that the file is a whole trace, plain or in gzip or zstd")]
    Unreadable(#[from] io::Error),
    #[error("the session is longer than {} MiB\n  fix: split it into several", MAX_LINE >> 20)]
    TooLong,
    #[error(
        "over {} MiB of records belong together\n  fix: give fewer files at a time, or split this one",
        MAX_GATHERED >> 20
    )]
    TooMuch,
    /// Nothing in the file says that it is a trace.
    #[error("{}\n  fix: {FORMATS}", inert(.0))]
    Foreign(String),
    #[error("{}\n  fix: {FORMATS}", inert(.0))]
    Malformed(String),
    #[error("{}\n  fix: mend or delete that line in a copy of the file, or leave the file out", inert(.0))]
    BadRecord(String),
}

fn inert(cause: &str) -> String {
    redact::text(cause).replace(char::is_control, " ")
}

/// Redacted before it is cut, since half a secret is not recognisable.
pub fn quoted(text: &str) -> String {
    format!("{:?}", String::from_iter(redact::text(text).chars().take(40)))
}
