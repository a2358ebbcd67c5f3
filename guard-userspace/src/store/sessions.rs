//! What each session's verdicts depend on.

use anyhow::Result;
use guard_engine::ids::SessionId;
use guard_engine::provenance::MaskedText;
use guard_engine::stored::{Loaded, SessionWrite};
use rusqlite::params;

use super::{Store, json};

/// Of one session's prompts, and again of its results, so that no flood of results pushes out a prompt.
const KEPT_BYTES: usize = 8 << 20;

impl Store {
    pub(super) fn save_session(&self, write: &SessionWrite) -> Result<()> {
        let (time, state) = (write.time.as_microsecond(), serde_json::to_string(&write.state)?);
        let sql = "INSERT INTO sessions VALUES (NULL, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET time = excluded.time, body = excluded.body RETURNING id";
        let session = self.number(sql, params![write.agent, &*write.session, time, state])?;
        let texts = write.masked_texts();
        if texts.is_empty() {
            return Ok(());
        }
        let prompts = texts.iter().all(|text| matches!(text, MaskedText::Prompt { .. }));
        let body = serde_json::to_string(&texts)?;
        let sql =
            "INSERT INTO session_texts SELECT NULL, ?1, ?2, coalesce(max(total), 0) + ?3, ?4, ?5
            FROM session_texts WHERE session = ?1 AND prompts = ?2 RETURNING total";
        let total = self.number(sql, params![session, prompts, body.len(), time, body])?;
        let sql = "DELETE FROM session_texts WHERE session = ? AND prompts = ? AND total <= ? - ?";
        self.execute(sql, params![session, prompts, total, KEPT_BYTES]).map(drop)
    }

    pub(super) fn session(&self, agent: &str, session: &SessionId) -> Result<Loaded> {
        let sql = "SELECT id, body FROM sessions WHERE agent = ? AND name = ?";
        let found =
            self.rows(sql, [agent, session], |row| Ok((row.get::<_, u64>(0)?, json(row, 1)?)))?;
        let (id, state) = found.into_iter().next().unzip();
        let sql = "SELECT body FROM session_texts WHERE session = ? ORDER BY id";
        Ok(Loaded::Session(session.clone(), state, self.rows(sql, [id], |row| json(row, 0))?))
    }
}
