//! What `turnguard run` found around the agent before it started, and the rules that this gives its tree.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Endpoint, Profile};
use crate::effects::{ANY_PROGRAM, Access, EffectRule, Leaf, Pattern, Place, escape, exact_path};
use crate::shell;

/// At the top of a checkout, these make a later program fetch or run something, outside the agent too.
const RUN_LATER: [&str; 8] = [
    ".cargo/config",
    ".cargo/config.toml",
    ".envrc",
    ".mcp.json",
    ".npmrc",
    ".vscode/tasks.json",
    ".yarnrc",
    ".yarnrc.yml",
];
/// A tree may add so many checkouts beside its workspace.
const MOST_NEW_NEIGHBOURS: usize = 32;

/// All paths are absolute, with their symlinks resolved. The user found them, outside any agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Surroundings {
    /// Absent where no folder may be one, as in the home.
    pub workspace: Option<PathBuf>,
    /// Where the agent starts.
    pub start: PathBuf,
    pub git_folder: Option<PathBuf>,
    /// The repository's other checkouts.
    pub worktrees: Vec<PathBuf>,
    /// Those that git is set to take hooks from, and its own files that point elsewhere.
    pub hook_folders: Vec<PathBuf>,
    pub git_links: Vec<PathBuf>,
    /// The names beside the workspace. Absent when there are too many.
    pub neighbours: Option<BTreeSet<String>>,
    /// The files, relative to a project, from which clients take their hooks.
    pub settings: Vec<String>,
    pub caches: Vec<PathBuf>,
    /// Files that are named like credentials, and are none.
    pub public_files: Vec<PathBuf>,
    /// The workspace's own `.env` files.
    pub env_files: Vec<PathBuf>,
    pub endpoints: BTreeSet<Endpoint>,
    /// Each remote as `host/path`.
    pub remotes: BTreeSet<String>,
    /// The clients' own state, and their models' APIs.
    pub runtime_rules: Vec<EffectRule>,
    pub model_endpoints: BTreeSet<Endpoint>,
    /// The part of that state which their shells write.
    pub shell_rules: Vec<EffectRule>,
}

/// `guard_common::policy::exception` says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exception {
    Own,
    Public,
    Unread,
    Closed,
    ClosedButToGit,
    ClosedInCalls,
    Makeable,
    Pinned,
}

#[derive(Debug, Default)]
pub struct TreeRules {
    pub all: Vec<EffectRule>,
    pub runtime: Vec<EffectRule>,
    pub exceptions: Vec<(Pattern, Exception)>,
}

/// Where a tree may add a checkout beside its workspace.
#[derive(Default)]
pub struct Neighbours {
    workspace: PathBuf,
    start: PathBuf,
    taken: BTreeSet<String>,
    room: usize,
}

/// Absent for a path that is too deep for a rule.
fn pattern(workspace: Option<&Path>, path: &Path, leaf: Option<Leaf>) -> Option<Pattern> {
    let (place, below) = match workspace.and_then(|it| path.strip_prefix(it).ok()) {
        Some(below) => (Place::Workspace, Path::new("/").join(below)),
        None => (Place::Filesystem, path.to_owned()),
    };
    let below = escape(below.as_os_str().as_encoded_bytes());
    let below = below.trim_end_matches('/');
    match leaf {
        None => exact_path(place, below),
        Some(leaf) => match exact_path(place, &format!("{below}/-"))? {
            Pattern::Path { folder, .. } => Some(Pattern::Path { place, folder, leaf }),
            _ => None,
        },
    }
}

impl TreeRules {
    fn open(&mut self, folder: Pattern) {
        for access in [Access::Write, Access::Delete, Access::Connect] {
            let program = access.is_per_program().then(|| ANY_PROGRAM.to_owned());
            self.all.push(EffectRule { access, pattern: folder.clone(), program });
        }
    }

    /// A cache that does not exist yet needs the folders above it.
    fn make_room_in_home(&mut self) {
        let rules = self.all.iter().chain(&self.runtime).filter(|it| it.access == Access::Write);
        let folders = rules.filter_map(|rule| match &rule.pattern {
            Pattern::Path { place: Place::Home, folder, .. } => Some(Path::new(folder).ancestors()),
            _ => None,
        });
        let folders = folders.flatten().filter_map(|it| exact_path(Place::Home, it.to_str()?));
        self.exceptions
            .extend(BTreeSet::from_iter(folders).into_iter().map(|it| (it, Exception::Makeable)));
    }
}

impl Surroundings {
    /// Without surroundings nothing is known to be in force, so no fixed rule is lifted.
    pub fn rules(profile: Profile, found: Option<&Self>) -> TreeRules {
        let mut rules = TreeRules {
            all: profile.baseline().runtime().rules().collect(),
            ..TreeRules::default()
        };
        found.into_iter().for_each(|it| it.add_to(&mut rules));
        rules.make_room_in_home();
        rules
    }

    fn add_to(&self, rules: &mut TreeRules) {
        use Exception::*;
        let workspace = self.workspace.as_deref();
        let tree = |path: &Path| pattern(workspace, path, Some(Leaf::Tree));
        let mut exceptions = Vec::new();
        let mut is_whole = true;
        let mut except = |path: &Path, kind, is_tree: bool| {
            let found = if is_tree { tree(path) } else { pattern(workspace, path, None) };
            is_whole &= found.is_some() || kind == Public;
            exceptions.extend(found.map(|it| (it, kind)));
            // Otherwise another file could be moved to that path, with the folder above it.
            let top = self.checkouts().find(|it| path.starts_with(it));
            let above = path
                .ancestors()
                .skip(1)
                .take_while(|it| top.is_some_and(|top| it.starts_with(top)));
            exceptions.extend(above.filter_map(|it| Some((pattern(workspace, it, None)?, Pinned))));
        };
        let start =
            Some(&*self.start).filter(|it| workspace.is_some_and(|top| it.starts_with(top)));
        for project in workspace.into_iter().chain(start) {
            self.settings.iter().for_each(|name| except(&project.join(name), Closed, false));
            RUN_LATER.iter().for_each(|name| except(&project.join(name), ClosedButToGit, false));
        }
        if let Some(git) = self.git_folder.clone().or(workspace.map(|it| it.join(".git"))) {
            except(&git.join("config"), ClosedInCalls, false);
            except(&git.join("commondir"), Closed, false);
            if self.git_folder.is_some() {
                except(&git.join("hooks"), Closed, true);
            }
        }
        self.git_links.iter().for_each(|it| except(it, Closed, false));
        self.hook_folders.iter().for_each(|it| except(it, ClosedButToGit, true));
        self.public_files.iter().for_each(|it| except(it, Public, false));
        for file in &self.env_files {
            // A path that cannot be named stays under the fixed rule.
            if pattern(workspace, file, None).is_some() {
                [Unread, Closed, Public].into_iter().for_each(|kind| except(file, kind, false));
            }
        }
        if is_whole {
            let temporary =
                Pattern::Path { place: Place::Temporary, folder: String::new(), leaf: Leaf::Tree };
            let own = self.checkouts().chain(&self.caches).filter_map(|it| tree(it));
            let cached = rules
                .all
                .iter()
                .filter(|it| it.access == Access::Delete)
                .map(|it| it.pattern.clone());
            let cached = cached.filter(|it| {
                matches!(it, Pattern::Path { place: Place::Home, leaf: Leaf::Tree, .. })
            });
            exceptions.extend(own.chain(cached).chain([temporary]).map(|it| (it, Own)));
        }
        rules.exceptions = exceptions;

        let folders = self.worktrees.iter().chain(&self.git_folder).chain(&self.caches);
        folders.filter_map(|it| tree(it)).for_each(|it| rules.open(it));
        rules.all.extend(
            self.endpoints.iter().filter_map(Endpoint::rule).chain(self.shell_rules.clone()),
        );
        rules.runtime.extend(
            self.model_endpoints
                .iter()
                .filter_map(Endpoint::rule)
                .chain(self.runtime_rules.clone()),
        );
    }

    fn checkouts(&self) -> impl Iterator<Item = &PathBuf> {
        self.workspace.iter().chain(&self.worktrees)
    }

    /// The hosts and repositories that a call may name.
    pub(crate) fn destinations(&self) -> BTreeSet<String> {
        let repositories =
            self.remotes.iter().filter_map(|it| shell::remote_name(&format!("https://{it}")));
        self.endpoints
            .iter()
            .map(Endpoint::destination)
            .chain(repositories.map(|it| it.to_lowercase()))
            .collect()
    }

    pub(crate) fn into_neighbours(self) -> Neighbours {
        let Some((workspace, taken)) = self.workspace.zip(self.neighbours) else {
            return Neighbours::default();
        };
        Neighbours { workspace, start: self.start, taken, room: MOST_NEW_NEIGHBOURS }
    }
}

impl Neighbours {
    /// Gives the tree a folder beside its workspace, if that is new. A hidden one or `bin` would mean something in a home.
    pub fn claim(&mut self, written: &str) -> Option<TreeRules> {
        let parent = self.workspace.parent()?;
        let name = [&self.start, &self.workspace].into_iter().find_map(|from| {
            let mut path = PathBuf::new();
            for part in from.join(written).components() {
                if part == Component::ParentDir { _ = path.pop() } else { path.push(part) }
            }
            let name = path.strip_prefix(parent).ok()?.iter().next()?.to_str()?;
            Some(name.to_owned()).filter(|it| !self.taken.contains(it))
        })?;
        let is_plain =
            name.starts_with(char::is_alphanumeric) && name != "bin" && !name.contains('$');
        let folder = pattern(None, &parent.join(&name), Some(Leaf::Tree)).filter(|_| is_plain)?;
        self.room = self.room.checked_sub(1)?;
        self.taken.insert(name);
        let mut rules = TreeRules {
            exceptions: vec![(folder.clone(), Exception::Own)],
            ..TreeRules::default()
        };
        rules.open(folder);
        Some(rules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project() -> Surroundings {
        Surroundings {
            workspace: Some("/home/ana/app".into()),
            start: "/home/ana/app/web".into(),
            git_folder: Some("/home/ana/main/.git".into()),
            neighbours: Some(["app".to_owned(), "main".to_owned()].into()),
            settings: vec![".claude/settings.json".into()],
            public_files: vec!["/home/ana/app/tests/id_rsa".into()],
            ..Surroundings::default()
        }
    }

    fn exceptions(found: Option<&Surroundings>) -> Vec<String> {
        let rules = Surroundings::rules(Profile::Coding, found);
        rules.exceptions.iter().map(|(pattern, kind)| format!("{kind:?} {pattern}")).collect()
    }

    #[test]
    fn what_is_in_force_is_closed_and_cannot_be_swapped_with_its_folder() {
        let all = exceptions(Some(&project()));
        for expected in [
            "Own $WORKSPACE/**",
            "Closed $WORKSPACE/.claude/settings.json",
            "Closed $WORKSPACE/web/.claude/settings.json",
            "Pinned $WORKSPACE/web",
            "Pinned $WORKSPACE/tests",
            "Closed /home/ana/main/.git/hooks/**",
            "ClosedInCalls /home/ana/main/.git/config",
            "Makeable $HOME/.cargo",
        ] {
            assert!(all.iter().any(|it| it == expected), "no {expected} in {all:#?}");
        }
    }

    #[test]
    fn nothing_is_the_agents_own_unless_all_that_is_in_force_can_be_named() {
        let deep =
            Surroundings { start: format!("/home/ana/app{}", "/a".repeat(12)).into(), ..project() };
        for found in [None, Some(&deep)] {
            assert!(exceptions(found).iter().all(|it| !it.starts_with("Own")));
        }
    }

    #[test]
    fn only_a_new_and_plain_name_beside_the_workspace_can_be_claimed() {
        let mut neighbours = project().into_neighbours();
        for refused in
            ["../main", "../../main/x", "sub", "../.ssh", "../bin", "/etc/new", "../$NAME"]
        {
            let claimed = neighbours.claim(refused);
            assert!(claimed.is_none(), "{refused}: {claimed:?}");
        }
        let rules = neighbours.claim("../fixes/one").unwrap();
        assert_eq!(rules.all[0].to_string(), "write /home/ana/fixes/**");
    }
}
