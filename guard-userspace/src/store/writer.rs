//! The one thread that writes, so that no decision waits for the disk.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::Store;
use crate::admin::Storage;
use crate::config::Retention;

/// Past this many waiting bytes, history is dropped. Stories get twice the room.
const BACKLOG: usize = 8 << 20;
/// The size is checked again after this many bytes.
const GROWTH: usize = 256 << 10;
const JOBS_PER_TRANSACTION: usize = 256;

/// What a write holds, which decides whether it is synced and how its loss is counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteKind {
    Story,
    History {
        calls: u64,
    },
    /// Something that must not be lost, and is written again if it is.
    State,
    /// Counters and the like.
    Routine,
}

type Work = Box<dyn FnOnce(&Store) -> Result<()> + Send>;

enum Job {
    Write {
        cargo: WriteKind,
        bytes: usize,
        work: Work,
    },
    /// Hears how the writes before it went.
    Report(oneshot::Sender<bool>),
    /// Runs outside any transaction, and says nothing about the disk's health.
    Chore(Work),
}

#[derive(Default)]
struct Health {
    storage: Mutex<Storage>,
    backlog: AtomicUsize,
    failures: AtomicUsize,
    absent_stories: AtomicUsize,
    /// About how many bytes were written since retention last finished.
    growth: AtomicUsize,
}

impl Health {
    fn storage(&self) -> MutexGuard<'_, Storage> {
        self.storage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lose(&self, cargo: WriteKind, cause: &str) {
        self.failures.fetch_add(1, Relaxed);
        self.absent_stories.fetch_add(usize::from(cargo == WriteKind::Story), Relaxed);
        let mut storage = self.storage();
        storage.error = Some(cause.to_owned());
        match cargo {
            WriteKind::Story => storage.unstored_stories += 1,
            WriteKind::History { calls } => storage.unstored_calls += calls,
            WriteKind::State | WriteKind::Routine => {}
        }
    }
}

pub struct Writer {
    jobs: mpsc::Sender<Job>,
    health: Arc<Health>,
}

impl Writer {
    pub fn spawn(store: Store) -> Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let health = Arc::new(Health::default());
        let shared = Arc::clone(&health);
        thread::Builder::new().name("store".into()).spawn(move || {
            while let Ok(first) = queue.recv() {
                let group = std::iter::once(first).chain(queue.try_iter());
                run(&store, &shared, group.take(JOBS_PER_TRANSACTION));
            }
        })?;
        Ok(Self { jobs, health })
    }

    /// Queues a write of about `bytes`.
    pub fn write(
        &self,
        cargo: WriteKind,
        bytes: usize,
        work: impl FnOnce(&Store) -> Result<()> + Send + 'static,
    ) {
        let room = match cargo {
            WriteKind::History { .. } | WriteKind::Routine => BACKLOG,
            WriteKind::Story => 2 * BACKLOG,
            WriteKind::State => 4 * BACKLOG,
        };
        if self.health.backlog.load(Relaxed) > room {
            return self.health.lose(cargo, "the disk does not keep up");
        }
        self.health.backlog.fetch_add(bytes, Relaxed);
        self.health.growth.fetch_add(bytes, Relaxed);
        self.send(Job::Write { cargo, bytes, work: Box::new(work) });
    }

    pub fn wants_retention(&self) -> bool {
        self.health.growth.load(Relaxed) >= GROWTH
    }

    pub fn retain(&self, limits: Retention, now: Timestamp) {
        let health = Arc::clone(&self.health);
        health.growth.store(0, Relaxed);
        self.chore(move |store| {
            let swept = store.retain(&limits, now)?;
            health.absent_stories.fetch_add(swept.stories, Relaxed);
            if !swept.finished {
                health.growth.store(GROWTH, Relaxed);
            }
            Ok(())
        });
    }

    fn chore(&self, work: impl FnOnce(&Store) -> Result<()> + Send + 'static) {
        self.send(Job::Chore(Box::new(work)));
    }

    /// Waits for a synced write. Administration uses it, and changes nothing if it fails.
    pub fn commit(&self, work: impl FnOnce(&Store) -> Result<()> + Send + 'static) -> Result<()> {
        let (sender, outcome) = mpsc::channel();
        self.chore(move |store| Ok(sender.send(store.transaction(true, || work(store)))?));
        outcome.recv()?.map_err(|error| {
            anyhow!("cannot store the change, so it was not made: {error:#}\n  fix: free some space for /var/lib/turnguard, and try again")
        })
    }

    /// Resolves once everything queued so far is done, to whether the latest write succeeded.
    pub fn settled(&self) -> impl Future<Output = bool> + use<> {
        let (sender, outcome) = oneshot::channel();
        self.send(Job::Report(sender));
        async { outcome.await.unwrap_or(false) }
    }

    pub fn storage(&self) -> Storage {
        self.health.storage().clone()
    }

    /// Grows whenever a story is lost or deleted.
    pub fn absent_stories(&self) -> usize {
        self.health.absent_stories.load(Relaxed)
    }

    /// How many writes have been lost.
    pub fn failures(&self) -> usize {
        self.health.failures.load(Relaxed)
    }

    fn send(&self, job: Job) {
        if self.jobs.send(job).is_err() {
            self.health.lose(WriteKind::State, "the thread that writes has stopped");
        }
    }
}

fn run(store: &Store, health: &Health, jobs: impl Iterator<Item = Job>) {
    let (mut writes, mut reports) = (Vec::new(), Vec::new());
    for job in jobs {
        match job {
            Job::Write { cargo, bytes, work } => writes.push((cargo, bytes, work)),
            Job::Report(done) => reports.push(done),
            Job::Chore(work) => {
                commit(store, health, std::mem::take(&mut writes));
                if let Err(error) = work(store) {
                    tracing::warn!("cannot maintain the database: {error:#}");
                }
            }
        }
    }
    commit(store, health, writes);
    let healthy = health.storage().error.is_none();
    for done in reports {
        let _ = done.send(healthy);
    }
}

fn commit(store: &Store, health: &Health, writes: Vec<(WriteKind, usize, Work)>) {
    if writes.is_empty() {
        return;
    }
    let cargoes: Vec<WriteKind> = writes.iter().map(|write| write.0).collect();
    let bytes = writes.iter().map(|write| write.1).sum();
    let synced = cargoes.iter().any(|cargo| matches!(cargo, WriteKind::Story | WriteKind::State));
    let changes = store.db.total_changes();
    let outcome =
        store.transaction(synced, || writes.into_iter().try_for_each(|write| write.2(store)));
    health.backlog.fetch_sub(bytes, Relaxed);
    match outcome {
        Ok(()) if store.db.total_changes() == changes => {}
        Ok(()) => health.storage().error = None,
        Err(error) => {
            if health.storage().error.is_none() {
                tracing::error!("cannot write to the database, and decisions go on: {error}");
            }
            cargoes.into_iter().for_each(|cargo| health.lose(cargo, &error.to_string()));
        }
    }
}
