//! The paths that fixed rules and grants name.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use guard_common::event::place;
use guard_common::hash::{Secret, chain, extension, stem, word};
use guard_common::key;
use guard_common::label::PARTS;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathPattern {
    /// It starts at the root, not anywhere.
    pub anchored: bool,
    pub parts: Vec<Vec<u8>>,
}

/// Checks a path as the configuration gives it.
pub fn validate(text: &str) -> Result<()> {
    PathPattern::parse(text, &[PathBuf::from("/home/user")]).map(drop)
}

impl PathPattern {
    /// A pattern in the home stands for one in each of `homes`.
    pub fn parse(text: &str, homes: &[PathBuf]) -> Result<Vec<Self>> {
        let shown = text.escape_debug();
        let patterns = match (text.strip_prefix("~/"), text.strip_prefix("**/")) {
            (Some(rest), _) => homes.iter().map(|home| Self::at(&home.join(rest))).collect(),
            (_, Some(rest)) => vec![Self { anchored: false, ..Self::at(Path::new(rest)) }],
            _ if text.starts_with('/') => vec![Self::at(Path::new(text))],
            _ => bail!(
                "`{shown}` does not say where it is\n  fix: start it with `/`, with `~/` for every home, or with `**/` for anywhere"
            ),
        };
        for Self { anchored, parts } in &patterns {
            ensure!(
                (1..PARTS).contains(&parts.len()),
                "`{shown}` must have from 1 to {} components\n  fix: name a folder above it",
                PARTS - 1
            );
            ensure!(
                parts.iter().all(|part| part != b".."),
                "`{shown}` holds `..`\n  fix: write the path without it"
            );
            let is_wildcard =
                !anchored && parts.len() == 1 && wildcard_key(Secret([0; 2]), &parts[0]).is_some();
            ensure!(
                is_wildcard || parts.iter().all(|part| !part.contains(&b'*')),
                "`{shown}` has a wildcard that the kernel cannot match\n  fix: name the folder, or use `**/*.ext` or `**/start_*` with at most 8 characters beside the star"
            );
        }
        Ok(patterns)
    }

    pub fn at(path: &Path) -> Self {
        let parts = path
            .as_os_str()
            .as_bytes()
            .split(|byte| *byte == b'/')
            .filter(|part| !matches!(*part, b"" | b"."));
        Self { anchored: true, parts: parts.map(Vec::from).collect() }
    }

    /// The path below the root, or below any folder.
    pub fn relative_path(&self) -> PathBuf {
        self.parts.iter().map(|part| std::ffi::OsStr::from_bytes(part)).collect()
    }

    /// The key of each step toward the pattern, and last its own.
    pub fn keys(&self, secret: Secret) -> Vec<u64> {
        if let (false, [name]) = (self.anchored, &self.parts[..])
            && let Some(key) = wildcard_key(secret, name)
        {
            return vec![key];
        }
        let root = self.anchored.then(|| key::place(secret, place::FILESYSTEM));
        let mut keys = Vec::from_iter(root);
        for part in &self.parts {
            keys.push(
                keys.last().map_or(secret.name(part), |before| chain(*before, secret.name(part))),
            );
        }
        keys
    }

    /// Whether everything that `other` names is, or is below, something that this names.
    pub fn covers(&self, other: &Self) -> bool {
        let matches = |window: &[Vec<u8>]| {
            self.parts.iter().zip(window).all(|(own, part)| {
                match (own.strip_prefix(b"*"), own.strip_suffix(b"*")) {
                    (Some(end), _) => part.ends_with(end),
                    (_, Some(start)) => part.starts_with(start),
                    _ => own == part,
                }
            })
        };
        let mut windows = other.parts.windows(self.parts.len());
        if self.anchored {
            other.anchored && windows.next().is_some_and(matches)
        } else {
            windows.any(matches)
        }
    }

    /// Never zero, the same in every run, and greater for a narrower pattern.
    pub fn number(&self, secret: Secret) -> u32 {
        let keys = self.keys(secret);
        (keys.len() as u32) << 27 | keys.last().map_or(0, |key| *key as u32 >> 5)
    }
}

fn wildcard_key(secret: Secret, name: &[u8]) -> Option<u64> {
    match (name.strip_prefix(b"*"), name.strip_suffix(b"*")) {
        (Some(end @ [b'.', rest @ ..]), None)
            if end.len() <= 8 && !rest.contains(&b'.') && !rest.contains(&b'*') =>
        {
            Some(key::extension(secret, extension(word(end) << (8 * (8 - end.len())))))
        }
        (None, Some(start))
            if start.len() <= 8 && !start.contains(&b'*') && stem(word(start)) == word(start) =>
        {
            Some(key::stem(secret, word(start)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(text: &str) -> PathPattern {
        PathPattern::parse(text, &[PathBuf::from("/home/user")]).unwrap().remove(0)
    }

    #[test]
    fn a_pattern_covers_what_is_below_it() {
        assert!(one("**/.ssh/").covers(&one("~/.ssh/id_deploy")));
        assert!(one("**/.env.*").covers(&one("/srv/app/.env.local")));
        assert!(one("/etc/app").covers(&one("/etc/app/key")));
        assert!(!one("/etc/app").covers(&one("/etc/application")));
        assert!(!one("/etc/app").covers(&one("/srv/etc/app")));
        assert!(!one("~/.ssh").covers(&one("**/.ssh")));
    }

    #[test]
    fn a_narrower_pattern_has_the_greater_number() {
        let secret = Secret([3, 4]);
        assert!(one("~/.ssh/id_deploy").number(secret) > one("**/.ssh").number(secret));
    }

    #[test]
    fn a_pattern_that_would_match_nothing_is_refused() {
        for text in [
            "secrets",
            "/",
            "/srv/*/key",
            "**/*.toolongext",
            "**/name*",
            "**/a/*.key",
            "/srv/../etc",
            "**/*",
        ] {
            assert!(validate(text).unwrap_err().to_string().contains("fix:"), "{text}");
        }
    }
}
