//! What a start under the coding profile costs.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::guarded::Guarded;
use crate::workload;

const ROUNDS: usize = 9;

pub fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (home, project) = (folder.path().join("home"), folder.path().join("project"));
    fs::create_dir(&home)?;
    workload::lay_out(&project)?;
    let milliseconds = |command: &mut Command| {
        let start = Instant::now();
        let output = command.current_dir(&project).env("HOME", &home).output()?;
        ensure!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    milliseconds(Command::new("git").args([
        "remote",
        "add",
        "origin",
        "https://forge.example/a/b",
    ]))?;
    let median = |command: &mut Command| {
        let mut times = (0..ROUNDS).map(|_| milliseconds(command)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        anyhow::Ok(times[ROUNDS / 2])
    };
    let bare = median(&mut Command::new("true"))?;

    let guarded = Guarded::start(&project)?;
    guarded.host.run(&["enforce", "on"])?;
    let mut start = guarded.host.command(["run", "--profile", "coding", "--", "true"]);
    println!("The first start takes {:.0} ms more.", milliseconds(&mut start)? - bare);
    println!("A later one takes {:.0} ms more.", median(&mut start)? - bare);
    Ok(())
}
