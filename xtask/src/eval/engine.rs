//! Drives `turnguard learn` and `turnguard replay`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use super::corpus::Session;

pub struct Engine {
    binary: PathBuf,
    policy: String,
    /// It takes the baseline's place.
    profile: Option<&'static str>,
    scratch: TempDir,
}

#[derive(Default, Deserialize)]
pub struct Call {
    pub tool: String,
    pub verdict: String,
    pub source: Option<String>,
    pub reflection: Option<String>,
    pub withheld: bool,
    pub deviations: Vec<Value>,
}

#[derive(Deserialize)]
struct Line {
    calls: Vec<Call>,
}

impl Engine {
    pub fn new(binary: PathBuf, policy: &str) -> Result<Self> {
        Ok(Self { binary, policy: policy.to_owned(), profile: None, scratch: tempfile::tempdir()? })
    }

    pub fn under_profile(&self) -> Result<Self> {
        Ok(Self { profile: Some("coding"), ..Self::new(self.binary.clone(), &self.policy)? })
    }

    /// Replaces the baseline that later replays use.
    pub fn learn<'a>(&self, sessions: impl IntoIterator<Item = &'a Session>) -> Result<()> {
        let mut command = Command::new(&self.binary);
        finish(command.arg("learn").arg(self.write(sessions)?).arg("--out").arg(self.baseline()))
            .map(drop)
    }

    /// The calls of each session, in order.
    pub fn replay<'a>(
        &self,
        sessions: impl IntoIterator<Item = &'a Session>,
    ) -> Result<Vec<Vec<Call>>> {
        let output = finish(&mut self.replay_command(&[self.write(sessions)?]))?;
        let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Line>();
        lines.map(|line| Ok(line?.calls)).collect()
    }

    pub fn replay_command(&self, traces: &[PathBuf]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(["replay", "--json", "--policy", &self.policy]);
        match self.profile {
            Some(name) => command.args(["--profile", name]),
            None => command.arg("--baseline").arg(self.baseline()),
        };
        command.args(traces);
        command
    }

    /// Replaces the trace that was written before.
    pub fn write<'a>(&self, sessions: impl IntoIterator<Item = &'a Session>) -> Result<PathBuf> {
        let path = self.scratch.path().join("trace.jsonl");
        let mut file = BufWriter::new(File::create(&path)?);
        for session in sessions {
            serde_json::to_writer(&mut file, session)?;
            writeln!(file)?;
        }
        file.flush()?;
        Ok(path)
    }

    fn baseline(&self) -> PathBuf {
        self.scratch.path().join("baseline.toml")
    }
}

pub fn finish(command: &mut Command) -> Result<Output> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(output)
}
