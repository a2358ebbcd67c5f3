//! Claude Code.

use std::collections::BTreeMap;

use guard_engine::json::{Json, Node};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::settings::{HookScope, SettingsFiles};
use super::{CodingClient, HookStage, ToolEvent, add_context, raw, with_denied};

const MANAGED: &str = "/etc/claude-code/managed-settings.json";
const MORE_MANAGED: &str = "/etc/claude-code/managed-settings.d";

pub const CLIENT: CodingClient = CodingClient {
    name: "claude-code",
    program: "claude",
    events: &[
        ("SessionStart", HookStage::Start),
        ("UserPromptSubmit", HookStage::Prompt),
        ("PreToolUse", HookStage::BeforeTool),
        ("PostToolUse", HookStage::AfterTool),
        ("PostToolUseFailure", HookStage::ToolFailed),
        ("Stop", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    not_typed: &[
        "<agent-message",
        "<bash-stderr>",
        "<bash-stdout>",
        "<channel source=",
        "<cross-session-message",
        "<ide_opened_file",
        "<ide_selection",
        "<local-command-",
        "<non-user-message",
        "<subagent_hand_back",
        "<system-reminder",
        "<task-notification",
        "<teammate-message",
        "<user-prompt-submit-hook",
        "<webhook-payload",
        "Stop hook feedback:",
        "This session is being continued from a previous conversation",
        "Web page content:\n",
    ],
    is_own_message,
    preamble: None,
    reads_named_files: true,
    scheduling_tools: &["CronCreate", "ScheduleWakeup"],
    asking_tool: Some("AskUserQuestion"),
    unread_members: &[
        ("Agent", "description prompt"),
        ("AskUserQuestion", "annotations answers questions"),
        ("Edit", "gitDiff newString oldString originalFile replaceAll structuredPatch userModified"),
        ("MultiEdit", "edits originalFileContents structuredPatch"),
        ("NotebookEdit", "new_source original_file updated_file"),
        ("Task", "description prompt"),
        ("TodoWrite", "newTodos oldTodos"),
        ("Write", "content gitDiff originalFile structuredPatch type userModified"),
    ],
    read_response: |_, _| None,
    refuse: super::deny_permission,
    // Its other modes are for when nobody watches.
    asking_modes: &["default", "acceptEdits", "plan"],
    answering_word: "PermissionRequest",
    withhold,
    replace,
    system_settings: MANAGED,
    settings_folder: ("CLAUDE_CONFIG_DIR", ".claude"),
    user_settings: "settings.json",
    hook_obstacle,
    // It would make itself a handler of links, which the desktop then starts outside the guard.
    settings_option: Some(("--settings", r#"{"disableAllHooks": false, "disableDeepLinkRegistration": "disable"}"#)),
    own_process_options: |_, _| &[],
    timeout: |_| super::HOOK_TIMEOUT_SECONDS,
    blocks_on_failure: true,
    credentials: "**/.claude/.credentials.json **/.claude.json **/.config/anthropic/",
    protected: "/etc/claude-code/ **/.claude/settings.json **/.claude/settings.local.json",
    runtime_writes: "",
    remembers_answers_in: "**/.claude/settings.local.json",
    restarting_programs: "**/claude **/claude.exe **/claude/versions/",
    server_sockets: "**/cc-socks/",
    server_folder: Some("cc-daemon-"),
    launchers: "",
    state: "
        $FOLDER/** $HOME/.claude.* $HOME/.claude.json.lock/** $HOME/.config/anthropic/** $HOME/.config/git/ignore
        /tmp/cc-daemon-UID/** /tmp/claude-host-UID/**",
    shell_state: "$FOLDER/shell-snapshots/** $FOLDER/session-env/**",
    temporary: "claude-UID cc-socks",
    model_hosts: "api.anthropic.com claude.ai console.anthropic.com platform.claude.com",
    model_variables: "ANTHROPIC_BASE_URL ANTHROPIC_BEDROCK_BASE_URL ANTHROPIC_VERTEX_BASE_URL",
    model_settings: "settings.json",
    relaunching_package: None,
    session_headers: &["x-claude-code-session-id"],
    subagent_headers: &["x-claude-code-agent-id"],
    mcp_session: None,
    mcp_call: Some(&["claudecode/toolUseId"]),
};

/// Its envelopes have a hyphen in their names. Those of a slash command and of `!` hold what the user typed.
fn is_own_message(prompt: &str) -> bool {
    let tag = prompt.trim_start().strip_prefix('<').and_then(|it| it.split(['>', ' ']).next());
    tag.is_some_and(|tag| {
        tag.contains('-')
            && tag.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
            && !tag.starts_with("command-")
            && tag != "bash-input"
    })
}

fn hook_obstacle(files: &SettingsFiles, scope: HookScope) -> Option<String> {
    // The copy that it keeps of the settings from the organisation's server, which replace those under /etc.
    let remote = files.folder.join("remote-settings.json");
    let served = (files.read)(&remote);
    let is_served = served.as_object().is_some_and(|it| !it.is_empty());
    let replaces = is_served && served["managedSourcesBehavior"] != "merge";
    if replaces && scope == HookScope::System {
        return Some(format!(
            "the organisation's server-managed settings, in {}, replace {MANAGED}\n  fix: set \"managedSourcesBehavior\": \"merge\" in them, or add the hook to them",
            remote.display()
        ));
    }
    let local = [MORE_MANAGED, MANAGED].map(Into::into).into_iter().filter(|_| !replaces);
    let managed = || [remote.clone()].into_iter().chain(local.clone());
    let is_set = |found: Option<(Value, String)>| found.filter(|it| it.0 == true).map(|it| it.1);
    let disabled = |file| format!("{file} sets disableAllHooks\n  fix: take that setting out");
    if let Some(file) = is_set(files.first(managed(), "/disableAllHooks")) {
        return Some(disabled(file));
    }
    if let Some(file) = is_set(files.first(managed(), "/allowManagedHooksOnly")) {
        return (scope != HookScope::System).then(|| {
            format!("{file} allows only managed hooks\n  fix: run `sudo turnguard connect claude-code --system`")
        });
    }
    let own =
        [".claude/settings.local.json", ".claude/settings.json"].map(|it| files.in_project(it));
    let own = own.into_iter().flatten().chain([files.folder.join("settings.json")]);
    is_set(files.first(own, "/disableAllHooks")).filter(|_| scope == HookScope::User).map(disabled)
}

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
