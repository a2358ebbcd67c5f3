//! Stories, and the approvals that answer them.

use anyhow::{Context, Result};
use guard_engine::approvable::Approvable;
use guard_engine::story::{Approval, Entry, Headline, Outcome, Story};
use jiff::Timestamp;
use rusqlite::types::ToSql;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};

use super::{Store, json, time};
use crate::admin::StoryFilter;

const HEADLINE: &str = "id, agent, session, outcome, rule, summary, first_seen, last_seen, count";

#[derive(Clone, Debug)]
pub struct StoryRow {
    pub headline: Headline,
    pub timeline: Vec<Entry>,
    pub remedies: Vec<Approvable>,
}

impl StoryRow {
    pub fn into_story(self, approvals: Vec<Approval>) -> Story {
        let approvable = self.remedies.iter().map(ToString::to_string).collect();
        Story::new(self.headline, self.timeline, approvable, approvals)
    }
}

/// Something by which a story is found.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mark {
    /// The digest of a deviation and its outcome.
    Deviation(String),
    Pid(u32),
    Target(String),
}

impl Mark {
    /// A target is spelled backwards, so that the index finds it by its end.
    fn key(&self) -> String {
        match self {
            Self::Deviation(digest) => format!("d{digest}"),
            Self::Pid(pid) => format!("p{pid}"),
            Self::Target(target) => format!("t{}/", target.chars().rev().collect::<String>()),
        }
    }
}

impl Store {
    /// Ids are never used again, even after retention.
    pub fn last_story(&self) -> Result<u64> {
        Ok(self.number("SELECT seq FROM sqlite_sequence WHERE name = 'stories'", [])?.unwrap_or(0))
    }

    /// Adds a story, or replaces what it tells.
    pub fn save_story(&self, story: &StoryRow) -> Result<()> {
        let Headline { id, agent, session, outcome, rule, summary, first_seen, last_seen, count } =
            &story.headline;
        let id: u64 = id.parse()?;
        let (first_seen, last_seen) = (first_seen.as_microsecond(), last_seen.as_microsecond());
        self.execute(
            "INSERT INTO stories VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
            SET summary = excluded.summary, last_seen = max(last_seen, excluded.last_seen)",
            params![
                id,
                agent,
                session,
                outcome.to_string(),
                rule,
                summary,
                first_seen,
                last_seen,
                count
            ],
        )?;
        let body = params![
            id,
            serde_json::to_string(&story.timeline)?,
            serde_json::to_string(&story.remedies)?
        ];
        self.execute("INSERT OR REPLACE INTO story_bodies VALUES (?, ?, ?)", body).map(drop)
    }

    pub fn mark_story(&self, story: u64, mark: &Mark) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO story_marks SELECT ?, id FROM stories WHERE id = ?";
        self.execute(sql, params![mark.key(), story]).map(drop)
    }

    pub fn repeat_story(&self, story: u64, repeats: u64, last_seen: Timestamp) -> Result<()> {
        let sql =
            "UPDATE stories SET count = count + ?, last_seen = max(last_seen, ?) WHERE id = ?";
        self.execute(sql, params![repeats, last_seen.as_microsecond(), story]).map(drop)
    }

    /// The newest story with this mark that was last seen since then.
    pub fn marked_story(&self, mark: &Mark, since: Timestamp) -> Result<Option<u64>> {
        let sql = "SELECT story FROM story_marks JOIN stories ON id = story
            WHERE mark = ? AND last_seen >= ? ORDER BY story DESC LIMIT 1";
        self.number(sql, params![mark.key(), since.as_microsecond()])
    }

    pub fn stories(&self, filter: &StoryFilter) -> Result<Vec<Headline>> {
        let mut conditions: Vec<(&str, Box<dyn ToSql>)> = Vec::new();
        let mut require = |condition, value: Option<Box<dyn ToSql>>| {
            conditions.extend(value.map(|value| (condition, value)));
        };
        fn boxed<T: ToSql + 'static>(value: Option<T>) -> Option<Box<dyn ToSql>> {
            value.map(|value| Box::new(value) as _)
        }
        require("agent = ?", boxed(filter.agent.clone()));
        require("outcome = ?", boxed(filter.outcome.map(|outcome| outcome.to_string())));
        require("+last_seen >= ?", boxed(filter.since.map(Timestamp::as_microsecond)));
        require("first_seen <= ?", boxed(filter.until.map(Timestamp::as_microsecond)));
        require("id > ?", boxed(filter.after));
        require(
            "id IN (SELECT story FROM story_marks WHERE mark = ?)",
            boxed(filter.pid.map(|pid| Mark::Pid(pid).key())),
        );
        // The keys that start with this one sort before the same key with its final slash raised to `0`.
        require(
            "id IN (SELECT story FROM story_marks, (SELECT ? AS start)
                WHERE mark >= start AND mark < substr(start, 1, length(start) - 1) || '0')",
            boxed(filter.path.clone().map(|path| Mark::Target(path).key())),
        );
        let clauses: String =
            conditions.iter().flat_map(|(condition, _)| [" AND ", condition]).collect();
        let limit = filter.limit.map_or(-1, i64::from);
        let sql = format!(
            "SELECT {HEADLINE} FROM stories WHERE 1{clauses} ORDER BY id DESC LIMIT {limit}"
        );
        self.rows(
            &sql,
            rusqlite::params_from_iter(conditions.iter().map(|(_, value)| value)),
            headline,
        )
    }

    pub fn story(&self, id: &str) -> Result<StoryRow> {
        let sql = format!(
            "SELECT {HEADLINE}, timeline, remedies FROM stories JOIN story_bodies ON story = id WHERE id = ?"
        );
        let mut found = self.rows(&sql, [id], |row| {
            Ok(StoryRow {
                headline: headline(row)?,
                timeline: json(row, 9)?,
                remedies: json(row, 10)?,
            })
        })?;
        found.pop().with_context(|| {
            format!("there is no story {id:?}\n  fix: `turnguard stories` lists them")
        })
    }

    pub fn save_approval(&self, approval: &Approval, remedies: &[Approvable]) -> Result<()> {
        let row = params![
            approval.id,
            serde_json::to_string(approval)?,
            serde_json::to_string(remedies)?
        ];
        self.execute("INSERT OR REPLACE INTO approvals VALUES (?, ?, ?)", row).map(drop)
    }

    /// Oldest first. Retention never removes one.
    pub fn approvals(&self) -> Result<Vec<(Approval, Vec<Approvable>)>> {
        self.rows("SELECT body, remedies FROM approvals ORDER BY id", [], |row| {
            Ok((json(row, 0)?, json(row, 1)?))
        })
    }
}

fn headline(row: &Row) -> Result<Headline> {
    Ok(Headline {
        id: row.get::<_, u64>(0)?.to_string(),
        agent: row.get(1)?,
        session: row.get(2)?,
        outcome: Outcome::of(row.get_ref(3)?.as_str()? == "blocked"),
        rule: row.get(4)?,
        summary: row.get(5)?,
        first_seen: time(row, 6)?,
        last_seen: time(row, 7)?,
        count: row.get(8)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_story_is_found_by_its_pid_its_target_or_whole_names_at_the_end_of_that() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).unwrap();
        for (id, target) in [(1, "/etc/app/key"), (2, "/srv/etc/app/key"), (3, "/srv/monkey")] {
            let sql = "INSERT INTO stories VALUES (?, '', NULL, '', '', '', 0, 0, 1)";
            store.execute(sql, [id]).unwrap();
            store.mark_story(id, &Mark::Target(target.into())).unwrap();
            store.mark_story(id, &Mark::Pid(10u32.pow(id as u32))).unwrap();
        }
        let found = |path: Option<&str>, pid| {
            let filter = StoryFilter { path: path.map(Into::into), pid, ..StoryFilter::default() };
            store.stories(&filter).unwrap().into_iter().map(|story| story.id).collect::<String>()
        };
        assert_eq!(found(Some("/etc/app/key"), None), "1");
        assert_eq!(found(Some("key"), None), "21");
        assert_eq!(found(Some("/etc/app"), None), "");
        assert_eq!(found(None, Some(100)), "2");
    }
}
