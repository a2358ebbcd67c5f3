//! The hooks of coding clients: one event in, at most one answer out.

#[cfg(test)]
mod tests;

use guard_engine::protocol::{CallMessage, Channel, Message, Prompt, ToolResult};
use serde_json::{Value, json};

use super::client::{DaemonClient, Decision, Handling, Review};
use super::mcp::content;
use super::unique_id;
use crate::clients::{self, CodingClient, HookStage};

#[derive(Debug, PartialEq)]
pub enum HookAnswer {
    /// No objection. An explicit approval would skip the user's own permission prompts.
    Silence,
    Json(Value),
    /// Exit code 2 with this on stderr, which every client takes as a refusal of whatever the event was.
    Block(String),
}

/// `unread` says why the event is only an outline, if it is.
pub fn answer(
    client: &CodingClient,
    event: &Value,
    unread: Option<&str>,
    daemon: &mut DaemonClient,
) -> HookAnswer {
    let stage = match stage(client, event) {
        Ok(Some(stage)) => stage,
        Ok(None) => return HookAnswer::Silence,
        Err(cause) => return give_up(unread.unwrap_or(&cause), daemon),
    };
    let (session, channel) = (text(event, "session_id").map(String::from), Channel::Hook);
    let id = text(event, "tool_use_id").map_or_else(unique_id, String::from);
    let tool = text(event, "tool_name").map(String::from).ok_or("the event has no tool_name");
    let (tool, arguments) = (unread.map_or(tool, Err), event["tool_input"].clone());
    let answer = match (stage, tool) {
        // A lost prompt only makes later calls look less trustworthy, and those are refused if the daemon stays away.
        (HookStage::Prompt, _) => {
            let subagent = text(event, "agent_id").is_some();
            let text = typed_by_user(text(event, "prompt").unwrap_or_default()).into();
            _ = daemon.send(Message::Prompt(Prompt { session, text, subagent, channel }));
            None
        }
        (HookStage::End, _) => {
            _ = daemon.send(Message::Cancel { session, id: None });
            None
        }
        (HookStage::BeforeTool, Err(cause)) => to_call(client, daemon.unjudged_call(&cause)),
        (HookStage::BeforeTool, Ok(_)) if runs_a_hook(&arguments) => {
            Some((client.refuse)("A tool may not run turnguard's hook, so this call did not run."))
        }
        (HookStage::BeforeTool, Ok(tool)) => to_call(
            client,
            daemon.call(CallMessage { session, id, tool, arguments: arguments.into(), channel }),
        ),
        (_, Err(cause)) => to_result(client, event, daemon.unjudged_result(&cause)),
        (HookStage::AfterTool | HookStage::ToolFailed, Ok(tool)) => {
            let (tool, (content, is_error)) = (Some(tool), result(client, event, stage));
            let result = ToolResult {
                session,
                id,
                content: content.into(),
                is_error,
                channel,
                tool,
                arguments: arguments.into(),
            };
            to_result(client, event, daemon.result(result))
        }
    };
    answer.map_or(HookAnswer::Silence, HookAnswer::Json)
}

/// The answer when it is not even known which event this is.
pub fn give_up(cause: &str, daemon: &mut DaemonClient) -> HookAnswer {
    if daemon.tolerates(&cause) {
        return HookAnswer::Silence;
    }
    HookAnswer::Block(format!("turnguard could not judge this step, so it is refused: {cause}"))
}

fn text<'a>(event: &'a Value, field: &str) -> Option<&'a str> {
    event[field].as_str().filter(|text| !text.is_empty())
}

/// `None` for an event that the hook is not registered for.
fn stage(client: &CodingClient, event: &Value) -> Result<Option<HookStage>, String> {
    let name = text(event, "hook_event_name").ok_or("the event has no hook_event_name")?;
    let about_a_tool = |stage| matches!(stage, Some(HookStage::BeforeTool | HookStage::AfterTool));
    match (client.stage(name), clients::ALL.iter().find(|other| about_a_tool(other.stage(name)))) {
        (None, Some(other)) => Err(format!(
            "{name} is not an event of {}\n  fix: set the hook up with `turnguard connect {}`",
            client.name, other.name
        )),
        (stage, _) => Ok(stage),
    }
}

fn typed_by_user(prompt: &str) -> &str {
    let appendices = clients::ALL.iter().filter_map(|client| prompt.find(client.prompt_appendix?));
    &prompt[..appendices.min().unwrap_or(prompt.len())]
}

/// The probes would take a tool's shell with this command for the hook's own, and trust it as a channel.
fn runs_a_hook(arguments: &Value) -> bool {
    let command = arguments["command"].as_str().unwrap_or_default().trim();
    clients::hook_commands().any(|hook| hook == command)
}

/// The tool's response as an MCP result, if it is one.
fn mcp_result(event: &Value) -> Option<Value> {
    match &event["tool_response"] {
        _ if !clients::is_mcp_tool(event) => None,
        blocks @ Value::Array(_) => Some(json!({"content": blocks})),
        result => result["content"].is_array().then(|| result.clone()),
    }
}

/// What the model will read, and whether it is a failure.
fn result(client: &CodingClient, event: &Value, stage: HookStage) -> (Value, bool) {
    if stage == HookStage::ToolFailed {
        (event["error"].clone(), true)
    } else if let Some((text, failed)) = (client.read_response)(&event["tool_response"]) {
        (text.into(), failed)
    } else if let Some(result) = mcp_result(event) {
        (content::readable(&result), result["isError"] == true)
    } else {
        (event["tool_response"].clone(), false)
    }
}

fn to_call(client: &CodingClient, decision: Decision) -> Option<Value> {
    let Decision::Refuse { reason, .. } = decision else { return None };
    Some((client.refuse)(&reason))
}

fn to_result(client: &CodingClient, event: &Value, review: Review) -> Option<Value> {
    let denied = review.denied_effects.as_deref();
    let answer = match review.handling {
        Handling::Pass => None,
        Handling::Withhold(notice) => Some((client.withhold)(event, &notice, denied)),
        Handling::Replace(marked) => {
            (client.replace)(event, marked_response(event, marked), denied)
        }
    };
    answer.or_else(|| denied.is_some().then(|| clients::add_context(event, denied)))
}

/// The marked content, in the form that `tool_response` had.
fn marked_response(event: &Value, marked: Value) -> Value {
    let Some(mut result) = mcp_result(event) else { return marked };
    content::mark(&mut result, &marked);
    if event["tool_response"].is_array() { result["content"].clone() } else { result }
}
