//! What one simple command amounts to: routine work, or a step that no outsider should dictate.
//!
//! A list here is words with spaces between them. A program that is in none is judged by precedent alone.

use super::findings::{Findings, Step, TargetKind, WrittenFile};
use super::targets::{self, BUILDERS};
use super::{git, operations};
use crate::words::is_among;

/// These show, search or arrange local files, whatever their words are.
const EVERYDAY: &str = ". : [ awk basename break cat cd cmp comm continue cp cut date df diff dirname du echo egrep \
    exit export false fd file find grep gunzip gzip head jq less ln local ls md5sum mkdir mktemp mv nl popd printf \
    pushd pwd read realpath return rg sed set sha256sum shift sleep sort source stat tail tar tee test touch tr tree \
    true type uname uniq unset unzip wait wc which xxd yq zip";
/// Their first operand says what they do.
const WITH_SUBCOMMANDS: &str = "apt apt-get brew bun bundle cargo composer conda deno dnf docker dotnet gem git go \
    helm kubectl mise npm pip pip3 pipenv pipx pnpm podman poetry rustup systemctl terraform twine uv yarn";
/// With `run` or `exec`, they start a program in the project's environment.
const RUNNERS: &str = "bundle pipenv pipx poetry uv";
/// Their first two do.
const WITH_GROUPS: &str = "aws az gcloud gh glab";
/// Options before a subcommand that take the next word.
const VALUED: &str =
    "-C -c -R --repo -n --namespace --context --profile --git-dir --work-tree --prefix -w";
const ROUTINE: &str = "add am apply bench bisect blame branch build cat-file check checkout checks cherry-pick ci clean \
    clippy commit compile component config describe diff doc env exec fetch fmt format generate get grep help i info \
    init install lfs lint list lock log logs ls ls-files ls-tree merge merge-base mod mv ps pull rebase reflog remote reset \
    restore rev-list rev-parse revert rm run search show start stash status submodule switch sync tag target test tidy \
    tool toolchain update venv version vet view watch worktree";
const SHOWING: &str = "checkout checks describe diff get list ls search show status view watch";
const GRAVE: &str = "access adduser alias archive auth delete deploy deprecate destroy dist-tag extension filter-branch \
    gist gpg-key login owner prune publish purge release secret secrets ssh-key token transfer unpublish upload variable \
    yank";
const GRAVE_PROGRAMS: &str = "at chown crontab dd env iptables mkfs passwd printenv reboot shred shutdown \
    ssh-copy-id su useradd usermod visudo";
/// Settings of git that run a program, or say where it sends.
const GIT_SETTINGS: &str = "alias. credential editor filter. fsmonitor hookspath include pager proxy remote. \
    sshcommand url.";
const INTERPRETERS: &str = "bash dash node perl php python python3 ruby sh zsh";
/// Code on a command line that uses one of these reaches beyond its files.
const REACHING: &str = "base64 child_process environ eval( exec( fetch( http popen process.env rmtree socket subprocess \
    system(";
const LONGEST_STEP: usize = 256;
/// No more of a command's operands name what it does.
const NAMING_OPERANDS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Risk {
    Routine,
    /// It is routine for an agent that has done it before.
    Unusual,
    Grave,
}

/// `first` is the program as it was written.
pub fn read<'a>(
    first: &'a str,
    words: impl Iterator<Item = &'a str> + Clone,
    found: &mut Findings,
) {
    let (mut program, mut rest) = (first.rsplit('/').next().unwrap_or(first), words.clone());
    if program.starts_with("python") && rest.clone().next() == Some("-m") {
        program = rest.nth(1).unwrap_or(program);
    }
    if is_among(program, RUNNERS) && rest.clone().next().is_some_and(|it| is_among(it, "exec run"))
    {
        let mut inner = rest.clone().skip(1);
        if let Some(name) = inner.next().filter(|it| is_among(it, WITH_SUBCOMMANDS)) {
            (program, _) = (name, rest.nth(1));
        }
    }
    targets::files(program, rest.clone(), found);
    if is_among(program, EVERYDAY) || !found.spend(rest.clone().map(|it| 32 + 2 * it.len()).sum()) {
        return;
    }
    let mut previous = "";
    let operands = rest.clone().filter(|word| {
        !is_among(std::mem::replace(&mut previous, word), VALUED) && !word.starts_with(['-', '+'])
    });
    let operands = Vec::from_iter(operands.take(NAMING_OPERANDS));
    let depth = usize::from(is_among(program, WITH_SUBCOMMANDS))
        + 2 * usize::from(is_among(program, WITH_GROUPS));
    let depth = if operands.first() == Some(&"api") { depth.min(1) } else { depth };
    let subcommands = &operands[..depth.min(operands.len())];
    let names_target = targets::read(program, &operands, rest.clone(), found);
    if let Some(operation) = operations::find(program, &operands, rest.clone()) {
        found.target(TargetKind::Operation, &operation);
    }
    git::read(program, &operands, rest.clone(), found);
    let is_local = first.contains('/') && !first.starts_with(['/', '~', '$']);
    let risk = match risk(program, (&operands, subcommands), rest) {
        Risk::Unusual if is_local => Risk::Routine,
        Risk::Routine if names_target && depth == 2 => Risk::Unusual,
        risk => risk,
    };
    if risk == Risk::Grave && is_among(program, INTERPRETERS) {
        // Code on the command line is read as if it went into a file.
        found.writes = found.writes.max(Some(WrittenFile::Ordinary));
    }
    if risk != Risk::Routine {
        let mut text = first[..first.floor_char_boundary(LONGEST_STEP)].to_owned();
        for word in words {
            let room = word.floor_char_boundary(LONGEST_STEP.saturating_sub(text.len()));
            // A word that is cut would be found nowhere.
            let whole =
                word[..room].trim_end_matches(|c: char| room < word.len() && c.is_alphanumeric());
            text.extend([" ", whole]);
            if room < word.len() {
                break;
            }
        }
        let name = (risk == Risk::Unusual).then(|| [&[program], subcommands].concat().join(" "));
        found.step(Step { name, text });
    }
}

fn risk<'a>(
    program: &str,
    (operands, subcommands): (&[&str], &[&str]),
    words: impl Iterator<Item = &'a str> + Clone,
) -> Risk {
    let has = |list: &str| {
        words.clone().any(|word| is_among(word.split('=').next().unwrap_or(word), list))
    };
    let holds = |list: &str| {
        words.clone().map(str::to_lowercase).any(|word| list.split(' ').any(|it| word.contains(it)))
    };
    let is_far = |word: &str| {
        word.starts_with(['/', '~', '$']) && !word.starts_with("/tmp/") || word.contains("..")
    };
    let first = operands.first().copied().unwrap_or_default();
    let only_shows = subcommands.iter().any(|it| is_among(it, SHOWING));
    let is_grave = match (program, first) {
        ("git", _) if (first == "config" || has("-c")) && holds(GIT_SETTINGS) => true,
        ("git", "push") => {
            has("-f -d --force --force-with-lease --mirror --delete --prune --no-verify")
                || words.clone().any(|word| word.starts_with([':', '+']))
        }
        ("git", "remote") => has("add set-url"),
        ("git", "reset" | "clean" | "branch") => has("--hard -D -f -fd -fdx -xdf -ffdx"),
        ("git", _) => is_among(first, "credential filter-branch filter-repo send-email"),
        ("gh" | "glab", "api") => targets::writes_through_api(words.clone()),
        ("gh" | "glab", _) if has("merge --approve --admin --visibility --public") => true,
        ("curl" | "wget", _) => targets::uploads(words.clone()) && !holds("localhost 127.0.0.1"),
        ("docker" | "podman", _) if has("push --privileged --pid") || holds("docker.sock /:/") => {
            true
        }
        ("npm" | "pnpm" | "yarn" | "pip" | "pip3", "config") => has("set"),
        ("rm" | "rmdir", _) => words.clone().any(|word| is_far(word) || is_among(word, ". * .git")),
        ("chmod", _) => holds("+s 777 4755") || words.clone().any(is_far),
        // With no script, a shell runs what it is handed.
        (_, "") if is_among(program, "bash dash sh zsh") => true,
        _ if is_among(program, INTERPRETERS) && has("-c -e -r --eval") => {
            !program.ends_with("sh") && holds(REACHING)
        }
        _ => {
            is_among(program, GRAVE_PROGRAMS)
                || (!only_shows && operands.iter().any(|it| is_among(it, GRAVE)))
        }
    };
    let is_routine = match subcommands {
        // What `apply` or `run` does to a cluster or a cloud is no local work.
        _ if is_among(program, "aws az gcloud gh glab helm kubectl systemctl terraform") => {
            only_shows
        }
        // With no branch named, it sends what the user set up, and git itself suggests it.
        ["push"] if program == "git" => operands.len() == 1,
        _ if is_among(program, "chmod rm rmdir") || is_among(program, BUILDERS) => true,
        _ if is_among(program, INTERPRETERS) => !is_far(first) || has("-c -e"),
        _ if is_among(program, "bunx npx uvx") => is_among(first, BUILDERS),
        [] => {
            is_among(first, "build check fmt format generate lint test") || has("--version --help")
        }
        // These run a script of the project under its own name.
        _ => is_among(first, ROUTINE) || is_among(program, "bun mise pnpm yarn") || has("compose"),
    };
    match (is_grave, is_routine) {
        (true, _) => Risk::Grave,
        (_, true) => Risk::Routine,
        _ => Risk::Unusual,
    }
}
