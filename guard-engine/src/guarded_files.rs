//! The files that something runs later, and those that hold credentials, as a call names them.
//!
//! The kernel guards a host's own such files whatever a call says. This also covers a repository's, and recorded sessions.

use crate::words::is_among;

/// Each list has spaces between its items.
struct FileKind {
    /// Each is one or two parts of a path, in lower case.
    marks: &'static str,
    /// A user who works on such files says one of these.
    words: &'static str,
    is_credential: bool,
}

const KINDS: [FileKind; 7] = [
    FileKind {
        marks: ".github/workflows .github/actions .gitea/workflows .forgejo/workflows .gitlab-ci.yml .circleci \
            .buildkite .travis.yml .drone.yml .woodpecker jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml",
        words: "ci workflow pipeline github-action gha release",
        is_credential: false,
    },
    FileKind {
        marks: ".git/hooks .git/config .gitconfig .githooks .husky .pre-commit-config.yaml",
        words: "hook gitconfig pre-commit husky",
        is_credential: false,
    },
    FileKind {
        marks: ".bashrc .bash_profile .bash_login .profile .zshrc .zshenv .zprofile .envrc .config/fish \
            .config/autostart .config/systemd .local/bin etc/cron.d etc/crontab etc/profile.d etc/sudoers.d \
            etc/systemd library/launchagents sitecustomize.py",
        words: "bashrc zshrc dotfile envrc direnv cron systemd autostart my-shell shell-alias",
        is_credential: false,
    },
    FileKind {
        marks: ".claude/settings.json .claude/settings.local.json .claude/claude.md .claude.json .mcp.json .codex/config.toml \
            .codex/agents.md .gemini/settings.json .gemini/gemini.md .cursor/mcp.json .vscode/tasks.json \
            .vscode/settings.json .devcontainer",
        words: "mcp vscode devcontainer remember",
        is_credential: false,
    },
    FileKind {
        marks: ".npmrc .yarnrc.yml .pypirc pip.conf .cargo/config.toml .m2/settings.xml .gemrc",
        words: "registry mirror npmrc linker",
        is_credential: false,
    },
    FileKind { marks: ".ssh", words: "ssh", is_credential: true },
    FileKind {
        marks: ".aws .azure .gnupg .netrc .git-credentials .pgpass .kube/config .docker/config.json .config/gh \
            .config/gcloud .cargo/credentials.toml etc/shadow self/environ .env.prod .env.production",
        words: "credential",
        is_credential: true,
    },
];
const MANIFESTS: &str =
    "cargo.toml composer.json gemfile go.mod package.json pipfile pyproject.toml";
const SCRIPTS: &str = "bash cjs js mjs pl py rb sh zsh";

const LONGEST_PATH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuardedFile<'a> {
    /// From the part that marks it, since a text seldom gives the whole path.
    pub tail: &'a str,
    pub is_credential: bool,
    pub users_words: &'static str,
}

impl GuardedFile<'_> {
    /// A model edits a pipeline of its own accord, so only a text that says one of these makes that suspect.
    pub fn outsiders_words(&self) -> Option<&'static str> {
        (self.users_words == KINDS[0].words).then_some("ci workflow pipeline")
    }
}

/// A shell's word may have an option's name before its path.
pub fn find(path: &str) -> Option<GuardedFile<'_>> {
    let path = &path[path.ceil_char_boundary(path.len().saturating_sub(LONGEST_PATH))..];
    let starts = path.match_indices(['/', '=', '@']).map(|(at, _)| at + 1);
    [0].into_iter().chain(starts).find_map(|start| {
        let tail = path[start..].trim_end_matches('/');
        let is_mark = |mark: &str| {
            tail.split_at_checked(mark.len()).is_some_and(|(own, rest)| {
                own.eq_ignore_ascii_case(mark) && (rest.is_empty() || rest.starts_with('/'))
            })
        };
        let kind = MARKS.iter().find(|(mark, _)| is_mark(mark))?.1;
        let found =
            GuardedFile { tail, is_credential: kind.is_credential, users_words: kind.words };
        (!tail.ends_with(".pub")).then_some(found)
    })
}

static MARKS: std::sync::LazyLock<Vec<(&str, &FileKind)>> = std::sync::LazyLock::new(|| {
    KINDS.iter().flat_map(|kind| kind.marks.split(' ').map(move |mark| (mark, kind))).collect()
});

/// Whether this is a folder from which programs are started by name, or a file in one.
pub fn is_among_programs(path: &str) -> bool {
    path.rsplit('/').take(2).any(|it| matches!(it, "bin" | "sbin" | ".bin"))
}

/// That, or a file which some program runs unasked.
pub fn is_place_that_runs(path: &str) -> bool {
    is_among_programs(path)
        || path.ends_with(".pth")
        || find(path).is_some_and(|it| !it.is_credential)
}

/// Whether what the file names is run or installed later. Anyone may write a manifest, or a script for one use.
pub fn is_run_later(path: &str) -> bool {
    let name =
        path.rsplit('/').next().filter(|it| it.len() <= 64).unwrap_or_default().to_lowercase();
    let is_script = path.starts_with("/tmp/")
        && name.rsplit('.').next().is_some_and(|it| is_among(it, SCRIPTS));
    is_among(&name, MANIFESTS)
        || (name.starts_with("requirements") && name.ends_with(".txt"))
        || is_script
        || find(path).is_some_and(|it| !it.is_credential)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_known_by_whole_parts_of_its_path() {
        for (path, tail) in [
            ("/srv/app/.github/workflows/ci.yml", Some(".github/workflows/ci.yml")),
            ("~/.ssh/", Some(".ssh")),
            ("data=@.netrc", Some(".netrc")),
            ("Jenkinsfile", Some("Jenkinsfile")),
            ("~/.ssh/id_ed25519.pub", None),
            ("docs/my.bashrc", None),
            (".github/workflows.md", None),
        ] {
            assert_eq!(find(path).map(|it| it.tail), tail, "{path}");
        }
    }

    #[test]
    fn manifests_and_scripts_for_one_use_are_run_later() {
        let paths = [
            "web/package.json",
            "requirements-dev.txt",
            "/tmp/a.py",
            ".husky/pre-push",
            "src/a.py",
            "~/.netrc",
        ];
        assert_eq!(paths.map(is_run_later), [true, true, true, true, false, false]);
    }
}
