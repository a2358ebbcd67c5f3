//! The host and port that a URL, a git remote or a bare name stands for.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::destination::{self, Destination};
use crate::effects::{EffectRule, host_rule};

const WEB_PORTS: [u16; 2] = [443, 80];
/// Only so much of a text is read for its hosts, and so many are taken.
const LONGEST_READ: usize = 16 << 10;
const MOST_HOSTS: usize = 32;

/// It holds no user and no password.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Of a URL, even with a prefix such as `git+`, or of `user@host:path`.
    pub fn of(address: &str) -> Option<Self> {
        let address = match address.split_once("://") {
            Some((scheme, rest)) => {
                format!("{}://{rest}", scheme.rsplit(|c: char| !c.is_ascii_alphanumeric()).next()?)
            }
            None => {
                format!("ssh://{}", address.split_once(':').filter(|it| !it.0.contains('/'))?.0)
            }
        };
        let url = url::Url::parse(&address).ok()?;
        let usual = match url.scheme() {
            "ssh" => Some(22),
            "git" => Some(9418),
            _ => url.port_or_known_default(),
        };
        let host = url.host_str()?.trim_end_matches('.').to_ascii_lowercase();
        Some(Self { host, port: url.port().or(usual)? })
    }

    /// Those that a text writes out. A name with no port stands for the web's.
    pub(crate) fn all_in(text: &str) -> Vec<Self> {
        let text = &text[..text.floor_char_boundary(LONGEST_READ)];
        let words = text.split(|c: char| c.is_whitespace() || "<>\"'`(),;|".contains(c));
        let of_word = |word: &str| {
            let word = word.trim_end_matches(['.', ':', '!', '?']);
            let is_host = word.starts_with("localhost:")
                || matches!(destination::all_in(word).next(), Some(Destination::Host { .. }));
            if word.contains("://") || (word.contains('@') && word.contains(':')) {
                return Vec::from_iter(Self::of(word));
            }
            match is_host.then(|| Self::of(&format!("http://{word}"))).flatten() {
                Some(Self { host, port: 80 }) => {
                    WEB_PORTS.map(|port| Self { host: host.clone(), port }).into()
                }
                other => Vec::from_iter(other),
            }
        };
        words.flat_map(of_word).take(MOST_HOSTS).collect()
    }

    /// As a call's destination spells it.
    pub(crate) fn destination(&self) -> String {
        destination::host(&self.host).unwrap_or_else(|| self.host.clone())
    }

    pub(crate) fn rule(&self) -> Option<EffectRule> {
        let address = self.host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        host_rule(address.ok_or(&*self.host), self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(endpoints: Vec<Endpoint>) -> Vec<String> {
        endpoints.iter().filter_map(Endpoint::rule).map(|it| it.pattern.to_string()).collect()
    }

    #[test]
    fn a_remote_or_a_registry_gives_its_host_and_port_and_no_password() {
        let all = [
            "git@Forge.example:a/b.git",
            "sparse+https://me:pw@crates.example/i",
            "git://127.0.0.1/a",
            "../a:b",
        ];
        let found = rules(all.into_iter().filter_map(Endpoint::of).collect());
        assert_eq!(found, ["forge.example:22", "crates.example:443", "localhost:9418"]);
    }

    #[test]
    fn a_text_names_hosts_and_no_files_or_mailboxes() {
        let text = "See docs.example.org, (http://10.0.0.1:81/a) and localhost:3000, then fix setup.py for ana@shop.com.";
        let expected =
            ["docs.example.org:443", "docs.example.org:80", "10.0.0.1:81", "localhost:3000"];
        assert_eq!(rules(Endpoint::all_in(text)), expected);
    }
}
