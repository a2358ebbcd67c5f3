//! The sessions whose latest state is not on the disk, and the marks that tell the next daemon so.
//!
//! A mark is an empty file, which needs no free block, so it can be made on a full disk.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::path::PathBuf;

use guard_engine::ids::SessionId;
use guard_engine::stored::{SessionState, SessionWrite, shifted};
use jiff::Timestamp;

use super::clock_file;
use crate::paths;

/// This daemon holds states that it has failed to write.
const PENDING: &str = "sessions-pending";
/// Some are gone for good.
const LOST: &str = "sessions-lost";
const MOST_SESSIONS: usize = 65_536;

#[derive(Default)]
pub struct UnstoredSessions {
    /// By agent and session.
    sessions: HashMap<(String, SessionId), UnstoredSession>,
    /// How many of each agent's have failed.
    failed: HashMap<String, usize>,
}

struct UnstoredSession {
    /// Without its texts.
    latest: SessionWrite,
    is_stored: bool,
    has_failed: bool,
    /// How many writes have large texts that are still on their way.
    late_texts: usize,
}

fn key(write: &SessionWrite) -> (String, SessionId) {
    (write.agent.clone(), write.session.clone())
}

impl UnstoredSessions {
    pub fn queued(&mut self, write: &SessionWrite) {
        let latest = write.without_texts();
        if let Some(known) = self.sessions.get_mut(&key(write)) {
            (known.latest, known.is_stored) = (latest, false);
        } else if self.sessions.len() < MOST_SESSIONS {
            let (is_stored, has_failed, late_texts) = Default::default();
            let new = UnstoredSession { latest, is_stored, has_failed, late_texts };
            self.sessions.insert(key(write), new);
        }
    }

    pub fn texts_queued(&mut self, write: &SessionWrite) {
        self.change(write, |session| session.late_texts += 1);
    }

    pub fn texts_done(&mut self, write: &SessionWrite) {
        self.change(write, |session| session.late_texts = session.late_texts.saturating_sub(1));
    }

    pub fn stored(&mut self, write: &SessionWrite) {
        let mut had_failed = false;
        self.change(write, |session| {
            if session.latest.number == write.number {
                (session.is_stored, had_failed) = (true, std::mem::take(&mut session.has_failed));
            }
        });
        if had_failed && let Some(count) = self.failed.get_mut(&write.agent) {
            *count -= 1;
            if *count == 0 {
                marks(PENDING, &write.agent).iter().for_each(|path| _ = fs::remove_file(path));
            }
        }
    }

    fn change(&mut self, write: &SessionWrite, change: impl FnOnce(&mut UnstoredSession)) {
        let Entry::Occupied(mut entry) = self.sessions.entry(key(write)) else { return };
        change(entry.get_mut());
        if entry.get().is_stored && entry.get().late_texts == 0 {
            entry.remove();
        }
    }

    /// Says whether the state is kept, to be written again.
    pub fn failed(&mut self, write: &SessionWrite) -> bool {
        let Some(session) = self.sessions.get_mut(&key(write)).filter(|it| !it.is_stored) else {
            return self.sessions.len() < MOST_SESSIONS;
        };
        *self.failed.entry(write.agent.clone()).or_default() +=
            usize::from(!std::mem::replace(&mut session.has_failed, true));
        mark(PENDING, &write.agent);
        true
    }

    pub fn retries(&self) -> impl Iterator<Item = SessionWrite> {
        self.sessions.values().filter(|it| it.has_failed).map(|it| it.latest.without_texts())
    }

    pub fn state(&self, agent: &str, session: &SessionId) -> Option<SessionState> {
        Some(self.sessions.get(&(agent.to_owned(), session.clone()))?.latest.state.clone())
    }
}

/// The second place is on another file system.
fn marks(kind: &str, agent: &str) -> [PathBuf; 2] {
    [paths::state_folder(), paths::run_folder()].map(|it| it.join(format!("{kind}.{agent}")))
}

/// A mark is dated in steady time.
fn mark(kind: &str, agent: &str) {
    let now = shifted(clock_file::expected(), -clock_file::skew());
    for path in marks(kind, agent) {
        let _ = File::create(path).and_then(|file| file.set_modified(now.into()));
    }
}

pub fn mark_lost(agent: &str) {
    mark(LOST, agent);
}

/// When the store last lost something of this agent's sessions. For a start: what the last daemon still held is lost.
pub fn last_loss(agent: &str) -> Option<Timestamp> {
    let marked = |(pending, lost): (PathBuf, PathBuf)| {
        let _ = fs::rename(&pending, &lost);
        let found = fs::metadata(pending).or_else(|_| fs::metadata(lost)).ok()?;
        Some(shifted(Timestamp::try_from(found.modified().ok()?).ok()?, clock_file::skew()))
    };
    marks(PENDING, agent).into_iter().zip(marks(LOST, agent)).filter_map(marked).max()
}
