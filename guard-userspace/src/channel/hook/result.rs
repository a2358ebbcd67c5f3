//! The event after a tool: what the model will read of it, and the answer that changes that.

use guard_engine::json::Json;
use guard_engine::protocol::{Channel, ToolResult};

use super::event::HookEvent;
use super::{conversation, with_notice};
use crate::channel::client::{DaemonClient, Handling, Review};
use crate::channel::json::{JsonText, JsonView};
use crate::channel::mcp::content;
use crate::clients::{self, CodingClient, HookStage};

pub fn report(
    (client, stage): (&CodingClient, HookStage),
    event: &HookEvent,
    (id, tool): (String, String),
    daemon: &mut DaemonClient,
) -> Option<JsonText> {
    let is_asking = client.asking_tool == Some(&tool);
    let answers = if is_asking { event.response.get("answers") } else { JsonView::NULL };
    let answers = Vec::from_iter(answers.members().filter_map(|(_, it)| it.as_str())).join("\n");
    let ((content, is_error), arguments) = (read(client, event, stage), event.input.to_json());
    let (session, tool, channel) = (event.session(), Some(tool), Channel::Hook);
    let result =
        ToolResult { session, id, content, is_error, channel, tool, arguments, was_read: false };
    let review = daemon.result(result);
    if !answers.is_empty() {
        conversation::typed_by_user(event, &answers, daemon);
    }
    answer(client, event, review)
}

/// The tool's response as an MCP result, if it is one.
fn mcp_result(event: &HookEvent) -> Option<JsonText> {
    match event.response {
        _ if !event.is_mcp_tool() => None,
        blocks if blocks.is_array() => Some(JsonText::object([("content", blocks)])),
        result => result.get("content").is_array().then(|| result.into()),
    }
}

/// Tells the members of the response that only the client reads, if this tool has any.
fn unread(client: &CodingClient, event: &HookEvent) -> Option<impl Fn(&str) -> bool> {
    let (_, keys) = client.unread_members.iter().find(|(tool, _)| event.tool == *tool)?;
    event.response.is_object().then_some(|key: &str| keys.split(' ').any(|unread| unread == key))
}

/// What the model will read, and whether it is a failure.
fn read(client: &CodingClient, event: &HookEvent, stage: HookStage) -> (Json, bool) {
    let response = event.response;
    if stage == HookStage::ToolFailed {
        (event.error.to_json(), true)
    } else if let Some((text, failed)) =
        (client.read_response)(&event.tool.text(), response.to_raw())
    {
        (text.as_str().into(), failed)
    } else if let Some(result) = mcp_result(event) {
        (content::readable(result.view()).into_json(), result.view().get("isError").is_true())
    } else if let Some(is_unread) = unread(client, event) {
        (JsonText::object(response.members().filter(|(key, _)| !is_unread(key))).into_json(), false)
    } else {
        (response.to_json(), false)
    }
}

pub fn answer(client: &CodingClient, event: &HookEvent, review: Review) -> Option<JsonText> {
    if review.handling == Handling::Pass && review.denied_effects.is_none() {
        return None;
    }
    let (denied, seen) = (review.denied_effects.as_deref(), event.to_tool_event());
    let answer = match review.handling {
        Handling::Pass => None,
        Handling::Withhold(notice) => Some((client.withhold)(&seen, &notice, denied)),
        Handling::Replace(marked) => {
            let replaced = (client.replace)(
                &seen,
                marked_response(client, event, &marked, review.masked).view().to_raw(),
                denied,
            );
            // Where a hook can only make the tool fail, the masked text is that failure's. Nothing hides a failure's own.
            let must_hide =
                review.masked && client.stage(&seen.name) != Some(HookStage::ToolFailed);
            replaced.or_else(|| {
                must_hide.then(|| {
                    let text =
                        marked.root().as_str().map_or_else(|| marked.to_string(), str::to_owned);
                    (client.withhold)(
                        &seen,
                        &format!("The tool ran. turnguard masked a secret in its result:\n{text}"),
                        denied,
                    )
                })
            })
        }
    };
    (answer.map(|answer| JsonText::of(&answer)))
        .or_else(|| denied.is_some().then(|| clients::add_context(&seen, denied).into()))
        .map(|answer| with_notice(answer, review.notice))
}

/// The marked content, in the form that `tool_response` had.
fn marked_response(
    client: &CodingClient,
    event: &HookEvent,
    marked: &Json,
    masked: bool,
) -> JsonText {
    if let Some(result) = mcp_result(event) {
        let result = content::mark(result.view(), marked, masked);
        return if event.response.is_array() {
            result.view().get("content").into()
        } else {
            result
        };
    }
    let marked = JsonText::of(marked);
    let Some(is_unread) = unread(client, event) else { return marked };
    let left_out = event.response.members().filter(|(key, _)| is_unread(key));
    JsonText::object(marked.view().members().chain(left_out))
}
