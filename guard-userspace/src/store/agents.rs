//! Agents, their baselines, and the times when no daemon watched them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use guard_engine::guard::MAX_AGENTS;
use guard_engine::ids::AgentId;
use guard_engine::settings::AgentName;
use guard_engine::status::Gap;
use guard_engine::stored::{AgentRecord, Remains, UndoPoint, Write};
use rusqlite::params;

use super::{Store, json};

const KEPT_GAPS: u32 = 1000;

impl Store {
    pub(super) fn save_agent(&self, agent: &AgentRecord) -> Result<()> {
        let row = params![agent.id.0, agent.name, serde_json::to_string(agent)?];
        self.execute("INSERT OR REPLACE INTO agents VALUES (?, ?, ?)", row).map(drop)
    }

    /// `stored` is the baseline as JSON.
    pub(super) fn save_baseline(&self, agent: AgentId, stored: &str) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO baselines VALUES (?, ?)", params![agent.0, stored])
            .map(drop)
    }

    /// What can be read of each agent, by name, and how many further rows are of no use.
    pub(super) fn agents(&self) -> Result<(BTreeMap<String, Remains>, usize)> {
        let mut baselines =
            BTreeMap::from_iter(self.rows("SELECT agent, body FROM baselines", [], |row| {
                Ok((row.get::<_, i64>(0)?, json(row, 1).ok()))
            })?);
        let mut all = BTreeMap::<String, Remains>::new();
        self.rows("SELECT id, name, body FROM agents", [], |row| {
            let number: i64 = row.get(0)?;
            let id = u32::try_from(number).ok().filter(|it| (1..MAX_AGENTS).contains(it));
            let (id, record) = (id.map(AgentId), json::<AgentRecord>(row, 2).ok());
            // A name becomes part of a file's name, so a damaged one is never used.
            let mut names = row.get(1).into_iter().chain(record.as_ref().map(|it| it.name.clone()));
            if let Some(name) = names.find(|it| it.parse::<AgentName>().is_ok()) {
                let record = record.filter(|it| Some(it.id) == id && it.name == name);
                let baseline = baselines.remove(&number);
                all.insert(name, Remains { id, record, baseline, ..Remains::default() });
            }
            Ok(())
        })?;
        let approvals = self.approvals()?;
        let unreadable = approvals.iter().filter(|it| it.is_none()).count() + baselines.len();
        for approved in approvals.into_iter().flatten() {
            if approved.0.agent.parse::<AgentName>().is_ok() {
                all.entry(approved.0.agent.clone()).or_default().approvals.push(approved);
            }
        }
        Ok((all, unreadable))
    }

    pub(super) fn save_undo_point(&self, point: &UndoPoint, kept: &[u64]) -> Result<()> {
        let sql = "DELETE FROM undo_points WHERE agent = ? AND number NOT IN (SELECT value FROM json_each(?))";
        self.execute(sql, params![point.agent.0, serde_json::to_string(kept)?])?;
        let row = params![point.agent.0, point.number, serde_json::to_string(point)?];
        self.execute("INSERT OR REPLACE INTO undo_points VALUES (?, ?, ?)", row).map(drop)
    }

    pub fn undo_point(&self, agent: AgentId, number: u64) -> Result<UndoPoint> {
        let sql = "SELECT body FROM undo_points WHERE agent = ? AND number = ?";
        let mut found = self.rows(sql, params![agent.0, number], |row| json(row, 0))?;
        found.pop().context("the database has lost the earlier baseline\n  fix: `turnguard baseline import` brings back an exported one")
    }

    /// Makes these the only agents, baselines and approvals.
    pub(super) fn replace_agents(&self, writes: &[Write]) -> Result<()> {
        self.transact(true, || {
            self.db.execute_batch(
                "DELETE FROM agents; DELETE FROM baselines; DELETE FROM approvals",
            )?;
            self.save(writes)
        })
    }

    pub fn add_gap(&self, gap: &Gap) -> Result<()> {
        self.execute("INSERT INTO gaps VALUES (NULL, ?)", [serde_json::to_string(gap)?])?;
        self.execute("DELETE FROM gaps WHERE id <= last_insert_rowid() - ?", [KEPT_GAPS]).map(drop)
    }

    /// Newest first.
    pub fn gaps(&self, limit: u32) -> Result<Vec<Gap>> {
        let sql = "SELECT body FROM gaps ORDER BY id DESC LIMIT ?";
        Ok(self.rows(sql, [limit], |row| Ok(json(row, 0).ok()))?.into_iter().flatten().collect())
    }
}
