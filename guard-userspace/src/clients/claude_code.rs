//! Claude Code.

use serde_json::{Value, json};

use super::{CodingClient, HookStage, add_context, is_mcp_tool, with_denied};

pub const CLIENT: CodingClient = CodingClient {
    name: "claude-code",
    program: "claude",
    events: &[
        ("UserPromptSubmit", HookStage::Prompt),
        ("PreToolUse", HookStage::BeforeTool),
        ("PostToolUse", HookStage::AfterTool),
        ("PostToolUseFailure", HookStage::ToolFailed),
        ("Stop", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    prompt_appendix: None,
    read_response: |_| None,
    refuse: super::deny_permission,
    withhold,
    replace,
    system_settings: "/etc/claude-code/managed-settings.json",
    settings_folder: ("CLAUDE_CONFIG_DIR", ".claude"),
    user_settings: "settings.json",
    user_hint: None,
    timeout: |_| super::HOOK_TIMEOUT_SECONDS,
    blocks_on_failure: true,
    credentials: "**/.claude/.credentials.json **/.claude.json **/.config/anthropic/",
    protected: "/etc/claude-code/ **/.claude/settings.json **/.claude/settings.local.json",
    runtime_writes: "",
    launchers: "",
    relaunching_package: None,
    session_headers: &["x-claude-code-session-id"],
    mcp_session: None,
    mcp_call: Some("/claudecode~1toolUseId"),
};

/// No hook can replace the output of a tool that failed.
fn replace(event: &Value, response: Value, denied: Option<&str>) -> Option<Value> {
    let old = &event["tool_response"];
    let has_text = old.is_string() || old.is_array() || old.is_object();
    (event["hook_event_name"] == "PostToolUse" && has_text).then(|| {
        let mut answer = add_context(event, denied);
        answer["hookSpecificOutput"]["updatedToolOutput"] = response;
        answer
    })
}

fn withhold(event: &Value, notice: &str, denied: Option<&str>) -> Value {
    let response = match &event["tool_response"] {
        Value::String(_) => notice.into(),
        _ if is_mcp_tool(event) => json!([{"type": "text", "text": notice}]),
        response => emptied(response, notice),
    };
    replace(event, response, denied).unwrap_or_else(|| {
        // The model will read the text, so the turn stops before it can act on it unattended.
        let mut answer = add_context(event, Some(&with_denied(notice, denied)));
        (answer["continue"], answer["stopReason"]) = (false.into(), notice.into());
        answer
    })
}

/// Claude Code ignores a replacement that lacks the tool's own shape. So the shape stays, the longest text
/// becomes the notice, and all other text goes.
fn emptied(response: &Value, notice: &str) -> Value {
    let mut emptied = response.clone();
    if let Some(members) = emptied.as_object_mut() {
        // Claude Code would show the saved copy of a long output instead.
        members.retain(|key, _| !key.starts_with("persistedOutput"));
    }
    let mut texts = Vec::new();
    collect_texts(&mut emptied, &mut texts);
    texts.sort_by_key(|text| text.len());
    texts.iter_mut().for_each(|text| text.clear());
    if let Some(longest) = texts.last_mut() {
        longest.push_str(notice);
    }
    emptied
}

fn collect_texts<'a>(value: &'a mut Value, texts: &mut Vec<&'a mut String>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter_mut().for_each(|item| collect_texts(item, texts)),
        Value::Object(members) => {
            for (key, member) in members {
                let one_word =
                    member.as_str().is_some_and(|word| word.len() <= 32 && !word.contains(' '));
                let selects_the_shape =
                    one_word && ["type", "mode", "status"].contains(&key.as_str());
                if !selects_the_shape {
                    collect_texts(member, texts);
                }
            }
        }
        _ => {}
    }
}
