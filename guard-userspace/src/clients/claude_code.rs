//! Claude Code.

use std::collections::BTreeMap;

use guard_engine::json::{Json, Node};
use serde::{Serialize, Serializer};
use serde_json::json;
use serde_json::value::RawValue;

use super::{CodingClient, HookStage, ToolEvent, add_context, raw, with_denied};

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
    // Its other modes are for when nobody watches.
    asking_modes: &["default", "acceptEdits", "plan"],
    answering_word: "PermissionRequest",
    withhold,
    replace,
    system_settings: "/etc/claude-code/managed-settings.json",
    settings_folder: ("CLAUDE_CONFIG_DIR", ".claude"),
    user_settings: "settings.json",
    user_hint: None,
    settings_option: Some(("--settings", r#"{"disableAllHooks": false}"#)),
    timeout: |_| super::HOOK_TIMEOUT_SECONDS,
    blocks_on_failure: true,
    credentials: "**/.claude/.credentials.json **/.claude.json **/.config/anthropic/",
    protected: "/etc/claude-code/ **/.claude/settings.json **/.claude/settings.local.json",
    runtime_writes: "",
    launchers: "",
    state: "$FOLDER/** $HOME/.claude.*",
    shell_state: "$FOLDER/shell-snapshots/** $FOLDER/session-env/**",
    temporary: "claude-UID cc-socks",
    model_hosts: "api.anthropic.com claude.ai console.anthropic.com platform.claude.com",
    model_variables: "ANTHROPIC_BASE_URL ANTHROPIC_BEDROCK_BASE_URL ANTHROPIC_VERTEX_BASE_URL",
    model_settings: "settings.json",
    relaunching_package: None,
    session_headers: &["x-claude-code-session-id"],
    mcp_session: None,
    mcp_call: Some(&["claudecode/toolUseId"]),
};

/// No hook can replace the output of a tool that failed.
fn replace(event: &ToolEvent, response: &RawValue, denied: Option<&str>) -> Option<Box<RawValue>> {
    let has_text = event.response.get().starts_with(['"', '[', '{']);
    (event.name == "PostToolUse" && has_text).then(|| {
        let (name, context) = (raw(&event.name), denied.map(|denied| raw(&denied)));
        let mut output =
            BTreeMap::from([("hookEventName", &*name), ("updatedToolOutput", response)]);
        output.extend(context.as_deref().map(|context| ("additionalContext", context)));
        raw(&BTreeMap::from([("hookSpecificOutput", output)]))
    })
}

fn withhold(event: &ToolEvent, notice: &str, denied: Option<&str>) -> Box<RawValue> {
    let response = match event.response {
        text if text.get().starts_with('"') => raw(&notice),
        _ if event.is_mcp_tool => raw(&json!([{"type": "text", "text": notice}])),
        response => emptied(response, notice),
    };
    replace(event, &response, denied).unwrap_or_else(|| {
        // The model will read the text, so the turn stops before it can act on it unattended.
        let mut answer = add_context(event, Some(&with_denied(notice, denied)));
        (answer["continue"], answer["stopReason"]) = (false.into(), notice.into());
        raw(&answer)
    })
}

/// Claude Code ignores a replacement that lacks the tool's own shape. So the shape stays, the longest text
/// becomes the notice, and all other text goes.
fn emptied(response: &RawValue, notice: &str) -> Box<RawValue> {
    let response = Json::from(response);
    let longest = longest_text(response.root()).map(|(_, position)| position);
    raw(&Emptied { node: response.root(), longest, notice })
}

/// Its length and position.
fn longest_text(node: Node) -> Option<(usize, usize)> {
    let members = kept_members(node).filter(|&(key, member)| !selects_the_shape(key, member));
    let inside = members.map(|(_, member)| member).chain(node.items()).filter_map(longest_text);
    node.as_str().map(|text| (text.len(), node.position())).or_else(|| inside.max())
}

/// Given the path of a long output's saved copy, Claude Code would show that instead.
fn kept_members(node: Node<'_>) -> impl Iterator<Item = (&str, Node<'_>)> {
    node.members().filter(|(key, _)| !key.starts_with("persistedOutput"))
}

fn selects_the_shape(key: &str, member: Node) -> bool {
    ["type", "mode", "status"].contains(&key)
        && member.as_str().is_some_and(|word| word.len() <= 32 && !word.contains(' '))
}

#[derive(Clone, Copy)]
struct Emptied<'a> {
    node: Node<'a>,
    longest: Option<usize>,
    notice: &'a str,
}

impl Serialize for Emptied<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { node, longest, notice } = *self;
        if node.is_string() {
            serializer.serialize_str(if longest == Some(node.position()) { notice } else { "" })
        } else if node.is_array() {
            serializer.collect_seq(node.items().map(|node| Self { node, ..*self }))
        } else if node.is_object() {
            serializer.collect_map(kept_members(node).map(|(key, node)| match node.as_str() {
                Some(word) if selects_the_shape(key, node) => {
                    (key, Self { node, longest: Some(node.position()), notice: word })
                }
                _ => (key, Self { node, ..*self }),
            }))
        } else {
            node.serialize(serializer)
        }
    }
}
