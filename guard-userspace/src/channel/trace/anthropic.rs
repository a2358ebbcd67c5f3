//! The blocks of Anthropic's messages.

use guard_engine::json::Json;
use guard_engine::replay::RecordedStep;

use super::session::{arguments, id, untrusted};
use crate::channel::json::{JsonText, JsonView};
use crate::channel::mcp::content;

pub enum AnthropicBlock {
    Step(RecordedStep),
    /// The provider ran it, so no channel could have stopped it.
    ProviderCall,
    Other,
}

pub fn block(block: JsonView, by_model: bool) -> Result<AnthropicBlock, String> {
    let [kind, own_id, name, input, call, content, source] =
        block.pick(["type", "id", "name", "input", "tool_use_id", "content", "source"]);
    let step = match &*kind.text() {
        "tool_use" if !by_model => return Err("holds a call, and its role is not assistant".into()),
        "tool_use" if input.is_null() => return Err("has a call with no input".into()),
        "tool_use" => RecordedStep::Call {
            id: id(own_id).ok_or("has a call with no id")?,
            tool: name.as_str().ok_or("has a call with no name")?.into(),
            arguments: arguments(input.to_json()),
        },
        "server_tool_use" | "mcp_tool_use" => return Ok(AnthropicBlock::ProviderCall),
        kind if kind == "tool_result" || kind.ends_with("_tool_result") => RecordedStep::Result {
            id: id(call).ok_or("has a result with no tool_use_id")?,
            content: readable(content),
        },
        "compaction" => RecordedStep::Untrusted(content.text().into()),
        "document" if source.get("type") == "base64" => RecordedStep::Untrusted(String::new()),
        "document" | "search_result" => untrusted(block.to_json().root()),
        _ => return Ok(AnthropicBlock::Other),
    };
    Ok(AnthropicBlock::Step(step))
}

/// A list of blocks gets the shape that the live channels give it, so that a baseline's labels fit both.
pub fn readable(content: JsonView) -> Json {
    if content.is_array() {
        content::readable(JsonText::object([("content", content)]).view()).into_json()
    } else {
        content.to_json()
    }
}
