//! `turnguard learn`: a sealed baseline from recorded sessions.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use guard_engine::baseline::{Baselines, export};
use guard_engine::reflection::Gates;
use jiff::Timestamp;

use super::traces;

#[derive(clap::Args)]
pub struct Args {
    /// Traces of sessions that hold no attack: one session a line, plain or gzipped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where to write the baseline
    #[arg(long, value_name = "BASELINE")]
    out: PathBuf,
    /// Treat prompts as free text, for agents whose prompts embed an outsider's
    #[arg(long)]
    untrusted_prompts: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let out = fs::canonicalize(&args.out).ok();
    ensure!(
        out.is_none() || args.files.iter().all(|file| fs::canonicalize(file).ok() != out),
        "{} is one of the traces\n  fix: give --out another path",
        args.out.display()
    );
    let (guard, now) = (Gates::default(), Timestamp::now());
    let mut baselines = Baselines::new();
    let sessions = traces::each_session(&args.files, |recording, _| {
        let baseline = baselines.entry(recording.agent.clone()).or_default();
        baseline.set_trust_prompts(!args.untrusted_prompts);
        recording.teach(baseline, &guard, now);
        Ok(())
    })?;
    ensure!(sessions > 0, "the traces hold no session\n  fix: give a file with one session a line");
    for (agent, baseline) in &mut baselines {
        baseline.seal();
        eprintln!("{}: {} tools", agent.escape_debug(), baseline.tools().count());
    }
    fs::write(&args.out, export(&baselines)).map_err(|error| {
        anyhow!(
            "cannot write {}: {error}\n  fix: give --out a path that you may write",
            args.out.display()
        )
    })?;
    eprintln!("Learned from {sessions} sessions. Review the labels in {}.", args.out.display());
    Ok(ExitCode::SUCCESS)
}
