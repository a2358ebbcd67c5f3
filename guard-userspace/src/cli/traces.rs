//! Finding trace files and reading them, with progress.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use walkdir::WalkDir;

use crate::channel::trace::{self, TraceError, TraceFile, TraceGroup, TraceReader, TraceSession};

/// How often a log is told of progress. A terminal gets a bar instead.
const LOG_EVERY: Duration = Duration::from_secs(2);

struct FoundFile {
    path: PathBuf,
    size: u64,
    /// The user named it, so it must be a trace.
    is_named: bool,
}

pub fn agent_name(name: &str) -> Result<String> {
    ensure!(!name.trim().is_empty(), "the agent has no name");
    Ok(name.into())
}

/// Hands each session to `visit`, with its place and the progress bar, which must be suspended to print. Returns their number.
pub fn each_session(
    paths: &[PathBuf],
    agent: Option<&str>,
    mut visit: impl FnMut(TraceSession, &str, &ProgressBar) -> Result<()>,
) -> Result<u64> {
    let (files, mut passed_over) = find(paths)?;
    let bar = ProgressBar::new(files.iter().map(|file| file.size).sum())
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let warn = |warning: &str| bar.suspend(|| eprintln!("warning: {warning}"));
    let (mut sessions, mut logged) = (0, Instant::now());
    let to_log = !io::stderr().is_terminal();
    let mut hand_over = |session, place: &str| -> Result<()> {
        visit(session, place, &bar).with_context(|| place.to_owned())?;
        sessions += 1;
        if to_log && logged.elapsed() >= LOG_EVERY {
            eprintln!("{place}: {sessions} sessions so far");
            logged = Instant::now();
        }
        Ok(())
    };
    for group in grouped(&files) {
        let mut reader = TraceReader::new(agent.map(String::from));
        for FoundFile { path, is_named, .. } in &group {
            let opened =
                File::open(path).and_then(|it| TraceFile::new(name(path), bar.wrap_read(it)));
            let mut file = opened.map_err(|error| unreadable(path, error))?;
            loop {
                match reader.read(&mut file) {
                    Ok(Some(session)) => hand_over(session, &file.place())?,
                    Ok(None) => break,
                    Err(fault) if *is_named || file.is_recognised() => {
                        bail!("{}: {fault}", file.place())
                    }
                    Err(fault) => {
                        if !matches!(fault, TraceError::Foreign(_)) {
                            warn(&format!("{}: {fault}", file.place()));
                        }
                        passed_over += 1;
                        break;
                    }
                }
            }
        }
        let (gathered, warnings) = reader.finish();
        warnings.iter().for_each(|warning| warn(warning));
        for session in gathered {
            hand_over(session, &name(&group[0].path))?;
        }
    }
    if passed_over > 0 {
        bar.suspend(|| eprintln!("Files passed over, as they are no traces: {passed_over}."));
    }
    Ok(sessions)
}

/// Also counts the files that are known to be no traces.
fn find(paths: &[PathBuf]) -> Result<(Vec<FoundFile>, usize)> {
    let (mut files, mut passed_over) = (Vec::new(), 0);
    for root in paths {
        let about = fs::metadata(root).map_err(|error| unreadable(root, error))?;
        if !about.is_dir() {
            files.push(FoundFile { path: root.clone(), size: about.len(), is_named: true });
            continue;
        }
        for entry in WalkDir::new(root).min_depth(1).sort_by_file_name() {
            let entry =
                entry.map_err(|error| unreadable(root, error.to_string().escape_debug()))?;
            if entry.file_type().is_dir() {
                continue;
            }
            let is_aside = entry.path().iter().rev().take(entry.depth()).any(trace::is_side_folder);
            match fs::metadata(entry.path()).ok().filter(|it| it.is_file() && !is_aside) {
                Some(about) => {
                    let path = entry.into_path();
                    files.push(FoundFile { path, size: about.len(), is_named: false });
                }
                None => passed_over += 1,
            }
        }
    }
    Ok((files, passed_over))
}

/// A pipe can be read only once, so it stands alone.
fn grouped(files: &[FoundFile]) -> Vec<Vec<&FoundFile>> {
    let (mut groups, mut positions) = (Vec::new(), HashMap::new());
    for file in files {
        let opened = file.path.is_file().then(|| File::open(&file.path).ok()).flatten();
        let group = opened.and_then(TraceGroup::of);
        let at = group.map_or(groups.len(), |it| *positions.entry(it).or_insert(groups.len()));
        groups.resize_with(groups.len().max(at + 1), Vec::new);
        groups[at].push(file);
    }
    groups
}

/// Whoever can write into a folder chooses the names in it.
fn name(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, " ")
}

fn unreadable(path: &Path, error: impl Display) -> anyhow::Error {
    anyhow!("cannot read {}: {error}\n  fix: give the path of a trace file or a folder", name(path))
}
