//! Reads and gives labels. A label is keyed by its task's address, which only a probe knows. So the daemon leaves a
//! request and sends the task signal 0, which delivers nothing but passes the probe on signals.

use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, bail};
use aya::maps::{HashMap, MapData};
use guard_common::label::{Identity, LabelRequest};

use super::pins;

/// Without BPF LSM the kernel can skip the probe, until a task that was preempted inside it has run again.
const PAUSES_MS: [u64; 7] = [0, 1, 4, 16, 64, 256, 512];

pub struct LabelRequests(HashMap<MapData, u32, LabelRequest>);

/// One thread of a process.
#[derive(Clone, Copy)]
pub struct TaskId {
    pub pid: u32,
    pub thread: u32,
}

impl TaskId {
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

impl LabelRequests {
    pub fn open() -> Result<Self> {
        pins::open("REQUESTS").map(Self)
    }

    pub fn identify(&mut self, task: TaskId) -> Result<Option<Identity>> {
        let answer = self.ask(
            task,
            LabelRequest { action: LabelRequest::IDENTIFY, ..LabelRequest::default() },
        )?;
        Ok((answer.outcome == LabelRequest::GUARDED).then_some(answer.identity))
    }

    /// Returns false, and changes nothing, if the task has a label already.
    pub fn enrol(&mut self, task: TaskId, identity: Identity) -> Result<bool> {
        match self
            .ask(
                task,
                LabelRequest {
                    action: LabelRequest::ENROL,
                    outcome: LabelRequest::UNSEEN,
                    identity,
                },
            )?
            .outcome
        {
            LabelRequest::FULL => bail!(
                "the kernel has no room for another guarded task\n  fix: raise `max_tasks` under [kernel]"
            ),
            outcome => Ok(outcome == LabelRequest::ENROLLED),
        }
    }

    fn ask(&mut self, task: TaskId, request: LabelRequest) -> Result<LabelRequest> {
        let asker = TaskId::current().thread;
        for pause in PAUSES_MS {
            thread::sleep(Duration::from_millis(pause));
            self.0.insert(asker, request, 0)?;
            let answer = task
                .touch()
                .with_context(|| format!("process {} is gone", task.pid))
                .and_then(|()| Ok(self.0.get(&asker, 0)?));
            self.0.remove(&asker)?;
            if !matches!(answer, Ok(LabelRequest { outcome: LabelRequest::UNSEEN, .. })) {
                return answer;
            }
        }
        bail!("the probes do not answer\n  fix: run `turnguard doctor`")
    }
}
