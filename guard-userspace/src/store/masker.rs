//! The threads that mask large texts, and hand them to the writer piece by piece, so that no other write waits long.

use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow};
use guard_engine::stored::SessionWrite;
use rusqlite::OpenFlags;

use super::health::{Health, SharedHealth, TextJob};
use super::pool::ThreadPool;
use super::write_thread::Job;
use super::{Store, sessions};

/// So many agents' texts are masked at once. More take turns.
const MOST_THREADS: usize = 4;
const NICENESS: i32 = 10;
/// The log is flushed here after so many pieces, or else the next story would wait for all of them to reach the disk.
const PIECES_PER_CHECKPOINT: usize = 16;

#[derive(Clone)]
pub struct Masker {
    database: Arc<Path>,
    jobs: mpsc::Sender<Job>,
    health: SharedHealth,
    threads: Arc<ThreadPool<Option<Store>>>,
}

impl Masker {
    pub fn new(database: &Path, jobs: mpsc::Sender<Job>, health: SharedHealth) -> Self {
        let threads = ThreadPool::new("masker", MOST_THREADS);
        Self { database: database.into(), jobs, health, threads }
    }

    /// One agent's jobs run in their order.
    pub fn push(&self, health: &mut Health, agent: &str, job: TextJob) {
        if !health.large_texts.contains_key(agent) {
            self.take_turn(agent.to_owned());
        }
        health.large_texts.entry(agent.to_owned()).or_default().push_back(job);
    }

    fn take_turn(&self, agent: String) {
        let masker = self.clone();
        self.threads.run(move |flusher| {
            // On Linux this holds for the calling thread alone.
            let _ = rustix::process::setpriority_process(None, NICENESS);
            let next =
                masker.health.get().large_texts.get_mut(&agent).and_then(|it| it.pop_front());
            match next {
                Some(TextJob::Store(write)) => {
                    let outcome = masker.store(&write, flusher);
                    let mut health = masker.health.get();
                    health.text_backlog.remove(&agent, write.text_bytes());
                    health.sessions.texts_done(&write);
                    if let Err(error) = outcome {
                        health.storage.error = Some(error.to_string());
                    }
                }
                Some(TextJob::Report(done)) => _ = masker.jobs.send(Job::Report(done)),
                None => {}
            }
            let mut health = masker.health.get();
            if health.large_texts.get(&agent).is_some_and(|it| !it.is_empty()) {
                masker.take_turn(agent);
            } else {
                health.large_texts.remove(&agent);
            }
        });
    }

    fn store(&self, write: &SessionWrite, flusher: &mut Option<Store>) -> Result<()> {
        let mut count = 0;
        sessions::each_piece(write, |piece| {
            let (sender, outcome) = mpsc::channel();
            let _ = self.jobs.send(Job::Piece(piece, sender));
            outcome.recv().map_err(|_| anyhow!("the thread that writes has stopped"))??;
            count += 1;
            if count % PIECES_PER_CHECKPOINT == 0 {
                let connect = || Store::connect(&self.database, OpenFlags::SQLITE_OPEN_READ_WRITE);
                *flusher = flusher.take().or_else(|| connect().ok());
                flusher.iter().for_each(Store::checkpoint);
            }
            Ok(())
        })
    }
}
