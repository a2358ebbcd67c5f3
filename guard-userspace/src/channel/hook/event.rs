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
}

impl<'a> HookEvent<'a> {
    pub fn new(event: JsonView<'a>) -> Self {
        let [name, session, subagent, prompt, call, tool, input, response, error, mode] = event
            .pick([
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
            ]);
        Self { name, session, subagent, prompt, call, tool, input, response, error, mode }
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
