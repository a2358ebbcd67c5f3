//! The `[egress]` table and `[[secrets]]`, and the variables that they give an agent.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use guard_common::egress::PROXY_PORT;
use guard_engine::egress::SecretHost;
use guard_engine::secrets::{NamedSecret, placeholder};
use guard_engine::settings::AgentName;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{files, kernel, paths};

const SHORTEST_HELD_SECRET: usize = 8;
const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];
/// Each replaces a program's roots, so it names the host's together with the agent's own.
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
];
pub const BUNDLE_FILE: &str = "bundle.pem";
pub const AUTHORITY_FILE: &str = "ca.pem";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EgressSettings {
    /// A company's proxy.
    pub upstream: Option<String>,
    /// The hosts, each with all below it, that are reached without that.
    pub no_proxy: Vec<String>,
}

impl EgressSettings {
    pub fn upstream(&self) -> Result<Option<Url>> {
        let parse =
            |text| Url::parse(text).ok().filter(|it| it.scheme() == "http" && it.has_host());
        let fault =
            "write `upstream` as \"http://HOST:PORT\", or \"http://USER:PASSWORD@HOST:PORT\"";
        self.upstream.as_deref().map(|it| parse(it).context(fault)).transpose()
    }

    pub fn upstream_for(&self, host: &str) -> Option<Url> {
        let is_below = |listed: &String| {
            let listed = listed.trim().trim_start_matches(['*', '.']).to_ascii_lowercase();
            host.strip_suffix(&listed).is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        let is_direct = host == "localhost" || self.no_proxy.iter().any(is_below);
        self.upstream().ok().flatten().filter(|_| !is_direct)
    }
}

/// One `[[secrets]]` entry.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretConfig {
    pub agent: AgentName,
    pub env: String,
    pub file: PathBuf,
    pub hosts: Vec<SecretHost>,
}

impl SecretConfig {
    pub fn check(&self) -> Result<()> {
        let is_name = self.env.starts_with(|c: char| !c.is_ascii_digit())
            && self.env.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(is_name, "`env` is the name of a variable, such as \"API_TOKEN\"");
        ensure!(self.file.is_absolute(), "`file` must be a full path");
        ensure!(!self.hosts.is_empty(), "`hosts` must name where the secret may go");
        Ok(())
    }

    pub fn placeholder(&self) -> String {
        placeholder(self.agent.as_str(), &self.env)
    }

    /// An error never holds any of the file's text.
    pub fn read(&self) -> Result<String> {
        let file = self.file.display();
        let text = files::read_start(&self.file, 2 * NamedSecret::LONGEST as u64)
            .with_context(|| format!("cannot read the secret {} from {file}\n  fix: put it into that file, for root alone", self.env))?;
        let value = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            (SHORTEST_HELD_SECRET..=NamedSecret::LONGEST).contains(&value.len())
                && value.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "{file} does not hold one secret\n  fix: make it one line of {SHORTEST_HELD_SECRET} to {} ASCII characters",
            NamedSecret::LONGEST
        );
        Ok(value.to_owned())
    }
}

/// A private instance cannot have the host's.
fn proxy_port() -> u16 {
    let own = env::var("TURNGUARD_EGRESS_PORT").ok().filter(|_| paths::is_private());
    own.and_then(|it| it.parse().ok()).unwrap_or(PROXY_PORT)
}

/// The variables of an agent behind the proxy. `agent` is the configuration's name for it.
pub fn environment<'a>(
    agent: &str,
    secrets: impl Iterator<Item = &'a SecretConfig>,
) -> BTreeMap<String, String> {
    let file = |name| paths::egress_files_of(agent).join(name).display().to_string();
    // The kernel judges these itself: a local service may need to see its client, and a grant names a program.
    let metadata = kernel::CREDENTIAL_ADDRESSES.map(|it| it.to_string());
    let direct =
        format!("localhost,127.0.0.1,metadata.google.internal,{}", metadata[..3].join(","));
    let proxies = PROXY_VARIABLES.map(|name| (name, format!("http://127.0.0.1:{}", proxy_port())));
    let in_both_cases = proxies.into_iter().chain([("NO_PROXY", direct)]);
    let mut all =
        BTreeMap::from_iter(in_both_cases.flat_map(|(name, value)| {
            [(name.to_lowercase(), value.clone()), (name.into(), value)]
        }));
    all.extend(BUNDLE_VARIABLES.map(|name| (name.into(), file(BUNDLE_FILE))));
    all.insert("NODE_EXTRA_CA_CERTS".into(), file(AUTHORITY_FILE));
    all.extend(
        secrets
            .filter(|it| it.agent.as_str() == agent)
            .map(|it| (it.env.clone(), it.placeholder())),
    );
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_its_one_line_however_it_was_saved_and_an_error_gives_none_of_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secret = SecretConfig {
            agent: "a".parse().unwrap(),
            env: "A".into(),
            file: file.path().into(),
            hosts: Vec::new(),
        };
        let read = |text: &str| std::fs::write(file.path(), text).map(|()| secret.read()).unwrap();
        assert_eq!(read("\u{feff}s3cret-value\r\n\r\n").unwrap(), "s3cret-value");
        for text in ["", "s3cret", "s3cret-value\nX-Other: 1"] {
            let error = read(text).unwrap_err().to_string();
            assert!(error.contains("fix:") && !error.contains("s3cret"), "{error}");
        }
    }

    #[test]
    fn a_listed_host_and_those_below_it_skip_the_companys_proxy() {
        let settings = EgressSettings {
            upstream: Some("http://proxy:3128".into()),
            no_proxy: vec![".Corp.test".into()],
        };
        let chained = ["corp.test", "a.corp.test", "localhost", "acorp.test"]
            .map(|it| settings.upstream_for(it).is_some());
        assert_eq!(chained, [false, false, false, true]);
    }
}
