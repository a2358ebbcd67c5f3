//! The parts of the configuration that decisions depend on.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use crate::egress::SecretHost;
use crate::judgement::Policy;
use crate::profile::Profile;
use crate::reflection::Gates;

#[derive(Clone)]
pub struct Settings {
    pub agents: BTreeMap<AgentName, AgentConfig>,
    /// The agents that `[[grants]]` and `[[secrets]]` name, which need an id before they first run.
    pub granted: Vec<AgentName>,
    pub secret_hosts: Vec<(AgentName, SecretHost)>,
    /// The host and port of a company's proxy.
    pub upstream_proxy: Option<(String, u16)>,
    pub credential_addresses: Vec<IpAddr>,
    pub readers: Vec<User>,
    pub call_timeout: SignedDuration,
    pub gates: Arc<Gates>,
    pub exports_spans: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    /// Who may enrol under this name. Absent, it belongs to the first who does.
    pub users: Option<Vec<User>>,
    pub unit: Option<String>,
    pub cgroup: Option<String>,
    pub workspace: Option<PathBuf>,
    pub policy: Policy,
    /// Absent, the baseline decides.
    pub trust_prompts: Option<bool>,
    pub profile: Option<Profile>,
    /// Absent, it is on with a profile.
    pub ask: Option<bool>,
    pub owner_approves: bool,
    pub egress: Egress,
    /// Absent, it is on with a profile or the egress proxy.
    pub known_secrets: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum Egress {
    #[default]
    Direct,
    Proxy,
}

crate::any_case::any_case!(Egress);

impl Settings {
    /// With nothing else configured.
    pub fn new(gates: Arc<Gates>, call_timeout: SignedDuration) -> Self {
        let (agents, granted, secret_hosts, credential_addresses, readers) = Default::default();
        Self {
            agents,
            granted,
            secret_hosts,
            credential_addresses,
            readers,
            call_timeout,
            gates,
            upstream_proxy: None,
            exports_spans: false,
        }
    }

    /// Another user's agent of the same name has the same table, unless it has one of its own.
    pub fn agent(&self, name: &str) -> Option<&AgentConfig> {
        self.agents.get(name).or_else(|| self.agents.get(AgentName::shared_part(name)))
    }

    /// The name under which the configuration leads this agent through the egress proxy, if it does.
    pub fn proxied_as<'a>(&self, name: &'a str) -> Option<&'a str> {
        let shared = AgentName::shared_part(name);
        [name, shared].into_iter().find(|&it| {
            self.secret_hosts.iter().any(|(agent, _)| agent.as_str() == it)
                || self.agents.get(it).is_some_and(|own| own.egress == Egress::Proxy)
        })
    }

    /// Anyone gets an agent of their own under a profile, so that one has the name's secrets only if `users` lists them.
    pub fn secret_hosts_of(&self, name: &str) -> impl Iterator<Item = &SecretHost> {
        let is_listed = |it: &&str| {
            !self.agents.contains_key(name)
                && self.agents.get(*it).is_some_and(|own| own.users.is_some())
        };
        let own = self.proxied_as(name).filter(|it| *it == name || is_listed(it));
        self.secret_hosts.iter().filter(move |it| Some(it.0.as_str()) == own).map(|it| &it.1)
    }
}

impl AgentConfig {
    /// Whether the name belongs to the user who first enrols it.
    pub fn is_first_users(&self) -> bool {
        self.users.is_none() && self.enrolled_cgroup().is_none()
    }

    /// The unit's full name, or the cgroup's path, that enrols the agent.
    pub fn enrolled_cgroup(&self) -> Option<String> {
        let has_type =
            |unit: &str| [".service", ".scope", ".slice"].iter().any(|t| unit.ends_with(t));
        let unit = self.unit.as_deref();
        let unit =
            unit.map(|unit| if has_type(unit) { unit.into() } else { format!("{unit}.service") });
        unit.or_else(|| {
            let path = self.cgroup.as_deref()?;
            Some(format!("/{}", path.trim_start_matches("/sys/fs/cgroup").trim_matches('/')))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "a user's name or number")]
pub enum User {
    Id(u32),
    Name(String),
}

/// Safe to print, and to put in a label, a file name or a command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct AgentName(pub(crate) String);

impl TryFrom<String> for AgentName {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let shared = Self::shared_part(&name);
        let valid = shared.len() <= Self::LONGEST
            && shared.starts_with(|c: char| c.is_ascii_alphanumeric())
            && shared.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        ensure!(
            valid,
            "an agent's name is up to {} letters, digits, `-`, `_` and `.`, and starts with a letter or digit",
            Self::LONGEST
        );
        Ok(Self(name))
    }
}

impl std::str::FromStr for AgentName {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

impl std::borrow::Borrow<str> for AgentName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl AgentName {
    pub const LONGEST: usize = 64;

    /// The name under which this user's agent is kept apart from another's of the same name.
    pub(crate) fn of_user(&self, uid: u32) -> Self {
        Self(format!("{}@{uid}", Self::shared_part(&self.0)))
    }

    pub(crate) fn shared_part(name: &str) -> &str {
        name.split_once('@')
            .filter(|it| it.1.parse::<u32>().is_ok() && it.1.len() <= 10)
            .map_or(name, |it| it.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for AgentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
