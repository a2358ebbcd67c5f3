//! Every call, result and effect, in one row for each session and batch.

use std::collections::HashSet;

use anyhow::{Result, bail};
use guard_engine::excerpt;
use guard_engine::observation::Observation;
use guard_engine::protocol::Channel;
use guard_engine::reflection::Receipt;
use guard_engine::story::{CallEntry, Detail, Entry, ResultEntry};
use jiff::Timestamp;
use rusqlite::params;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::effect_log::unpack;
use super::{EffectLog, Store, json, time};
use crate::admin::{SessionSummary, Timeline};
use crate::kernel::AgentId;

/// A timeline shows the latest batches that hold about this many bytes.
const TIMELINE_BYTES: usize = 8 << 20;
const MAX_RECEIPTS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Call(Box<(CallRecord, Observation)>),
    Result {
        time: Timestamp,
        turn: u32,
        call: String,
        entry: ResultEntry,
        kept: Box<KeptResult>,
    },
    /// Owns the next so many bytes of the batch's effects.
    Effects {
        turn: u32,
        call: Option<String>,
        bytes: usize,
    },
    /// Events were lost while the call with this serial number was open.
    Incomplete(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    /// Unlike the id, unique on this host.
    pub serial: u64,
    pub time: Timestamp,
    pub turn: u32,
    pub id: String,
    pub entry: CallEntry,
    pub lesson: Lesson,
}

/// What a call's effects teach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lesson {
    None,
    Precedent,
    /// They stay pending with the call, under this id.
    Pending(String),
}

impl CallRecord {
    pub fn to_entry(&self) -> Entry {
        let detail = Detail::Call(self.entry.clone());
        Entry { time: self.time, turn: self.turn, call: Some(self.id.clone()), detail }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptResult {
    pub receipt: Receipt,
    /// A withheld result, redacted.
    pub content: Option<Value>,
}

/// What one session did since its last batch.
#[derive(Default)]
pub struct Batch {
    /// Zero until a result has entered the session.
    pub turn: u32,
    pub records: Vec<Record>,
    effects: Vec<u8>,
}

impl Batch {
    pub fn add_effects(&mut self, turn: u32, call: Option<&str>, log: &mut EffectLog) {
        if log.unstored() > 0 {
            let call = call.map(str::to_owned);
            self.records.push(Record::Effects { turn, call, bytes: log.unstored() });
            log.move_to(&mut self.effects);
        }
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { turn: self.turn, ..Self::default() })
    }

    pub fn bytes(&self) -> usize {
        let bytes = |record: &Record| match record {
            Record::Result { kept, .. } => kept.content.as_ref().map_or(0, excerpt::size),
            Record::Call(call) => excerpt::size(&call.0.entry.arguments),
            _ => 0,
        };
        self.records.iter().map(|record| 512 + bytes(record)).sum::<usize>() + self.effects.len()
    }

    pub fn calls(&self) -> u64 {
        self.records.iter().filter(|record| matches!(record, Record::Call(_))).count() as u64
    }
}

/// The calls that a context's events belong to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContextRecord {
    pub id: u64,
    pub calls: Vec<OpenCall>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenCall {
    pub serial: u64,
    pub session: std::sync::Arc<str>,
    pub channel: Channel,
}

impl Store {
    pub fn add_batch(
        &self,
        agent: &str,
        session: &str,
        now: Timestamp,
        batch: &Batch,
    ) -> Result<()> {
        let records = serde_json::to_string(&batch.records)?;
        let row = params![
            agent,
            session,
            now.as_microsecond(),
            batch.turn,
            batch.calls(),
            records,
            batch.effects
        ];
        self.execute("INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }

    /// The turn that a session had reached, if it is known.
    pub fn last_turn(&self, agent: &str, session: &str) -> Result<Option<u64>> {
        self.number(
            "SELECT max(turn) FROM history WHERE session = ? AND agent = ?",
            [session, agent],
        )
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
                let effects: Vec<u8> = row.get(2)?;
                room = room.saturating_sub(row.get_ref(1)?.as_bytes()?.len() + effects.len());
                batches.push((json(row, 1)?, effects));
            }
            Ok(())
        })?;
        batches.reverse();
        Ok(Timeline { agent, session: session.to_owned(), timeline: entries(batches), omitted })
    }

    /// A session's calls by id, oldest first, to be judged again.
    pub fn observations(&self, agent: &str, session: &str) -> Result<Vec<(String, Observation)>> {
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

    /// A call, and the results of its turn.
    pub fn call(&self, agent: &str, call: &OpenCall) -> Result<Option<(CallRecord, Vec<Entry>)>> {
        let sql = "SELECT records FROM history WHERE session = ? AND agent = ? AND instr(records, ?) LIMIT 1";
        let key = format!("\"serial\":{},", call.serial);
        let batch: Vec<Vec<Record>> =
            self.rows(sql, [&*call.session, agent, &key], |row| json(row, 0))?;
        let records: Vec<Record> = batch.into_iter().flatten().collect();
        let found = records.iter().find_map(|record| match record {
            Record::Call(record) if record.0.serial == call.serial => Some(record.0.clone()),
            _ => None,
        });
        Ok(found.map(|call| {
            let of_its_turn = |record: &Record| matches!(record, Record::Result { turn, .. } if *turn == call.turn);
            let results = entries(vec![(records.into_iter().filter(of_its_turn).collect(), Vec::new())]);
            (call, results)
        }))
    }

    /// The latest results of the calls with this id, or whose manifest digest starts with it.
    pub fn receipts(
        &self,
        id: &str,
        agent: Option<&str>,
        session: Option<&str>,
    ) -> Result<Vec<KeptResult>> {
        let sql = "SELECT records FROM history WHERE (?2 IS NULL OR agent = ?2) AND (?3 IS NULL OR session = ?3)
            AND (instr(records, '\"call\":' || ?1) OR instr(records, '\"manifest_digest\":\"' || ?4)) ORDER BY id DESC LIMIT 1000";
        let by_digest =
            |kept: &KeptResult| id.len() >= 8 && kept.receipt.manifest_digest.starts_with(id);
        let parameters = params![serde_json::to_string(id)?, agent, session, id];
        let batches = self.rows(sql, parameters, |row| {
            let records = json::<Vec<Record>>(row, 0)?.into_iter().rev();
            let wanted = records.filter_map(|record| match record {
                Record::Result { call, kept, .. } if call == id || by_digest(&kept) => Some(*kept),
                _ => None,
            });
            Ok(wanted.collect::<Vec<_>>())
        })?;
        Ok(batches.into_iter().flatten().take(MAX_RECEIPTS).collect())
    }

    /// The contexts are in ascending order.
    pub fn add_contexts(&self, now: Timestamp, contexts: &[ContextRecord]) -> Result<()> {
        let Some(last) = contexts.last() else { return Ok(()) };
        let row = params![last.id, now.as_microsecond(), serde_json::to_string(contexts)?];
        self.execute("INSERT OR REPLACE INTO contexts VALUES (?, ?, ?)", row).map(drop)
    }

    pub fn context(&self, id: u64) -> Result<Option<ContextRecord>> {
        let sql = "SELECT body FROM contexts WHERE last >= ? ORDER BY last LIMIT 1";
        let batch: Vec<Vec<ContextRecord>> =
            self.rows(sql, [id.cast_signed()], |row| json(row, 0))?;
        Ok(batch.into_iter().flatten().find(|context| context.id == id))
    }

    pub fn last_context(&self) -> Result<u64> {
        Ok(self.number("SELECT max(last) FROM contexts", [])?.unwrap_or(0))
    }

    /// Notes that a holder may have calls open in the kernel or, without an agent, that it has none.
    pub fn set_holder(&self, holder: u64, agent: Option<AgentId>) -> Result<()> {
        let holder = holder.cast_signed();
        match agent {
            Some(agent) => {
                self.execute("INSERT OR REPLACE INTO holders VALUES (?, ?)", params![holder, agent])
            }
            None => self.execute("DELETE FROM holders WHERE holder = ?", [holder]),
        }
        .map(drop)
    }

    pub fn holders(&self) -> Result<Vec<(u64, AgentId)>> {
        self.rows("SELECT holder, agent FROM holders", [], |row| {
            Ok((row.get::<_, i64>(0)?.cast_unsigned(), row.get(1)?))
        })
    }
}

fn entries(batches: Vec<(Vec<Record>, Vec<u8>)>) -> Vec<Entry> {
    let incomplete: HashSet<u64> = (batches.iter().flat_map(|(records, _)| records))
        .filter_map(|record| match record {
            Record::Incomplete(serial) => Some(*serial),
            _ => None,
        })
        .collect();
    let mut entries = Vec::new();
    for (records, effects) in batches {
        let mut effects = &effects[..];
        for record in records {
            match record {
                Record::Call(record) => {
                    let mut call = record.0;
                    call.entry.incomplete = incomplete.contains(&call.serial);
                    entries.push(call.to_entry());
                }
                Record::Result { time, turn, call, entry, .. } => {
                    entries.push(Entry {
                        time,
                        turn,
                        call: Some(call),
                        detail: Detail::Result(entry),
                    });
                }
                Record::Effects { turn, call, bytes } => {
                    let own = unpack(effects.split_off(..bytes).unwrap_or_default());
                    entries.extend(own.map(|effect| effect.into_entry(turn, call.as_deref())));
                }
                Record::Incomplete(_) => {}
            }
        }
    }
    entries.sort_by_key(|entry| entry.time);
    entries
}
