//! Stories in the daemon's log: with fields under journald, and as plain lines elsewhere.

use std::env;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;

use guard_engine::story::Headline;

use crate::paths;
use crate::report::inert;

/// Lets `journalctl MESSAGE_ID=…` select stories on any host.
const MESSAGE_ID: &str = "5f1c7a0be3d94c62a8b7d04e9c31f6a5";

#[derive(Clone, Copy)]
pub enum Log {
    Journal,
    StandardError,
}

impl Log {
    pub fn of_this_process() -> Self {
        let journalled = env::var_os("JOURNAL_STREAM").is_some() && paths::journal().exists();
        if journalled { Self::Journal } else { Self::StandardError }
    }

    pub fn record(self, story: &Headline) -> String {
        let Headline { id, agent, outcome, summary, .. } = story;
        let pod = story.pod.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
        let message = format!("story {id}, {agent}{pod}, {outcome}: {summary}");
        if let Self::StandardError = self {
            return format!("{}\n", inert::line(&message));
        }
        let fields = [
            ("MESSAGE", message.as_str()),
            ("MESSAGE_ID", MESSAGE_ID),
            ("PRIORITY", "4"),
            ("SYSLOG_IDENTIFIER", "turnguard"),
            ("TURNGUARD_STORY", &id.to_string()),
            ("TURNGUARD_AGENT", agent),
            ("TURNGUARD_SESSION", story.session.as_deref().unwrap_or_default()),
            ("TURNGUARD_OUTCOME", &outcome.to_string()),
            ("TURNGUARD_RULE", &story.rule),
        ];
        fields.iter().map(|(name, value)| format!("{name}={}\n", inert::line(value))).collect()
    }

    pub fn write(self, record: &str) -> io::Result<()> {
        match self {
            Self::Journal => {
                UnixDatagram::unbound()?.send_to(record.as_bytes(), paths::journal()).map(drop)
            }
            Self::StandardError => io::stderr().write_all(record.as_bytes()),
        }
    }
}
