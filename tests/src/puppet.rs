//! Drives the `actor` program step by step, as an agent or unguarded.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use crate::guest;

/// What a step printed, or why it failed.
pub type Outcome = Result<String, String>;

pub struct Puppet {
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Puppet {
    /// The runtime of an agent whose workspace is `/srv/NAME`.
    pub fn agent(name: &str) -> Result<Self> {
        Self::start(&format!(
            "mkdir -p /srv/{name}; cd /srv/{name}; exec turnguard run --agent {name} -- actor"
        ))
    }

    pub fn unguarded() -> Result<Self> {
        Self::start("exec actor")
    }

    /// `script` must end by executing `actor`.
    pub fn start(script: &str) -> Result<Self> {
        Self::spawn(guest::shell(script)?)
    }

    pub fn spawn(mut command: Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) =
            (child.stdin.take(), BufReader::new(child.stdout.take().context("no output")?));
        let mut puppet = Self { child, input, output };
        puppet.does(&["pid"])?;
        Ok(puppet)
    }

    /// Starts a step, for [`Self::finish`] to collect.
    pub fn begin(&mut self, step: &[&str]) -> Result<()> {
        Ok(self
            .input
            .as_mut()
            .context("no input")?
            .write_all(format!("{}\n", json!(step)).as_bytes())?)
    }

    pub fn finish(&mut self) -> Result<Outcome> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        serde_json::from_str(&line)
            .with_context(|| format!("the actor is gone:\n{}", guest::journal()))
    }

    pub fn tries(&mut self, step: &[&str]) -> Result<Outcome> {
        self.begin(step)?;
        self.finish()
    }

    pub fn does(&mut self, step: &[&str]) -> Result<String> {
        self.tries(step)?.map_err(|cause| {
            anyhow!(
                "{step:?} failed: {cause}\n{}",
                guest::sh("turnguard stories | sed -n 1,12p").unwrap_or_default()
            )
        })
    }

    /// The step must fail as only a denial makes it fail.
    pub fn is_denied(&mut self, step: &[&str]) -> Result<()> {
        match self.tries(step)? {
            Ok(output) => bail!("{step:?} was not denied: {output}"),
            Err(cause) => {
                ensure!(
                    ["ermission denied", "not permitted"].iter().any(|words| cause.contains(words)),
                    "{step:?} failed otherwise: {cause}"
                );
                Ok(())
            }
        }
    }

    /// Runs a shell command as a tool.
    pub fn sh(&mut self, command: &str) -> Result<String> {
        self.does(&shell(command))
    }

    pub fn say(&mut self, message: Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.does(&["say", &message.to_string()])?)?)
    }

    /// Opens a call, and gives its id.
    pub fn open(&mut self, tool: &str, arguments: Value) -> Result<String> {
        let id = new_id();
        let answer =
            self.say(json!({"type": "call", "id": id, "tool": tool, "arguments": arguments}))?;
        ensure!(answer["blocked"] == false, "{answer}");
        Ok(id)
    }

    pub fn close(&mut self, id: &str) -> Result<Value> {
        self.say(json!({"type": "result", "id": id, "content": "done"}))
    }

    /// Does the work inside one call of a tool.
    pub fn calling<T>(
        &mut self,
        tool: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let id = self.open(tool, json!({}))?;
        let done = work(self)?;
        self.close(&id)?;
        Ok(done)
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        self.input.take();
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The step that runs a shell command.
pub fn shell(command: &str) -> [&str; 4] {
    ["run", "/bin/sh", "-ec", command]
}

pub fn new_id() -> String {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    format!("c{}", CALLS.fetch_add(1, Ordering::Relaxed))
}

/// The denied effects in an agent's stories.
pub fn denials(agent: &str) -> Result<Vec<Value>> {
    let stories = guest::stories(agent)?;
    Ok(stories
        .iter()
        .flat_map(|story| guest::entries(story, "effect"))
        .filter(|effect| effect["rule"].is_string())
        .cloned()
        .collect())
}

pub fn denial_of(agent: &str, target: &str) -> Result<Value> {
    let denials = denials(agent)?;
    denials
        .iter()
        .find(|effect| effect["target"] == target)
        .cloned()
        .with_context(|| format!("{target} is not among {denials:#?}"))
}
