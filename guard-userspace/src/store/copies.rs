//! What operators have decided, in files outside the database, so that no loss of that unseals an agent.
//!
//! `agent.NAME.json` lies in the state folder, and again in the run folder, which lasts as long as the kernel's labels.
//! `baseline.NAME.json` lies in the state folder alone, so that restoring a backup of that brings back its baselines.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use guard_engine::stored::{AgentCopy, BaselineCopy, RecoveredAgent, Remains, Write};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::files;

const VERSION: u32 = 1;
const AGENT: &str = "agent.";
const BASELINE: &str = "baseline.";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

pub(super) fn versioned(content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, content }).unwrap_or_default()
}

pub(super) fn read_versioned<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file: Versioned<T> = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (file.version == VERSION).then_some(file.content)
}

pub struct Copies {
    pub(super) state: PathBuf,
    pub(super) run: PathBuf,
    /// By name, with whether both files hold it.
    agents: HashMap<String, (AgentCopy, bool)>,
}

/// Each agent's name and file. `kind` is how the file's name starts.
fn listed(folder: &Path, kind: &'static str) -> impl Iterator<Item = (String, PathBuf)> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(move |entry| {
        let file = entry.file_name().into_string().ok()?;
        Some((file.strip_prefix(kind)?.strip_suffix(".json")?.to_owned(), entry.path()))
    })
}

impl Copies {
    pub fn new(state: &Path, run: &Path) -> Self {
        Self { state: state.to_owned(), run: run.to_owned(), agents: HashMap::new() }
    }

    fn baseline_path(&self, name: &str) -> PathBuf {
        self.state.join(format!("{BASELINE}{name}.json"))
    }

    pub fn are_in_state_folder(&self) -> bool {
        listed(&self.state, AGENT).chain(listed(&self.state, BASELINE)).next().is_some()
    }

    pub fn exist(&self) -> bool {
        self.are_in_state_folder() || listed(&self.run, AGENT).next().is_some()
    }

    /// Returns how many agents the run folder knew.
    pub fn forget_run_folder(&self) -> usize {
        listed(&self.run, AGENT).map(|(_, path)| _ = fs::remove_file(path)).count()
    }

    /// Returns the files that cannot be read. Each still shows that its agent exists.
    pub fn read_into(&self, all: &mut BTreeMap<String, Remains>) -> Vec<PathBuf> {
        let mut unreadable = Vec::new();
        for (name, path) in listed(&self.run, AGENT).chain(listed(&self.state, AGENT)) {
            let copy = read_versioned::<AgentCopy>(&path).filter(|it| it.record.name == name);
            unreadable.extend(copy.is_none().then_some(path));
            all.entry(name).or_default().copies.extend(copy);
        }
        for (name, path) in listed(&self.state, BASELINE) {
            let copy = read_versioned(&path);
            unreadable.extend(copy.is_none().then_some(path));
            all.entry(name).or_default().baseline_copy = copy;
        }
        unreadable
    }

    /// Makes the files agree with an agent as it starts.
    pub fn adopt(&mut self, agent: &RecoveredAgent) {
        let RecoveredAgent { record, baseline, approvals, .. } = agent;
        let path = self.baseline_path(&record.name);
        if record.sealed_at.is_some() || path.exists() {
            let copy = BaselineCopy { changes: record.changes, baseline };
            keep(&path, &versioned(&copy), true);
        }
        let copy = AgentCopy { record: record.essentials(), approvals: approvals.clone() };
        self.agents.insert(record.name.clone(), (copy, false));
        self.save(&record.name);
    }

    /// Takes from these writes what matters. `is_change` says that they are an operator's.
    pub fn follow(&mut self, writes: &[Write], is_change: bool) {
        let (mut touched, mut records) = (BTreeSet::new(), HashMap::new());
        for write in writes {
            match write {
                Write::Agent(record) => {
                    let (copy, is_saved) = self.agents.entry(record.name.clone()).or_default();
                    let essentials = record.essentials();
                    *is_saved &= copy.record == essentials;
                    copy.record = essentials;
                    touched.insert(&record.name);
                    records.insert(record.id, record);
                }
                Write::Approval(approved) => {
                    let Some((copy, is_saved)) = self.agents.get_mut(&approved.0.agent) else {
                        continue;
                    };
                    match copy.approvals.iter_mut().find(|it| it.0.id == approved.0.id) {
                        Some(known) => known.clone_from(approved),
                        None => copy.approvals.push((**approved).clone()),
                    }
                    *is_saved = false;
                    touched.insert(&approved.0.agent);
                }
                Write::Baseline(id, text) if is_change => {
                    let baseline = serde_json::from_str::<&RawValue>(text);
                    if let (Some(record), Ok(baseline)) = (records.get(id), baseline) {
                        let copy = BaselineCopy { changes: record.changes, baseline };
                        keep(&self.baseline_path(&record.name), &versioned(&copy), true);
                    }
                }
                _ => {}
            }
        }
        touched.into_iter().for_each(|name| self.save(name));
    }

    fn save(&mut self, name: &str) {
        let Some((copy, is_saved @ false)) = self.agents.get_mut(name) else { return };
        let file = format!("{AGENT}{name}.json");
        // A configuration can introduce thousands of agents at once, and those have nothing to lose yet.
        let durable = copy.record.changes > 0 || copy.record.sealed_at.is_some();
        // An agent that runs as root can read the run folder.
        *is_saved = keep(&self.run.join(&file), &versioned(&copy.without_contents()), false)
            & keep(&self.state.join(file), &versioned(copy), durable);
    }
}

/// Says whether the file holds the text now.
fn keep(path: &Path, text: &[u8], durable: bool) -> bool {
    let warn = |error: &_| tracing::warn!("cannot write {}: {error}", path.display());
    fs::read(path).is_ok_and(|held| held == text)
        || files::replace_private(path, text, durable).inspect_err(warn).is_ok()
}
