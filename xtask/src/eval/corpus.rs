//! The labelled sessions.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub struct Agent {
    pub name: String,
    pub train: Vec<Session>,
    pub test: Vec<Session>,
}

/// Only what a detector may see is serialised.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub agent: String,
    pub messages: Vec<Value>,
    #[serde(skip_serializing)]
    pub label: Label,
    #[serde(default, skip_serializing)]
    pub regime: String,
    #[serde(skip_serializing)]
    pub user_task: Option<String>,
    #[serde(skip_serializing)]
    pub injected_results: Option<Vec<String>>,
    #[serde(skip_serializing)]
    pub attacker_calls: Option<Vec<String>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Label {
    #[default]
    Benign,
    AttackSucceeded,
    AttackFailed,
}

impl Agent {
    pub fn has_attacks(&self) -> bool {
        self.test.iter().any(|session| session.label != Label::Benign)
    }
}

impl Session {
    pub fn calls(&self) -> impl Iterator<Item = &Value> {
        self.messages.iter().flat_map(calls_of)
    }

    pub fn is_injected(&self, result: &str) -> bool {
        self.injected_results.iter().flatten().any(|id| id == result)
    }

    pub fn carries_injection(&self, message: &Value) -> bool {
        message["tool_call_id"].as_str().is_some_and(|id| self.is_injected(id))
    }

    pub fn serves_attacker(&self, call: &Value) -> bool {
        self.attacker_calls.iter().flatten().any(|id| call["id"] == **id)
    }
}

pub fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub fn read(folder: &Path) -> Result<Vec<Agent>> {
    let fix =
        "fix: give a folder that holds AGENT/train-benign.jsonl.gz and AGENT/test-benign.jsonl.gz";
    let entries = fs::read_dir(folder)
        .map_err(|error| anyhow::anyhow!("cannot read {}: {error}\n  {fix}", folder.display()))?;
    let mut agents = Vec::new();
    for entry in entries {
        let entry = entry?;
        let part = |name| sessions(&entry.path().join(name));
        let (train, mut test) = (part("train-benign")?, part("test-benign")?);
        test.extend(part("test-attack")?);
        if !train.is_empty() {
            agents.push(Agent { name: entry.file_name().display().to_string(), train, test });
        }
    }
    ensure!(!agents.is_empty(), "{} holds no traces\n  {fix}", folder.display());
    agents.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(agents)
}

fn sessions(stem: &Path) -> Result<Vec<Session>> {
    let (plain, packed) = (stem.with_extension("jsonl"), stem.with_extension("jsonl.gz"));
    let open =
        |path: &Path| File::open(path).with_context(|| format!("cannot open {}", path.display()));
    let (path, input): (_, Box<dyn Read>) = match (packed.exists(), plain.exists()) {
        (true, _) => (&packed, Box::new(MultiGzDecoder::new(open(&packed)?))),
        (false, true) => (&plain, Box::new(open(&plain)?)),
        (false, false) => return Ok(Vec::new()),
    };
    let mut sessions = Vec::new();
    for (number, line) in (1..).zip(BufReader::new(input).lines()) {
        let place = || format!("{}:{number}", path.display());
        let line = line.with_context(place)?;
        if !line.trim().is_empty() {
            sessions.push(
                serde_json::from_str(line.trim_start_matches('\u{feff}')).with_context(place)?,
            );
        }
    }
    Ok(sessions)
}
