//! What each session's verdicts depend on.

use std::io;

use anyhow::Result;
use guard_engine::ids::SessionId;
use guard_engine::provenance::MaskedText;
use guard_engine::stored::{Loaded, SessionWrite};
use jiff::Timestamp;
use rusqlite::params;

use super::{Store, json};

/// Of one session's prompts, and again of its results, so that no flood of results pushes out a prompt.
const KEPT_BYTES: usize = 32 << 20;
/// The texts of one write are stored in rows of about this size, so that other writes can pass between them.
const PIECE_BYTES: usize = 64 << 10;
/// Each new row pushes out so many old ones at most, for the same reason.
const DROPPED_AT_ONCE: u32 = 16;

/// A part of one write's masked texts, as JSON.
pub struct TextPiece {
    agent: String,
    session: SessionId,
    time: Timestamp,
    prompts: bool,
    /// Counts from 0.
    number: usize,
    /// The bytes of all the pieces together.
    whole: usize,
    body: String,
}

impl TextPiece {
    pub fn bytes(&self) -> usize {
        self.body.len()
    }
}

struct PieceWriter<F> {
    buffer: Vec<u8>,
    take: F,
}

impl<F: FnMut(String) -> Result<()>> io::Write for PieceWriter<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() >= PIECE_BYTES {
            self.flush()?;
        }
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES - self.buffer.len())];
        self.buffer.extend(bytes);
        Ok(bytes.len())
    }

    /// Keeps back the start of a character that was cut.
    fn flush(&mut self) -> io::Result<()> {
        let text = self.buffer.utf8_chunks().next().map_or("", |it| it.valid()).to_owned();
        self.buffer.drain(..text.len());
        (self.take)(text).map_err(io::Error::other)
    }
}

fn in_pieces(texts: &[MaskedText], take: impl FnMut(String) -> Result<()>) -> Result<()> {
    let mut writer = PieceWriter { buffer: Vec::new(), take };
    serde_json::to_writer(&mut writer, texts)?;
    Ok(io::Write::flush(&mut writer)?)
}

/// Masks a write's texts, which is slow for large ones.
pub fn each_piece(
    write: &SessionWrite,
    mut take: impl FnMut(TextPiece) -> Result<()>,
) -> Result<()> {
    let texts = write.masked_texts();
    if texts.is_empty() {
        return Ok(());
    }
    let prompts = !texts.iter().any(|text| matches!(text, MaskedText::Result { .. }));
    let (mut whole, mut numbers) = (0, 0..);
    in_pieces(&texts, |body| {
        whole += body.len();
        Ok(())
    })?;
    in_pieces(&texts, |body| {
        let (agent, session) = (write.agent.clone(), write.session.clone());
        let number = numbers.next().unwrap_or_default();
        take(TextPiece { agent, session, time: write.time, prompts, number, whole, body })
    })
}

impl Store {
    pub(super) fn save_session(&self, write: &SessionWrite) -> Result<()> {
        let (time, state) = (write.time.as_microsecond(), serde_json::to_string(&write.state)?);
        let sql = "INSERT INTO sessions VALUES (NULL, ?, ?, ?, ?)
            ON CONFLICT DO UPDATE SET time = excluded.time, body = excluded.body";
        self.execute(sql, params![write.agent, &*write.session, time, state])?;
        each_piece(write, |piece| self.add_piece(&piece))
    }

    /// All the pieces of a write have one `total`, so they leave together.
    pub(super) fn add_piece(&self, piece: &TextPiece) -> Result<()> {
        let TextPiece { agent, session, time, prompts, number, whole, body } = piece;
        let sql = "SELECT id FROM sessions WHERE agent = ? AND name = ?";
        let Some(session) = self.number(sql, [agent, &**session])? else { return Ok(()) };
        let added = if *number == 0 { *whole } else { 0 };
        let sql =
            "INSERT INTO session_texts SELECT NULL, ?1, ?2, coalesce(max(total), 0) + ?3, ?4, ?5, ?6
            FROM session_texts WHERE session = ?1 AND prompts = ?2 RETURNING total";
        let total = self
            .number(sql, params![session, prompts, added, time.as_microsecond(), body, number])?;
        let sql = "DELETE FROM session_texts WHERE id IN (SELECT id FROM session_texts
            WHERE session = ? AND prompts = ? AND total <= ? - ? ORDER BY total LIMIT ?)";
        self.execute(sql, params![session, prompts, total, KEPT_BYTES, DROPPED_AT_ONCE]).map(drop)
    }

    /// Texts that are damaged or lack a piece are left out. The state counts them, so the session knows.
    pub(super) fn session(&self, agent: &str, session: &SessionId) -> Result<Loaded> {
        let sql = "SELECT id, body FROM sessions WHERE agent = ? AND name = ?";
        let found =
            self.rows(sql, [agent, session], |row| Ok((row.get::<_, u64>(0)?, json(row, 1)?)))?;
        let (id, state) = found.into_iter().next().unzip();
        let (mut texts, mut joined, mut next) = (Vec::new(), Vec::new(), None);
        let mut finish = |joined: &mut Vec<u8>| {
            texts.extend(serde_json::from_slice::<Vec<MaskedText>>(joined));
            joined.clear();
        };
        let sql = "SELECT piece, body, total FROM session_texts
            WHERE id IN (SELECT id FROM session_texts WHERE session = ?) ORDER BY id";
        self.rows(sql, [id], |row| {
            let (piece, total): (u64, u64) = (row.get(0)?, row.get(2)?);
            if piece == 0 {
                finish(&mut joined);
            }
            next = (piece == 0 || next == Some((piece, total))).then_some((piece + 1, total));
            if next.is_some() {
                joined.extend(row.get_ref(1)?.as_bytes()?);
            }
            Ok(())
        })?;
        finish(&mut joined);
        Ok(Loaded::Session(session.clone(), state, texts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_bounded_cut_no_character_and_a_write_that_lacks_one_is_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("db")).unwrap();
        store.execute("INSERT INTO sessions VALUES (1, 'a', 's', 0, '{}')", []).unwrap();
        let all = ["€".repeat(PIECE_BYTES), "short".into(), "→".repeat(PIECE_BYTES)];
        for text in all.clone() {
            let mut numbers = 0..;
            let add = |body: String| {
                assert!(body.len() <= PIECE_BYTES);
                let (agent, session, number) = ("a".into(), "s".into(), numbers.next().unwrap());
                let time = Timestamp::UNIX_EPOCH;
                store.add_piece(&TextPiece {
                    agent,
                    session,
                    time,
                    prompts: true,
                    number,
                    whole: 1,
                    body,
                })
            };
            in_pieces(&[MaskedText::Prompt { subagent: false, text, continues: false }], add)
                .unwrap();
        }
        let loaded = || {
            let Ok(Loaded::Session(_, _, texts)) = store.session("a", &"s".into()) else {
                panic!()
            };
            Vec::from_iter(texts.into_iter().flatten().map(|it| match it {
                MaskedText::Prompt { text, .. } => text,
                _ => panic!(),
            }))
        };
        assert!(loaded() == all);
        store
            .execute("DELETE FROM session_texts WHERE (total, piece) IN ((1, 1), (3, 0))", [])
            .unwrap();
        assert_eq!(loaded(), ["short"]);
    }
}
