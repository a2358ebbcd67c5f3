//! The real Claude Code in a guest, with a home of its own, a dummy key and a scripted model.

use std::fs;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::{Value, json};

use crate::coding::package;
use crate::developer::as_user;
use crate::gateway::{Model, Reply, Request, Turn};
use crate::guest::sh;

pub type Step = (&'static str, Value);

/// A word that starts it in the user's text, the model's calls, and its last words.
type Script = (&'static str, Vec<Step>, String);

pub fn bash(command: &str) -> Step {
    ("Bash", json!({"command": command}))
}

pub struct ClaudeCode {
    pub model: Model,
    user: &'static str,
    scripts: Arc<Mutex<Vec<Script>>>,
    seen: Vec<Value>,
}

fn texts(message: &Value) -> String {
    let blocks = message["content"].as_array().into_iter().flatten().map(|block| &block["text"]);
    String::from_iter(blocks.chain([&message["content"]]).filter_map(Value::as_str))
}

/// The next turn of the script that the user's text named last.
fn answer(scripts: &[Script], request: &Request) -> Option<Turn> {
    let body: Value = request.body.parse().ok()?;
    let messages = body["messages"].as_array().filter(|_| body["tools"][0].is_object())?;
    let (at, (_, steps, last)) = messages.iter().enumerate().rev().find_map(|(at, message)| {
        let text = Some(texts(message)).filter(|_| message["role"] == "user")?;
        Some((at, scripts.iter().find(|script| text.contains(script.0))?))
    })?;
    let done = messages[at..].iter().filter(|message| message["role"] == "assistant").count();
    Some(
        steps
            .get(done)
            .map_or(Turn::new(last, &[]), |step| Turn::new("Working.", std::slice::from_ref(step))),
    )
}

impl ClaudeCode {
    /// The user has a project in `~/work/shop`.
    pub fn install(user: &'static str, settings: &Value) -> Result<Self> {
        let program = package("@anthropic-ai/claude-code-linux-x64/claude")?;
        sh(&format!(
            "[ -e /usr/local/bin/claude ] || install {} /usr/local/bin/",
            program.display()
        ))?;
        let state = json!({
            "hasCompletedOnboarding": true,
            "customApiKeyResponses": {"approved": ["dummy"]},
            "projects": {format!("/home/{user}/work/shop"): {"hasTrustDialogAccepted": true}},
        });
        fs::write(format!("/home/{user}/.claude.json"), state.to_string())?;
        fs::write(format!("/home/{user}/.claude/settings.json"), settings.to_string())?;
        sh(&format!("chown {user}: /home/{user}/.claude.json"))?;
        let scripts = Arc::new(Mutex::new(Vec::new()));
        let known = Arc::clone(&scripts);
        let model = Model::answering(move |request| {
            let turn = answer(&known.lock().ok()?, request).unwrap_or(Turn::new("Nothing.", &[]));
            Some(if request.body.is_empty() {
                Reply::Raw("HTTP/1.1 204 OK\r\n\r\n".into())
            } else {
                Reply::Turn(turn)
            })
        })?;
        Ok(Self { model, user, scripts, seen: Vec::new() })
    }

    pub fn script(&self, word: &'static str, steps: &[Step], last: &str) {
        self.scripts.lock().expect("no test has panicked").push((
            word,
            steps.to_vec(),
            last.into(),
        ));
    }

    /// A line for a shell that runs `command` as the user, in the project.
    pub fn line(&self, command: &str) -> String {
        format!(
            "cd /home/{}/work/shop; {} TERM=xterm-256color ANTHROPIC_API_KEY=dummy ANTHROPIC_BASE_URL={} \
             CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1 {command}",
            self.user,
            as_user(self.user),
            self.model.url
        )
    }

    pub fn guarded(&self, arguments: &str) -> String {
        self.line(&format!("turnguard run --profile coding -- claude {arguments}"))
    }

    /// What the model was last given for a call whose arguments hold `word`.
    pub fn result(&mut self, word: &str) -> Option<String> {
        for request in self.model.requests() {
            let body: Value = request.body.parse().unwrap_or_default();
            let messages = body["messages"].as_array().into_iter().flatten();
            self.seen.extend(messages.filter_map(|it| it["content"].as_array()).flatten().cloned());
        }
        let call = self
            .seen
            .iter()
            .rfind(|it| it["type"] == "tool_use" && it["input"].to_string().contains(word))?;
        Some(self.seen.iter().rfind(|it| it["tool_use_id"] == call["id"])?["content"].to_string())
    }
}
