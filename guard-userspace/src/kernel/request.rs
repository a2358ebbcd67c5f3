//! Reads and gives labels. A label is keyed by its task's address, which only a probe knows. So the daemon leaves a
//! request and sends the task signal 0, which delivers nothing but passes the probe on signals.

use std::io;

use anyhow::{Context, Result, bail};
use aya::maps::{HashMap, MapData};
use guard_common::label::{Identity, Request};

use super::pins;

pub struct Requests(HashMap<MapData, u32, Request>);

/// One thread of a process.
#[derive(Clone, Copy)]
pub struct Task {
    pub pid: u32,
    pub thread: u32,
}

impl Task {
    pub fn leader(pid: u32) -> Self {
        Self { pid, thread: pid }
    }

    pub fn current() -> Self {
        Self {
            pid: std::process::id(),
            thread: rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned(),
        }
    }

    #[expect(unsafe_code, reason = "no safe wrapper signals one thread of another process")]
    fn touch(self) -> io::Result<()> {
        // SAFETY: the call takes only numbers, and signal 0 does nothing to its target.
        match unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.thread, 0) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Requests {
    pub fn open() -> Result<Self> {
        pins::open("REQUESTS").map(Self)
    }

    pub fn identify(&mut self, task: Task) -> Result<Option<Identity>> {
        let answer = self.ask(task, Request { action: Request::IDENTIFY, ..Request::default() })?;
        Ok((answer.outcome == Request::GUARDED).then_some(answer.identity))
    }

    /// Returns false, and changes nothing, if the task has a label already.
    pub fn enrol(&mut self, task: Task, identity: Identity) -> Result<bool> {
        match self
            .ask(task, Request { action: Request::ENROL, outcome: Request::UNSEEN, identity })?
            .outcome
        {
            Request::FULL => bail!(
                "the kernel has no room for another guarded task\n  fix: raise `max_tasks` under [kernel]"
            ),
            outcome => Ok(outcome == Request::ENROLLED),
        }
    }

    fn ask(&mut self, task: Task, request: Request) -> Result<Request> {
        let asker = Task::current().thread;
        self.0.insert(asker, request, 0)?;
        let answer = task
            .touch()
            .with_context(|| format!("process {} is gone", task.pid))
            .and_then(|()| Ok(self.0.get(&asker, 0)?));
        self.0.remove(&asker)?;
        match answer? {
            Request { outcome: Request::UNSEEN, .. } => {
                bail!("the probes do not answer\n  fix: run `turnguard doctor`")
            }
            answer => Ok(answer),
        }
    }
}
