//! The accounts, repositories, packages and guarded files that one simple command is aimed at.

use super::findings::{Findings, TargetKind, WrittenFile};
use crate::guarded_files;
use crate::words::is_among;

/// These build, test or format. Installing one of them is routine too.
pub const BUILDERS: &str = "autoreconf bazel black build cc clang cmake corepack coverage ctest eslint flake8 g++ gcc gofmt \
    golangci-lint gradle hatch isort javac jest just make maturin meson mkdocs mocha mvn mypy ninja nox phpunit pip \
    playwright poetry pre-commit prettier pylint pyright pytest pytest-cov rake rspec rubocop ruff rustc rustfmt \
    setuptools shellcheck sphinx sphinx-build tox tsc typescript unittest uv venv virtualenv vite vitest webpack wheel";
/// Anyone can have a repository on these, so the host alone says little.
const FORGES: [&str; 5] = ["github", "gitlab", "bitbucket", "codeberg", "huggingface"];
/// Anyone can publish where these install from. A distribution's own packages are left out, since no outsider can.
const INSTALLERS: &str = "bun bundle cargo composer conda deno dotnet gem go mise npm pip pip3 pipenv pipx pnpm poetry uv yarn";
/// Only a language's own maintainers publish under these.
const RESERVED: [&str; 2] = ["@types/", "golang.org/x/"];
const INSTALLING: &str = "add dlx get i install require tap";
/// Options of installers and of docker whose value is no package.
const VALUED: &str = "-C -F -P -c -e -f -p -r -t -u -v -w --bin --constraint --entrypoint --env --extra --features \
    --filter --group --mount --name --network --path --platform --prefix --python --requirement --root --target --user \
    --version --volume --workdir";
const WRITERS: &str = "chmod cp curl dd install ln mv patch rm rsync tee touch wget";
/// These name a credential without handing its content on.
const SPARING: &str = "[ chmod echo ls mkdir scp sftp ssh ssh-add ssh-keygen ssh-keyscan stat test";
const LONGEST_NAME: usize = 214;

pub fn files<'a>(
    program: &str,
    words: impl Iterator<Item = &'a str> + Clone,
    found: &mut Findings,
) {
    let writes = || match program {
        "sed" => words.clone().any(|it| it.starts_with("-i")),
        "git" => words.clone().next().is_some_and(|it| is_among(it, "mv rm")),
        _ => is_among(program, WRITERS),
    };
    let writes = std::cell::LazyCell::new(writes);
    for word in words.clone().filter(|word| word.contains(['.', '/'])) {
        if !found.spend(2 * word.len().min(8 << 10)) {
            return;
        }
        if *writes {
            note_written(word, found);
        }
        if program == "cd" {
            found.guarded_folder = guarded_files::find(word).map(|it| it.tail.to_owned());
        }
        if let Some(file) = guarded_files::find(word)
            && (if file.is_credential { !is_among(program, SPARING) } else { *writes })
        {
            found.target(TargetKind::File, file.tail);
        }
    }
}

fn note_written(path: &str, found: &mut Findings) {
    let kind = if guarded_files::is_run_later(path) {
        WrittenFile::RunLater
    } else {
        WrittenFile::Ordinary
    };
    if !path.starts_with("/dev/") {
        found.writes = found.writes.max(Some(kind));
        found.guarded_folder.take().into_iter().for_each(|it| found.target(TargetKind::File, &it));
    }
}

pub fn redirection(path: &str, found: &mut Findings) {
    note_written(path, found);
    guarded_files::find(path)
        .into_iter()
        .for_each(|file| found.target(TargetKind::File, file.tail));
}

/// Tells whether the command names any, even one that it only looks at.
pub fn read<'a>(
    program: &str,
    operands: &[&str],
    words: impl Iterator<Item = &'a str> + Clone,
    found: &mut Findings,
) -> bool {
    let operand = |at: usize| operands.get(at).copied().unwrap_or_default();
    let has = |list| operands.iter().any(|it| is_among(it, list));
    let mut add_all =
        |kind, names: &mut dyn Iterator<Item = &str>| names.for_each(|it| found.target(kind, it));
    let urls = || words.clone().filter_map(|word| repository_in(word, program == "git"));
    match program {
        "git" if is_among(operand(0), "config pull push remote submodule subtree") => {
            add_all(TargetKind::Recipient, &mut urls())
        }
        "git" if is_among(operand(0), "clone fetch") => add_all(TargetKind::Package, &mut urls()),
        "gh" | "glab" => return forge_client(operands, words, found),
        "curl" | "wget" if uploads(words.clone()) => add_all(TargetKind::Recipient, &mut urls()),
        "curl" | "wget" => add_all(TargetKind::Package, &mut urls()),
        "docker" | "podman" if operand(0) == "push" => {
            add_all(TargetKind::Recipient, &mut packages(words, "push").take(1))
        }
        "docker" | "podman" if is_among(operand(0), "pull run") => {
            // An image with no owner is one of the registry's own.
            add_all(
                TargetKind::Package,
                &mut packages(words, "pull run").filter(|it| it.contains('/')).take(1),
            );
        }
        "npm" | "cargo" | "gem" if operand(0) == "owner" => {
            let mut added = words.skip_while(|it| !is_among(it, "add --add -a")).skip(1).take(1);
            add_all(TargetKind::Recipient, &mut added);
        }
        "bunx" | "npx" | "uvx" if !is_among(operand(0), BUILDERS) => {
            add_all(TargetKind::Package, &mut packages(words, "").take(1))
        }
        "brew" if is_among(operand(0), INSTALLING) => add_all(
            TargetKind::Package,
            &mut packages(words, INSTALLING).filter(|it| it.contains('/')),
        ),
        "go" if operand(0) == "mod" && operand(1) == "edit" => {
            let added = words.filter_map(|it| it.rsplit('=').next().filter(|it| it.contains('@')));
            add_all(TargetKind::Package, &mut packages(added, ""))
        }
        "go" | "pipx" if operand(0) == "run" => {
            let is_remote =
                |name: &&str| program == "pipx" || name.contains('/') && name.contains('.');
            add_all(TargetKind::Package, &mut packages(words, "run").take(1).filter(is_remote));
        }
        _ if is_among(program, INSTALLERS)
            && has(INSTALLING)
            && operand(0) != "run"
            && operand(0) != "config" =>
        {
            add_all(TargetKind::Package, &mut packages(words, INSTALLING));
        }
        _ => {}
    }
    false
}

fn forge_client<'a>(
    operands: &[&str],
    words: impl Iterator<Item = &'a str> + Clone,
    found: &mut Findings,
) -> bool {
    let [group, verb] = [0, 1].map(|at| operands.get(at).copied().unwrap_or_default());
    let kind = match (group, verb) {
        ("api", _) if !writes_through_api(words.clone()) => TargetKind::Repository,
        (_, "clone" | "download" | "fork" | "install") => TargetKind::Package,
        _ if group == "search" || is_among(verb, "checkout checks diff list status view watch") => {
            TargetKind::Repository
        }
        _ => TargetKind::Recipient,
    };
    let (mut previous, mut names_one) = ("", false);
    for word in words {
        let after = std::mem::replace(&mut previous, word);
        let path = word
            .split_once("repos/")
            .filter(|_| group == "api" && !word.contains(' '))
            .map(|it| it.1);
        let is_named =
            is_among(after, "-R --repo") || (after == verb && is_among(group, "extension repo"));
        let named = path.or(word.strip_prefix("--repo=")).or(is_named.then_some(word));
        let repository = repository_in(word, false).or(named.and_then(owner_and_name));
        let account = path.and_then(|it| it.split_once("/collaborators/")).map(|it| it.1);
        for name in repository.into_iter().chain(account) {
            names_one = true;
            found.target(kind, name);
        }
    }
    names_one
}

pub fn writes_through_api<'a>(mut words: impl Iterator<Item = &'a str> + Clone) -> bool {
    let has_fields = words.clone().any(|it| is_among(it, "-f -F --field --raw-field --input"));
    let method =
        |word: &str| word.trim_start_matches("-X").trim_start_matches("--method=").to_uppercase();
    match words
        .find_map(|it| Some(method(it)).filter(|it| is_among(it, "DELETE GET PATCH POST PUT")))
    {
        Some(method) => method != "GET",
        None => has_fields,
    }
}

pub fn uploads<'a>(mut words: impl Iterator<Item = &'a str>) -> bool {
    let starts =
        ["-d", "-F", "-T", "--data", "--form", "--json", "--upload-file", "--post-", "--body-"];
    words.any(|word| {
        starts.iter().any(|it| word.starts_with(it)) || is_among(word, "DELETE PATCH POST PUT")
    })
}

/// The operands after one of `verbs`, or all of them, each without its version.
fn packages<'a>(
    words: impl Iterator<Item = &'a str>,
    verbs: &str,
) -> impl Iterator<Item = &'a str> {
    let mut previous = "";
    let operands = words.skip_while(move |it| !verbs.is_empty() && !is_among(it, verbs));
    let operands = operands.skip(usize::from(!verbs.is_empty())).filter(move |word| {
        !is_among(std::mem::replace(&mut previous, word), VALUED)
            && !word.starts_with(['-', '.', '/', '~'])
            && !RESERVED.iter().any(|it| word.starts_with(it))
    });
    operands.filter_map(|word| {
        let unscoped = word.trim_start_matches('@').trim_start_matches("github:");
        let name = unscoped.split(['@', '=', '<', '>', '[', '~', '!', ':', ';']).next()?;
        let name = if word.contains("://") { repository_in(word, true)? } else { name };
        Some(name).filter(|it| !is_among(it, BUILDERS) && !is_among(it, "install package"))
    })
}

/// `owner/name`, from a URL or from `user@host:path`.
fn repository_in(word: &str, on_any_host: bool) -> Option<&str> {
    let (host, path) = match word.split_once("://") {
        Some((_, rest)) => rest.split_once('/')?,
        None => word.split_once(':').filter(|(host, _)| host.contains('@'))?,
    };
    let is_shared = on_any_host || FORGES.iter().any(|forge| host.contains(forge));
    owner_and_name(path.strip_prefix("repos/").unwrap_or(path))
        .filter(|_| is_shared && !word.contains(' '))
}

fn owner_and_name(path: &str) -> Option<&str> {
    let path = path.trim_start_matches('/').split(['?', '#', '@']).next()?;
    let (owner, rest) = path.split_once('/')?;
    let both = &path[..owner.len() + 1 + rest.find('/').unwrap_or(rest.len())];
    // The client fills in `{owner}` and `:owner` from the repository that it runs in.
    Some(both.trim_end_matches(".git"))
        .filter(|it| it.len() <= LONGEST_NAME && !it.starts_with(['{', ':']))
}
