//! The threads that read back what a decision needs, so that no other decision waits for that.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use guard_engine::stored::{Load, Loaded};
use tokio::sync::oneshot;

use super::Store;
use super::pool::ThreadPool;

/// An agent has one load under way at most, so this many agents load at once.
const MOST_THREADS: usize = 16;

#[derive(Clone)]
pub struct Loader {
    database: Arc<Path>,
    threads: Arc<ThreadPool<Option<Store>>>,
}

impl Loader {
    pub fn new(database: &Path) -> Self {
        let loader =
            Self { database: database.into(), threads: ThreadPool::new("loader", MOST_THREADS) };
        // The first call then waits for neither a thread nor a connection.
        let database = Arc::clone(&loader.database);
        loader.threads.run(move |store| *store = Store::reader(&database).ok());
        loader
    }

    pub async fn load(&self, load: Load) -> Result<Loaded> {
        let ((sender, answer), database) = (oneshot::channel(), Arc::clone(&self.database));
        self.threads.run(move |kept| {
            if sender.is_closed() {
                return;
            }
            let store = kept.take().map_or_else(|| Store::reader(&database), Ok);
            let _ = sender.send(store.and_then(|store| match (&load, kept.insert(store)) {
                (Load::Session { agent, session, .. }, store) => store.session(agent, session),
                (Load::Contexts(contexts), store) => Ok(store.contexts(contexts)),
            }));
        });
        answer.await?
    }
}
