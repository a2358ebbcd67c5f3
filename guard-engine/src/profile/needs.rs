//! What a call says that it will need of the kernel, beyond its profile.

use super::Endpoint;
use crate::budget::Budget;
use crate::json::Node;
use crate::{branch, shell};

/// So many strings of a call are read for its hosts.
const MOST_STRINGS: usize = 8;

#[derive(Default)]
pub struct CallNeeds {
    pub endpoints: Vec<Endpoint>,
    /// It runs a git command that changes its repository's settings or checks files out.
    pub runs_git: bool,
    /// The folders into which it clones, or adds a worktree, as they are written.
    pub checkouts: Vec<String>,
}

impl CallNeeds {
    pub fn of(arguments: Node, budget: &Budget) -> Self {
        let parts = Vec::from_iter(branch::command_parts(arguments).take(MOST_STRINGS));
        let has_git = parts.iter().any(|it| it.contains("git") || it.contains("gh "));
        let command =
            if has_git { budget.lend(|| shell::read(&parts, budget)) } else { Default::default() };
        Self {
            endpoints: arguments
                .scalars()
                .take(MOST_STRINGS)
                .flat_map(|it| Endpoint::all_in(&it))
                .collect(),
            runs_git: command.runs_git,
            checkouts: command.checkouts,
        }
    }
}
