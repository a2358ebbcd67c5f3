//! Tells which files that are named like credentials hold none, and which are the project's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use guard_engine::profile::Surroundings;
use guard_engine::redact;

use crate::kernel::credential_names;

/// These name a registry, and only sometimes its password.
const SETTINGS: [&str; 5] = [
    ".config/pip/pip.conf",
    ".gradle/gradle.properties",
    ".m2/settings.xml",
    ".npmrc",
    ".yarnrc.yml",
];
const SECRET_WORDS: [&str; 6] = ["auth", "cred", "key", "pass", "secret", "token"];
const LARGEST_READ: u64 = 64 << 10;
const MOST_ENV_FILES: usize = 32;

/// No link leads to it or from it, so it stands for no other file.
pub fn is_plain_file(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.nlink() == 1)
        && path.canonicalize().is_ok_and(|it| it == path)
}

fn read(path: &Path) -> Option<String> {
    (is_plain_file(path) && fs::metadata(path).ok()?.len() <= LARGEST_READ)
        .then(|| fs::read_to_string(path).ok())?
}

fn may_hold_a_secret(text: &str) -> bool {
    let lower = text.to_lowercase();
    let has_user = lower
        .split_whitespace()
        .any(|word| word.split_once("://").is_some_and(|it| it.1.contains('@')));
    has_user || SECRET_WORDS.iter().any(|it| lower.contains(it)) || redact::text(text) != text
}

pub fn public_settings(home: &Path) -> Vec<PathBuf> {
    SETTINGS
        .iter()
        .map(|name| home.join(name))
        .filter(|it| read(it).is_some_and(|text| !may_hold_a_secret(&text)))
        .collect()
}

/// Those at the top, and where the agent starts. One that is still its example's copy is no secret.
pub fn add_env_files(workspace: &Path, found: &mut Surroundings) {
    let (is_named, start) = (credential_names(), found.start.clone());
    let folders = [workspace]
        .into_iter()
        .chain(Some(&*start).filter(|it| *it != workspace && it.starts_with(workspace)));
    let entries = folders.flat_map(fs::read_dir).flatten().flatten().filter(|entry| {
        entry
            .file_name()
            .to_str()
            .is_some_and(|name| (name == ".env" || name.starts_with(".env.")) && is_named(name))
    });
    for path in entries.map(|it| it.path()).filter(|it| is_plain_file(it)).take(MOST_ENV_FILES) {
        let is_copy = |text: String| {
            [".env.example", ".env.sample"]
                .iter()
                .any(|it| read(&path.with_file_name(it)).as_ref() == Some(&text))
        };
        if !found.public_files.contains(&path) {
            if read(&path).is_some_and(is_copy) {
                &mut found.public_files
            } else {
                &mut found.env_files
            }
            .push(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_public_only_without_a_password_in_any_form() {
        assert!(!may_hold_a_secret(
            "[global]\r\nindex-url = http://mirror.example:8080/simple\r\n@team:registry=https://a.example\n"
        ));
        for text in [
            "//r.example/:_authToken=abc",
            "index-url = https://ana:x@r.example/simple",
            "<password>x</password>",
        ] {
            assert!(may_hold_a_secret(text), "{text}");
        }
    }
}
