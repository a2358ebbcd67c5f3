//! Stories, and the approvals that answer them.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow};
use guard_engine::guard::{FOLDED_DEVIATIONS, FOLDING};
use guard_engine::ids::StoryId;
use guard_engine::severity::Severity;
use guard_engine::stored::{Approved, StoredStory, StoryKey};
use guard_engine::story::{Dismissal, Entry, Headline, Outcome, StoryState, repeatable_calls};
use jiff::Timestamp;
use rusqlite::types::ToSql;
use rusqlite::{Row, params};

use super::{Store, json, time};
use crate::admin::StoryFilter;

const HEADLINE: &str = "id, agent, session, outcome, rule, summary, first_seen, last_seen, count, pod, severity, uid, dismissed";
/// A story shows so many other calls that have folded into it.
const MOST_FOLDED_CALLS: u32 = 64;

/// A target is spelled backwards, so that the index finds it by its end.
fn spelled(key: &StoryKey) -> String {
    match key {
        StoryKey::Deviation(digest) => format!("d{digest}"),
        StoryKey::Pid(pid) => format!("p{pid}"),
        StoryKey::Target(target) => format!("t{}/", target.chars().rev().collect::<String>()),
    }
}

impl Store {
    /// Ids are never used again, even after retention.
    pub(super) fn last_story(&self) -> Result<StoryId> {
        let sql = "SELECT seq FROM sqlite_sequence WHERE name = 'stories'";
        Ok(StoryId(self.number(sql, [])?.unwrap_or(0)))
    }

    pub(super) fn save_story(&self, story: &StoredStory, keys: &[StoryKey]) -> Result<()> {
        let Headline { id, agent, session, outcome, rule, summary, count, severity, uid, .. } =
            &story.headline;
        let [first, last] =
            [story.headline.first_seen, story.headline.last_seen].map(Timestamp::as_microsecond);
        let pod = story.headline.pod.as_ref().map(serde_json::to_string).transpose()?;
        let (session, outcome) = (session.as_deref(), outcome.to_string());
        self.execute(
            "INSERT INTO stories VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL) ON CONFLICT DO UPDATE
            SET summary = excluded.summary, last_seen = max(last_seen, excluded.last_seen),
                severity = excluded.severity, dismissed = iif(excluded.severity > severity, NULL, dismissed)",
            params![id.0, agent, session, outcome, rule, summary, first, last, count, pod, *severity as u8, uid],
        )?;
        let (timeline, approvable) =
            (serde_json::to_string(&story.timeline)?, serde_json::to_string(&story.approvable)?);
        self.execute(
            "INSERT OR REPLACE INTO story_bodies VALUES (?, ?, ?)",
            params![id.0, timeline, approvable],
        )?;
        keys.iter().try_for_each(|key| self.add_story_key(*id, key))
    }

    pub(super) fn add_folded_call(&self, story: StoryId, entry: &Entry) -> Result<()> {
        let Some((_, fingerprint)) = repeatable_calls(std::slice::from_ref(entry)).next() else {
            return Ok(());
        };
        let sql = "INSERT OR IGNORE INTO folded_calls SELECT id, ?, ? FROM stories
            WHERE id = ? AND (SELECT count(*) FROM folded_calls WHERE story = id) <= ?";
        self.execute(
            sql,
            params![fingerprint, serde_json::to_string(entry)?, story.0, MOST_FOLDED_CALLS],
        )
        .map(drop)
    }

    pub(super) fn withhold_trial(&self, story: StoryId, fingerprint: &str) -> Result<()> {
        let sql = "UPDATE folded_calls SET body = json_remove(body, '$.fingerprint') WHERE story = ? AND fingerprint = ?";
        self.execute(sql, params![story.0, fingerprint]).map(drop)
    }

    pub(super) fn dismiss(&self, story: StoryId, dismissal: &Dismissal) -> Result<()> {
        let sql = "UPDATE stories SET dismissed = ? WHERE id = ?";
        self.execute(sql, params![serde_json::to_string(dismissal)?, story.0]).map(drop)
    }

    fn add_story_key(&self, story: StoryId, key: &StoryKey) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO story_marks SELECT ?, id FROM stories WHERE id = ?";
        self.execute(sql, params![spelled(key), story.0]).map(drop)
    }

    pub(super) fn repeat_stories(
        &self,
        repeats: &HashMap<StoryId, (u64, Timestamp)>,
        keys: &[(StoryId, StoryKey)],
    ) -> Result<()> {
        let sql =
            "UPDATE stories SET count = count + ?, last_seen = max(last_seen, ?) WHERE id = ?";
        for (story, (count, last_seen)) in repeats {
            self.execute(sql, params![count, last_seen.as_microsecond(), story.0])?;
        }
        keys.iter().try_for_each(|(story, key)| self.add_story_key(*story, key))
    }

    /// The deviations that a repeat can still fold into, oldest first.
    pub(super) fn recent_stories(
        &self,
        now: Timestamp,
    ) -> Result<Vec<(StoryKey, StoryId, Timestamp)>> {
        let sql = "SELECT substr(mark, 2), id, last_seen FROM stories CROSS JOIN story_marks ON story = id
            WHERE last_seen >= ? AND mark GLOB 'd*' ORDER BY last_seen DESC LIMIT ?";
        let mut recent =
            self.rows(sql, params![(now - FOLDING).as_microsecond(), FOLDED_DEVIATIONS], |row| {
                Ok((StoryKey::Deviation(row.get(0)?), StoryId(row.get(1)?), time(row, 2)?))
            })?;
        recent.reverse();
        Ok(recent)
    }

    /// `approved` are the stories with an approval that holds. The filter's `user` is a number by now.
    pub fn stories(
        &self,
        filter: &StoryFilter,
        approved: &BTreeSet<StoryId>,
    ) -> Result<Vec<Headline>> {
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
        require("uid = CAST(? AS INTEGER)", boxed(filter.user.clone()));
        let in_state = match filter.state {
            Some(StoryState::Approved) => "id IN (SELECT value FROM json_each(?))",
            Some(StoryState::Dismissed) => {
                "dismissed NOT NULL AND id NOT IN (SELECT value FROM json_each(?))"
            }
            _ => "dismissed IS NULL AND id NOT IN (SELECT value FROM json_each(?))",
        };
        let ids = || serde_json::Value::from_iter(approved.iter().map(|it| it.0)).to_string();
        require(in_state, boxed(filter.state.map(|_| ids())));
        require("id > ?", boxed(filter.after.map(|id| id.0)));
        require(
            "id IN (SELECT story FROM story_marks WHERE mark = ?)",
            boxed(filter.pid.map(|pid| spelled(&StoryKey::Pid(pid)))),
        );
        // The keys that start with this one sort before the same key with its final slash raised to `0`.
        require(
            "id IN (SELECT story FROM story_marks, (SELECT ? AS start)
                WHERE mark >= start AND mark < substr(start, 1, length(start) - 1) || '0')",
            boxed(filter.path.clone().map(|path| spelled(&StoryKey::Target(path)))),
        );
        let clauses: String =
            conditions.iter().flat_map(|(condition, _)| [" AND ", condition]).collect();
        let limit = filter.limit.map_or(-1, i64::from);
        let first = if filter.gravest_first { "severity DESC," } else { "" };
        let sql = format!(
            "SELECT {HEADLINE} FROM stories WHERE 1{clauses} ORDER BY {first} id DESC LIMIT {limit}"
        );
        self.rows(
            &sql,
            rusqlite::params_from_iter(conditions.iter().map(|(_, value)| value)),
            |row| headline(row, approved),
        )
    }

    pub fn story(&self, id: &str, approved: &BTreeSet<StoryId>) -> Result<StoredStory> {
        let sql = format!(
            "SELECT {HEADLINE}, timeline, remedies FROM stories JOIN story_bodies ON story = id WHERE id = ?"
        );
        let mut found = self.rows(&sql, [id], |row| {
            let parts = json(row, 13).and_then(|timeline| Ok((timeline, json(row, 14)?)));
            let (timeline, approvable) = parts.map_err(|error| {
                anyhow!("the database holds story {id} damaged: {error}\n  fix: `turnguard stories` has its summary, and `turnguard timeline` its session")
            })?;
            Ok(StoredStory { headline: headline(row, approved)?, timeline, approvable })
        })?;
        let mut story = found.pop().with_context(|| {
            format!("there is no story {id:?}\n  fix: `turnguard stories` lists them")
        })?;
        let own = repeatable_calls(&story.timeline).next().map(|it| it.1);
        let sql = "SELECT body FROM folded_calls WHERE story = ? AND fingerprint IS NOT ? ORDER BY rowid LIMIT ?";
        let folded =
            self.rows(sql, params![story.headline.id.0, own, MOST_FOLDED_CALLS], |row| {
                Ok(json::<Entry>(row, 0).ok())
            })?;
        story.timeline.extend(folded.into_iter().flatten());
        Ok(story)
    }

    pub(super) fn save_approval(&self, (approval, accepted): &Approved) -> Result<()> {
        let row = params![
            approval.id.0,
            serde_json::to_string(approval)?,
            serde_json::to_string(accepted)?
        ];
        self.execute("INSERT OR REPLACE INTO approvals VALUES (?, ?, ?)", row).map(drop)
    }

    /// Oldest first. Retention never removes one. `None` stands for one that cannot be read.
    pub(super) fn approvals(&self) -> Result<Vec<Option<Approved>>> {
        self.rows("SELECT body, remedies FROM approvals ORDER BY id", [], |row| {
            Ok(json(row, 0).ok().zip(json(row, 1).ok()))
        })
    }
}

fn headline(row: &Row, approved: &BTreeSet<StoryId>) -> Result<Headline> {
    let (id, dismissed) = (StoryId(row.get(0)?), row.get_ref(12)?.as_str_or_null()?);
    Ok(Headline {
        id,
        state: match (approved.contains(&id), dismissed) {
            (true, _) => StoryState::Approved,
            (false, Some(_)) => StoryState::Dismissed,
            (false, None) => StoryState::Open,
        },
        severity: Severity::ALL.get(row.get::<_, usize>(10)?).copied().unwrap_or_default(),
        uid: row.get(11)?,
        user: None,
        dismissed: dismissed.and_then(|it| serde_json::from_str(it).ok()),
        agent: row.get(1)?,
        session: row.get_ref(2)?.as_str_or_null()?.map(Into::into),
        outcome: Outcome::of(row.get_ref(3)?.as_str()? == "blocked"),
        rule: row.get(4)?,
        summary: row.get(5)?,
        first_seen: time(row, 6)?,
        last_seen: time(row, 7)?,
        count: row.get(8)?,
        pod: row.get_ref(9)?.as_str_or_null()?.and_then(|it| serde_json::from_str(it).ok()),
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
            let sql = "INSERT INTO stories (id, agent, session, outcome, rule, summary, first_seen, last_seen, count) VALUES (?, '', NULL, '', '', '', 0, 0, 1)";
            store.execute(sql, [id]).unwrap();
            store.add_story_key(StoryId(id), &StoryKey::Target(target.into())).unwrap();
            store.add_story_key(StoryId(id), &StoryKey::Pid(10u32.pow(id as u32))).unwrap();
        }
        let found = |path: Option<&str>, pid| {
            let filter = StoryFilter { path: path.map(Into::into), pid, ..StoryFilter::default() };
            store
                .stories(&filter, &BTreeSet::new())
                .unwrap()
                .into_iter()
                .map(|it| it.id.to_string())
                .collect::<String>()
        };
        assert_eq!(found(Some("/etc/app/key"), None), "1");
        assert_eq!(found(Some("key"), None), "21");
        assert_eq!(found(Some("/etc/app"), None), "");
        assert_eq!(found(None, Some(100)), "2");
    }
}
