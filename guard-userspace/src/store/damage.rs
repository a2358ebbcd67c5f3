//! Opens the database at a start, and puts one that is damaged aside, so that the daemon starts all the same.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use rusqlite::ErrorCode;

use super::{Store, schema};

/// A database up to this size is read whole at each start. A larger one only after a read has met damage.
const CHECKED_BYTES: u64 = 64 << 20;
/// What is taken over from a damaged database, as far as it can be read.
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
            Err(error) if !is_damage(&error) => return Err(error),
            _ => {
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
        self.db
            .execute("ATTACH ? AS damaged", [damaged.to_str().context("its path is no text")?])?;
        for table in SALVAGED {
            let sql = format!("INSERT OR IGNORE INTO {table} SELECT * FROM damaged.{table}");
            if let Err(error) = self.db.execute(&sql, []) {
                tracing::warn!("cannot read the table {table} of {}: {error}", damaged.display());
            }
        }
        let sql =
            "DETACH damaged; DELETE FROM stories WHERE id NOT IN (SELECT story FROM story_bodies)";
        Ok(self.db.execute_batch(sql)?)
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
