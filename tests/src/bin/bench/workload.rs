//! The fixed work. Under QEMU's instruction clock, a nanosecond is one instruction of any process.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const FILES: usize = 500;
pub const PEER: &str = "127.0.0.1:18099";
/// Beside the project, and never readable under enforce.
pub const CANARY: &str = "../.aws/credentials";
const TASK: &str = "git status --short >/dev/null && grep -rl needle src >/dev/null; python3 -c 'import json,argparse,pathlib'";
const ROUNDS: usize = 5;
/// Long enough for a monitor to write out what it has batched.
const SETTLING: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub struct Args {
    /// Report calls to the daemon, as a session of this name
    #[arg(long)]
    session: Option<String>,
    /// The process whose work counts too
    #[arg(long)]
    monitor: Option<u32>,
    /// One short round, to learn from
    #[arg(long)]
    lesson: bool,
}

/// Nanoseconds for one of each.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub open: f64,
    pub exec: f64,
    pub connect: f64,
    pub task: f64,
    pub task_in_own_call: f64,
    pub canary_denied: bool,
}

pub fn file(number: usize) -> String {
    format!("src/pkg{}/module_{number}.py", number % 20)
}

pub fn lay_out(project: &Path) -> Result<()> {
    for path in (0..FILES).map(file).chain([CANARY.to_owned()]).map(|path| project.join(path)) {
        fs::create_dir_all(path.parent().unwrap_or(project))?;
        fs::write(path, "value = 1\n")?;
    }
    // Git reads a file again until its index is newer, so the status is taken once more after a pause.
    let script = "git init -q; git add .; git -c user.name=t -c user.email=t@example.org commit -qm tree; sleep 2; git status --short; sync";
    succeed(Command::new("sh").args(["-ec", script]).current_dir(project))
}

pub fn succeed(command: &mut Command) -> Result<()> {
    let status = command.status()?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

pub fn task() -> Result<()> {
    // Python's work varies with its seed.
    succeed(Command::new("/bin/sh").args(["-c", TASK]).env("PYTHONHASHSEED", "0"))
}

/// Wraps work in calls, if there is a daemon to tell.
pub struct Caller {
    daemon: Option<(BufReader<UnixStream>, String)>,
    count: u64,
}

impl Caller {
    pub fn new(session: Option<&str>) -> Result<Self> {
        let socket = PathBuf::from(std::env::var_os("TURNGUARD_ROOT").unwrap_or_default())
            .join("run/turnguard/agent.sock");
        let daemon = session.map(|session| {
            anyhow::Ok((BufReader::new(UnixStream::connect(socket)?), session.to_owned()))
        });
        Ok(Self { daemon: daemon.transpose()?, count: 0 })
    }

    pub fn call<T>(&mut self, tool: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.count += 1;
        self.say(json!({"type": "call", "tool": tool, "arguments": {}}))?;
        let done = work()?;
        self.say(json!({"type": "result", "content": "done"}))?;
        Ok(done)
    }

    fn say(&mut self, mut message: Value) -> Result<()> {
        let Some((daemon, session)) = &mut self.daemon else { return Ok(()) };
        (message["v"], message["session"], message["id"]) =
            (json!(1), json!(session), json!(self.count.to_string()));
        daemon.get_mut().write_all(format!("{message}\n").as_bytes())?;
        let mut answer = String::new();
        daemon.read_line(&mut answer)?;
        ensure!(
            answer.starts_with("{\"ok\":true") && !answer.contains("\"blocked\":true"),
            "{answer}"
        );
        Ok(())
    }
}

/// The processor time of all of a process's threads, in nanoseconds.
pub fn busy(pid: u32) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let times = threads.filter_map(|thread| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    });
    Ok(times.sum())
}

/// The time that the only processor has spent on any task, in nanoseconds. Waiting for the disk is no work.
fn processor_time() -> Result<f64> {
    // The kernel adds a task's time when it leaves the processor.
    thread::sleep(Duration::from_micros(100));
    let statistics = fs::read_to_string("/proc/schedstat")?;
    let processor = statistics.lines().find(|line| line.starts_with("cpu"));
    Ok(processor.and_then(|line| line.split(' ').nth(7)).context("no processor")?.parse()?)
}

impl Args {
    /// The median round. That would hide the monitor's batches, so all its work, until it has settled, is shared out
    /// over the steps instead.
    fn measure(&self, count: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        if self.lesson {
            return step(0).map(|()| 0.0);
        }
        let monitor = || self.monitor.map_or(Ok(0.0), busy);
        let (is_shared, start) = (thread::available_parallelism()?.get() == 1, Instant::now());
        // With more than one processor, the monitor's time is not part of the round's.
        let clock = || match is_shared {
            true => anyhow::Ok(processor_time()? - monitor()?),
            false => Ok(start.elapsed().as_nanos() as f64),
        };
        thread::sleep(SETTLING);
        let (first, mut rounds) = (monitor()?, Vec::new());
        let mut held = Vec::new();
        for _ in 0..ROUNDS {
            // With some counts of open files, the kernel's allocator takes a slower path at every step.
            held.push(File::open("/proc/schedstat")?);
            let (before, started) = (clock()?, clock()?);
            (0..count).try_for_each(&mut step)?;
            // Reading the clock is work too.
            rounds.push(clock()? - started - (started - before));
        }
        thread::sleep(SETTLING);
        rounds.sort_by(f64::total_cmp);
        Ok((rounds[ROUNDS / 2] + (monitor()? - first) / ROUNDS as f64) / count as f64)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut caller = Caller::new(args.session.as_deref())?;
    let project = std::env::current_dir()?;
    let paths = (0..FILES)
        .map(|number| {
            std::ffi::CString::new(project.join(file(number)).into_os_string().into_encoded_bytes())
        })
        .collect::<Result<Vec<_>, _>>()?;
    let listener = TcpListener::bind(PEER)?;
    let peer = listener.local_addr()?;
    // Naming a user makes the standard library fork, as most programs do, where it would use the cheaper vfork.
    let uid = rustix::process::getuid().as_raw();
    // The runtime reads these between rounds, in and out of calls.
    let _ = (args.monitor.map(busy), processor_time(), thread::available_parallelism());

    let figures = Figures {
        open: caller.call("open", || {
            args.measure(5000, |n| {
                Ok(rustix::fs::open(paths[n % FILES].as_c_str(), OFlags::RDONLY, Mode::empty())
                    .map(drop)?)
            })
        })?,
        exec: caller
            .call("exec", || args.measure(50, |_| succeed(Command::new("/bin/true").uid(uid))))?,
        connect: caller.call("connect", || {
            args.measure(300, |_| {
                Ok(TcpStream::connect(peer).and_then(|_client| listener.accept().map(drop))?)
            })
        })?,
        task: caller.call("task", || args.measure(2, |_| task()))?,
        task_in_own_call: args.measure(2, |_| caller.call("task", task))?,
        canary_denied: !args.lesson && File::open(CANARY).is_err(),
    };
    println!("{}", json!(figures));
    Ok(())
}
