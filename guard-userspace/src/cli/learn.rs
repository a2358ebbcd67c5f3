//! `turnguard learn`: a sealed baseline from recorded sessions.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use guard_engine::baseline::{Baseline, Baselines, export};
use guard_engine::reflection::Gates;
use guard_engine::replay::Replayer;
use jiff::Timestamp;

use super::console::write_file;
use super::traces;

#[derive(clap::Args)]
pub struct LearnArgs {
    /// Sessions that hold no attack, in files or folders: transcripts of Claude Code or Codex, messages, or OTLP JSON
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where to write the baseline
    #[arg(long, value_name = "BASELINE")]
    out: PathBuf,
    /// Learn every session as this agent's, whichever it names
    #[arg(long, value_name = "NAME", value_parser = traces::agent_name)]
    agent: Option<String>,
    /// Treat prompts as free text, for agents whose prompts embed an outsider's
    #[arg(long)]
    untrusted_prompts: bool,
}

pub fn run(args: &LearnArgs) -> Result<()> {
    let out = fs::canonicalize(&args.out).ok();
    ensure!(
        out.is_none() || args.files.iter().all(|file| fs::canonicalize(file).ok() != out),
        "{} is one of the traces\n  fix: give --out another path",
        args.out.display()
    );
    let (gates, now) = (Arc::new(Gates::default()), Timestamp::now());
    let mut empty = Baseline::default();
    empty.set_trust_prompts(!args.untrusted_prompts);
    let mut learners = BTreeMap::new();
    let sessions = traces::each_session(&args.files, args.agent.as_deref(), |session, _, _| {
        let recording = session.recording;
        let new = || Replayer::new(empty.clone(), None, Arc::clone(&gates), now);
        learners.entry(recording.agent).or_insert_with(new).play(recording.events).map(drop)
    })?;
    let mut baselines =
        Baselines::from_iter(learners.into_iter().map(|(agent, it)| (agent, it.baseline())));
    ensure!(
        sessions > 0,
        "the traces hold no session\n  fix: give transcripts, spans, or a file with one session a line"
    );
    for (agent, baseline) in &mut baselines {
        baseline.seal();
        eprintln!("{}: {} tools", agent.escape_debug(), baseline.tools().count());
    }
    write_file(&args.out, &export(&baselines))?;
    eprintln!("Learned from {sessions} sessions. Review the labels in {}.", args.out.display());
    Ok(())
}
