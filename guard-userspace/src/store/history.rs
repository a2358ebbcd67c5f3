//! Every call, result and effect, in one row for each session and batch.

use std::collections::HashMap;

use anyhow::{Result, bail};
use guard_engine::history::{self, Batch, CallRecord, KeptResult, Record};
use guard_engine::ids::{CallId, CallNumber, ContextId};
use guard_engine::observation::Observation;
use guard_engine::stored::{Loaded, StoredContext};
use guard_engine::story::Entry;
use jiff::Timestamp;
use rusqlite::params;

use super::{Store, json, time};
use crate::admin::{SessionSummary, Timeline};

/// A timeline shows the latest batches that hold about this many bytes.
const TIMELINE_BYTES: usize = 8 << 20;
const MAX_RECEIPTS: usize = 20;

impl Store {
    pub(super) fn add_batch(
        &self,
        agent: &str,
        session: &str,
        now: Timestamp,
        batch: &Batch,
    ) -> Result<()> {
        let (calls, records) = (batch.calls().count(), serde_json::to_string(&batch.records)?);
        // Only the first schema used the column `turn`, and dropping it would rewrite the table.
        let row = params![agent, session, now.as_microsecond(), calls, records, batch.effects];
        self.execute("INSERT INTO history VALUES (NULL, ?, ?, ?, 0, ?, ?, ?)", row)?;
        let id = self.db.last_insert_rowid();
        for record in &batch.records {
            match record {
                Record::Call(call) => {
                    self.execute("INSERT INTO calls VALUES (?, ?)", params![id, call.0.number.0])?
                }
                Record::Result { call, kept, .. } => {
                    let row = params![id, &**call, kept.receipt.manifest_digest];
                    self.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", row)?
                }
                _ => continue,
            };
        }
        Ok(())
    }

    pub fn sessions(&self, agent: Option<&str>, limit: u32) -> Result<Vec<SessionSummary>> {
        let sql = "SELECT agent, session, min(time), max(time), sum(calls) FROM history
            WHERE ?1 IS NULL OR agent = ?1 GROUP BY session, agent ORDER BY 4 DESC LIMIT ?2";
        self.rows(sql, params![agent, limit], |row| {
            let (first_seen, last_seen) = (time(row, 2)?, time(row, 3)?);
            Ok(SessionSummary {
                agent: row.get(0)?,
                session: row.get(1)?,
                first_seen,
                last_seen,
                calls: row.get(4)?,
            })
        })
    }

    pub fn timeline(&self, agent: Option<&str>, session: &str) -> Result<Timeline> {
        let sql =
            "SELECT DISTINCT agent FROM history WHERE session = ?1 AND (?2 IS NULL OR agent = ?2)";
        let agents: Vec<String> = self.rows(sql, params![session, agent], |row| Ok(row.get(0)?))?;
        let agent = match &agents[..] {
            [agent] => agent.clone(),
            [] => bail!(
                "no session {session:?} is stored\n  fix: `turnguard timeline` lists the sessions"
            ),
            _ => bail!(
                "{} each have a session {session:?}\n  fix: add --agent NAME",
                agents.join(" and ")
            ),
        };
        let (mut batches, mut room, mut omitted) = (Vec::new(), TIMELINE_BYTES, 0);
        let sql = "SELECT calls, records, effects FROM history WHERE session = ? AND agent = ? ORDER BY time DESC";
        self.rows(sql, [session, &agent], |row| {
            if room == 0 {
                omitted += row.get::<_, u64>(0)?;
            } else {
                let batch = Batch { records: json(row, 1)?, effects: row.get(2)? };
                room =
                    room.saturating_sub(row.get_ref(1)?.as_bytes()?.len() + batch.unpacked_bytes());
                batches.push(batch);
            }
            Ok(())
        })?;
        batches.reverse();
        Ok(Timeline {
            agent,
            session: session.to_owned(),
            timeline: history::timeline(batches),
            omitted,
        })
    }

    /// A session's calls by id, oldest first, to be judged again.
    pub fn observations(&self, agent: &str, session: &str) -> Result<Vec<(CallId, Observation)>> {
        let sql = "SELECT records FROM history WHERE session = ? AND agent = ? AND calls > 0 ORDER BY time";
        let batches = self.rows(sql, [session, agent], |row| {
            let calls =
                json::<Vec<Record>>(row, 0)?.into_iter().filter_map(|record| match record {
                    Record::Call(call) => Some((call.0.id, call.1)),
                    _ => None,
                });
            Ok(calls.collect::<Vec<_>>())
        })?;
        Ok(batches.into_iter().flatten().collect())
    }

    /// The latest results of the calls with this id, or whose manifest digest starts with it.
    pub fn receipts(
        &self,
        id: &str,
        agent: Option<&str>,
        session: Option<&str>,
    ) -> Result<Vec<KeptResult>> {
        let sql = "SELECT records FROM history WHERE (?2 IS NULL OR agent = ?2) AND (?3 IS NULL OR session = ?3)
            AND id IN (SELECT batch FROM results WHERE call = ?1 OR length(?1) >= 8 AND substr(digest, 1, length(?1)) = ?1)
            ORDER BY id DESC LIMIT ?4";
        let by_digest =
            |kept: &KeptResult| id.len() >= 8 && kept.receipt.manifest_digest.starts_with(id);
        let batches: Vec<Vec<Record>> =
            self.rows(sql, params![id, agent, session, MAX_RECEIPTS], |row| json(row, 0))?;
        let wanted =
            batches.into_iter().flat_map(|it| it.into_iter().rev()).filter_map(
                |record| match record {
                    Record::Result { call, kept, .. } if *call == *id || by_digest(&kept) => {
                        Some(*kept)
                    }
                    _ => None,
                },
            );
        Ok(wanted.take(MAX_RECEIPTS).collect())
    }

    pub(super) fn add_contexts(&self, now: Timestamp, contexts: &[StoredContext]) -> Result<()> {
        let Some(last) = contexts.last() else { return Ok(()) };
        let row = params![last.id.0, now.as_microsecond(), serde_json::to_string(contexts)?];
        self.execute("INSERT OR REPLACE INTO contexts VALUES (?, ?, ?)", row).map(drop)
    }

    /// A context that is not stored, or cannot be read, comes back without calls.
    pub(super) fn contexts(&self, ids: &[ContextId]) -> Loaded {
        let sql = "SELECT body FROM contexts WHERE last >= ? ORDER BY last LIMIT 1";
        let contexts = Vec::from_iter(ids.iter().map(|&id| {
            let batch =
                self.rows(sql, [id.0.cast_signed()], |row| json::<Vec<StoredContext>>(row, 0));
            let found = batch.into_iter().flatten().flatten().find(|context| context.id == id);
            found.unwrap_or(StoredContext { id, calls: Vec::new() })
        }));
        let numbers = contexts.iter().flat_map(|context| &context.calls).map(|call| call.number);
        let calls: HashMap<_, _> = numbers.filter_map(|it| Some((it, self.call(it)?))).collect();
        Loaded::Contexts(contexts, calls)
    }

    /// A call, and the results of its turn.
    fn call(&self, number: CallNumber) -> Option<(CallRecord, Vec<Entry>)> {
        let sql = "SELECT records FROM calls JOIN history ON id = batch WHERE number = ?";
        let records = self.rows(sql, [number.0], |row| json(row, 0)).ok()?.pop()?;
        let mut batch = Batch { records, effects: Vec::new() };
        let call = batch.calls().find(|(call, _)| call.number == number)?.0.clone();
        batch.records.retain(|it| matches!(it, Record::Result { turn, .. } if *turn == call.turn));
        Some((call, history::timeline(vec![batch])))
    }

    /// The greatest number of a call or a context.
    pub(super) fn last_number(&self) -> Result<u64> {
        let context = self.number("SELECT max(last) FROM contexts", [])?;
        Ok(context.max(self.number("SELECT max(number) FROM calls", [])?).unwrap_or(0))
    }
}
