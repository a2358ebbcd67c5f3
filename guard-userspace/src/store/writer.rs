//! The one thread that writes, so that no decision waits for the disk.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use anyhow::{Result, anyhow};
use guard_engine::guard::Input;
use guard_engine::status::Storage;
use guard_engine::stored::{Load, SessionState, Write};
use jiff::Timestamp;
use rusqlite::ErrorCode;
use tokio::sync::oneshot;

use super::Store;
use super::unstored::{self, UnstoredSessions};
use crate::config::Retention;

/// Past this many waiting bytes, history is dropped. What matters more gets a multiple of the room.
const BACKLOG: usize = 8 << 20;
/// The size is checked again after this many bytes.
const GROWTH: usize = 256 << 10;
const JOBS_PER_TRANSACTION: usize = 256;

enum Job {
    Write(Write, usize),
    /// Hears when the writes before it are done.
    Report(oneshot::Sender<()>),
    Commit(Vec<Write>, oneshot::Sender<Result<()>>),
    Retain(Retention, Timestamp),
}

#[derive(Default)]
struct Health {
    storage: Storage,
    /// Sessions' texts are counted apart, so that no amount of them makes other writes wait for room.
    backlog: usize,
    text_backlog: usize,
    sessions: UnstoredSessions,
    /// About how many bytes were written since retention last finished.
    growth: usize,
    /// What the engine has yet to be told.
    losses: Vec<Input>,
}

impl Health {
    fn lose(&mut self, write: &Write, cause: &str) {
        self.storage.error = Some(cause.to_owned());
        match write {
            Write::Story(story, _) => {
                self.storage.unstored_stories += 1;
                self.losses.push(Input::StoriesGone(vec![story.headline.id]));
            }
            Write::History { batch, .. } => {
                self.storage.unstored_calls += batch.calls().count() as u64
            }
            Write::Session(session) if !self.sessions.failed(session) => {
                self.lose_sessions(&session.agent)
            }
            _ => {}
        }
        self.losses.push(Input::WritesLost);
    }

    fn stored(&mut self, writes: &[Write]) {
        for write in writes {
            if let Write::Session(session) = write {
                self.sessions.stored(session);
            }
        }
    }

    fn lose_sessions(&mut self, agent: &str) {
        unstored::mark_lost(agent);
        self.losses.push(Input::SessionsLost(agent.to_owned()));
    }
}

#[derive(Clone, Default)]
struct SharedHealth(Arc<Mutex<Health>>);

impl SharedHealth {
    fn get(&self) -> MutexGuard<'_, Health> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Writer {
    jobs: mpsc::Sender<Job>,
    health: SharedHealth,
}

impl Writer {
    pub fn spawn(store: Store) -> Result<Self> {
        let ((jobs, queue), health) = (mpsc::channel(), SharedHealth::default());
        health.get().storage.bytes = store.bytes()?;
        let shared = health.clone();
        thread::Builder::new().name("store".into()).spawn(move || {
            while let Ok(first) = queue.recv() {
                let group = std::iter::once(first).chain(queue.try_iter());
                run(&store, &shared, group.take(JOBS_PER_TRANSACTION));
            }
        })?;
        Ok(Self { jobs, health })
    }

    pub fn write(&self, mut write: Write) {
        let mut health = self.health.get();
        let (bytes, share) = match &mut write {
            Write::History { batch, .. } => (batch.bytes(), 1),
            Write::Baseline(_, text) => (text.len(), 1),
            Write::Contexts(_, contexts) => {
                (contexts.iter().map(|it| 64 * it.calls.len()).sum(), 1)
            }
            Write::Repeats(repeats, keys) => (128 * (repeats.len() + keys.len()), 1),
            Write::Session(session) => {
                if health.text_backlog > BACKLOG {
                    **session = session.without_texts();
                }
                health.sessions.queued(session);
                (512, 2)
            }
            Write::Story(story, _) => (2048 * story.timeline.len(), 3),
            Write::Agent(_) | Write::Approval(_) => (1024, 4),
        };
        if health.backlog > share * BACKLOG {
            return health.lose(&write, "the disk does not keep up");
        }
        health.backlog += bytes;
        health.text_backlog += text_bytes(&write);
        health.growth += bytes + text_bytes(&write);
        if let Err(mpsc::SendError(Job::Write(write, _))) = self.jobs.send(Job::Write(write, bytes))
        {
            health.lose(&write, "the thread that writes has stopped");
        }
    }

    /// Queues the states of sessions whose write has failed.
    pub fn retry_sessions(&self) {
        let retries =
            Vec::from_iter(self.health.get().sessions.retries().take(JOBS_PER_TRANSACTION));
        retries.into_iter().for_each(|session| self.write(Write::Session(Box::new(session))));
    }

    /// The latest state of the session that is to be loaded, if the disk lacks it, and when its write is over.
    pub fn unstored_state(&self, load: &Load) -> Option<(SessionState, oneshot::Receiver<()>)> {
        let Load::Session { agent, session } = load else { return None };
        let state = self.health.get().sessions.state(agent, session)?;
        Some((state, self.settled()))
    }

    /// Stores all of them or none, and survives a loss of power once it resolves.
    pub fn commit(&self, writes: Vec<Write>) -> impl Future<Output = Result<()>> + use<> {
        let (sender, outcome) = oneshot::channel();
        let _ = self.jobs.send(Job::Commit(writes, sender));
        async {
            outcome.await?.map_err(|error| {
                anyhow!("cannot store the change, so it was not made: {error:#}\n  fix: free some space for /var/lib/turnguard, and try again")
            })
        }
    }

    /// Resolves once everything queued so far is stored or counted as lost.
    pub fn settled(&self) -> oneshot::Receiver<()> {
        let (sender, outcome) = oneshot::channel();
        let _ = self.jobs.send(Job::Report(sender));
        outcome
    }

    /// Blocks until everything queued so far is done.
    pub fn finish(&self) -> Result<()> {
        self.retry_sessions();
        let settled = self.settled();
        // The runtime's own thread may not block on a channel.
        thread::spawn(|| settled.blocking_recv())
            .join()
            .map_err(|_| anyhow!("cannot wait for the store"))??;
        Ok(())
    }

    pub fn wants_retention(&self) -> bool {
        self.health.get().growth >= GROWTH
    }

    pub fn retain(&self, limits: Retention, now: Timestamp) {
        self.health.get().growth = 0;
        let _ = self.jobs.send(Job::Retain(limits, now));
    }

    pub fn storage(&self) -> Storage {
        self.health.get().storage.clone()
    }

    pub fn take_losses(&self) -> Vec<Input> {
        std::mem::take(&mut self.health.get().losses)
    }
}

fn text_bytes(write: &Write) -> usize {
    if let Write::Session(session) = write { session.text_bytes() } else { 0 }
}

fn run(store: &Store, health: &SharedHealth, jobs: impl Iterator<Item = Job>) {
    let (mut writes, mut bytes, mut texts, mut reports) = (Vec::new(), 0, 0, Vec::new());
    for job in jobs {
        match job {
            Job::Write(write, size) => {
                (bytes, texts) = (bytes + size, texts + text_bytes(&write));
                writes.push(write);
            }
            Job::Report(done) => reports.push(done),
            Job::Commit(own, outcome) => {
                write_all(store, health, &std::mem::take(&mut writes));
                let _ = outcome.send(store.write(&own));
            }
            Job::Retain(limits, now) => {
                write_all(store, health, &std::mem::take(&mut writes));
                reports.drain(..).for_each(|done| _ = done.send(()));
                if let Err(error) = retain(store, health, limits, now) {
                    tracing::warn!("cannot maintain the database: {error:#}");
                }
            }
        }
    }
    write_all(store, health, &writes);
    health.get().backlog -= bytes;
    health.get().text_backlog -= texts;
    reports.into_iter().for_each(|done| _ = done.send(()));
}

/// One transaction is cheapest. If it fails, each write gets its own, so that a bad one takes no other with it.
fn write_all(store: &Store, health: &SharedHealth, writes: &[Write]) {
    let changes = store.db.total_changes();
    let Err(error) = store.write(writes) else {
        if store.db.total_changes() != changes {
            health.get().storage.error = None;
        }
        return health.get().stored(writes);
    };
    if health.get().storage.error.is_none() {
        tracing::error!("cannot write to the database, and decisions go on: {error}");
    }
    // Each try would wait for the lock again.
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    let is_hopeless = writes.len() == 1 || code == Some(ErrorCode::DatabaseBusy);
    for alone in writes.chunks(1) {
        if is_hopeless || store.write(alone).is_err() {
            health.get().lose(&alone[0], &error.to_string());
        } else {
            health.get().stored(alone);
        }
    }
}

fn retain(store: &Store, health: &SharedHealth, limits: Retention, now: Timestamp) -> Result<()> {
    let mut swept = Default::default();
    let outcome = store.retain(&limits, now, &mut swept).and_then(|()| store.bytes());
    let mut health = health.get();
    swept.agents.iter().for_each(|agent| health.lose_sessions(agent));
    if !swept.stories.is_empty() {
        health.losses.push(Input::StoriesGone(swept.stories));
    }
    health.storage.bytes = outcome?;
    if !swept.finished {
        health.growth = GROWTH;
    }
    Ok(())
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
        let health = SharedHealth::default();
        run(
            &store,
            &health,
            (1..=3).map(|id| Job::Write(Write::Baseline(AgentId(id), "{}".into()), 0)),
        );
        let stored = store.rows("SELECT agent FROM baselines", [], |row| Ok(row.get::<_, u32>(0)?));
        assert_eq!(stored.unwrap(), [1, 3]);
        assert_eq!(health.get().storage.error.as_deref(), Some("a bad row"));
    }
}
