//! The prompts that a model has scheduled. A client hands them back later as if its user had typed them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::values::fingerprint;

/// Of one agent. A client names those that are still due at the end of each turn, which renews them.
const MOST_SCHEDULED: usize = 1024;

/// Digests, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ScheduledPrompts(VecDeque<String>);

impl ScheduledPrompts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, prompt: &str) {
        let digest = fingerprint(prompt.trim());
        self.0.retain(|known| *known != digest);
        self.0.push_back(digest);
        self.0.drain(..self.0.len().saturating_sub(MOST_SCHEDULED));
    }

    pub(crate) fn holds(&self, prompt: &str) -> bool {
        !self.is_empty() && self.0.contains(&fingerprint(prompt.trim()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_that_is_renewed_outlasts_any_number_of_others() {
        let mut scheduled = ScheduledPrompts::default();
        for number in 0..=MOST_SCHEDULED {
            scheduled.add(&number.to_string());
            scheduled.add("check the build\n");
        }
        assert_eq!(
            ["check the build", "0", "2"].map(|it| scheduled.holds(it)),
            [true, false, true]
        );
    }
}
