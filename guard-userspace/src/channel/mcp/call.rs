//! One call, as the proxy reports it to the daemon.

use guard_engine::json::Json;
use guard_engine::protocol::{CallMessage, Channel, ToolResult};

use crate::channel::client::{DaemonClient, Decision, Review};
use crate::channel::unique_id;

#[derive(Clone)]
pub struct McpCall {
    pub session: Option<String>,
    pub id: String,
    pub tool: String,
    pub arguments: Json,
    /// Only a tool's result can be an `isError`; resources and prompts fail with a JSON-RPC error.
    pub from_tool: bool,
}

impl McpCall {
    /// Stands in for the call when a server writes to the model outside any result that we know.
    pub fn stand_in(tool: &str, cause: Option<&Self>) -> Self {
        Self {
            session: cause.and_then(|call| call.session.clone()),
            id: unique_id(),
            tool: tool.into(),
            arguments: cause.map(|call| call.arguments.clone()).unwrap_or_default(),
            from_tool: true,
        }
    }

    pub fn judge(&self, daemon: &mut DaemonClient, can_ask: bool) -> Decision {
        let Self { session, id, tool, arguments, .. } = self.clone();
        daemon.call(CallMessage {
            session,
            id,
            tool,
            arguments,
            channel: Channel::Mcp,
            can_ask,
            subagent: false,
        })
    }

    pub fn review(self, daemon: &mut DaemonClient, (content, is_error): (Json, bool)) -> Review {
        let Self { session, id, tool, arguments, .. } = self;
        let (tool, channel) = (Some(tool), Channel::Mcp);
        daemon.result(ToolResult {
            session,
            id,
            content,
            is_error,
            channel,
            tool,
            arguments,
            was_read: false,
        })
    }

    pub fn cancel(&self, daemon: &mut DaemonClient) {
        daemon.cancel(self.session.clone(), self.id.clone());
    }
}
