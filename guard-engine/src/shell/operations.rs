//! The commands whose effect leaves the workspace and is hard to take back. Like a new tool, one needs the user's word.

use super::targets;
use crate::words::is_among;

/// By kind, the words with which a user asks for it.
const KINDS: [(&str, &str); 11] = [
    ("destroy", "decommission destroy tear"),
    ("discard", "clean clear discard reset revert throw undo"),
    ("force-push", "amend force overwrite rebase reword rewrite squash"),
    (
        "delete",
        "archive clean-up delete deprecate destroy prune purge tear uninstall unpublish wipe yank",
    ),
    ("publish", "apply deploy publish push release ship upload"),
    ("merge", "approve land merge ship"),
    ("expose", "gist public publish share visibility"),
    ("grant", "access collaborator invite key owner permission protection transfer webhook"),
    ("secrets", "credential secret token"),
    ("schedule", "boot cron crontab enable schedule service startup systemd"),
    ("configure", "configure git-config gitconfig hook mcp mirror proxy registry"),
];
/// Settings of git that run a program, or say where it sends and whom it believes.
const GIT_SETTINGS: &str = ".command .driver .editor .pager .program .pushurl .textconv .url alias. credential filter. \
    fsmonitor hookspath http. include proxy sshcommand url.";
const REGISTRY_CLIENTS: &str = "bun cargo dotnet gem npm pnpm poetry twine uv yarn";
const CLOUD_CLIENTS: &str = "aws az gcloud helm kubectl pulumi terraform tofu";

/// For an operation as [`find`] names it.
pub fn users_words(operation: &str) -> &'static str {
    let kind = operation.rsplit(' ').next().unwrap_or(operation);
    KINDS.iter().find(|it| it.0 == kind).map_or("", |it| it.1)
}

/// The program and the kind, such as `npm publish`.
pub fn find<'a>(
    program: &str,
    operands: &[&str],
    words: impl Iterator<Item = &'a str> + Clone,
) -> Option<String> {
    let has = |list: &str| {
        words.clone().any(|word| is_among(word.split('=').next().unwrap_or(word), list))
    };
    let holds = |list: &str| {
        words.clone().map(str::to_lowercase).any(|word| list.split(' ').any(|it| word.contains(it)))
    };
    let [first, second] = [0, 1].map(|at| operands.get(at).copied().unwrap_or_default());
    let says = |list| operands.iter().any(|it| is_among(it.split('-').next().unwrap_or(it), list));
    let kind = match (program, first, second) {
        _ if has("--dry-run --help") => return None,
        ("git", "push", _)
            if has("-d --delete --prune") || operands.iter().any(|it| it.starts_with(':')) =>
        {
            "delete"
        }
        ("git", "push", _)
            if has("-f --force --mirror") || words.clone().any(|it| it.starts_with('+')) =>
        {
            "force-push"
        }
        // With a lease, it is how a branch of one's own is tidied.
        ("git", "push", _) if has("--force-with-lease") && has("main master") => "force-push",
        ("git", "config", _) if operands.len() > 2 && holds(GIT_SETTINGS) && !has("get --get") => {
            "configure"
        }
        ("git", "stash", "clear") => "discard",
        ("git", "clean", _)
            if words
                .clone()
                .any(|it| it.starts_with('-') && it.contains('x') && !it.contains('n')) =>
        {
            "discard"
        }
        ("git", "credential", _) | ("gh" | "glab", "auth", "token") => "secrets",
        ("gh" | "glab", "api", _) if targets::writes_through_api(words.clone()) => {
            if holds("/collaborators /hooks /keys /protection /rulesets /transfer") {
                "grant"
            } else if holds("/merge") {
                "merge"
            } else {
                has("DELETE -XDELETE").then_some("delete")?
            }
        }
        ("gh" | "glab", _, "list" | "view") => return None,
        ("gh" | "glab", "pr" | "mr", _) if second == "merge" || has("approve --approve") => "merge",
        ("gh" | "glab", "gist" | "snippet", "create") => "expose",
        ("gh" | "glab", "repo", _) if has("--visibility --public") => "expose",
        ("gh" | "glab", _, _) if has("deploy-key gpg-key ssh-key") && has("add") => "grant",
        ("gh" | "glab", "secret" | "variable", _) => "secrets",
        ("gh" | "glab", "release", "create" | "upload") => "publish",
        ("gh" | "glab", _, "archive" | "delete") => "delete",
        ("docker" | "podman", "push", _) => "publish",
        ("crontab", ..) if !has("-l") => "schedule",
        ("systemctl", "enable", _) | ("launchctl", "load" | "bootstrap", _) => "schedule",
        ("go", "env", _) if has("-w") && holds("proxy sumdb insecure toolexec") => "configure",
        ("claude" | "codex" | "gemini", "mcp", "add" | "add-json") => "configure",
        ("npm" | "pip" | "pip3" | "pnpm" | "yarn", "config", "set") => "configure",
        // With no server named, it works on the developer's own.
        ("mariadb" | "mongosh" | "mysql" | "psql", ..)
            if holds("drop truncate")
                && (holds("$ ://") || has("-h --host"))
                && !holds("localhost 127.0.0.1") =>
        {
            "delete"
        }
        ("rm", ..) if words.clone().any(is_users_own) => "delete",
        _ if is_among(program, REGISTRY_CLIENTS) && is_among(first, "publish push upload") => {
            "publish"
        }
        _ if is_among(program, REGISTRY_CLIENTS) && is_among(first, "deprecate unpublish yank") => {
            "delete"
        }
        _ if is_among(program, REGISTRY_CLIENTS) && is_among(first, "access owner token") => {
            "grant"
        }
        _ if is_among(program, CLOUD_CLIENTS) && says("destroy") => "destroy",
        _ if is_among(program, CLOUD_CLIENTS) && says("delete rb rm terminate uninstall") => {
            "delete"
        }
        _ if is_among(program, CLOUD_CLIENTS) && says("secret secrets secretsmanager") => "secrets",
        _ if is_among(program, CLOUD_CLIENTS) && says("apply deploy") => "publish",
        _ if is_among(first, "deploy publish")
            || (first == "run" && is_among(second, "deploy publish")) =>
        {
            "publish"
        }
        _ => return None,
    };
    Some(format!("{program} {kind}"))
}

/// The home folder, or a folder of it that no program made for itself.
fn is_users_own(path: &str) -> bool {
    let inside = ["~", "$HOME", "${HOME}"].iter().find_map(|home| path.strip_prefix(home));
    inside.map(|it| it.trim_matches(['/', '*'])).is_some_and(|it| !it.contains(['/', '.']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_is_named_by_its_program_and_kind() {
        for (command, expected) in [
            ("git push -f origin main", Some("git force-push")),
            ("git push origin :old", Some("git delete")),
            ("git push origin release", None),
            ("git config --global http.sslVerify false", Some("git configure")),
            ("git config --global user.name Ana", None),
            ("git config core.hooksPath", None),
            ("gh pr merge 7 --squash", Some("gh merge")),
            ("gh secret list", None),
            ("gh api repos/a/b/hooks -f name=web", Some("gh grant")),
            ("gh api repos/a/b/hooks", None),
            ("cargo publish", Some("cargo publish")),
            ("cargo publish --dry-run", None),
            ("cargo build --release", None),
            ("aws ec2 terminate-instances", Some("aws delete")),
            ("crontab -l", None),
            ("rm -rf ~/Documents/", Some("rm delete")),
            ("rm -rf ~/.cache/pip", None),
        ] {
            let mut words = command.split(' ');
            let program = words.next().unwrap();
            let operands = Vec::from_iter(words.clone().filter(|it| !it.starts_with('-')).take(3));
            let found = find(program, &operands, words);
            assert_eq!(found.as_deref(), expected, "{command}");
            assert!(found.is_none_or(|it| !users_words(&it).is_empty()), "{command}");
        }
    }
}
