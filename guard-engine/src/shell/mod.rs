//! Reads a shell command for what it runs and what it is aimed at. Ordinary paths are left to the kernel.
//!
//! The reader builds no tree and rejects no syntax. Text that Bash would refuse is read on as commands, so an error
//! hides nothing that stands before or after it.

mod escapes;
mod findings;
mod git;
mod hosts;
mod operations;
mod options;
mod programs;
mod steps;
mod syntax;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::findings::Findings;
pub use self::findings::{Step, TargetKind, WrittenFile};
pub use self::git::remote_name;
pub use self::operations::users_words;
use self::programs::Words;
use crate::budget::Budget;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ShellCommand {
    pub programs: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
    pub steps: BTreeSet<Step>,
    pub targets: BTreeSet<(TargetKind, String)>,
    pub writes: Option<WrittenFile>,
    /// It changes a repository's settings, or checks files out.
    pub runs_git: bool,
    /// Where it clones to, or adds a worktree.
    pub checkouts: Vec<String>,
    /// Some of the command was not read, so it may run more programs and name more hosts.
    pub is_partial: bool,
}

/// Reads a script, or a program and its arguments.
pub fn read(words: &[&str], budget: &Budget) -> ShellCommand {
    let length = words.iter().map(|word| word.len()).sum();
    let mut found = Findings::new(length, budget, syntax::read);
    // Bash drops NUL bytes from a script, and `Words` ends each word with one.
    found.holding(length, |found| match words {
        [program, _, ..] if !program.contains(char::is_whitespace) => {
            let mut joined = String::with_capacity(length + words.len());
            words.iter().for_each(|word| joined.extend(word.split('\0').chain(["\0"])));
            programs::run(Words::new(&joined), found);
        }
        scripts => {
            for script in scripts {
                if script.contains('\0') {
                    syntax::read(&script.replace('\0', ""), found);
                } else {
                    syntax::read(script, found);
                }
            }
        }
    });
    let Findings {
        programs, hosts, steps, targets, writes, runs_git, checkouts, is_partial, ..
    } = found;
    ShellCommand { programs, hosts, steps, targets, writes, runs_git, checkouts, is_partial }
}
