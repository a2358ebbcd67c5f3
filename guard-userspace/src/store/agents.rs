//! Agents, their baselines, and the times when no daemon watched them.

use anyhow::{Context, Result};
use guard_engine::baseline::Baseline;
use guard_engine::readiness::Period;
use jiff::Timestamp;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{Store, json};
use crate::admin::{ChannelUse, Counters, Exemption, Gap, Hour};
use crate::kernel::AgentId;

const KEPT_GAPS: u32 = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentRow {
    pub id: AgentId,
    pub name: String,
    /// The user who first enrolled it.
    pub owner: Option<u32>,
    pub sealed_at: Option<Timestamp>,
    pub relief: Option<Exemption>,
    pub counters: Counters,
    pub channels: Vec<ChannelUse>,
    pub history: Vec<Hour>,
    /// The latest calls since the agent was last sealed or reset.
    pub periods: Vec<Period>,
}

impl Store {
    pub fn save_agent(&self, agent: &AgentRow) -> Result<()> {
        let row = params![agent.id, agent.name, serde_json::to_string(agent)?];
        self.execute("INSERT OR REPLACE INTO agents VALUES (?, ?, ?)", row).map(drop)
    }

    /// `stored` is the baseline as JSON.
    pub fn save_baseline(&self, agent: AgentId, stored: &str) -> Result<()> {
        self.execute("INSERT OR REPLACE INTO baselines VALUES (?, ?)", params![agent, stored])
            .map(drop)
    }

    pub fn agents(&self) -> Result<Vec<(AgentRow, Baseline)>> {
        let sql =
            "SELECT agents.body, baselines.body FROM agents LEFT JOIN baselines ON agent = id";
        self.rows(sql, [], |row| {
            let agent: AgentRow = json(row, 0)?;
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
