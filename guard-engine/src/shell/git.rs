//! What a git command does to its repository.

use super::findings::{Findings, TargetKind};
use crate::words::is_among;

/// These write the repository's settings, or the files that it tracks.
const MANAGING: &str = "am branch checkout cherry-pick clone config fetch init lfs maintenance merge pr pull push rebase \
    remote repo reset restore revert sparse-checkout stash submodule switch worktree";
/// Options of `clone` and `worktree add` that take the next word.
const VALUED: &str = "-b -B -c -o --branch --config --depth --origin --reason --reference";
const MOST_CHECKOUTS: usize = 8;
const LONGEST_FOLDER: usize = 1024;

pub fn read<'a>(
    program: &str,
    operands: &[&str],
    words: impl Iterator<Item = &'a str>,
    found: &mut Findings,
) {
    let [first, second] = [0, 1].map(|at| operands.get(at).copied().unwrap_or_default());
    if !is_among(program, "gh git glab") || !is_among(first, MANAGING) {
        return;
    }
    found.runs_git = true;
    let mut previous = "";
    let mut rest = words.skip_while(|&it| it != first).filter(|word| {
        !is_among(std::mem::replace(&mut previous, word), VALUED) && !word.starts_with('-')
    });
    match (first, second) {
        ("clone", _) | ("worktree", "add") if found.checkouts.len() < MOST_CHECKOUTS => found
            .checkouts
            .extend(rest.nth(2).filter(|it| it.len() <= LONGEST_FOLDER).map(str::to_owned)),
        ("remote", "add" | "set-url") | ("push", _) => {
            rest.filter_map(remote_name).for_each(|name| found.target(TargetKind::Recipient, &name))
        }
        _ => {}
    }
}

/// The first two parts of the path of a remote on a network: on a forge, its owner and its name.
pub fn remote_name(url: &str) -> Option<String> {
    let path = match url.split_once("://") {
        Some((scheme, rest)) => rest.split_once('/').filter(|_| scheme != "file")?.1,
        None => url.split_once(':').filter(|(host, _)| host.contains('@'))?.1,
    };
    let parts = path.split('/').filter(|it| !it.is_empty()).take(2);
    Some(Vec::from_iter(parts).join("/").trim_end_matches(".git").to_owned())
        .filter(|it| it.len() <= LONGEST_FOLDER)
}
