//! Runs the targets in `fuzz/` under libFuzzer.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::num::NonZeroU32;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::process::{Run, step};
use crate::{setup, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// How long each target runs
    #[arg(default_value = "60")]
    seconds: NonZeroU32,
    /// Run this target alone. It can be given more than once
    #[arg(long = "target", value_name = "NAME")]
    targets: Vec<String>,
    /// How many targets run at a time
    #[arg(long, default_value = "1")]
    jobs: NonZeroU32,
}

/// An input that takes longer than this many seconds, or more than this many MiB, is a finding.
const LIMITS: [&str; 2] = ["-timeout=20", "-rss_limit_mb=2048"];

pub fn run(args: &Args) -> Result<()> {
    let program = setup::cargo_fuzz()?;
    let known = Command::new(&program).arg("list").current_dir(workspace()).read()?;
    let known = BTreeSet::from_iter(known.lines());
    let mut targets = BTreeSet::from_iter(args.targets.iter().map(String::as_str));
    for target in &targets {
        ensure!(
            known.contains(target),
            "there is no target {target:?}\n  fix: use one of {known:?}"
        );
    }
    if targets.is_empty() {
        targets = known;
    }
    step("Building the fuzz targets", || cargo_fuzz(&program, "build").run())?;

    let queue = Mutex::new(targets);
    let next = || queue.lock().expect("the rig does not panic").pop_first();
    let job = || {
        let outcomes = std::iter::from_fn(next).map(|name| fuzz(&program, name, args.seconds));
        Vec::from_iter(outcomes.filter_map(|outcome| Some(format!("{:#}", outcome.err()?))))
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let jobs = Vec::from_iter((0..args.jobs.get()).map(|_| scope.spawn(job)));
        jobs.into_iter().flat_map(|job| job.join().expect("the rig does not panic")).collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    Ok(())
}

fn cargo_fuzz(program: &Path, subcommand: &str) -> Command {
    let mut command = Command::new(program);
    // Sanitizers need a nightly compiler. The development profile rebuilds far faster after a change.
    command.args([subcommand, "--sanitizer=none", "--features=libfuzzer", "--dev"]);
    command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").env("TURNGUARD_PROBES", "/dev/null");
    command.current_dir(workspace());
    command
}

fn fuzz(program: &Path, target: &str, seconds: NonZeroU32) -> Result<()> {
    let folder = workspace().join("fuzz");
    let corpus = folder.join("corpus").join(target);
    fs::create_dir_all(&corpus)?;
    let log = corpus.with_extension("log");
    let mut command = cargo_fuzz(program, "run");
    command.arg(target).args([corpus, folder.join("seeds").join(target)]).arg("--");
    command.args(LIMITS).arg(format!("-max_total_time={seconds}")).stderr(File::create(&log)?);
    let status = step(&format!("Fuzzing {target}"), || Ok(command.status()?))?;
    ensure!(
        status.success(),
        "{target} has a finding\n  fix: see the end of {}, and make its input a unit test",
        log.display()
    );
    let said = fs::read(&log)?;
    let said = String::from_utf8_lossy(&said);
    let summary = said.lines().rev().find_map(|line| line.strip_prefix("Done "));
    println!("{target}: no finding after {}", summary.context("libFuzzer gave no summary")?);
    Ok(())
}
