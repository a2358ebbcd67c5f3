//! Finds what a profile needs to know of the user's surroundings. It runs as that user, before the agent starts.
//!
//! An earlier run of the agent may have written anything in the workspace, the caches and the temporary folders. So no
//! program from there is run, and what is read there counts only if something outside confirms it.

#![forbid(unsafe_code)]

mod memory;
mod programs;
mod registries;
mod repository;
mod secrets;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use anyhow::{Context, Result};
use guard_engine::effects::EffectRule;
use guard_engine::profile::{Endpoint, Surroundings};

use self::memory::SurveyMemory;
use self::programs::Programs;
use self::repository::Repository;
use crate::clients::{self, CodingClient};
use crate::kernel::may_be_workspace;
use crate::{report, users};

/// With more names beside the workspace, a new checkout there is asked about.
const MOST_NEIGHBOURS: usize = 512;
/// Variables that move a build tool's cache, each with the part below it that is one.
const CACHE_VARIABLES: [(&str, &str); 14] = [
    ("CARGO_HOME", ".global-cache"),
    ("CARGO_HOME", ".global-cache-journal"),
    ("CARGO_HOME", ".package-cache"),
    ("CARGO_HOME", ".package-cache-mutate"),
    ("CARGO_HOME", "git"),
    ("CARGO_HOME", "registry"),
    ("CARGO_TARGET_DIR", ""),
    ("GOCACHE", ""),
    ("GOMODCACHE", ""),
    ("PIP_CACHE_DIR", ""),
    ("TMPDIR", ""),
    ("UV_CACHE_DIR", ""),
    ("XDG_CACHE_HOME", ""),
    ("npm_config_cache", ""),
];

pub fn warn(text: impl AsRef<str>) {
    eprintln!("warning: {}", text.as_ref());
}

fn shown(path: &Path) -> String {
    report::inert::line(&path.to_string_lossy()).into_owned()
}

/// `configured` is the workspace that the configuration gives the agent.
pub fn survey(configured: Option<PathBuf>) -> Result<Surroundings> {
    let start = env::current_dir().context("cannot tell the current folder")?;
    let home = env::home_dir().and_then(|it| it.canonicalize().ok());
    let home = home.context("there is no home folder\n  fix: set HOME to one that exists")?;
    let uid = rustix::process::getuid().as_raw();
    let homes = Vec::from_iter([home.clone()].into_iter().chain(users::home(uid)));
    let mut memory = SurveyMemory::open(&home);
    let may_be = |folder: &&Path| may_be_workspace(folder, &homes);
    let workspace = configured.or_else(|| {
        // One that was used before stays the top, even if the agent has removed its `.git`.
        let is_top = |it: &&Path| it.join(".git").exists() || memory.remotes.contains_key(*it);
        let top = start.ancestors().take_while(may_be).find(is_top);
        top.or(Some(&*start).filter(may_be)).map(Path::to_owned)
    });
    if workspace.is_none() {
        warn(format!(
            "{} is a home or a system folder, so the agent has no workspace and cannot write here\n  fix: start it in a project's folder",
            shown(&start)
        ));
    }

    let caches = caches(&home, &homes, uid);
    let repository = workspace.as_deref().and_then(|it| Repository::at(it, &homes));
    let checkouts = workspace.iter().chain(repository.iter().flat_map(|it| &it.worktrees));
    let writable = checkouts.chain(memory.remotes.keys()).chain(&caches).cloned().collect();
    let programs = Programs::outside(&home, writable);
    let mut found = Surroundings { workspace, start, caches, ..Surroundings::default() };
    let (registries, git) = thread::scope(|scope| {
        let registries =
            scope.spawn(|| registries::find(&programs, &home, memory.registries.as_ref()));
        let git = repository.map(|it| (it.read(&programs), it));
        (registries.join().unwrap_or_default(), git)
    });
    found
        .endpoints
        .extend(registries.endpoints.iter().cloned().chain(registries::of_environment()));
    memory.registries = Some(registries);
    found.public_files = secrets::public_settings(&home);

    if let Some(workspace) = found.workspace.clone() {
        let remotes = git.iter().flat_map(|(read, _)| &read.remotes);
        for remote in
            memory.trusted_remotes(&workspace, git.as_ref().map(|it| &*it.1.git_folder), remotes)
        {
            found.endpoints.extend(registries::with_companions(remote.endpoint));
            found.remotes.insert(remote.name);
        }
        if let Some((read, repository)) = git {
            found.public_files.extend(read.fixtures);
            (found.hook_folders, found.git_links) = (read.hook_folders, repository.links);
            (found.git_folder, found.worktrees) =
                (Some(repository.git_folder), repository.worktrees);
        }
        secrets::add_env_files(&workspace, &mut found);
        found.neighbours = neighbours(&workspace);
    }
    clients::ALL.iter().for_each(|client| add_client(client, (&home, uid), &mut found));
    memory.save();
    Ok(found)
}

fn neighbours(workspace: &Path) -> Option<BTreeSet<String>> {
    let entries = fs::read_dir(workspace.parent()?).ok()?.take(MOST_NEIGHBOURS + 1);
    let names: BTreeSet<_> = entries
        .map(|it| Some(it.ok()?.file_name().to_string_lossy().into_owned()))
        .collect::<Option<_>>()?;
    (names.len() <= MOST_NEIGHBOURS).then_some(names)
}

/// Those that the profile's own rules do not name.
fn caches(home: &Path, homes: &[PathBuf], uid: u32) -> Vec<PathBuf> {
    let folder = |name: &str| {
        Path::new(&env::var_os(name)?).canonicalize().ok().filter(|it| may_be_workspace(it, homes))
    };
    let moved = CACHE_VARIABLES.iter().filter_map(|(name, below)| Some(folder(name)?.join(below)));
    // Cargo makes these under a random name beside its own programs, where the agent may not write.
    let cargo = folder("CARGO_HOME").unwrap_or(home.join(".cargo"));
    let has_cargo = cargo.exists()
        || env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|it| it.join("cargo").exists());
    for name in ["git", "registry"].into_iter().filter(|_| has_cargo) {
        _ = fs::create_dir_all(cargo.join(name));
    }
    let user = users::name(uid);
    // Tools keep these from one run to the next, so the agent may not be the one that made them.
    let kept = [
        format!("pytest-of-{user}"),
        format!("hsperfdata_{user}"),
        format!("v8-compile-cache-{uid}"),
        "node-compile-cache".into(),
    ];
    let of_clients = clients::ALL
        .iter()
        .flat_map(|it| it.temporary.split_whitespace())
        .map(|it| it.replace("UID", &uid.to_string()));
    moved
        .chain(kept.into_iter().chain(of_clients).map(|name| Path::new("/tmp").join(name)))
        .collect()
}

fn add_client(client: &CodingClient, (home, uid): (&Path, u32), found: &mut Surroundings) {
    let settings = client.protected.split_whitespace().filter_map(|it| it.strip_prefix("**/"));
    found.settings.extend(settings.map(str::to_owned));
    let (variable, usual) = client.settings_folder;
    let moved = env::var_os(variable).and_then(|it| Path::new(&it).canonicalize().ok());
    let folder = moved.clone().unwrap_or(home.join(usual));
    let named = guard_engine::effects::escape(folder.as_os_str().as_encoded_bytes());
    let named = if moved.is_some() { named } else { format!("$HOME/{usual}") };
    let rules = |paths: &str| {
        let paths = Vec::from_iter(paths.split_whitespace().map(|it| {
            it.replace("UID", &uid.to_string()).replace("$FOLDER", named.trim_end_matches('/'))
        }));
        let texts = paths
            .iter()
            .flat_map(|path| ["write", "delete"].map(|access| format!("{access} {path}")));
        Vec::from_iter(texts.filter_map(|it| it.parse::<EffectRule>().ok()))
    };
    found.runtime_rules.extend(rules(client.state));
    found.shell_rules.extend(rules(client.shell_state));

    let mut urls =
        Vec::from_iter(client.model_hosts.split_whitespace().map(|host| format!("https://{host}")));
    urls.extend(client.model_variables.split_whitespace().filter_map(|name| env::var(name).ok()));
    let text = fs::read_to_string(folder.join(client.model_settings)).unwrap_or_default();
    let lines = text.lines().filter(|line| line.to_ascii_lowercase().contains("base_url"));
    found.model_endpoints.extend(
        urls.iter().filter_map(|it| Endpoint::of(it)).chain(lines.flat_map(registries::in_text)),
    );
}
