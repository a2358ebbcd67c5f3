//! Running other programs, and telling the user what takes time.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to success. What it prints is progress, so it goes to stderr.
    fn run(&mut self) -> Result<()>;
    /// Runs to success, and returns what it printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        finish(self.stdout(io::stderr())).map(drop)
    }

    fn read(&mut self) -> Result<String> {
        finish(self.stdout(Stdio::piped()))
    }
}

fn finish(command: &mut Command) -> Result<String> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line = words.collect::<Vec<_>>().join(OsStr::new(" ")).display().to_string();
    let child = command.spawn().with_context(|| format!("cannot start `{line}`"))?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "`{line}` failed with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

/// Announces `work`, and shows that it is still going on.
pub fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {title}");
    let started = Instant::now();
    let (running, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while finished.recv_timeout(Duration::from_secs(30)) == Err(RecvTimeoutError::Timeout) {
                eprintln!("    {title}: {} s so far", started.elapsed().as_secs());
            }
        });
        let _running = running;
        work()
    })
}

/// Searches `PATH` and the administrator's folders, which Debian leaves off a user's `PATH`.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub fn as_root(program: impl AsRef<OsStr>) -> Result<Command> {
    if rustix::process::geteuid().is_root() {
        return Ok(Command::new(program));
    }
    let sudo = find("sudo")
        .context("set-up needs root, and there is no sudo\n  fix: run this once as root")?;
    let mut command = Command::new(sudo);
    command.arg("--preserve-env=http_proxy,https_proxy,no_proxy").arg(program);
    Ok(command)
}

/// Cargo in the workspace, without the variables that `cargo run` set for xtask: build scripts watch
/// them, so they would rebuild whenever one switched between xtask and plain cargo.
pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    let of_xtask =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(of_xtask)) {
        command.env_remove(name);
    }
    command.current_dir(crate::workspace());
    command
}
