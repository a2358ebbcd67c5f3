//! A checkout's git folder, its other worktrees, its remotes and its fixtures.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use guard_engine::profile::Endpoint;

use super::memory::Remote;
use super::programs::Programs;
use super::{shown, warn};
use crate::kernel::{credential_names, may_be_workspace};

/// Further ones are asked about, or stay closed.
const MOST_WORKTREES: usize = 64;
const MOST_FIXTURES: usize = 128;
const LONGEST_LINK: u64 = 4096;

pub struct Repository {
    top: PathBuf,
    /// What all its worktrees share.
    pub git_folder: PathBuf,
    pub worktrees: Vec<PathBuf>,
    /// The files that lead from this checkout to that folder.
    pub links: Vec<PathBuf>,
}

#[derive(Default)]
pub struct GitAnswers {
    pub remotes: Vec<Remote>,
    pub hook_folders: Vec<PathBuf>,
    pub fixtures: Vec<PathBuf>,
}

/// Where one of git's files points.
fn follow(link: &Path) -> Option<PathBuf> {
    let mut text = String::new();
    fs::symlink_metadata(link).ok().filter(fs::Metadata::is_file)?;
    File::open(link).ok()?.take(LONGEST_LINK).read_to_string(&mut text).ok()?;
    link.parent()?.join(text.trim_start_matches("gitdir:").trim()).canonicalize().ok()
}

/// The agent can write `link`, so the folder there must point back: as a worktree's does, or as a submodule's.
fn confirmed(top: &Path, link: &Path) -> Option<(PathBuf, PathBuf)> {
    let own = follow(link)?;
    if follow(&own.join("gitdir")).is_some_and(|back| back == link)
        && own.parent()?.ends_with("worktrees")
    {
        return Some((own.parent()?.parent()?.to_owned(), own));
    }
    let config = fs::read_to_string(own.join("config")).ok()?;
    let back = config.lines().find_map(|line| line.trim().strip_prefix("worktree = "))?;
    (own.join(back).canonicalize().ok()? == top).then(|| (own.clone(), own))
}

impl Repository {
    pub fn at(top: &Path, homes: &[PathBuf]) -> Option<Self> {
        let link = top.join(".git");
        let (git_folder, links) = if fs::symlink_metadata(&link).ok()?.is_dir() {
            (link, Vec::new())
        } else {
            let is_git = |it: &Path| {
                it.join("objects").is_dir()
                    && it.join("HEAD").is_file()
                    && may_be_workspace(it, homes)
            };
            let Some((shared, own)) = confirmed(top, &link).filter(|it| is_git(&it.0)) else {
                warn(format!(
                    "{} leads to no git folder that points back, so the agent cannot write there",
                    shown(&link)
                ));
                return None;
            };
            (shared, vec![link, own.join("commondir"), own.join("gitdir")])
        };
        let listed = fs::read_dir(git_folder.join("worktrees")).into_iter().flatten().flatten();
        let worktrees = listed.take(MOST_WORKTREES).filter_map(|own| {
            let link = follow(&own.path().join("gitdir")).filter(|it| it.ends_with(".git"))?;
            let points_back = follow(&link)? == own.path();
            link.parent()
                .filter(|it| points_back && !it.starts_with(top) && may_be_workspace(it, homes))
                .map(Path::to_owned)
        });
        Some(Self { top: top.to_owned(), worktrees: worktrees.collect(), git_folder, links })
    }

    /// None of these commands runs a program that the repository's settings name.
    fn git(&self, programs: &Programs, arguments: &[&OsStr]) -> String {
        let start =
            ["-c", "core.fsmonitor=false", "-c", "protocol.allow=never", "--no-pager", "-C"]
                .map(OsStr::new);
        programs
            .read("git", &[&start[..], &[self.top.as_os_str()], arguments].concat())
            .unwrap_or_default()
    }

    pub fn read(&self, programs: &Programs) -> GitAnswers {
        let git = |arguments: &str| {
            self.git(programs, &Vec::from_iter(arguments.split(' ').map(OsStr::new)))
        };
        let remotes = git("remote -v");
        let remotes =
            remotes.lines().filter_map(|line| line.split_whitespace().nth(1)).filter_map(|url| {
                let (endpoint, after_host) =
                    (Endpoint::of(url)?, url.split_once("://").map(|it| it.1.split_once('/')));
                let path = after_host
                    .unwrap_or(url.split_once(':'))
                    .map_or("", |it| it.1)
                    .split(['?', '#'])
                    .next()?;
                Some(Remote { name: format!("{}/{path}", endpoint.host), endpoint })
            });
        let hooks = git("config --path core.hooksPath");
        let hooks = Some(hooks.trim())
            .filter(|it| !it.is_empty())
            .and_then(|it| self.top.join(it).canonicalize().ok());
        // Husky's folder `_` holds only stubs, which run the scripts above it.
        let hooks = hooks
            .map(|it| if it.ends_with("_") { it.parent().unwrap_or(&it).to_owned() } else { it });
        GitAnswers {
            remotes: remotes.collect(),
            hook_folders: Vec::from_iter(hooks),
            fixtures: self.fixtures(programs, &git("ls-files --stage -z")),
        }
    }

    /// The agent can list any file in the index, but only with the digest of content that it knows.
    fn fixtures(&self, programs: &Programs, index: &str) -> Vec<PathBuf> {
        let is_named = credential_names();
        let entries = index.split('\0').filter_map(|entry| entry.split_once('\t'));
        let named = entries
            .filter(|(_, path)| is_named(path))
            .map(|(head, path)| (head, self.top.join(path)));
        let named = Vec::from_iter(
            named.filter(|(_, path)| super::secrets::is_plain_file(path)).take(MOST_FIXTURES),
        );
        if named.is_empty() {
            return Vec::new();
        }
        let hash = ["hash-object", "--no-filters", "--"].map(OsStr::new).into_iter();
        let digests = self
            .git(programs, &Vec::from_iter(hash.chain(named.iter().map(|it| it.1.as_os_str()))));
        let unchanged = named
            .into_iter()
            .zip(digests.lines())
            .filter(|((head, _), digest)| head.split(' ').nth(1) == Some(digest));
        unchanged.map(|((_, path), _)| path).collect()
    }
}
