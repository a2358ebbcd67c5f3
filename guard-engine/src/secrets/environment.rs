//! Which variables of an environment hold a secret.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::redact;
use crate::values::fingerprint;

/// A shorter value could stand in honest text by chance.
const SHORTEST_SECRET: usize = 10;
const LONGEST_SECRET: usize = 8 << 10;
const PLACEHOLDER_START: &str = "turnguard-placeholder-";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedSecret {
    /// Of its variable.
    pub name: String,
    pub value: String,
}

impl NamedSecret {
    pub const LONGEST: usize = LONGEST_SECRET;
}

impl fmt::Debug for NamedSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "${}", self.name)
    }
}

/// What an agent holds in a secret's place. It needs no escaping anywhere, and is the same at every start.
pub fn placeholder(agent: &str, variable: &str) -> String {
    format!("{PLACEHOLDER_START}{}", &fingerprint(&format!("{agent} {variable}"))[..16])
}

/// `environment` is as `/proc/PID/environ` has it.
pub fn secrets_among(environment: &str) -> Vec<NamedSecret> {
    let is_plain = |name: &str| {
        name.len() <= 128 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let mut found = Vec::new();
    for (name, value) in environment.split('\0').filter_map(|it| it.split_once('=')) {
        let mut parts = Vec::from_iter(redact::recognised(value).into_iter().map(|at| &value[at]));
        if names_secret(name) && !value.contains("://") {
            parts.push(value.trim());
        }
        parts.dedup();
        let parts = parts.into_iter().filter(|it| is_plain(name) && can_be_secret(it));
        found.extend(parts.map(|value| NamedSecret { name: name.into(), value: value.into() }));
    }
    found
}

fn names_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let has_ending = ["_KEY", "_PAT"].iter().any(|end| name.ends_with(end));
    let is_public = ["PUBLIC", "PUBLISHABLE", "GPG_KEY"].iter().any(|word| name.contains(word));
    !is_public && name != "OLDPWD" && (has_ending || redact::names_secret(&name))
}

/// Not a path, a number or a stand-in such as `change-me-please`, which honest work would repeat.
fn can_be_secret(value: &str) -> bool {
    let has = |is: fn(&u8) -> bool| value.as_bytes().iter().any(is);
    let is_path = value.starts_with(['/', '~', '.']) && !value.contains(['+', '=']);
    let is_varied = [u8::is_ascii_digit, u8::is_ascii_lowercase, u8::is_ascii_uppercase]
        .into_iter()
        .filter(|&is| has(is))
        .count()
        > 1;
    (SHORTEST_SECRET..=LONGEST_SECRET).contains(&value.len())
        && !is_path
        && !value.contains(PLACEHOLDER_START)
        && (is_varied || (value.len() >= 2 * SHORTEST_SECRET && has(u8::is_ascii_alphabetic)))
}
