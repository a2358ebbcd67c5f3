//! The members of a hook's event, which every client names alike.

use crate::channel::json::JsonView;
use crate::clients::ToolEvent;

/// A member that is missing is null.
pub struct HookEvent<'a> {
    pub name: JsonView<'a>,
    pub session: JsonView<'a>,
    pub subagent: JsonView<'a>,
    pub prompt: JsonView<'a>,
    pub call: JsonView<'a>,
    pub tool: JsonView<'a>,
    pub input: JsonView<'a>,
    pub response: JsonView<'a>,
    pub error: JsonView<'a>,
    pub mode: JsonView<'a>,
    /// Of a session, or of a prompt.
    pub source: JsonView<'a>,
    pub folder: JsonView<'a>,
    pub background: JsonView<'a>,
    pub scheduled: JsonView<'a>,
}

impl<'a> HookEvent<'a> {
    pub fn new(event: JsonView<'a>) -> Self {
        let [
            name,
            session,
            subagent,
            prompt,
            call,
            tool,
            input,
            response,
            error,
            mode,
            source,
            folder,
            background,
            scheduled,
        ] = event.pick([
            "hook_event_name",
            "session_id",
            "agent_id",
            "prompt",
            "tool_use_id",
            "tool_name",
            "tool_input",
            "tool_response",
            "error",
            "permission_mode",
            "source",
            "cwd",
            "background_tasks",
            "session_crons",
        ]);
        Self {
            name,
            session,
            subagent,
            prompt,
            call,
            tool,
            input,
            response,
            error,
            mode,
            source,
            folder,
            background,
            scheduled,
        }
    }

    pub fn session(&self) -> Option<String> {
        text(self.session)
    }

    pub fn is_subagents(&self) -> bool {
        text(self.subagent).is_some()
    }

    pub fn is_mcp_tool(&self) -> bool {
        self.tool.text().starts_with("mcp__")
    }

    pub fn to_tool_event(&self) -> ToolEvent<'a> {
        ToolEvent {
            name: self.name.text(),
            is_mcp_tool: self.is_mcp_tool(),
            response: self.response.to_raw(),
        }
    }
}

pub fn text(field: JsonView) -> Option<String> {
    Some(field.text().into_owned()).filter(|text| !text.is_empty())
}
