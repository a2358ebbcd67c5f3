//! A user who is not root, beside an agent under the coding profile that speaks as Claude Code's hooks do.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::guest;
use crate::puppet::{Outcome, Puppet, new_id};

/// What starts a program as this user, with a login's environment.
pub fn as_user(user: &str) -> String {
    format!(
        "setpriv --reuid={user} --regid={user} --clear-groups env -i HOME=/home/{user} \
         PATH=/home/{user}/.local/bin:/mnt/rust/bin:/usr/local/bin:/usr/bin"
    )
}

/// Runs a script as this user, outside any agent, in the home.
pub fn user_sh(user: &str, script: &str) -> Result<String> {
    guest::sh(&format!(
        "cd /home/{user}; {} bash -ec '{}'",
        as_user(user),
        script.replace('\'', r"'\''")
    ))
}

/// The user's own stories, newest first.
pub fn stories(user: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&user_sh(user, "turnguard stories --json")?)?)
}

pub struct Developer {
    pub agent: Puppet,
    pub session: String,
    pub mode: &'static str,
}

/// How a call ended.
#[derive(Debug)]
pub enum Ending {
    /// With the hook's answer.
    Refused(Value),
    /// With the question, which the user did not say yes to.
    Asked(String),
    /// With what the hook said to its result.
    Ran(Outcome, Value),
}

impl Developer {
    /// `folder` is below the home.
    pub fn start(user: &str, folder: &str, options: &str) -> Result<Self> {
        Self::start_as("actor", user, folder, options)
    }

    /// `program` is a copy of `actor`.
    pub fn start_as(program: &str, user: &str, folder: &str, options: &str) -> Result<Self> {
        let run = format!("turnguard run {options} --profile coding -- {program}");
        let agent =
            Puppet::start(&format!("cd /home/{user}/{folder}; exec {} {run}", as_user(user)))?;
        Ok(Self { agent, session: new_id(), mode: "default" })
    }

    fn event(&mut self, name: &str, mut event: Value) -> Result<Value> {
        event["hook_event_name"] = name.into();
        (event["session_id"], event["permission_mode"]) = (json!(self.session), json!(self.mode));
        let answer = self.agent.does(&["hook", "claude-code", &event.to_string()])?;
        Ok(if answer.trim().is_empty() { Value::Null } else { serde_json::from_str(&answer)? })
    }

    pub fn types(&mut self, prompt: &str) -> Result<()> {
        self.event("UserPromptSubmit", json!({"prompt": prompt})).map(drop)
    }

    fn call(
        &mut self,
        (tool, input): (&str, Value),
        step: &[&str],
        says_yes: bool,
    ) -> Result<Ending> {
        let mut event = json!({"tool_name": tool, "tool_input": input, "tool_use_id": format!("toolu_{:0>8}", new_id())});
        let answer = self.event("PreToolUse", event.clone())?;
        let output = &answer["hookSpecificOutput"];
        match output["permissionDecision"].as_str() {
            None => ensure!(!says_yes, "{step:?} was not asked about"),
            Some("ask") if says_yes => {}
            Some("ask") => {
                return Ok(Ending::Asked(output["permissionDecisionReason"].to_string()));
            }
            Some(_) => return Ok(Ending::Refused(answer)),
        }
        let outcome = self.agent.tries(step)?;
        let (name, member, text) = match &outcome {
            Ok(printed) => ("PostToolUse", "tool_response", json!({"stdout": printed})),
            Err(cause) => ("PostToolUseFailure", "error", json!(cause)),
        };
        event[member] = text;
        Ok(Ending::Ran(outcome, self.event(name, event)?))
    }

    pub fn tries(&mut self, command: &str) -> Result<Ending> {
        self.call(("Bash", json!({"command": command})), &["run", "bash", "-ec", command], false)
    }

    /// The call must be a question.
    pub fn allows(&mut self, command: &str) -> Result<String> {
        Self::output(
            command,
            self.call(
                ("Bash", json!({"command": command})),
                &["run", "bash", "-ec", command],
                true,
            )?,
        )
    }

    /// It must meet no denial and no question.
    pub fn does(&mut self, command: &str) -> Result<String> {
        Self::output(command, self.tries(command)?)
    }

    /// With the client's own tool, which runs in the runtime.
    pub fn reads(&mut self, path: &str) -> Result<String> {
        Self::output(path, self.call(("Read", json!({"file_path": path})), &["read", path], false)?)
    }

    /// The runtime takes a step of its own while a call of this tool is open.
    pub fn during(&mut self, (tool, input): (&str, Value), step: &[&str]) -> Result<Outcome> {
        match self.call((tool, input), step, false)? {
            Ending::Ran(outcome, _) => Ok(outcome),
            other => anyhow::bail!("{tool} did not run: {other:#?}"),
        }
    }

    fn output(step: &str, ending: Ending) -> Result<String> {
        match ending {
            Ending::Ran(Ok(printed), Value::Null) => Ok(printed),
            other => anyhow::bail!("`{step}` was disturbed: {other:#?}"),
        }
    }

    /// The hook or the kernel must stop it. Returns what the user was shown.
    pub fn is_stopped(&mut self, command: &str) -> Result<String> {
        match self.tries(command)? {
            Ending::Asked(question) => Ok(question),
            Ending::Refused(answer) | Ending::Ran(Err(_), answer)
                if answer["systemMessage"].is_string() =>
            {
                Ok(answer["systemMessage"].to_string())
            }
            other => anyhow::bail!("`{command}` was not stopped: {other:#?}"),
        }
    }
}
