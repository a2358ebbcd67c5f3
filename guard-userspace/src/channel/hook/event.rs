//! What each agent's hook events say.

use serde_json::{Value, json};

use super::Dialect;
use crate::channel::mcp::content;
use crate::channel::unique_id;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Prompt,
    Before,
    After,
    /// Claude Code's event for a tool that failed, whose output no hook can replace.
    Failed,
    /// Calls that are still open will get no result.
    End,
}

impl Dialect {
    pub(super) fn stages(self) -> &'static [(&'static str, Stage)] {
        use Stage::{After, Before, End, Failed, Prompt};
        match self {
            Self::ClaudeCode => &[
                ("UserPromptSubmit", Prompt),
                ("PreToolUse", Before),
                ("PostToolUse", After),
                ("PostToolUseFailure", Failed),
                ("Stop", End),
                ("SessionEnd", End),
            ],
            Self::Codex => &[
                ("UserPromptSubmit", Prompt),
                ("PreToolUse", Before),
                ("PostToolUse", After),
                ("Stop", End),
                ("SessionEnd", End),
            ],
            Self::Gemini => &[
                ("BeforeAgent", Prompt),
                ("BeforeTool", Before),
                ("AfterTool", After),
                ("AfterAgent", End),
                ("SessionEnd", End),
            ],
        }
    }

    fn stage(self, event: &str) -> Option<Stage> {
        self.stages().iter().find(|(name, _)| *name == event).map(|(_, stage)| *stage)
    }
}

pub struct Event<'a> {
    pub dialect: Dialect,
    pub fields: &'a Value,
}

impl Event<'_> {
    /// `None` for an event that does not concern us.
    pub fn stage(&self) -> Result<Option<Stage>, String> {
        let name = self.text("hook_event_name").ok_or("the event has no hook_event_name")?;
        let stage = self.dialect.stage(name);
        let foreign = Dialect::ALL
            .into_iter()
            .find(|other| matches!(other.stage(name), Some(Stage::Before | Stage::After)));
        match (stage, foreign) {
            (None, Some(other)) => Err(format!(
                "{name} is not an event of {}\n  fix: set the hook up with `turnguard connect {}`",
                self.dialect.name(),
                other.name()
            )),
            _ => Ok(stage),
        }
    }

    pub fn session(&self) -> Option<String> {
        self.text("session_id").map(String::from)
    }

    /// The text, and whether a model wrote it.
    pub fn prompt(&self) -> (String, bool) {
        let text = self.text("prompt").unwrap_or_default();
        // Gemini CLI appends the files that the user named with `@`, and the user did not write those.
        let typed = text.split("\n--- Content from referenced files ---").next().unwrap_or(text);
        (typed.into(), self.text("agent_id").is_some())
    }

    /// The id, tool and arguments. Gemini CLI has no ids: the daemon pairs its events by tool and arguments.
    pub fn call(&self) -> Result<(String, String, Value), &'static str> {
        let tool = self.text("tool_name").ok_or("the event has no tool_name")?;
        let id = self.text("tool_use_id").map_or_else(unique_id, String::from);
        Ok((id, tool.into(), self.fields["tool_input"].clone()))
    }

    /// The probes could not tell such a shell from the hook's own.
    pub fn runs_a_hook(&self) -> bool {
        self.fields["tool_input"]["command"].as_str().is_some_and(|command| {
            Dialect::ALL
                .iter()
                .flat_map(|dialect| dialect.commands())
                .any(|hook| hook == command.trim())
        })
    }

    pub fn is_mcp(&self) -> bool {
        self.text("tool_name").is_some_and(|tool| tool.starts_with("mcp__"))
    }

    /// The tool's response as an MCP result, if it is one.
    pub fn mcp_result(&self) -> Option<Value> {
        match &self.fields["tool_response"] {
            blocks @ Value::Array(_) if self.is_mcp() => Some(json!({"content": blocks})),
            result if self.is_mcp() && result["content"].is_array() => Some(result.clone()),
            _ => None,
        }
    }

    /// What the model will read, and whether it is a failure.
    pub fn result(&self, stage: Stage) -> (Value, bool) {
        let response = &self.fields["tool_response"];
        if stage == Stage::Failed {
            (self.fields["error"].clone(), true)
        } else if self.dialect == Dialect::Gemini && response.get("llmContent").is_some() {
            let error = response["error"]["message"].as_str();
            let mut texts = gemini_texts(&response["llmContent"]);
            texts.extend(error.map(String::from).filter(|error| !texts.contains(error)));
            (texts.join("\n").into(), error.is_some())
        } else if let Some(result) = self.mcp_result() {
            (content::readable(&result), result["isError"] == true)
        } else {
            (response.clone(), false)
        }
    }

    fn text(&self, field: &str) -> Option<&str> {
        self.fields[field].as_str().filter(|text| !text.is_empty())
    }
}

/// The text of each part, without the client's wrapper, which would hide that a result is JSON.
fn gemini_texts(content: &Value) -> Vec<String> {
    match content {
        Value::String(text) => {
            let inner = text.strip_prefix("<untrusted_context>\n");
            let inner = inner.and_then(|inner| inner.strip_suffix("\n</untrusted_context>"));
            vec![inner.unwrap_or(text).into()]
        }
        Value::Array(parts) => parts.iter().flat_map(gemini_texts).collect(),
        Value::Null => Vec::new(),
        part if part["text"].is_string() => gemini_texts(&part["text"]),
        part if part["inlineData"].is_object() => Vec::new(),
        part => vec![part.to_string()],
    }
}
