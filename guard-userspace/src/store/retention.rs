//! Keeps the database within its age and size.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::Result;
use guard_engine::guard::IDLE_SESSION;
use guard_engine::ids::StoryId;
use jiff::SignedDuration;
use rusqlite::types::FromSql;

use super::{Store, clock_file};
use crate::config::Retention;

/// Rows go in small transactions, since a deletion needs room in the log too.
const STEP: u32 = 32;
/// So many free pages go back to the file system in one step.
const FREED_PAGES: u32 = 256;
/// At the size limit, what sessions have read gets one part in so many, so that it cannot push out the history.
const TEXT_SHARE: u64 = 4;

#[derive(Default)]
pub struct Swept {
    pub stories: Vec<StoryId>,
    /// Those that lost a session before its time.
    pub agents: BTreeSet<String>,
    pub finished: bool,
}

impl Store {
    /// The bytes in use, without the log.
    pub(super) fn bytes(&self) -> Result<u64> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        Ok(self.number(sql, [])?.unwrap_or(0))
    }

    /// Deletes what is too old and then, while the size is over its limit, what is missed least. It stops after
    /// `end`, so that a story never waits long behind a large deletion.
    pub(super) fn retain(&self, limits: &Retention, end: Instant, swept: &mut Swept) -> Result<()> {
        let ago = |age| clock_file::older_than(age).as_microsecond();
        let days = |days: NonZeroU32| ago(SignedDuration::from_hours(24 * i64::from(days.get())));
        let (history, any) = (days(limits.history_days), i64::MAX);
        let most = u64::from(limits.max_mib.get()) << 20;
        self.db.pragma_update(None, "synchronous", "normal")?;
        loop {
            let by_age = self.delete_history(history)?
                || self.delete_texts(history)?
                || self.delete_sessions(history, &mut BTreeSet::new())?
                || self.delete_stories(days(limits.story_days), swept)?;
            let text_bytes = self.number("SELECT bytes FROM text_bytes", [])?;
            swept.finished = !(by_age
                || self.bytes()? > most
                    && (text_bytes > Some(most / TEXT_SHARE) && self.delete_texts(any)?
                        || self.delete_history(any)?
                        || self.delete_texts(any)?
                        || self.delete_sessions(ago(IDLE_SESSION), &mut swept.agents)?
                        || self.delete_stories(any, swept)?
                        || self.delete_sessions(any, &mut swept.agents)?));
            self.rows(&format!("PRAGMA incremental_vacuum({FREED_PAGES})"), [], |_| Ok(()))?;
            let free = self.number("PRAGMA freelist_count", [])?;
            swept.finished &= free == Some(0) || self.number("PRAGMA auto_vacuum", [])? == Some(0);
            if swept.finished || Instant::now() >= end {
                return Ok(());
            }
        }
    }

    /// Deletes a few of a table's first rows by `order`, if `time` is before then, and returns a column of each.
    fn delete<T: FromSql>(
        &self,
        [table, order, time, column]: [&str; 4],
        before: i64,
    ) -> Result<Vec<T>> {
        // Rows that a wrong clock has dated in the future must not hold up those behind them.
        let latest = before.max(clock_file::expected().as_microsecond());
        let first =
            format!("SELECT rowid FROM {table} WHERE {time} <= ?2 ORDER BY {order} LIMIT {STEP}");
        let sql = format!(
            "DELETE FROM {table} WHERE rowid IN ({first}) AND {time} < ?1 RETURNING {column}"
        );
        self.rows(&sql, [before, latest], |row| Ok(row.get(0)?))
    }

    fn delete_history(&self, before: i64) -> Result<bool> {
        let delete = |table| self.delete::<i64>([table, "rowid", "time", "rowid"], before);
        Ok(delete("history")?.len() + delete("contexts")?.len() > 0)
    }

    fn delete_texts(&self, before: i64) -> Result<bool> {
        Ok(!self.delete::<i64>(["session_texts", "rowid", "time", "rowid"], before)?.is_empty())
    }

    fn delete_sessions(&self, before: i64, agents: &mut BTreeSet<String>) -> Result<bool> {
        let deleted = self.delete(["sessions", "time", "time", "agent"], before)?;
        agents.extend(deleted.iter().cloned());
        Ok(!deleted.is_empty())
    }

    fn delete_stories(&self, before: i64, swept: &mut Swept) -> Result<bool> {
        let deleted = self.delete(["stories", "last_seen", "last_seen", "id"], before)?;
        swept.stories.extend(deleted.iter().copied().map(StoryId));
        Ok(!deleted.is_empty())
    }
}
