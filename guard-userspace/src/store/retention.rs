//! Keeps the database within its age and size.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::Store;
use crate::config::Retention;

/// Rows go in small transactions, since a deletion needs room in the log too.
const STEP: u32 = 32;
/// So that a story never waits long behind a large deletion.
const STEPS_AT_ONCE: u32 = 200;

#[derive(Default)]
pub struct Swept {
    pub stories: usize,
    pub finished: bool,
}

impl Store {
    /// The bytes in use, without the log.
    pub fn bytes(&self) -> Result<u64> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        Ok(self.number(sql, [])?.unwrap_or(0))
    }

    /// Deletes what is too old and then, while the size is over its limit, the oldest history before the oldest
    /// stories.
    pub fn retain(&self, limits: &Retention, now: Timestamp) -> Result<Swept> {
        let before = |days: std::num::NonZeroU32| {
            let age = SignedDuration::from_hours(24 * i64::from(days.get()));
            now.checked_sub(age).unwrap_or(Timestamp::MIN).as_microsecond()
        };
        self.db.pragma_update(None, "synchronous", "normal")?;
        let mut swept = Swept::default();
        for _ in 0..STEPS_AT_ONCE {
            let too_large = self.bytes()? > u64::from(limits.max_mib.get()) << 20;
            let limit = |days| if too_large { i64::MAX } else { before(days) };
            if self.delete_history(limit(limits.history_days))? == 0 {
                let stories = self.delete_stories(limit(limits.story_days))?;
                swept = Swept { stories: swept.stories + stories, finished: stories == 0 };
            }
            if swept.finished {
                break;
            }
        }
        self.rows("PRAGMA incremental_vacuum", [], |_| Ok(()))?;
        Ok(swept)
    }

    fn delete_history(&self, before: i64) -> Result<usize> {
        let delete = |table, key| {
            let oldest = format!("SELECT {key} FROM {table} ORDER BY {key} LIMIT {STEP}");
            self.execute(
                &format!("DELETE FROM {table} WHERE {key} IN ({oldest}) AND time < ?"),
                [before],
            )
        };
        Ok(delete("history", "id")? + delete("contexts", "last")?)
    }

    fn delete_stories(&self, before: i64) -> Result<usize> {
        let oldest =
            format!("SELECT id FROM stories WHERE last_seen < ? ORDER BY last_seen LIMIT {STEP}");
        self.execute(&format!("DELETE FROM stories WHERE id IN ({oldest})"), [before])
    }
}
