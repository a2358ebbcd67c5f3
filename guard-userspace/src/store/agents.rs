//! Agents, their baselines, and the times when no daemon watched them.

use anyhow::{Context, Result};
use guard_engine::baseline::Baseline;
use guard_engine::ids::AgentId;
use guard_engine::status::Gap;
use guard_engine::stored::AgentRecord;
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

    pub(super) fn agents(&self) -> Result<Vec<(AgentRecord, Baseline)>> {
        let sql =
            "SELECT agents.body, baselines.body FROM agents LEFT JOIN baselines ON agent = id";
        self.rows(sql, [], |row| {
            let agent: AgentRecord = json(row, 0)?;
            let baseline =
                row.get_ref(1)?.as_str_or_null()?.map(serde_json::from_str::<Baseline>).transpose();
            let baseline =
                baseline.with_context(|| format!("cannot read the baseline of {}", agent.name))?;
            Ok((agent, baseline.unwrap_or_default()))
        })
    }

    pub fn add_gap(&self, gap: &Gap) -> Result<()> {
        self.execute("INSERT INTO gaps VALUES (NULL, ?)", [serde_json::to_string(gap)?])?;
        self.execute("DELETE FROM gaps WHERE id <= last_insert_rowid() - ?", [KEPT_GAPS]).map(drop)
    }

    /// Newest first.
    pub fn gaps(&self, limit: u32) -> Result<Vec<Gap>> {
        self.rows("SELECT body FROM gaps ORDER BY id DESC LIMIT ?", [limit], |row| json(row, 0))
    }
}
