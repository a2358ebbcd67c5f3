//! Codex.

use serde_json::json;

use super::{CodingClient, HookStage, raw, with_denied};

pub const CLIENT: CodingClient = CodingClient {
    name: "codex",
    program: "codex",
    events: &[
        ("UserPromptSubmit", HookStage::Prompt),
        ("PreToolUse", HookStage::BeforeTool),
        ("PostToolUse", HookStage::AfterTool),
        ("Stop", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    prompt_appendix: None,
    read_response: |_| None,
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
    user_hint: Some(
        "Codex skips a user's hooks until they are trusted. Open /hooks in Codex, or use --system",
    ),
    settings_option: None,
    // It allows `SessionEnd` hooks 3 seconds at most, and warns of a longer timeout.
    timeout: |event| if event == "SessionEnd" { 3 } else { super::HOOK_TIMEOUT_SECONDS },
    blocks_on_failure: true,
    credentials: "**/.codex/auth.json **/.codex/.credentials.json **/.codex/config.toml",
    protected: "/etc/codex/ **/.codex/hooks.json **/.codex/config.toml",
    runtime_writes: "**/.codex/config.toml",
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
    mcp_session: Some(&["x-codex-turn-metadata", "session_id"]),
    mcp_call: Some(&["callId"]),
};
