//! Reading trace files, with progress.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use guard_engine::replay::Recording;
use indicatif::{ProgressBar, ProgressStyle};

use crate::channel::trace::TraceReader;

/// How often a log is told of progress. A terminal gets a bar instead.
const LOG_EVERY: Duration = Duration::from_secs(2);

/// Hands each session to `visit`, with the progress bar, which must be suspended to print. Returns their number.
pub fn each_session(
    files: &[PathBuf],
    mut visit: impl FnMut(Recording, &ProgressBar) -> Result<()>,
) -> Result<u64> {
    let unreadable = |path: &PathBuf, error: io::Error| {
        anyhow!("cannot read {}: {error}\n  fix: give the path of a trace file", path.display())
    };
    let sizes = files.iter().map(|path| {
        fs::metadata(path).map(|file| file.len()).map_err(|error| unreadable(path, error))
    });
    let bar = ProgressBar::new(sizes.sum::<Result<u64>>()?)
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let (mut sessions, mut logged) = (0, Instant::now());
    let to_log = !io::stderr().is_terminal();
    for path in files {
        let opened = File::open(path).and_then(|file| TraceReader::new(bar.wrap_read(file)));
        let mut reader = opened.map_err(|error| unreadable(path, error))?;
        loop {
            let next = reader.read();
            let place = || format!("{}:{}", path.display(), reader.line());
            let Some(recording) = next.map_err(|fault| anyhow!("{}: {fault}", place()))? else {
                break;
            };
            visit(recording, &bar).with_context(place)?;
            sessions += 1;
            if to_log && logged.elapsed() >= LOG_EVERY {
                eprintln!("{}: {sessions} sessions so far", place());
                logged = Instant::now();
            }
        }
    }
    Ok(sessions)
}
