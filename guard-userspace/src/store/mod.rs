//! What the daemon keeps on disk, in one SQLite database. The engine redacts what it hands in.

#![forbid(unsafe_code)]

mod agents;
mod backlog;
pub mod clock_file;
mod copies;
mod counter_file;
mod damage;
mod health;
mod history;
mod loader;
mod masker;
mod pool;
mod retention;
mod schema;
mod sessions;
mod start;
mod stories;
mod unstored;
mod write_thread;
mod writer;

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::stored::Write;
use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, Params, Row};
use serde::de::DeserializeOwned;

pub use damage::{files_aside, put_aside};
pub use loader::Loader;
pub use start::{Started, start};
pub use unstored::last_loss;
pub use writer::Writer;

const CACHE_KIB: i32 = 512;
/// The write-ahead log shrinks back to this size.
const LOG_BYTES: u32 = 4 << 20;

pub struct Store {
    db: Connection,
}

impl Store {
    /// Opens the database for writing, and brings its schema up to date. No connection to it may be open in this
    /// process, since closing a descriptor of the file drops the locks that SQLite holds on it.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // SQLite gives its other files the mode of this one.
            fs::File::options().create(true).append(true).mode(0o600).open(path)?;
            let mut store = Self::connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
            if schema::version(&store.db)? == 0 {
                store.db.pragma_update(None, "auto_vacuum", "incremental")?;
            }
            store.db.pragma_update(None, "journal_mode", "wal")?;
            store.db.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
            store.db.pragma_update(None, "foreign_keys", true)?;
            // The log and its index then keep their blocks, which a start on a full disk needs.
            store.db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            schema::migrate(&mut store.db)?;
            anyhow::Ok(store)
        };
        open().with_context(|| format!("cannot open the database {}", path.display()))
    }

    /// A reader never waits for the writer.
    pub fn reader(path: &Path) -> Result<Self> {
        Self::connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)
    }

    fn connect(path: &Path, access: OpenFlags) -> Result<Self> {
        let db = Connection::open_with_flags(path, access | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(Duration::from_secs(2))?;
        db.pragma_update(None, "cache_size", -CACHE_KIB)?;
        db.pragma_update(None, "temp_store", "memory")?;
        Ok(Self { db })
    }

    /// All of the work or none. Any survives a crash of the daemon, and with `synced` a loss of power too.
    fn transact(&self, synced: bool, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.db.pragma_update(None, "synchronous", if synced { "full" } else { "normal" })?;
        let transaction = self.db.unchecked_transaction()?;
        work()?;
        self.execute("UPDATE writes SET count = count + 1", [])?;
        Ok(transaction.commit()?)
    }

    /// How many transactions it has taken.
    fn writes(&self) -> Result<u64> {
        Ok(self.number("SELECT count FROM writes", [])?.unwrap_or(0))
    }

    /// Moves what it can of the log into the database, and keeps no writer waiting.
    fn checkpoint(&self) {
        let _ = self.rows("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()));
    }

    fn save(&self, writes: &[Write]) -> Result<()> {
        for write in writes {
            match write {
                Write::Agent(agent) => self.save_agent(agent),
                Write::Baseline(agent, text) => self.save_baseline(*agent, text),
                Write::Approval(approval) => self.save_approval(approval),
                Write::Session(session) => self.save_session(session),
                Write::History { agent, session, time, batch } => {
                    self.add_batch(agent, session, *time, batch)
                }
                Write::Contexts(time, contexts) => self.add_contexts(*time, contexts),
                Write::Story(story, keys) => self.save_story(story, keys),
                Write::Repeats(repeats, keys) => self.repeat_stories(repeats, keys),
                Write::FoldedCall(_, story, entry) => self.add_folded_call(*story, entry),
                Write::NoTrial(story, fingerprint) => self.withhold_trial(*story, fingerprint),
                Write::Dismissal(story, dismissal) => self.dismiss(*story, dismissal),
                Write::UndoPoint(point, kept) => self.save_undo_point(point, kept),
            }?;
        }
        Ok(())
    }

    fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        let done = self.db.prepare_cached(sql).and_then(|mut it| it.execute(parameters));
        done.map_err(|error| self.explain(error.into()))
    }

    fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let all = || self.db.prepare_cached(sql)?.query_and_then(parameters, read)?.collect();
        Result::map_err(all(), |error| self.explain(error))
    }

    fn number(&self, sql: &str, parameters: impl Params) -> Result<Option<u64>> {
        Ok(self.rows(sql, parameters, |row| Ok(row.get(0)?))?.pop().flatten())
    }
}

fn json<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str()?)?)
}

fn time(row: &Row, column: usize) -> Result<Timestamp> {
    Ok(Timestamp::from_microsecond(row.get(column)?)?)
}
