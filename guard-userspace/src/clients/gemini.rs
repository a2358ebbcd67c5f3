//! Gemini CLI. Its events give calls no id, so the daemon pairs them by tool and arguments.

use serde_json::{Value, json};

use super::{CodingClient, HookStage, with_denied};

pub const CLIENT: CodingClient = CodingClient {
    name: "gemini",
    program: "gemini",
    events: &[
        ("BeforeAgent", HookStage::Prompt),
        ("BeforeTool", HookStage::BeforeTool),
        ("AfterTool", HookStage::AfterTool),
        ("AfterAgent", HookStage::End),
        ("SessionEnd", HookStage::End),
    ],
    // The files that the user named with `@` follow this.
    prompt_appendix: Some("\n--- Content from referenced files ---"),
    read_response,
    refuse: deny,
    withhold: |_, notice, denied| deny(&with_denied(notice, denied)),
    // It can replace a result only with an error, which is too much for marking an echo.
    replace: |_, _, _| None,
    system_settings: "/etc/gemini-cli/settings.json",
    settings_folder: ("GEMINI_CLI_HOME", ""),
    user_settings: ".gemini/settings.json",
    user_hint: None,
    timeout: |_| super::HOOK_TIMEOUT_SECONDS * 1000,
    blocks_on_failure: false,
    credentials: "
        **/.gemini/oauth_creds.json **/.gemini/mcp-oauth-tokens.json **/.gemini/a2a-oauth-tokens.json
        **/.gemini/gemini-credentials.json **/.gemini/settings.json **/.gemini/.env",
    protected: "/etc/gemini-cli/ **/.gemini/settings.json",
    runtime_writes: "",
    launchers: "**/gemini-cli/bundle/gemini.js **/gemini-cli/dist/index.js",
    relaunching_package: Some("/@google/gemini-cli/"),
    session_headers: &[],
    mcp_session: None,
    mcp_call: None,
};

fn deny(reason: &str) -> Value {
    json!({"decision": "deny", "reason": reason})
}

fn read_response(response: &Value) -> Option<(String, bool)> {
    let error = response["error"]["message"].as_str();
    let mut texts = texts(response.get("llmContent")?);
    texts.extend(error.map(String::from).filter(|error| !texts.contains(error)));
    Some((texts.join("\n"), error.is_some()))
}

/// The text of each part, without the client's wrapper, which would hide that a result is JSON.
fn texts(content: &Value) -> Vec<String> {
    match content {
        Value::String(text) => {
            let inner = text.strip_prefix("<untrusted_context>\n");
            let inner = inner.and_then(|inner| inner.strip_suffix("\n</untrusted_context>"));
            vec![inner.unwrap_or(text).into()]
        }
        Value::Array(parts) => parts.iter().flat_map(texts).collect(),
        Value::Null => Vec::new(),
        part if part["text"].is_string() => texts(&part["text"]),
        part if part["inlineData"].is_object() => Vec::new(),
        part => vec![part.to_string()],
    }
}
