//! Runs reads that an agent can stall for good, with a dead NFS or FUSE mount, while every other agent waits.

#![forbid(unsafe_code)]

use std::sync::{Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use guard_engine::ids::AgentId;

use crate::locks::locked;

const DEADLINE: Duration = Duration::from_millis(500);
/// Far below the bound for all, so that one agent's dead mount costs the others nothing more.
const MOST_OF_AN_AGENT: usize = 4;
const MOST_OF_ALL: usize = 256;

/// The threads that have missed the deadline. Nothing can end them.
#[derive(Default)]
pub struct Stalls(Mutex<Vec<(AgentId, JoinHandle<()>)>>);

impl Stalls {
    /// `None` if the read is late, or too many are stuck already.
    pub fn attempt<T: Send + 'static>(
        &self,
        agent: AgentId,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if !self.has_room(agent) {
            return None;
        }
        let (done, outcome) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || drop(done.send(read()))).ok()?;
        outcome.recv_timeout(DEADLINE).inspect_err(|_| locked(&self.0).push((agent, thread))).ok()
    }

    fn has_room(&self, agent: AgentId) -> bool {
        let mut stuck = locked(&self.0);
        stuck.retain(|(_, thread)| !thread.is_finished());
        stuck.len() < MOST_OF_ALL
            && stuck.iter().filter(|it| it.0 == agent).count() < MOST_OF_AN_AGENT
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn stuck_reads_are_given_up_and_bounded_and_leave_room_for_another_agent() {
        let (stalls, mount) = (Stalls::default(), Arc::new(Mutex::new(())));
        let dead = locked(&mount);
        for _ in 0..MOST_OF_AN_AGENT + 2 {
            let mount = Arc::clone(&mount);
            assert_eq!(stalls.attempt(AgentId(1), move || drop(locked(&mount))), None);
        }
        assert_eq!(locked(&stalls.0).len(), MOST_OF_AN_AGENT);
        assert!(stalls.has_room(AgentId(2)));
        drop(dead);
        while stalls.attempt(AgentId(1), || ()).is_none() {
            thread::yield_now();
        }
    }
}
