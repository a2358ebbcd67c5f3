//! Grants whose paths the kernel cannot match as they are written, and grants that can never apply.

use std::collections::VecDeque;
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use guard_common::hash::Secret;
use guard_engine::ids::AgentId;

use super::fixed::FixedRules;
use super::folders;
use super::pattern::validate;
use super::settings::{Grant, KernelSettings, RUNTIME};

const WORKSPACE: &str = "$WORKSPACE";
/// For one pattern in one place, so many entries are looked at, and so many paths are granted.
const MOST_SEARCHED: usize = 20_000;
const MOST_MATCHES: usize = 256;

impl Grant {
    pub fn check(&self) -> Result<()> {
        if self.path.parse::<IpAddr>().is_err() {
            let path = self.spelled();
            let below =
                path.strip_prefix(WORKSPACE).filter(|it| it.is_empty() || it.starts_with('/'));
            let plain = below.map_or_else(|| path.clone(), |it| format!("/workspace{it}"));
            validate(&if plain.starts_with("**/") { plain } else { plain.replace('*', "a") })
                .context("`path`")?;
        }
        if !self.is_to_runtime() {
            validate(&self.to)
                .context("`to` is \"runtime\" or the path of a program that only root can write")?;
        }
        Ok(())
    }

    fn is_to_runtime(&self) -> bool {
        self.to.eq_ignore_ascii_case(RUNTIME)
    }

    /// A folder stands for all below it anyway.
    fn spelled(&self) -> String {
        let path = self.path.strip_suffix("/**").unwrap_or(&self.path);
        path.strip_prefix("$HOME/").map_or_else(|| path.to_owned(), |rest| format!("~/{rest}"))
    }

    pub fn needs_expanding(&self) -> bool {
        self.path.parse::<IpAddr>().is_err() && validate(&self.spelled()).is_err()
    }

    /// The grants that it stands for just now. Each workspace comes with its agent.
    pub fn expand(&self, workspaces: &[(AgentId, PathBuf)], homes: &[PathBuf]) -> Vec<Self> {
        let path = self.spelled();
        if !self.needs_expanding() {
            return vec![Self { path, ..self.clone() }];
        }
        let (start, rest) = path.split_once('/').unwrap_or((&path, ""));
        let tops: Vec<(Option<AgentId>, &Path)> = match start {
            WORKSPACE => workspaces.iter().map(|it| (Some(it.0), &*it.1)).collect(),
            "~" => homes.iter().map(|it| (None, &**it)).collect(),
            "" => vec![(None, Path::new("/"))],
            _ => Vec::new(),
        };
        let parts = Vec::from_iter(rest.split('/').filter(|it| !it.is_empty()));
        let each = tops.into_iter().flat_map(|(found_for, top)| {
            let found = matches(top, &parts)
                .into_iter()
                .filter_map(|it| it.into_os_string().into_string().ok());
            found.filter(|it| validate(it).is_ok()).map(move |path| Self {
                path,
                is_expanded: true,
                found_for,
                ..self.clone()
            })
        });
        each.collect()
    }
}

/// A plain name after the last wildcard need not exist yet, unless that wildcard is `**`.
fn matches(top: &Path, parts: &[&str]) -> Vec<PathBuf> {
    let (mut waiting, mut found, mut left) =
        (VecDeque::from([(top.to_owned(), parts, false)]), Vec::new(), MOST_SEARCHED);
    while let Some((path, parts, must_exist)) =
        waiting.pop_front().filter(|_| found.len() < MOST_MATCHES)
    {
        let Some((&part, rest)) = parts.split_first() else {
            found.extend((!must_exist || path.symlink_metadata().is_ok()).then_some(path));
            continue;
        };
        if !part.contains('*') {
            waiting.push_back((path.join(part), rest, must_exist));
            continue;
        }
        waiting.extend((part == "**").then(|| (path.clone(), rest, true)));
        for entry in fs::read_dir(&path).into_iter().flatten().flatten().take(left) {
            left -= 1;
            let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
            if part == "**" {
                waiting.extend(is_folder.then(|| (entry.path(), parts, true)));
            } else if (is_folder || rest.is_empty())
                && entry.file_name().to_str().is_some_and(|it| fits(part, it))
            {
                waiting.push_back((entry.path(), rest, must_exist));
            }
        }
    }
    found.sort();
    found
}

fn fits(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    let middle = name.strip_prefix(first).and_then(|it| it.strip_suffix(last));
    middle
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

/// Refuses a grant that can never apply. Returns warnings about those that apply only in a way that cannot be seen from here.
pub fn check_grants(settings: &KernelSettings, grants: &[Grant]) -> Result<Vec<String>> {
    if grants.is_empty() {
        return Ok(Vec::new());
    }
    let (rules, mut warnings) =
        (FixedRules::compile(Secret([0; 2]), settings, &[], &[], &folders::homes())?, Vec::new());
    for grant @ Grant { path, to, .. } in grants {
        let never = format!("the grant of {path:?} to {to:?} can never apply");
        let program = fs::metadata(to).ok().filter(|it| it.is_file() && !grant.is_to_runtime());
        ensure!(
            program.is_none_or(|it| it.uid() == 0 && it.mode() & 0o022 == 0),
            "{never}: others than root can write that program\n  fix: name a copy that is root's alone, or write to = \"runtime\""
        );
        let is_free_address =
            path.parse().is_ok_and(|own: IpAddr| rules.addresses.iter().all(|it| it.0 != own));
        let file = fs::canonicalize(path)
            .and_then(|real| Ok((real.metadata()?, real)))
            .ok()
            .filter(|_| path.starts_with('/'));
        let free_file = file.filter(|(found, real)| {
            found.is_file()
                && !rules.covers(real)
                && !rules.covers(Path::new(path))
                && !real.starts_with("/proc")
        });
        // A credential may be a link to a file of any name, or be moved there by a variable. That file is seldom public.
        let is_public = free_file.as_ref().is_some_and(|it| {
            it.0.uid() == 0 && it.0.mode() & 0o004 != 0 && !it.1.starts_with("/root")
        });
        let fix = "fix: remove it. What only lacks precedent needs `turnguard approve`";
        ensure!(!is_free_address && !is_public, "{never}: no fixed rule covers that\n  {fix}");
        warnings.extend(free_file.map(|_| {
            format!("no fixed rule names {path:?}, so its grant may do nothing\n  {fix}")
        }));
    }
    Ok(warnings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(path: &str, to: &str) -> Grant {
        Grant { path: path.into(), to: to.into(), ..Grant::default() }
    }

    #[test]
    fn a_pattern_stands_for_what_it_matches_in_each_agents_own_workspace_and_follows_no_link() {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir_all(top.path().join("app/certs")).unwrap();
        ["app/.env", "app/certs/site.p12", "app/certs/site.txt"]
            .iter()
            .for_each(|it| fs::write(top.path().join(it), "").unwrap());
        std::os::unix::fs::symlink(top.path().join("app"), top.path().join("link")).unwrap();
        for (pattern, wanted) in [
            (".env", "/.env"),
            ("app/**", "/app"),
            ("*/.env.local", "/app/.env.local"),
            ("**/.env", "/app/.env"),
            ("app/certs/s*t*.p12", "/app/certs/site.p12"),
        ] {
            let own = grant(&format!("$WORKSPACE/{pattern}"), RUNTIME);
            own.check().unwrap();
            let found = own.expand(&[(AgentId(7), top.path().into())], &[]);
            let wanted = Grant {
                found_for: Some(AgentId(7)),
                is_expanded: true,
                ..grant(&format!("{}{wanted}", top.path().display()), RUNTIME)
            };
            assert_eq!(found, [wanted]);
        }
    }

    #[test]
    fn a_grant_that_can_never_apply_is_refused() {
        let writable = tempfile::NamedTempFile::new().unwrap();
        writable
            .as_file()
            .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o777))
            .unwrap();
        let check = |path, to| {
            grant(path, to)
                .check()
                .and_then(|()| check_grants(&KernelSettings::default(), &[grant(path, to)]))
        };
        for (path, to) in [
            ("/etc/passwd", RUNTIME),
            ("10.0.0.1", RUNTIME),
            ("**/.env", writable.path().to_str().unwrap()),
            ("**/.env", "$WORKSPACE/run"),
            ("$WORKSPACE/../.env", RUNTIME),
            ("$WORKSPACE_DIR/*", RUNTIME),
        ] {
            assert!(format!("{:#}", check(path, to).unwrap_err()).contains("fix:"), "{path} {to}");
        }
        for (path, to) in [
            ("/etc/shadow", "/bin/sh"),
            ("169.254.169.254", RUNTIME),
            ("/srv/*/.env", "/opt/later/tool"),
        ] {
            assert!(check(path, to).unwrap().is_empty());
        }
    }
}
