//! Runs the real coding agents offline, against a scripted model.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::gateway::{Model, Reply, Request};

/// A file of one of the pinned npm packages.
pub fn package(path: &str) -> Result<PathBuf> {
    Ok(clients()?.join("node_modules").join(path))
}

pub fn clients() -> Result<PathBuf> {
    let folder = env::var_os("TURNGUARD_CLIENTS").map(PathBuf::from);
    folder.context("the clients are not installed\n  fix: run `cargo xtask test --clients`")
}

pub const EVERYTHING: &str = "@modelcontextprotocol/server-everything/dist/index.js";
/// npm's launcher, which starts the real binary.
pub const CODEX: &str = "@openai/codex/bin/codex.js";

/// Codex's `config.toml`, with everything off that would leave the machine.
pub fn codex_config(model: &Model) -> String {
    let features = "apps plugins remote_plugin daemon_auto_start daemon_updates in_app_updates \
        api_key_model_discovery model_catalog_lookup unbounded_connection_retries";
    let features: String =
        features.split(' ').map(|name| format!("features.{name} = false\n")).collect();
    format!(
        r#"model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
{features}
[model_providers.scripted]
name = "scripted"
base_url = "{}/v1"
env_key = "SCRIPTED_KEY"
wire_api = "responses"
"#,
        model.url
    )
}

/// A model's call of Codex's shell tool, which waits for the command to end.
pub fn codex_shell(id: &str, command: &str) -> Value {
    let arguments = json!({"cmd": command, "yield_time_ms": 30_000}).to_string();
    json!({"type": "function_call", "call_id": id, "name": "exec_command", "arguments": arguments})
}

/// Has the model give one output item a turn, and then a last word.
pub fn script_codex(model: &Model, items: &[Value]) -> Result<()> {
    let done = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]});
    for item in items.iter().chain([&done]) {
        let events = [
            json!({"type": "response.created", "response": {"id": "r"}}),
            json!({"type": "response.output_item.done", "item": item}),
            json!({"type": "response.completed", "response": {"id": "r"}}),
        ];
        model.will(Reply::Events(events.map(|event| format!("data: {event}\n\n")).concat()))?;
    }
    Ok(())
}

/// In a terminal, Codex asks for that beside its conversation.
pub fn asks_for_a_title(request: &Request) -> bool {
    request.body.parse::<Value>().is_ok_and(|it| it["text"]["format"].is_object())
}

/// The input that Codex sent the model last: the whole conversation.
pub fn codex_input(model: &Model) -> Result<Vec<Value>> {
    let last = model.requests().into_iter().rfind(|it| !asks_for_a_title(it));
    let mut request: Value = last.context("the model was not asked")?.body.parse()?;
    Ok(serde_json::from_value(request["input"].take())?)
}

/// What the model was given as the result of a call.
pub fn codex_output(input: &[Value], id: &str) -> String {
    let outputs =
        input.iter().filter(|item| item["call_id"] == id).filter_map(|item| item.get("output"));
    outputs.map(Value::to_string).collect()
}
