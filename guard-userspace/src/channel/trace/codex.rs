//! Codex's rollouts, as its hook would have reported them.

use std::collections::{BTreeMap, HashMap};

use guard_engine::json::Json;
use guard_engine::replay::RecordedStep;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::error::quoted;
use super::session::{
    ThreadedSteps, TraceSession, arguments, id, speaks_of_calls, unrecorded, untrusted,
};
use crate::channel::json::{JsonText, JsonView};
use crate::channel::mcp::content;

const AGENT: &str = "codex";
const SHELL: &str = "Bash";

/// In releases that do not say who wrote a text, these open what the client says of itself.
const OWN_TEXTS: [&str; 4] = ["<environment_context>", "<turn_aborted>", "<image", "</image>"];
/// And these open what it fetched from elsewhere.
const FETCHED_TEXTS: [&str; 3] = ["<", "# AGENTS.md", "# Context from my IDE"];
const OUTPUT_HEADINGS: [&str; 3] = ["Chunk ID: ", "Wall time: ", "Exit code: "];

pub fn recognises(record: JsonView) -> bool {
    let [kind, payload] = record.pick(["type", "payload"]);
    let kinds = ["response_item", "event_msg", "turn_context", "compacted"];
    header(record).is_some() || payload.is_object() && kinds.contains(&&*kind.text())
}

/// A subagent's rollout names the session of its root.
pub fn session_of(record: JsonView) -> Option<String> {
    let [session, own, source] = header(record)?.pick(["session_id", "id", "source"]);
    let parent = source.get("subagent").get("thread_spawn").get("parent_thread_id");
    [session, parent, own].into_iter().find_map(id)
}

/// The first releases wrote the header and the items bare.
fn header(record: JsonView<'_>) -> Option<JsonView<'_>> {
    let [kind, payload, id, time, messages] =
        record.pick(["type", "payload", "id", "timestamp", "messages"]);
    let is_bare = kind.is_null() && messages.is_null() && id.is_string() && time.is_string();
    (kind == "session_meta")
        .then_some(payload)
        .or_else(|| (is_bare && record.member("instructions").is_some()).then_some(record))
}

#[derive(Default)]
pub struct CodexRollouts {
    sessions: BTreeMap<String, CodexSession>,
    thread: CodexThread,
}

#[derive(Default)]
struct CodexSession {
    steps: ThreadedSteps,
    /// The first thread to record each item. A subagent's rollout can begin with a copy of its parent's.
    first_in: HashMap<[u8; 32], String>,
}

#[derive(Default)]
struct CodexThread {
    id: String,
    session: String,
    has_header: bool,
    /// Its prompts come from a model or a schedule.
    is_unattended: bool,
    tools: HashMap<String, String>,
    /// As the servers gave them. The output that follows is flattened for the model.
    mcp_results: HashMap<String, Json>,
}

impl CodexRollouts {
    /// `name` stands in for a session's id if the header is missing.
    pub fn begin_file(&mut self, name: &str) {
        self.thread = CodexThread { session: name.into(), ..CodexThread::default() };
    }

    pub fn add(&mut self, record: JsonView) -> Result<(), String> {
        let [kind, payload, time, ordinal] =
            record.pick(["type", "payload", "timestamp", "ordinal"]);
        let mut steps = Vec::new();
        if let Some(header) = header(record) {
            let [own, source, starter, base] =
                header.pick(["id", "source", "thread_source", "history_base"]);
            // The copy of a parent's history includes its header.
            if self.thread.has_header && own.text() == self.thread.session {
                return Ok(());
            }
            self.thread = CodexThread {
                id: own.text().into(),
                session: session_of(record).ok_or("the header has no id")?,
                has_header: true,
                is_unattended: source.member("subagent").is_some()
                    || starter.is_string() && starter != "user",
                ..CodexThread::default()
            };
            let continues = !base.is_null() || ordinal.as_u64().is_some_and(|first| first > 0);
            steps.extend(continues.then(unrecorded));
        } else {
            steps.extend((!self.thread.has_header).then(unrecorded));
            self.thread.has_header = true;
            steps.extend(match &*kind.text() {
                "response_item" => self.thread.item(payload)?,
                "event_msg" => self.thread.event(payload),
                "compacted" => vec![RecordedStep::Untrusted(payload.get("message").text().into())],
                "inter_agent_communication" => vec![untrusted(payload.to_json().root())],
                _ if payload.is_null() => self.thread.item(record)?,
                _ => Vec::new(),
            });
        }
        let session = self.sessions.entry(self.thread.session.clone()).or_default();
        if !steps.is_empty() && !payload.is_null() {
            let digest = Sha256::digest(payload.source()).into();
            if *session.first_in.entry(digest).or_insert(self.thread.id.clone()) != self.thread.id {
                return Ok(());
            }
        }
        session.steps.add(&self.thread.id, time, steps);
        Ok(())
    }

    pub fn lose_record(&mut self) {
        let session = self.sessions.entry(self.thread.session.clone()).or_default();
        session.steps.add(&self.thread.id, JsonView::NULL, vec![unrecorded()]);
    }

    pub fn finish(self) -> impl Iterator<Item = TraceSession> {
        self.sessions.into_iter().filter_map(|(id, session)| session.steps.finish(id, AGENT))
    }
}

impl CodexThread {
    fn item(&mut self, item: JsonView) -> Result<Vec<RecordedStep>, String> {
        let [kind, call_id, own_id, output] = item.pick(["type", "call_id", "id", "output"]);
        let call = || id(call_id).or_else(|| id(own_id)).ok_or("a call or result has no call_id");
        let step = match &*kind.text() {
            "message" => return Ok(self.message(item)),
            "function_call" | "custom_tool_call" | "local_shell_call" => {
                let (id, (tool, arguments)) = (call()?, named_as_live(item)?);
                let chars = arguments.root().get("chars").and_then(|it| it.as_str());
                // It only waits for more of a command's output.
                if tool == "write_stdin" && chars.unwrap_or_default().is_empty() {
                    self.tools.insert(id, SHELL.into());
                    return Ok(Vec::new());
                }
                self.tools.insert(id.clone(), tool.clone());
                RecordedStep::Call { id, tool, arguments }
            }
            "function_call_output" | "custom_tool_call_output" => {
                let id = call()?;
                let tool = self.tools.get(&id).map_or("", String::as_str);
                let content = self.mcp_results.remove(&id).unwrap_or_else(|| shown(tool, output));
                RecordedStep::Result { id, content }
            }
            "agent_message" => untrusted(item.to_json().root()),
            // The provider keeps what the model read in these.
            "web_search_call" | "compaction" | "compaction_summary" | "context_compaction" => {
                unrecorded()
            }
            "tool_search_call"
            | "tool_search_output"
            | "image_generation_call"
            | "additional_tools" => return Ok(Vec::new()),
            kind if speaks_of_calls(kind) || !call_id.is_null() => {
                return Err(format!("an item of type {} may hold a call or result", quoted(kind)));
            }
            _ => return Ok(Vec::new()),
        };
        Ok(vec![step])
    }

    /// The calls that a model's script makes are recorded only as events.
    fn event(&mut self, event: JsonView) -> Vec<RecordedStep> {
        let [kind, own_id, command, output, server, name, given, result, source] =
            event.get("item").pick([
                "type",
                "id",
                "command",
                "aggregated_output",
                "server",
                "tool",
                "arguments",
                "result",
                "source",
            ]);
        let Some(id) = id(own_id).filter(|_| event.get("type") == "item_completed") else {
            return Vec::new();
        };
        let is_known = self.tools.contains_key(&id);
        let (tool, arguments, content) = match &*kind.text() {
            "CommandExecution" if !is_known && source != "user_shell" => {
                (SHELL.into(), command_of(&command.to_json()), output.to_json())
            }
            "McpToolCall" => {
                let content = content::readable(result).into_json();
                if is_known {
                    self.mcp_results.extend(result.is_object().then_some((id, content)));
                    return Vec::new();
                }
                (format!("mcp__{}__{}", server.text(), name.text()), given.to_json(), content)
            }
            _ => return Vec::new(),
        };
        vec![
            RecordedStep::Call { id: id.clone(), tool, arguments },
            RecordedStep::Result { id, content },
        ]
    }

    fn message(&self, message: JsonView) -> Vec<RecordedStep> {
        let [role, content, about] =
            message.pick(["role", "content", "internal_chat_message_metadata_passthrough"]);
        if role == "assistant" {
            return Vec::new();
        }
        let [kinds, details] = about.pick(["content_item_kinds", "content_item_metadata"]);
        let (mut kinds, mut details, from_user) = (kinds.items(), details.items(), role == "user");
        let (mut typed, mut others) = (Vec::new(), Vec::new());
        for part in content.items().chain(content.is_string().then_some(content)) {
            let (kind, detail) = (kinds.next(), details.next().unwrap_or(JsonView::NULL));
            let Some(text) = part.member("text").unwrap_or(part).as_str() else { continue };
            let [writer, hook] = detail.get("provenance").pick(["type", "hook"]);
            let opens = |marks: &[&str]| marks.iter().any(|it| text.trim_start().starts_with(it));
            let is_typed = from_user && kind.map_or(!opens(&FETCHED_TEXTS), |it| it == "user.text");
            let is_own = !from_user || writer == "harness" || opens(&OWN_TEXTS);
            if is_typed && !self.is_unattended {
                typed.push(text);
            } else if is_typed || !is_own || hook.is_true() || writer == "tool" {
                others.push(text);
            }
        }
        let rest = (!others.is_empty()).then(|| RecordedStep::Untrusted(others.join("\n")));
        let prompt = (!typed.is_empty()).then(|| RecordedStep::Prompt(typed.join("\n")));
        rest.into_iter().chain(prompt).collect()
    }
}

fn named_as_live(call: JsonView) -> Result<(String, Json), String> {
    let [name, namespace, given, input, action] =
        call.pick(["name", "namespace", "arguments", "input", "action"]);
    if action.is_object() {
        return Ok((SHELL.into(), command_of(&action.get("command").to_json())));
    }
    let (name, namespace) = (name.as_str().ok_or("a call has no name")?, namespace.text());
    let given = match input.as_str() {
        Some(input) => json!({"input": input}).into(),
        None => arguments(given.to_json()),
    };
    if namespace.starts_with("mcp__") {
        return Ok((format!("{}__{name}", namespace.trim_end_matches("__")), given));
    }
    let (tool, key) = match &*name {
        "exec_command" => (SHELL, "cmd"),
        "shell" | "shell_command" | "container.exec" => (SHELL, "command"),
        "apply_patch" => ("apply_patch", "input"),
        _ => return Ok((name.into(), given)),
    };
    let command = given.root().get(key).map(|command| command_of(&command.to_json()));
    Ok((tool.into(), command.unwrap_or(given)))
}

/// From a script, or from the words of a command line.
fn command_of(command: &Json) -> Json {
    let words = Vec::from_iter(command.root().scalars());
    let script = match &words[..] {
        [script] if command.root().is_string() => script.to_string(),
        [shell, flag, script] if shell.ends_with("sh") && ["-c", "-lc"].contains(&&**flag) => {
            script.to_string()
        }
        _ => Vec::from_iter(words.iter().map(|word| shell_word(word))).join(" "),
    };
    json!({"command": script}).into()
}

fn shell_word(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:=@,+".contains(&byte);
    if !word.is_empty() && word.bytes().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// An output without what Codex wraps around it for the model.
fn shown(tool: &str, output: JsonView) -> Json {
    if output.is_array() {
        let blocks = output.items().enumerate().filter_map(|(at, block)| {
            let text = block.get("text").as_str()?;
            let text = if at == 0 { without_heading(&text) } else { &text };
            (!text.is_empty()).then(|| json!({"type": "text", "text": text}))
        });
        let result = JsonText::object([("content", JsonText::array(blocks))]);
        return content::readable(result.view()).into_json();
    }
    let Some(text) = output.as_str() else { return output.to_json() };
    if tool == "apply_patch" {
        return output.to_json();
    }
    let wrapped = (tool == SHELL).then(|| Json::parse(&text).ok()).flatten();
    let wrapped = wrapped.as_ref().map(Json::root).filter(|it| it.get("metadata").is_some());
    let inner = wrapped.and_then(|it| it.get("output"));
    inner.map_or_else(|| without_heading(&text).into(), |inner| inner.to_json())
}

fn without_heading(text: &str) -> &str {
    let has_heading = OUTPUT_HEADINGS.iter().any(|heading| text.starts_with(heading));
    match text.split_once("\nOutput:").filter(|_| has_heading) {
        Some((_, rest)) => rest.strip_prefix('\n').unwrap_or(rest),
        None => text,
    }
}
