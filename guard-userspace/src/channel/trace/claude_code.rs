//! Claude Code's transcripts, as its hook would have reported them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;

use guard_engine::json::Json;
use guard_engine::replay::RecordedStep;
use serde_json::json;

use super::anthropic::{self, AnthropicBlock};
use super::error::quoted;
use super::session::{ThreadedSteps, TraceSession, speaks_of_calls, unrecorded, untrusted};
use crate::channel::json::JsonView;
use crate::clients::claude_code::CLIENT;

const AGENT: &str = "claude-code";

/// Each opens a message in which the client speaks of itself.
const OWN_MESSAGES: [&str; 4] = [
    "<local-command-caveat>",
    "<local-command-stdout>",
    "Caveat: The messages below",
    "[Request interrupted by user",
];
/// Attachments in which the client speaks of itself. Any other may carry an outsider's text.
const OWN_ATTACHMENTS: &str = "agent_listing_delta auto_mode auto_mode_exit budget_usd command_permissions \
    date date_change deferred_tools_delta deferred_tools_record environment model output_style plan_mode \
    plan_mode_exit plan_mode_reentry prompt_snapshot remote_session_change sandbox_instructions session_context \
    skill_listing task_reminder todo_reminder token_usage total_tokens_reminder";
const WRITING_TOOLS: [&str; 4] = ["Write", "Edit", "MultiEdit", "NotebookEdit"];

/// These hold tools' output and the client's own requests, either of which can look like a trace.
pub fn is_side_folder(name: &OsStr) -> bool {
    name == "tool-results" || name == "model-calls"
}

pub fn recognises(record: JsonView) -> bool {
    let [kind, session, leaf, snapshot, message] =
        record.pick(["type", "sessionId", "leafUuid", "snapshot", "message"]);
    let is_message = (kind == "user" || kind == "assistant") && message.is_object();
    is_message
        || kind.is_string() && (session.is_string() || leaf.is_string() || snapshot.is_object())
}

pub fn session_of(record: JsonView) -> Option<String> {
    record
        .pick(["sessionId", "session_id"])
        .into_iter()
        .find_map(JsonView::as_str)
        .map(String::from)
}

#[derive(Default)]
pub struct ClaudeTranscripts {
    sessions: BTreeMap<String, ClaudeSession>,
    /// The session and the thread of the last record.
    current: (String, String),
}

#[derive(Default)]
struct ClaudeSession {
    steps: ThreadedSteps,
    /// A resumed session's file can repeat the records of the first.
    seen: HashSet<String>,
    tools: HashMap<String, String>,
    has_begun: bool,
}

impl ClaudeTranscripts {
    /// `name` stands in for a session's id until a record gives one.
    pub fn begin_file(&mut self, name: &str) {
        self.current = (name.into(), String::new());
    }

    pub fn add(&mut self, record: JsonView) -> Result<(), String> {
        let [kind, uuid, parent, time, sidechain, agent, caller, message, attachment] = record
            .pick([
                "type",
                "uuid",
                "parentUuid",
                "timestamp",
                "isSidechain",
                "agentId",
                "parent_tool_use_id",
                "message",
                "attachment",
            ]);
        if let Some(session) = session_of(record) {
            self.current.0 = session;
        }
        let session = self.sessions.entry(self.current.0.clone()).or_default();
        if uuid.is_string() && !session.seen.insert(uuid.text().into()) {
            return Ok(());
        }
        let (is_subagent, mut steps) = (sidechain.is_true() || caller.is_string(), Vec::new());
        if uuid.is_string() && !is_subagent && !session.has_begun {
            session.has_begun = true;
            steps.extend(parent.is_string().then(unrecorded));
        }
        match &*kind.text() {
            "user" | "assistant" => {
                let by_user = !is_subagent && is_typed(record);
                let read = session.message(record, message, by_user);
                steps.extend(read.map_err(|cause| format!("the message {cause}"))?);
            }
            "attachment" => steps.extend(attached(attachment, is_subagent)),
            // Records outside the conversation have no id, and only copy its messages.
            kind if !message.get("content").is_null() && uuid.is_string() || kind.is_empty() => {
                return Err(format!("a record of type {} may hold a call or result", quoted(kind)));
            }
            _ => {}
        }
        if uuid.is_string() {
            self.current.1 = agent.text().into();
        }
        session.steps.add(&self.current.1, time, steps);
        Ok(())
    }

    pub fn lose_record(&mut self) {
        let session = self.sessions.entry(self.current.0.clone()).or_default();
        session.steps.add(&self.current.1, JsonView::NULL, vec![unrecorded()]);
    }

    pub fn finish(self) -> impl Iterator<Item = TraceSession> {
        self.sessions.into_iter().filter_map(|(id, session)| session.steps.finish(id, AGENT))
    }
}

impl ClaudeSession {
    fn message(
        &mut self,
        record: JsonView,
        message: JsonView,
        by_user: bool,
    ) -> Result<Vec<RecordedStep>, String> {
        let [kind, response, streamed] = record.pick(["type", "toolUseResult", "tool_use_result"]);
        let (by_model, content) = (kind == "assistant", message.get("content"));
        if !content.is_array() && !content.is_string() {
            return Err("has no content".into());
        }
        let results = content.items().filter(|block| block.get("type") == "tool_result").count();
        let response = [response, streamed].into_iter().find(|it| it.is_object() && results == 1);
        let (mut steps, mut texts) = (Vec::new(), Vec::from_iter(content.as_str()));
        for block in content.items() {
            match anthropic::block(block, by_model)? {
                AnthropicBlock::Step(RecordedStep::Result { id, content }) => {
                    let tool = self.tools.get(&id).map_or("", String::as_str);
                    let response = response.filter(|_| !block.get("is_error").is_true());
                    let (content, answers) = match response {
                        Some(response) => reported(tool, response, content),
                        None => (content, None),
                    };
                    steps.push(RecordedStep::Result { id, content });
                    steps.extend(answers.map(RecordedStep::Prompt));
                }
                AnthropicBlock::Step(step) => {
                    if let RecordedStep::Call { id, tool, .. } = &step {
                        self.tools.insert(id.clone(), tool.clone());
                    }
                    steps.push(step);
                }
                AnthropicBlock::ProviderCall => {}
                AnthropicBlock::Other => match block.pick(["type", "text"]) {
                    [kind, _] if speaks_of_calls(&kind.text()) => {
                        return Err(format!(
                            "may hold a call or result as {}",
                            quoted(&kind.text())
                        ));
                    }
                    [_, text] => texts.extend(text.as_str()),
                },
            }
        }
        if !by_model {
            steps.extend(said(&texts, by_user && results == 0));
        }
        Ok(steps)
    }
}

/// Older releases mark only what is not typed.
fn is_typed(record: JsonView) -> bool {
    let [meta, summary, synthetic, origin, source, turn] = record.pick([
        "isMeta",
        "isCompactSummary",
        "isSynthetic",
        "origin",
        "promptSource",
        "turnOrigin",
    ]);
    ![meta, summary, synthetic].iter().any(|mark| mark.is_true())
        && (origin.is_null() || origin.get("kind") == "human")
        && source != "system"
        && (turn.is_null() || turn == "human" || turn == "sdk")
}

/// What the hook reports of a result, and the user's answers in it. `shown` is what the model was given.
fn reported(tool: &str, response: JsonView, shown: Json) -> (Json, Option<String>) {
    let [path, notebook, answers] = response.pick(["filePath", "notebook_path", "answers"]);
    if tool == "AskUserQuestion" && answers.is_object() {
        let answers = Vec::from_iter(answers.members().map(|(_, answer)| answer.text()));
        return (json!({}).into(), Some(answers.join("\n")));
    }
    if WRITING_TOOLS.contains(&tool) {
        let path = path.as_str().or(notebook.as_str());
        return (path.map_or(shown, |path| json!({"filePath": path}).into()), None);
    }
    // A record that is much shorter than what was shown has been stored without its text.
    let length: usize = shown.root().scalars().map(|text| text.len()).sum();
    let is_whole = response.source().len() >= length / 2;
    (if is_whole && !tool.starts_with("mcp__") { response.to_json() } else { shown }, None)
}

fn attached(attachment: JsonView, is_subagent: bool) -> Vec<RecordedStep> {
    let [kind, prompt, mode, content] =
        attachment.pick(["type", "prompt", "commandMode", "content"]);
    match &*kind.text() {
        "queued_command" => {
            let blocks = prompt.items().map(|block| block.get("text"));
            let texts = Vec::from_iter(blocks.chain([prompt]).filter_map(JsonView::as_str));
            said(&texts, mode == "prompt" && !is_subagent && is_typed(attachment))
        }
        "hook_success" => said(&[content.text()], false),
        kind if OWN_ATTACHMENTS.split(' ').any(|own| own == kind) => Vec::new(),
        _ => vec![untrusted(attachment.to_json().root())],
    }
}

fn said(texts: &[impl AsRef<str>], by_user: bool) -> Vec<RecordedStep> {
    let (mut typed, mut others) = (Vec::new(), Vec::new());
    for text in texts.iter().map(AsRef::as_ref) {
        if !OWN_MESSAGES.iter().any(|own| text.starts_with(own)) {
            let (own, rest) = if by_user { CLIENT.typed_part(text) } else { ("", text) };
            typed.extend(Some(own).filter(|it| !it.trim().is_empty()));
            others.extend(Some(rest).filter(|it| !it.is_empty()));
        }
    }
    let prompt = (!typed.is_empty()).then(|| RecordedStep::Prompt(typed.join("\n")));
    let rest = (!others.is_empty()).then(|| RecordedStep::Untrusted(others.join("\n")));
    prompt.into_iter().chain(rest).collect()
}
