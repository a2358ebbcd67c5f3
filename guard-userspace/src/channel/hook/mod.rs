//! The hooks of coding agents: one event in, at most one answer out.

mod answer;
mod event;
#[cfg(test)]
mod tests;

use guard_engine::protocol::{CallMessage, Channel, Message, Prompt, ToolResult};
use serde_json::Value;

use self::event::{Event, Stage};
use super::client::{Client, Decision};

/// Where the package puts the binary.
pub const INSTALLED: &str = "/usr/bin/turnguard";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Dialect {
    ClaudeCode,
    Codex,
    Gemini,
}

impl Dialect {
    pub const ALL: [Self; 3] = [Self::ClaudeCode, Self::Codex, Self::Gemini];

    pub fn name(self) -> &'static str {
        match self {
            Self::ClaudeCode => "claude-code",
            Self::Codex => "codex",
            Self::Gemini => "gemini",
        }
    }

    /// The only shell commands that the probes take for this hook: by search path, and as installed.
    pub fn commands(self) -> [String; 2] {
        ["turnguard", INSTALLED].map(|program| format!("{program} hook {}", self.name()))
    }

    /// The events that the hook must be registered for, and whether each is about a tool.
    pub fn events(self) -> impl Iterator<Item = (&'static str, bool)> {
        let about_a_tool = |stage| matches!(stage, Stage::Before | Stage::After | Stage::Failed);
        self.stages().iter().map(move |&(name, stage)| (name, about_a_tool(stage)))
    }
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    /// No objection. An explicit approval would skip the user's own permission prompts.
    Silence,
    Json(Value),
    /// Exit code 2 with this on stderr, which every agent takes as a refusal of whatever the event was.
    Block(String),
}

/// `unread` says why the event is only an outline, if it is.
pub fn answer(
    dialect: Dialect,
    event: &Value,
    unread: Option<&str>,
    daemon: &mut Client,
) -> Answer {
    let event = Event { dialect, fields: event };
    let stage = match event.stage() {
        Ok(Some(stage)) => stage,
        Ok(None) => return Answer::Silence,
        Err(cause) => return give_up(unread.unwrap_or(&cause), daemon),
    };
    let (session, channel) = (event.session(), Channel::Hook);
    let call = unread.map_or_else(|| event.call(), Err);
    match stage {
        // A lost prompt only makes later calls look less trustworthy, and those are refused if the daemon stays away.
        Stage::Prompt => {
            let (text, subagent) = event.prompt();
            _ = daemon.send(Message::Prompt(Prompt { session, text, subagent, channel }));
            Answer::Silence
        }
        Stage::End => {
            _ = daemon.send(Message::Cancel { session, id: None });
            Answer::Silence
        }
        Stage::Before => {
            let decision = match call {
                Err(cause) => daemon.unjudged_call(&cause),
                Ok(_) if event.runs_a_hook() => Decision::Refuse {
                    reason: "A tool may not run turnguard's hook, so this call did not run.".into(),
                    story: None,
                },
                Ok((id, tool, arguments)) => {
                    daemon.call(CallMessage { session, id, tool, arguments, channel })
                }
            };
            answer::to_call(dialect, decision)
        }
        Stage::After | Stage::Failed => {
            let review = match call {
                Err(cause) => daemon.unjudged_result(&cause),
                Ok((id, tool, arguments)) => {
                    let (tool, (content, is_error)) = (Some(tool), event.result(stage));
                    daemon.result(ToolResult {
                        session,
                        id,
                        content,
                        is_error,
                        channel,
                        tool,
                        arguments,
                    })
                }
            };
            answer::to_result(&event, stage, review)
        }
    }
}

/// The answer when it is not even known which event this is.
pub fn give_up(cause: &str, daemon: &mut Client) -> Answer {
    if daemon.tolerates(&cause) {
        return Answer::Silence;
    }
    Answer::Block(format!("turnguard could not judge this step, so it is refused: {cause}"))
}
