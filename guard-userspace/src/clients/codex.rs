//! Codex.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::settings::{HookScope, SettingsFiles};
use super::{CodingClient, HookStage, raw, with_denied};

pub const CLIENT: CodingClient = CodingClient {
    name: "codex",
    program: "codex",
    events: &[
        ("SessionStart", HookStage::Start),
        ("UserPromptSubmit", HookStage::Prompt),
        ("PreToolUse", HookStage::BeforeTool),
        ("PostToolUse", HookStage::AfterTool),
        ("Stop", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    not_typed: &[
        "# AGENTS.md instructions",
        "<agent_message_board_notification>",
        "<codex_delegation>",
        "<hook_prompt",
        "<skill>",
        "<subagent_notification>",
        "<untrusted_objective>",
        "<user_shell_command>",
        "Another language model started to solve",
    ],
    is_own_message: |_| false,
    preamble: Some("<environment_context>"),
    reads_named_files: false,
    scheduling_tools: &[],
    asking_tool: None,
    unread_members: &[],
    read_response: |_, _| None,
    refuse: super::deny_permission,
    // It runs the call when a hook asks.
    asking_modes: &[],
    answering_word: "",
    withhold: |_, notice, denied| {
        raw(&json!({"decision": "block", "reason": with_denied(notice, denied)}))
    },
    // It can replace a result only with an error, which is too much for marking an echo.
    replace: |_, _, _| None,
    system_settings: "/etc/codex/hooks.json",
    settings_folder: ("CODEX_HOME", ".codex"),
    user_settings: "hooks.json",
    hook_obstacle,
    settings_option: None,
    own_process_options,
    // It allows `SessionEnd` hooks 3 seconds at most, and warns of a longer timeout.
    timeout: |event| if event == "SessionEnd" { 3 } else { super::HOOK_TIMEOUT_SECONDS },
    blocks_on_failure: true,
    credentials: "**/.codex/auth.json **/.codex/.credentials.json **/.codex/config.toml",
    protected: "/etc/codex/ **/.codex/hooks.json **/.codex/config.toml",
    runtime_writes: "**/.codex/config.toml",
    remembers_answers_in: "",
    restarting_programs: "",
    server_sockets: "**/app-server-control/",
    server_folder: Some("codex-daemon-"),
    launchers: "**/@openai/codex/bin/codex.js",
    state: "$FOLDER/**",
    shell_state: "$FOLDER/shell_snapshots/** $FOLDER/tmp/**",
    temporary: "",
    model_hosts: "api.openai.com auth.openai.com chatgpt.com",
    model_variables: "OPENAI_BASE_URL",
    model_settings: "config.toml",
    relaunching_package: None,
    // Releases differ in which they send.
    session_headers: &["session-id", "session_id"],
    subagent_headers: &["x-openai-subagent", "x-codex-parent-thread-id"],
    mcp_session: Some(&["x-codex-turn-metadata", "session_id"]),
    mcp_call: Some(&["callId"]),
};

/// A release without a background server knows no `--no-daemon`, and passes over a feature that it does not have.
fn own_process_options(folder: &Path, given: &[OsString]) -> &'static [&'static str] {
    if given.iter().any(|it| it == "--no-daemon") {
        &[]
    } else if folder.join("app-server-control").exists() {
        &["--no-daemon"]
    } else {
        &["-c", "features.daemon_auto_start=false"]
    }
}

fn hook_obstacle(files: &SettingsFiles, scope: HookScope) -> Option<String> {
    let (required, own) =
        (PathBuf::from("/etc/codex/requirements.toml"), files.folder.join("config.toml"));
    let layers =
        [Some(required.clone()), files.in_project(".codex/config.toml"), Some(own.clone())];
    let layers = || layers.iter().flatten().cloned().chain(["/etc/codex/config.toml".into()]);
    let feature = |name| files.first(layers(), &format!("/features/{name}"));
    if let Some((_, file)) = feature("hooks").or(feature("codex_hooks")).filter(|it| it.0 == false)
    {
        return Some(format!("{file} turns the hooks feature off\n  fix: take that setting out"));
    }
    let for_all = "`sudo turnguard connect codex --system`";
    if scope == HookScope::System {
        return None;
    }
    if let Some((_, file)) =
        files.first([required], "/allow_managed_hooks_only").filter(|it| it.0 == true)
    {
        return Some(format!("{file} allows only managed hooks\n  fix: run {for_all}"));
    }
    // It notes each trusted hook under the path of its file and the name of its event.
    let notes = files.first([own], "/hooks/state").unwrap_or_default().0;
    let is_trusted = |event: &str| {
        notes.as_object().into_iter().flatten().any(|(key, note)| {
            key.replace('_', "").contains(&format!("hooks.json:{}:", event.to_lowercase()))
                && note["trusted_hash"].is_string()
                && note["enabled"] != false
        })
    };
    (!CLIENT.events.iter().all(|(event, _)| is_trusted(event))).then(|| {
        format!("Codex skips a user's hooks until they are trusted\n  fix: open /hooks in Codex, or run {for_all}")
    })
}
