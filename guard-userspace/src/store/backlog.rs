//! How many bytes wait for the disk, and whose.

use std::collections::HashMap;

/// However many agents share the room, no more than so many times its size waits.
const OVERDRAFT: usize = 4;

#[derive(Default)]
pub struct Backlog {
    total: usize,
    by_agent: HashMap<String, usize>,
}

impl Backlog {
    pub fn of(&self, agent: &str) -> usize {
        self.by_agent.get(agent).copied().unwrap_or(0)
    }

    /// Once the room is full, it is those with more than an equal share of it that are turned away.
    pub fn admits(&self, agent: &str, room: usize) -> bool {
        let share = room / self.by_agent.len().max(1);
        self.total <= room || (self.of(agent) < share && self.total <= OVERDRAFT * room)
    }

    pub fn add(&mut self, agent: &str, bytes: usize) {
        if bytes > 0 {
            self.total += bytes;
            *self.by_agent.entry(agent.to_owned()).or_default() += bytes;
        }
    }

    pub fn remove(&mut self, agent: &str, bytes: usize) {
        let Some(own) = self.by_agent.get_mut(agent) else { return };
        (*own, self.total) = (*own - bytes, self.total - bytes);
        if *own == 0 {
            self.by_agent.remove(agent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_turns_away_only_its_own_agent_and_the_total_is_bounded() {
        let mut backlog = Backlog::default();
        backlog.add("flood", 150);
        backlog.add("quiet", 10);
        assert_eq!(
            ["flood", "quiet", "new"].map(|it| backlog.admits(it, 100)),
            [false, true, true]
        );
        backlog.add("another", 250);
        assert!(!backlog.admits("new", 100));
        backlog.remove("another", 250);
        backlog.remove("flood", 100);
        assert!(backlog.admits("flood", 100));
    }
}
