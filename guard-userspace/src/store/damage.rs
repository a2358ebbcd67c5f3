//! Opens the database at a start, and puts one that is damaged aside, so that the daemon starts all the same.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use rusqlite::types::ToSqlOutput;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi, params_from_iter};

use super::{Store, schema};

/// A database up to this size is read whole at each start. A larger one only after a read has met damage.
const CHECKED_BYTES: u64 = 64 << 20;
/// What is taken over from a damaged database, as far as it can be read. Each has its key in the first column.
const SALVAGED: [&str; 6] =
    ["agents", "baselines", "approvals", "stories", "story_bodies", "story_marks"];

fn beside(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// The statements of a start are sound, so if SQLite rejects one, the header or the schema is not. A full disk has other codes.
fn is_bad_schema(error: &anyhow::Error) -> bool {
    use rusqlite::Error::{IntegralValueOutOfRange, SqlInputError, SqliteFailure};
    match error.downcast_ref() {
        Some(SqliteFailure(error, _) | SqlInputError { error, .. }) => {
            error.extended_code == ffi::SQLITE_ERROR
        }
        other => matches!(other, Some(IntegralValueOutOfRange(..))),
    }
}

/// Unlike [`Store::reader`], it does not read the schema yet.
fn open_read_only(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?)
}

/// Renames a damaged file, with the files that have these endings after its name.
pub fn put_aside(path: &Path, endings: &[&str], now: Timestamp) -> Result<PathBuf> {
    let aside = beside(path, &format!(".damaged-{}", now.as_millisecond()));
    for ending in endings {
        let _ = fs::rename(beside(path, ending), beside(&aside, ending));
    }
    fs::rename(path, &aside).map_err(|error| {
        anyhow!(
            "{} is damaged, and cannot be renamed: {error}\n  fix: move it away",
            path.display()
        )
    })?;
    Ok(aside)
}

/// The files that [`put_aside`] has made of this one.
pub fn files_aside(path: &Path) -> Vec<PathBuf> {
    let start = beside(path, ".damaged-");
    let entries = path.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let is_aside = |it: &PathBuf| {
        let number = it.to_str().zip(start.to_str()).and_then(|(it, start)| it.strip_prefix(start));
        number.is_some_and(|it| it.parse::<i64>().is_ok())
    };
    entries.map(|entry| entry.path()).filter(is_aside).collect()
}

impl Store {
    /// Also says whether the database was damaged, and so is a new one with what could be read of the former.
    pub(super) fn open_or_replace(path: &Path, now: Timestamp) -> Result<(Self, bool)> {
        let suspicion = beside(path, ".suspect");
        let checked = Self::open(path).and_then(|store| {
            let is_sound = store.is_sound(suspicion.exists())?;
            Ok(is_sound.then_some(store))
        });
        let opened = match checked {
            Ok(Some(store)) => (store, false),
            Err(error) if !is_damage(&error) && !is_bad_schema(&error) => return Err(error),
            _ => {
                // A newer release's schema can look damaged to this one.
                schema::refuse_newer(&open_read_only(path)?)
                    .with_context(|| format!("cannot open the database {}", path.display()))?;
                let aside = put_aside(path, &["-wal", "-shm"], now)?;
                let store = Self::open(path)?;
                if let Err(error) = store.salvage(&aside) {
                    tracing::warn!("cannot read {}: {error:#}", aside.display());
                }
                (store, true)
            }
        };
        let _ = fs::remove_file(suspicion);
        Ok(opened)
    }

    fn is_sound(&self, is_suspect: bool) -> Result<bool> {
        let check = || self.rows("PRAGMA quick_check(1)", [], |row| Ok(row.get::<_, String>(0)?));
        let is_checked = is_suspect || self.bytes()? <= CHECKED_BYTES;
        if !schema::is_whole(&self.db)? || (is_checked && check()? != ["ok"]) {
            return Ok(false);
        }
        // Every start needs these, whatever the size.
        self.agents().and_then(|_| self.last_number()).map(|_| true)
    }

    fn salvage(&self, damaged: &Path) -> Result<()> {
        // On one connection, a read that meets damage would fail the writes of its transaction.
        let source = open_read_only(damaged)?;
        for table in SALVAGED {
            let transaction = self.db.unchecked_transaction()?;
            if let Err(error) = self.copy_rows(&source, table, "ASC") {
                tracing::warn!(
                    "cannot read all of the table {table} of {}: {error}",
                    damaged.display()
                );
                let _ = self.copy_rows(&source, table, "DESC");
            }
            transaction.commit()?;
        }
        let sql = "DELETE FROM stories WHERE id NOT IN (SELECT story FROM story_bodies)";
        Ok(self.db.execute_batch(sql)?)
    }

    /// Up to the first row that cannot be read.
    fn copy_rows(&self, source: &Connection, table: &str, order: &str) -> rusqlite::Result<()> {
        let mut select = source.prepare(&format!("SELECT * FROM {table} ORDER BY 1 {order}"))?;
        let columns = select.column_count();
        let places = vec!["?"; columns].join(", ");
        let mut insert = self.db.prepare(&format!("INSERT INTO {table} VALUES ({places})"))?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let values = (0..columns).map(|at| ToSqlOutput::Borrowed(row.get_ref_unwrap(at)));
            match insert.execute(params_from_iter(values)) {
                // The row is there already, is malformed, or belongs to a story that is lost.
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => {
                }
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }

    /// If the error shows damage, has the next start look for it, and names that as the fix.
    pub(super) fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let Some(path) = self.db.path().filter(|_| is_damage(&error)) else { return error };
        let _ = File::create(beside(Path::new(path), ".suspect"));
        error.context(format!(
            "{path} is damaged\n  fix: run `systemctl restart turnguard`, which keeps what can be read"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// With everything in the main file.
    fn database(folder: &Path, statements: &str) -> PathBuf {
        let path = folder.join("turnguard.db");
        drop(Store::open(&path).unwrap());
        Connection::open(&path).unwrap().execute_batch(statements).unwrap();
        path
    }

    #[test]
    fn a_bad_page_costs_only_its_own_stories() {
        let folder = tempfile::tempdir().unwrap();
        // Each body fills a page.
        let path = database(
            folder.path(),
            "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 100)
            INSERT INTO stories (id, agent, session, outcome, rule, summary, first_seen, last_seen, count)
                SELECT id, 'a', NULL, '', '', '', 0, 0, 1 FROM n;
            INSERT INTO story_bodies SELECT id, format('body %d.%3000s', id, ''), '' FROM stories;
            INSERT INTO story_marks SELECT 'mark', id FROM stories",
        );
        let mut bytes = fs::read(&path).unwrap();
        let page = memchr::memmem::find(&bytes, b"body 50.").unwrap() / 4096;
        bytes[page * 4096..][..4096].fill(0xaa);
        fs::write(&path, bytes).unwrap();
        let (store, was_damaged) = Store::open_or_replace(&path, NOW).unwrap();
        assert!(was_damaged);
        for table in ["stories", "story_bodies", "story_marks"] {
            let count = store.number(&format!("SELECT count(*) FROM {table}"), []).unwrap();
            assert_eq!(count, Some(99), "{table}");
        }
    }

    #[test]
    fn neither_a_newer_schema_that_cannot_be_parsed_nor_a_full_disk_is_damage() {
        let folder = tempfile::tempdir().unwrap();
        let path = database(
            folder.path(),
            "PRAGMA user_version = 99; PRAGMA writable_schema = ON;
            UPDATE sqlite_schema SET sql = sql || ', NOVEL' WHERE name = 'gaps'",
        );
        let error = Store::open_or_replace(&path, NOW).err().unwrap();
        assert!(format!("{error:#}").contains("a newer turnguard"), "{error:#}");
        assert_eq!(files_aside(&path).len(), 0);
        for code in [ffi::SQLITE_FULL, ffi::SQLITE_IOERR_WRITE, ffi::SQLITE_CANTOPEN] {
            let error = rusqlite::Error::SqliteFailure(ffi::Error::new(code), None).into();
            assert!(!is_damage(&error) && !is_bad_schema(&error));
        }
    }
}
