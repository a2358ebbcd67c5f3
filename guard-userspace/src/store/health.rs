//! What the threads that write share with the deciding thread: what waits, and what was lost.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use guard_engine::guard::Input;
use guard_engine::status::Storage;
use guard_engine::stored::{SessionWrite, Write};
use tokio::sync::oneshot;

use super::backlog::Backlog;
use super::unstored::{self, UnstoredSessions};

#[derive(Default)]
pub struct Health {
    pub storage: Storage,
    /// Sessions' texts are counted apart, so that no amount of them makes other writes wait for room.
    pub backlog: Backlog,
    pub text_backlog: Backlog,
    /// By agent, the texts that wait to be masked. An agent is listed until its last is stored.
    pub large_texts: HashMap<String, VecDeque<TextJob>>,
    pub sessions: UnstoredSessions,
    /// About how many bytes were written since retention last began.
    pub growth: usize,
    /// What the engine has yet to be told.
    pub losses: Vec<Input>,
}

pub enum TextJob {
    Store(Box<SessionWrite>),
    /// Hears when the agent's texts before it are done.
    Report(oneshot::Sender<()>),
}

impl Health {
    pub fn lose(&mut self, write: &Write, cause: &str) {
        self.storage.error = Some(cause.to_owned());
        match write {
            Write::Story(story, _) => {
                self.storage.unstored_stories += 1;
                self.losses.push(Input::StoriesGone(vec![story.headline.id]));
            }
            Write::History { batch, .. } => {
                self.storage.unstored_calls += batch.calls().count() as u64
            }
            Write::Session(session) if !self.sessions.failed(session) => {
                self.lose_sessions(&session.agent)
            }
            _ => {}
        }
        self.losses.push(Input::WritesLost);
    }

    pub fn stored(&mut self, writes: &[Write]) {
        for write in writes {
            if let Write::Session(session) = write {
                self.sessions.stored(session);
            }
        }
    }

    pub fn lose_sessions(&mut self, agent: &str) {
        unstored::mark_lost(agent);
        self.losses.push(Input::SessionsLost(agent.to_owned()));
    }
}

#[derive(Clone, Default)]
pub struct SharedHealth(Arc<Mutex<Health>>);

impl SharedHealth {
    pub fn get(&self) -> MutexGuard<'_, Health> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
