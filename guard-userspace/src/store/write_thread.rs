//! The one thread that writes, so that no decision waits for the disk.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use guard_engine::guard::Input;
use guard_engine::stored::Write;
use rusqlite::ErrorCode;
use tokio::sync::oneshot;

use super::Store;
use super::copies::Copies;
use super::counter_file::{CounterFile, LAST_STORY, LAST_WRITE};
use super::health::SharedHealth;
use super::retention::Swept;
use super::sessions::TextPiece;
use crate::config::Retention;

pub const JOBS_PER_TRANSACTION: usize = 256;
/// Retention gives way to other jobs after this long.
const RETENTION_SLICE: Duration = Duration::from_millis(5);

pub enum Job {
    Write(Write, Charge),
    Piece(TextPiece, mpsc::Sender<Result<()>>),
    /// Hears when the writes before it are done.
    Report(oneshot::Sender<()>),
    Commit(Vec<Write>, oneshot::Sender<Result<()>>),
    Retain(Retention),
    /// The daemon stops.
    Finish,
}

/// What a write adds to its agent's backlogs.
#[derive(Default)]
pub struct Charge {
    pub agent: String,
    pub bytes: usize,
    pub text_bytes: usize,
}

pub struct WriteThread {
    store: Store,
    copies: Copies,
    health: SharedHealth,
    last_story: CounterFile,
    /// The state folder's counts only what a loss of power leaves, and the run folder's counts every write.
    last_synced_write: CounterFile,
    last_write: CounterFile,
    retention: Option<Retention>,
}

impl WriteThread {
    pub fn new(store: Store, copies: Copies, health: SharedHealth) -> Self {
        let last_story = CounterFile::open(&copies.state, LAST_STORY);
        let [last_synced_write, last_write] =
            [&copies.state, &copies.run].map(|it| CounterFile::open(it, LAST_WRITE));
        let mut thread = Self {
            store,
            copies,
            health,
            last_story,
            last_synced_write,
            last_write,
            retention: None,
        };
        thread.count_writes(false);
        thread
    }

    pub fn work(mut self, queue: &mpsc::Receiver<Job>) {
        loop {
            let first = match self.retention {
                Some(_) => None,
                None => match queue.recv() {
                    Ok(job) => Some(job),
                    Err(_) => return,
                },
            };
            self.run(first.into_iter().chain(queue.try_iter()).take(JOBS_PER_TRANSACTION));
            if let Err(error) = self.retain() {
                tracing::warn!("cannot maintain the database: {error:#}");
            }
        }
    }

    fn run(&mut self, jobs: impl Iterator<Item = Job>) {
        let (mut writes, mut charges) = (Vec::new(), Vec::new());
        let (mut reports, mut pieces) = (Vec::new(), Vec::new());
        for job in jobs {
            match job {
                Job::Write(write, charge) => {
                    writes.push(write);
                    charges.push(charge);
                }
                Job::Piece(piece, outcome) => pieces.push((piece, outcome)),
                Job::Report(done) => reports.push(done),
                Job::Commit(own, outcome) => {
                    self.write_all(&std::mem::take(&mut writes));
                    let _ = outcome.send(self.write(&own).map(|()| self.copies.follow(&own, true)));
                }
                Job::Retain(limits) => self.retention = Some(limits),
                Job::Finish => {
                    self.write_all(&std::mem::take(&mut writes));
                    self.store.checkpoint();
                    self.count_writes(true);
                }
            }
        }
        self.write_all(&writes);
        for Charge { agent, bytes, text_bytes } in charges {
            let mut health = self.health.get();
            health.backlog.remove(&agent, bytes);
            health.text_backlog.remove(&agent, text_bytes);
        }
        reports.into_iter().for_each(|done| _ = done.send(()));
        for (piece, outcome) in pieces {
            let stored = self.store.transact(false, || self.store.add_piece(&piece));
            self.count_writes(false);
            self.health.get().growth += piece.bytes();
            let _ = outcome.send(stored);
        }
    }

    fn write(&mut self, writes: &[Write]) -> Result<()> {
        if !writes.is_empty() {
            let synced = writes.iter().any(|it| matches!(it, Write::Story(..) | Write::Agent(_)));
            self.store.transact(synced, || self.store.save(writes))?;
            self.count_writes(synced);
        }
        Ok(())
    }

    fn count_writes(&mut self, synced: bool) {
        let Ok(count) = self.store.writes() else { return };
        self.last_write.set(count);
        self.last_synced_write.set(if synced {
            count
        } else {
            count.min(self.last_synced_write.get())
        });
    }

    /// One transaction is cheapest. If it fails, each write gets its own, so that a bad one takes no other with it.
    fn write_all(&mut self, writes: &[Write]) {
        let outcome = self.write(writes);
        // An id is in use whether or not the database has taken it.
        self.copies.follow(writes, false);
        for write in writes {
            if let Write::Story(story, _) = write {
                self.last_story.raise(story.headline.id.0);
            }
        }
        let Err(error) = outcome else {
            let mut health = self.health.get();
            health.storage.error.take_if(|_| !writes.is_empty());
            return health.stored(writes);
        };
        if self.health.get().storage.error.is_none() {
            tracing::error!("cannot write to the database, and decisions go on: {error}");
        }
        // Each try would wait for the lock again.
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        let is_hopeless = writes.len() == 1 || code == Some(ErrorCode::DatabaseBusy);
        for alone in writes.chunks(1) {
            if is_hopeless || self.write(alone).is_err() {
                self.health.get().lose(&alone[0], &error.to_string());
            } else {
                self.health.get().stored(alone);
            }
        }
    }

    fn retain(&mut self) -> Result<()> {
        let Some(limits) = self.retention.take() else { return Ok(()) };
        let (mut swept, end) = (Swept::default(), Instant::now() + RETENTION_SLICE);
        let outcome = self.store.retain(&limits, end, &mut swept).and_then(|()| self.store.bytes());
        let mut health = self.health.get();
        swept.agents.iter().for_each(|agent| health.lose_sessions(agent));
        if !swept.stories.is_empty() {
            health.losses.push(Input::StoriesGone(swept.stories));
        }
        health.storage.bytes = outcome?;
        self.retention = (!swept.finished).then_some(limits);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use guard_engine::ids::AgentId;

    use super::*;

    #[test]
    fn a_write_that_fails_takes_no_other_of_its_transaction_with_it() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).unwrap();
        let trigger = "CREATE TRIGGER fault BEFORE INSERT ON baselines WHEN new.agent = 2
            BEGIN SELECT raise(FAIL, 'a bad row'); END";
        store.db.execute_batch(trigger).unwrap();
        let copies = Copies::new(folder.path(), folder.path());
        let mut thread = WriteThread::new(store, copies, SharedHealth::default());
        let write = |id| Job::Write(Write::Baseline(AgentId(id), "{}".into()), Charge::default());
        thread.run((1..=3).map(write));
        let sql = "SELECT agent FROM baselines";
        assert_eq!(thread.store.rows(sql, [], |row| Ok(row.get::<_, u32>(0)?)).unwrap(), [1, 3]);
        assert_eq!(thread.health.get().storage.error.as_deref(), Some("a bad row"));
    }
}
