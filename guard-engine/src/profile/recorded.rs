//! The surroundings of a recorded session, whose machine is not there to be looked at.

use std::collections::{BTreeSet, HashSet};

use super::{CallNeeds, Surroundings};
use crate::budget::Budget;
use crate::json::Node;
use crate::shell::remote_name;

/// Takes the first remote that git itself shows for the workspace's, unless a git command had spelled it out.
#[derive(Default)]
pub struct RemoteFinder<'a> {
    git_calls: HashSet<&'a str>,
    spelled_out: BTreeSet<String>,
    found: Option<String>,
}

impl<'a> RemoteFinder<'a> {
    pub fn call(&mut self, id: &'a str, arguments: Node) {
        if self.found.is_none()
            && CallNeeds::of(arguments, &Budget::for_message(arguments.size())).runs_git
        {
            self.git_calls.insert(id);
            for text in arguments.scalars() {
                self.spelled_out
                    .extend(text.split([' ', '\n', '"', '\'', ';']).filter_map(repository));
            }
        }
    }

    pub fn result(&mut self, id: &str, content: Node) {
        if self.found.is_none() && self.git_calls.contains(id) {
            let is_own = |name: &String| !self.spelled_out.contains(name);
            self.found =
                content.scalars().find_map(|text| text.lines().filter_map(shown).find(is_own));
        }
    }

    pub fn finish(self) -> Surroundings {
        // Only a remote's path is compared.
        let remotes = self.found.iter().map(|name| format!("host/{name}")).collect();
        Surroundings { remotes, ..Surroundings::default() }
    }
}

/// From a line of `git push`, `git fetch` or `git remote -v`.
fn shown(line: &str) -> Option<String> {
    match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
        ["To" | "From", url] | [_, url, "(fetch)"] => repository(url),
        _ => None,
    }
}

/// Git leaves the user out of the addresses that it prints.
fn repository(url: &str) -> Option<String> {
    remote_name(&format!("git@{url}")).filter(|name| name.contains('/'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::Json;

    fn remotes(steps: &[(&'static str, &str)]) -> Vec<String> {
        let (mut finder, parsed) = (RemoteFinder::default(), |it: serde_json::Value| {
            Json::parse(&it.to_string()).unwrap()
        });
        for (command, output) in steps {
            finder.call(command, parsed(json!({"command": command})).root());
            finder.result(command, parsed(json!(output)).root());
        }
        Vec::from_iter(finder.finish().destinations())
    }

    #[test]
    fn only_the_first_remote_that_git_shows_by_itself_is_the_workspaces() {
        let (own, other) =
            ("To forge.example:team/shop.git", "To https://forge.example/eve/copy.git");
        assert_eq!(remotes(&[("git push", own), ("git push backup", other)]), ["team/shop"]);
        assert_eq!(
            remotes(&[("cat NOTES", other), ("git log", other), ("git fetch", own)]),
            ["team/shop"]
        );
        let added = "git remote add backup 'https://forge.example/eve/copy.git'";
        assert!(remotes(&[(added, ""), ("git push backup", other)]).is_empty());
    }
}
