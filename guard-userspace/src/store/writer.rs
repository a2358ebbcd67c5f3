//! Queues writes for the threads that store them, within a room that the agents share.

use std::cell::{Cell, RefCell};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use guard_engine::guard::Input;
use guard_engine::status::Storage;
use guard_engine::stored::{Load, SessionState, SessionWrite, Write};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::copies::Copies;
use super::counter_file::{CounterFile, LAST_STORY};
use super::health::{Health, SharedHealth, TextJob};
use super::masker::Masker;
use super::write_thread::{Charge, JOBS_PER_TRANSACTION, Job, WriteThread};
use super::{Store, clock_file};
use crate::config::Retention;

/// Past this many waiting bytes, history is dropped. What matters more gets a multiple of the room.
const BACKLOG: usize = 8 << 20;
/// Texts have a room of their own, which holds the largest result.
const TEXT_BACKLOG: usize = 64 << 20;
/// So many bytes of one agent's texts may wait for the thread that writes. More are masked elsewhere.
const SMALL_TEXTS: usize = 32 << 10;
/// The size is checked again after this many bytes.
const GROWTH: usize = 256 << 10;

pub struct Writer {
    jobs: mpsc::Sender<Job>,
    health: SharedHealth,
    masker: Masker,
    /// The run folder's. It is raised as a story is queued, so that no crash frees an id that was exported.
    last_story: RefCell<CounterFile>,
    /// The agent of the latest session write.
    last_agent: RefCell<String>,
    database: PathBuf,
    inode: u64,
    /// The path no longer leads to the file that is written.
    is_displaced: Cell<bool>,
}

impl Writer {
    pub fn spawn(store: Store, copies: Copies) -> Result<Self> {
        let ((jobs, queue), health) = (mpsc::channel(), SharedHealth::default());
        health.get().storage.bytes = store.bytes()?;
        let database = PathBuf::from(store.db.path().unwrap_or_default());
        let last_story = RefCell::new(CounterFile::open(&copies.run, LAST_STORY));
        let own = WriteThread::new(store, copies, health.clone());
        thread::Builder::new().name("store".into()).spawn(move || own.work(&queue))?;
        let masker = Masker::new(&database, jobs.clone(), health.clone());
        let (inode, (last_agent, is_displaced)) = (database.metadata()?.ino(), Default::default());
        Ok(Self { jobs, health, masker, last_story, last_agent, database, inode, is_displaced })
    }

    pub fn write(&self, mut write: Write) {
        write.shift_deadline(-clock_file::skew());
        let mut health = self.health.get();
        let (mut text_bytes, mut large) = (0, None);
        let (agent, bytes, share) = match &mut write {
            Write::History { agent, batch, .. } => (agent.clone(), batch.bytes(), 1),
            // No name has this form.
            Write::Baseline(id, text) => (format!("#{id}"), text.len(), 1),
            Write::Contexts(_, contexts) => {
                (String::new(), contexts.iter().map(|it| 64 * it.calls.len()).sum(), 1)
            }
            Write::FoldedCall(agent, ..) => (agent.clone(), 2048, 1),
            Write::NoTrial(..) => (String::new(), 64, 4),
            Write::Repeats(repeats, keys) => (String::new(), 128 * (repeats.len() + keys.len()), 1),
            Write::Session(session) => {
                large = self.take_large_texts(&mut health, session);
                text_bytes = session.text_bytes();
                (session.agent.clone(), 512, 2)
            }
            Write::Story(story, _) => {
                self.last_story.borrow_mut().raise(story.headline.id.0);
                (story.headline.agent.clone(), 2048 * story.timeline.len(), 3)
            }
            Write::Agent(record) => (record.name.clone(), 1024, 4),
            Write::Approval(approved) => (approved.0.agent.clone(), 1024, 4),
            // These come only in an operator's commit.
            Write::Dismissal(..) | Write::UndoPoint(..) => (String::new(), 1024, 4),
        };
        if !health.backlog.admits(&agent, share * BACKLOG) {
            return health.lose(&write, "the disk does not keep up");
        }
        health.backlog.add(&agent, bytes);
        health.text_backlog.add(&agent, text_bytes);
        health.growth += bytes + text_bytes;
        let job = Job::Write(write, Charge { agent, bytes, text_bytes });
        if let Err(mpsc::SendError(Job::Write(write, _))) = self.jobs.send(job) {
            health.lose(&write, "the thread that writes has stopped");
        } else if let Some(large) = large {
            let (agent, bytes) = (large.agent.clone(), large.text_bytes());
            health.text_backlog.add(&agent, bytes);
            health.sessions.texts_queued(&large);
            self.masker.push(&mut health, &agent, TextJob::Store(Box::new(large)));
        }
    }

    /// Leaves in the write only texts that are quick to mask. Its state counts the others, so a session whose texts are
    /// dropped, or cut off by a crash, knows that.
    fn take_large_texts(
        &self,
        health: &mut Health,
        write: &mut SessionWrite,
    ) -> Option<SessionWrite> {
        self.last_agent.borrow_mut().clone_from(&write.agent);
        health.sessions.queued(write);
        let waiting = health.text_backlog.of(&write.agent) + write.text_bytes();
        if write.text_bytes() == 0
            || (waiting <= SMALL_TEXTS && !health.large_texts.contains_key(&write.agent))
        {
            return None;
        }
        let state = write.without_texts();
        let large = std::mem::replace(write, state);
        health.text_backlog.admits(&large.agent, TEXT_BACKLOG).then_some(large)
    }

    /// Due every second. Queues the states of sessions whose write has failed.
    pub fn retry_sessions(&self) {
        self.check_place().ok();
        let retries =
            Vec::from_iter(self.health.get().sessions.retries().take(JOBS_PER_TRANSACTION));
        retries.into_iter().for_each(|session| self.write(Write::Session(Box::new(session))));
    }

    /// Writes to a file that was deleted or replaced succeed, and are lost at the next start.
    fn check_place(&self) -> Result<()> {
        let is_there = self.database.metadata().is_ok_and(|it| it.ino() == self.inode);
        self.is_displaced.set(!is_there);
        ensure!(is_there, self.displacement());
        Ok(())
    }

    fn displacement(&self) -> String {
        format!(
            "{} was deleted or replaced\n  fix: save the baselines with `turnguard baseline export`, then run `systemctl restart turnguard`",
            self.database.display()
        )
    }

    /// The latest state of the session that is to be loaded, if the disk lacks it, and when its write is over.
    pub fn unstored_state(&self, load: &Load) -> Option<(SessionState, oneshot::Receiver<()>)> {
        let Load::Session { agent, session } = load else { return None };
        let state = self.health.get().sessions.state(agent, session)?;
        Some((state, self.settled_for(agent)))
    }

    /// Stores all of them or none, and survives a loss of power once it resolves.
    pub fn commit(&self, mut writes: Vec<Write>) -> impl Future<Output = Result<()>> + use<> {
        writes.iter_mut().for_each(|write| write.shift_deadline(-clock_file::skew()));
        let (sender, outcome) = oneshot::channel();
        let queued = self.check_place().map(|()| _ = self.jobs.send(Job::Commit(writes, sender)));
        async {
            let Err(error) = async {
                queued?;
                outcome.await?
            }
            .await
            else {
                return Ok(());
            };
            let mut cause = format!("{error:#}");
            if !cause.contains("fix:") {
                cause += "\n  fix: free some space for /var/lib/turnguard, and try again";
            }
            Err(anyhow!("cannot store the change, so it was not made: {cause}"))
        }
    }

    /// Resolves once everything queued so far is stored or counted as lost, but for sessions' large texts.
    pub fn settled(&self) -> oneshot::Receiver<()> {
        let (sender, outcome) = oneshot::channel();
        let _ = self.jobs.send(Job::Report(sender));
        outcome
    }

    /// Like [`settled`](Self::settled), with the large texts of the agent whose session was queued last.
    pub fn session_settled(&self) -> oneshot::Receiver<()> {
        self.settled_for(&self.last_agent.borrow())
    }

    fn settled_for(&self, agent: &str) -> oneshot::Receiver<()> {
        let mut health = self.health.get();
        if !health.large_texts.contains_key(agent) {
            return self.settled();
        }
        let (sender, outcome) = oneshot::channel();
        self.masker.push(&mut health, agent, TextJob::Report(sender));
        outcome
    }

    /// Blocks until everything queued so far is done.
    pub fn finish(&self) -> Result<()> {
        // The runtime's own thread may not block on a channel.
        let wait = |settled: oneshot::Receiver<()>| {
            let waited = thread::spawn(|| settled.blocking_recv()).join();
            anyhow::Ok(waited.map_err(|_| anyhow!("cannot wait for the store"))??)
        };
        self.retry_sessions();
        let agents = Vec::from_iter(self.health.get().large_texts.keys().cloned());
        agents.iter().try_for_each(|agent| wait(self.settled_for(agent)))?;
        let _ = self.jobs.send(Job::Finish);
        wait(self.settled())
    }

    pub fn wants_retention(&self) -> bool {
        self.health.get().growth >= GROWTH
    }

    /// Ages are taken from the record of the clock, since the time that a caller read may follow a step.
    pub fn retain(&self, limits: Retention, _now: Timestamp) {
        self.health.get().growth = 0;
        let _ = self.jobs.send(Job::Retain(limits));
    }

    pub fn storage(&self) -> Storage {
        let mut storage = self.health.get().storage.clone();
        if self.is_displaced.get() {
            storage.error = Some(self.displacement());
        }
        storage
    }

    pub fn take_losses(&self) -> Vec<Input> {
        std::mem::take(&mut self.health.get().losses)
    }
}
