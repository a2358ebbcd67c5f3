//! Gemini CLI. Its events give calls no id, so the daemon pairs them by tool and arguments.

use std::borrow::Cow;

use guard_engine::json::{Json, Node};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::settings::{HookScope, SettingsFiles};
use super::{CodingClient, HookStage, raw, with_denied};

pub const CLIENT: CodingClient = CodingClient {
    name: "gemini",
    program: "gemini",
    events: &[
        ("SessionStart", HookStage::Start),
        ("BeforeAgent", HookStage::Prompt),
        ("BeforeTool", HookStage::BeforeTool),
        ("AfterTool", HookStage::AfterTool),
        ("AfterAgent", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    // The files that the user or an editor named follow the first. The others start its own messages.
    not_typed: &["--- Content from referenced ", "<session_context>", "<state_snapshot>"],
    is_own_message: |_| false,
    preamble: None,
    reads_named_files: false,
    scheduling_tools: &[],
    asking_tool: None,
    unread_members: &[],
    read_response,
    refuse: deny,
    // Its events do not say whether anyone would see a question.
    asking_modes: &[],
    answering_word: "",
    withhold: |_, notice, denied| raw(&deny(&with_denied(notice, denied))),
    // It can replace a result only with an error, which is too much for marking an echo.
    replace: |_, _, _| None,
    system_settings: "/etc/gemini-cli/settings.json",
    settings_folder: ("GEMINI_CLI_HOME", ""),
    user_settings: ".gemini/settings.json",
    hook_obstacle,
    settings_option: None,
    own_process_options: |_, _| &[],
    timeout: |_| super::HOOK_TIMEOUT_SECONDS * 1000,
    blocks_on_failure: false,
    credentials: "
        **/.gemini/oauth_creds.json **/.gemini/mcp-oauth-tokens.json **/.gemini/a2a-oauth-tokens.json
        **/.gemini/gemini-credentials.json **/.gemini/settings.json **/.gemini/.env",
    protected: "/etc/gemini-cli/ **/.gemini/settings.json",
    runtime_writes: "",
    remembers_answers_in: "",
    restarting_programs: "",
    server_sockets: "",
    server_folder: None,
    launchers: "**/gemini-cli/bundle/gemini.js **/gemini-cli/dist/index.js",
    state: "$FOLDER/.gemini/**",
    shell_state: "",
    temporary: "",
    model_hosts: "cloudcode-pa.googleapis.com generativelanguage.googleapis.com oauth2.googleapis.com",
    model_variables: "GOOGLE_GEMINI_BASE_URL GOOGLE_VERTEX_BASE_URL",
    model_settings: ".gemini/.env",
    relaunching_package: Some("/@google/gemini-cli/"),
    session_headers: &[],
    subagent_headers: &[],
    mcp_session: None,
    mcp_call: None,
};

fn deny(reason: &str) -> Value {
    json!({"decision": "deny", "reason": reason})
}

fn hook_obstacle(files: &SettingsFiles, _: HookScope) -> Option<String> {
    let own =
        [files.in_project(CLIENT.user_settings), Some(files.folder.join(CLIENT.user_settings))];
    let layers =
        || [CLIENT.system_settings.into()].into_iter().chain(own.iter().flatten().cloned());
    if let Some((_, file)) =
        files.first(layers(), "/hooksConfig/enabled").filter(|it| it.0 == false)
    {
        return Some(format!("{file} turns hooks off\n  fix: take out hooksConfig.enabled"));
    }
    // It joins the lists of all files.
    let mut lists = layers().filter_map(|file| files.first([file], "/hooksConfig/disabled"));
    let (_, file) = lists.find(|(list, _)| list.to_string().contains("turnguard hook gemini"))?;
    Some(format!("{file} disables the hook\n  fix: take it out of hooksConfig.disabled"))
}

fn read_response(tool: &str, response: &RawValue) -> Option<(String, bool)> {
    let response = Json::from(response);
    let error = response.root().get("error").and_then(|error| error.get("message")?.as_str());
    let content = response.root().get("llmContent")?;
    let parts = content.items().chain((!content.is_array()).then_some(content));
    let (mut all, mut untold) = (String::new(), error);
    for text in parts.filter_map(text) {
        // The client's wrapper would hide that a result is JSON.
        let inner = text.strip_prefix("<untrusted_context>\n");
        let text = inner.and_then(|it| it.strip_suffix("\n</untrusted_context>")).unwrap_or(&text);
        untold.take_if(|error| *error == text);
        all.extend([text, "\n"]);
    }
    all.extend(untold.into_iter().flat_map(|error| [error, "\n"]));
    all.pop();
    // The rest is the model's own text, with a few lines around it.
    if matches!(tool, "write_file" | "replace") && error.is_none() {
        all.truncate(all.find("Here is the updated code:").unwrap_or(all.len()));
    }
    Some((all, error.is_some()))
}

fn text(part: Node<'_>) -> Option<Cow<'_, str>> {
    let has_no_text = part.is_null() || part.get("inlineData").is_some_and(Node::is_object);
    let text = part.as_str().or_else(|| part.get("text")?.as_str());
    text.map(Cow::from).or_else(|| (!has_no_text).then(|| part.to_string().into()))
}
