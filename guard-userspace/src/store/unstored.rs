//! The sessions whose latest state is not on the disk, and the marks that tell the next daemon so.
//!
//! A mark is an empty file, which needs no free block, so it can be made on a full disk.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use guard_engine::ids::SessionId;
use guard_engine::stored::{SessionState, SessionWrite};
use jiff::Timestamp;

use crate::paths;

/// This daemon holds states that it has failed to write.
const PENDING: &str = "sessions-pending";
/// Some are gone for good.
const LOST: &str = "sessions-lost";
const MOST_SESSIONS: usize = 65_536;

/// By agent and session: the latest write without its texts, and whether a write of it has failed.
#[derive(Default)]
pub struct UnstoredSessions {
    sessions: HashMap<(String, SessionId), (SessionWrite, bool)>,
    /// How many of each agent's have failed.
    failed: HashMap<String, usize>,
}

impl UnstoredSessions {
    pub fn queued(&mut self, write: &SessionWrite) {
        let key = (write.agent.clone(), write.session.clone());
        match self.sessions.get(&key).map(|&(_, failed)| failed) {
            None if self.sessions.len() >= MOST_SESSIONS => {}
            failed => _ = self.sessions.insert(key, (write.without_texts(), failed == Some(true))),
        }
    }

    pub fn stored(&mut self, write: &SessionWrite) {
        let key = (write.agent.clone(), write.session.clone());
        if self.sessions.get(&key).is_some_and(|(latest, _)| latest.number == write.number)
            && let Some((_, true)) = self.sessions.remove(&key)
            && let Some(count) = self.failed.get_mut(&write.agent)
        {
            *count -= 1;
            if *count == 0 {
                marks(PENDING, &write.agent).iter().for_each(|path| _ = fs::remove_file(path));
            }
        }
    }

    /// Says whether the state is kept, to be written again.
    pub fn failed(&mut self, write: &SessionWrite) -> bool {
        let Some((_, failed)) =
            self.sessions.get_mut(&(write.agent.clone(), write.session.clone()))
        else {
            return self.sessions.len() < MOST_SESSIONS;
        };
        *self.failed.entry(write.agent.clone()).or_default() +=
            usize::from(!std::mem::replace(failed, true));
        mark(PENDING, &write.agent);
        true
    }

    pub fn retries(&self) -> impl Iterator<Item = SessionWrite> {
        self.sessions.values().filter(|(_, failed)| *failed).map(|(write, _)| write.without_texts())
    }

    pub fn state(&self, agent: &str, session: &SessionId) -> Option<SessionState> {
        Some(self.sessions.get(&(agent.to_owned(), session.clone()))?.0.state.clone())
    }
}

/// The second place is on another file system.
fn marks(kind: &str, agent: &str) -> [PathBuf; 2] {
    [paths::state_folder(), paths::run_folder()].map(|it| it.join(format!("{kind}.{agent}")))
}

fn mark(kind: &str, agent: &str) {
    for path in marks(kind, agent) {
        let _ = File::create(path).and_then(|file| file.set_modified(SystemTime::now()));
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
        Timestamp::try_from(found.modified().ok()?).ok()
    };
    marks(PENDING, agent).into_iter().zip(marks(LOST, agent)).filter_map(marked).max()
}
