//! The configuration file. Every key is optional, and an unknown one is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use guard_engine::guard::MAX_AGENTS;
use guard_engine::reflection::{self, Gates};
pub use guard_engine::settings::AgentName;
use guard_engine::settings::{AgentConfig, Egress, Settings, User};
use jiff::SignedDuration;
use serde::Deserialize;
use url::Url;

use crate::egress_settings::{EgressSettings, SecretConfig};
use crate::{kernel, users};

const VERSION: u32 = 1;
const QUOTED_CHARACTERS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    pub daemon: DaemonConfig,
    pub retention: Retention,
    pub export: ExportConfig,
    pub agents: BTreeMap<AgentName, AgentConfig>,
    pub kernel: kernel::KernelSettings,
    pub grants: Vec<kernel::Grant>,
    pub egress: EgressSettings,
    pub secrets: Vec<SecretConfig>,
    pub reflection: reflection::ReflectionSettings,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DaemonConfig {
    /// Users besides root who may read stories, timelines and baselines.
    pub readers: Vec<User>,
    /// A call with no result by then is closed.
    pub call_timeout_seconds: NonZeroU32,
    /// With any, an imported baseline needs the signature of one.
    pub baseline_keys: Vec<reflection::PublicKey>,
}

impl Default for DaemonConfig {
    fn default() -> Self {
        Self {
            readers: Vec::new(),
            call_timeout_seconds: positive::<3600>(),
            baseline_keys: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub story_days: NonZeroU32,
    pub history_days: NonZeroU32,
    pub max_mib: NonZeroU32,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            story_days: positive::<90>(),
            history_days: positive::<14>(),
            max_mib: positive::<1024>(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExportConfig {
    /// Where Prometheus scrapes.
    pub metrics: Option<SocketAddr>,
    /// The file that gets a line for each story.
    pub ocsf: Option<PathBuf>,
    /// An OpenTelemetry collector, without `/v1/logs` or `/v1/traces`.
    pub otlp: Option<String>,
}

fn positive<const N: u32>() -> NonZeroU32 {
    const { NonZeroU32::new(N).expect("a default is not zero") }
}

/// Any other name would match no cgroup, and so guard nothing.
fn can_hold_processes(unit: &str) -> bool {
    let (name, kind) = unit.rsplit_once('.').unwrap_or((unit, ""));
    unit.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.\\@".contains(c))
        && !(name.is_empty() || name.ends_with('@'))
        && !matches!(kind, "timer" | "socket" | "path" | "target")
}

impl Config {
    /// A missing file means the defaults.
    pub fn load(path: &Path) -> Result<Self> {
        let text = match fs::read_to_string(path) {
            // A link to a file that is gone is a lost configuration, and not the lack of one.
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                String::new()
            }
            read => read.map_err(|error| {
                let fix = "fix: make it a file of UTF-8 text that this user may read";
                anyhow!("cannot read {}: {error}\n  {fix}", path.display())
            })?,
        };
        Self::parse(&text).map_err(|error| {
            anyhow!(
                "{}: {error:#}\n  fix: correct it, then run `turnguard config check`",
                path.display()
            )
        })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut config: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let index = before.matches('\n').count();
            let line = text.lines().nth(index).unwrap_or_default().trim();
            // Escaped, since the cause may be invisible, as a no-break space is.
            let show = |c: char| match c {
                ' '..='~' => c.to_string(),
                _ => c.escape_default().to_string(),
            };
            let line: String = line.chars().take(QUOTED_CHARACTERS).map(show).collect();
            anyhow!("line {}: {}\n  in: {line}", index + 1, error.message().trim_end())
        })?;
        if let Some(version) = config.version.filter(|&version| version != VERSION) {
            bail!("this release reads version {VERSION} of the configuration, not {version}");
        }
        for (name, agent) in &config.agents {
            config.check_agent(name, agent).with_context(|| format!("[agents.{name}]"))?;
        }
        for grant in &config.grants {
            let agent = grant.agent.as_deref().map(str::parse::<AgentName>);
            agent.transpose().context("[[grants]]")?;
            grant.check().context("[[grants]]")?;
        }
        let mut variables = BTreeSet::new();
        for secret in &config.secrets {
            secret.check().context("[[secrets]]")?;
            let SecretConfig { agent, env, file, .. } = secret;
            ensure!(
                variables.insert((agent, env)),
                "[[secrets]]: {agent} has two secrets in {env}"
            );
            config.kernel.credentials.push(file.display().to_string());
        }
        config.egress.upstream().context("[egress]")?;
        let names = BTreeSet::from_iter(
            config.agents.keys().map(AgentName::as_str).chain(config.granted()),
        );
        let most = MAX_AGENTS as usize - 1;
        ensure!(
            names.len() <= most,
            "it names {} agents, and a host has at most {most}",
            names.len()
        );
        config.kernel.check().context("[kernel]")?;

        ensure!(
            config.export.ocsf.as_deref().is_none_or(Path::is_absolute),
            "[export]: `ocsf` must be a full path"
        );
        let is_base = |url: Url| {
            matches!(url.scheme(), "http" | "https")
                && url.query().is_none()
                && !url.path().contains("/v1/")
        };
        ensure!(
            config.export.otlp.as_deref().is_none_or(|it| Url::parse(it).is_ok_and(is_base)),
            "[export]: write `otlp` as \"http://HOST:4318\" or with https, and without /v1/logs or /v1/traces"
        );
        Gates::new(&config.reflection).context("[reflection]")?;
        Ok(config)
    }

    fn check_agent(&self, name: &AgentName, agent: &AgentConfig) -> Result<()> {
        ensure!(
            agent.unit.is_none() || agent.cgroup.is_none(),
            "give `unit` or `cgroup`, not both"
        );
        ensure!(
            agent.workspace.as_deref().is_none_or(Path::is_absolute),
            "`workspace` must be a full path"
        );
        let Some(cgroup) = agent.enrolled_cgroup() else { return Ok(()) };
        ensure!(
            agent.profile.is_none(),
            "a `profile` is for an agent that `turnguard run` starts, and not for a unit or a cgroup"
        );
        ensure!(
            agent.unit.as_deref().is_none_or(can_hold_processes),
            "`unit` must name one service, scope or slice, such as \"mailer.service\""
        );
        ensure!(!cgroup.contains(char::is_whitespace), "`cgroup` holds a space");
        ensure!(
            cgroup == "/"
                || !cgroup.split('/').skip(1).any(|it| matches!(it, "" | "." | ".." | "*")),
            "write `cgroup` as /proc/PID/cgroup shows it, without `*`, `.`, `..` or doubled slashes"
        );
        ensure!(cgroup != "/", "the root cgroup would enrol every process on the host");
        let mut others = self.agents.iter().filter(|(other, _)| *other != name);
        match others.find(|(_, other)| other.enrolled_cgroup().as_ref() == Some(&cgroup)) {
            Some((other, _)) => bail!("{cgroup} enrols the agent {other} too"),
            None => Ok(()),
        }
    }

    fn granted(&self) -> impl Iterator<Item = &str> {
        let granted = self.grants.iter().filter_map(|grant| grant.agent.as_deref());
        granted.chain(self.secrets.iter().map(|it| it.agent.as_str()))
    }

    /// The agents that go through the egress proxy.
    pub fn proxied(&self) -> BTreeSet<&AgentName> {
        let chosen = self.agents.iter().filter(|it| it.1.egress == Egress::Proxy).map(|it| it.0);
        chosen.chain(self.secrets.iter().map(|it| &it.agent)).collect()
    }

    pub fn settings(&self) -> Result<Settings> {
        let hosts = self
            .secrets
            .iter()
            .flat_map(|it| it.hosts.iter().map(|host| (it.agent.clone(), host.clone())));
        Ok(Settings {
            agents: self.agents.clone(),
            granted: self.granted().map(str::parse).collect::<Result<_>>()?,
            secret_hosts: hosts.collect(),
            upstream_proxy: self.egress.upstream()?.and_then(|it| {
                Some((guard_engine::egress::host_of(it.host_str()?)?, it.port_or_known_default()?))
            }),
            credential_addresses: [
                &kernel::CREDENTIAL_ADDRESSES[..],
                &self.kernel.credential_addresses,
            ]
            .concat(),
            readers: self.daemon.readers.clone(),
            call_timeout: SignedDuration::from_secs(self.daemon.call_timeout_seconds.get().into()),
            gates: Arc::new(Gates::new(&self.reflection)?),
            exports_spans: self.export.otlp.is_some(),
        })
    }

    /// The users that are listed by name.
    pub fn user_names(&self) -> impl Iterator<Item = &String> {
        let listed = self.agents.values().flat_map(|agent| agent.users.iter().flatten());
        listed.chain(&self.daemon.readers).filter_map(|user| match user {
            User::Name(name) => Some(name),
            User::Id(_) => None,
        })
    }

    /// What is valid, but probably not meant. It asks the name service, which may be slow.
    pub fn warnings(&self) -> Vec<String> {
        let unknown = self.user_names().filter(|name| !users::is_known(name));
        let fix = "correct the name, or use the user's number";
        let unknown = unknown.map(|name| {
            format!("the configuration names {name:?}, whom this host does not know: {fix}")
        });
        let unused = self.reflection.tools.iter();
        let unused = unused.filter(|(_, it)| it.key.is_some() && it.attestation.is_none());
        let unused = unused.map(|(tool, _)| {
            format!("the `key` of tool {tool:?} does nothing: add the `attestation` that it signed")
        });
        let idle = self.check_grants().unwrap_or_else(|error| vec![format!("{error:#}")]);
        unknown.chain(unused).chain(idle).collect()
    }

    /// Refuses a grant that can never apply on this host, and returns warnings about those that may not.
    pub fn check_grants(&self) -> Result<Vec<String>> {
        kernel::check_grants(&self.kernel, &self.grants).context("[[grants]]")
    }
}

#[cfg(test)]
mod tests {
    use guard_engine::judgement::Policy;

    use super::*;

    fn refusal(text: &str) -> String {
        format!("{:#}", Config::parse(text).unwrap_err())
    }

    #[test]
    fn a_wrong_key_or_value_is_refused_with_its_line() {
        for (text, expected) in [
            ("\n\nprobs = 1", "line 3: unknown field `probs`"),
            ("[kernel]\r\n\r\nprobs = true\r\n", "line 3: unknown field `probs`"),
            ("[agents.a]\npolicy = \"lax\"", "line 2: unknown variant `lax`"),
            ("[retention]\nmax_mib = 0", "line 2: invalid value"),
            ("\n[agents.\"a b\"]", "line 2: an agent's name"),
        ] {
            assert!(refusal(text).starts_with(expected), "{}", refusal(text));
        }
    }

    #[test]
    fn a_refusal_shows_what_is_invisible_in_its_line() {
        assert!(refusal("\nversion =\u{a0}1\n").ends_with(r"in: version =\u{a0}1"));
    }

    #[test]
    fn a_unit_that_could_match_no_process_is_refused() {
        let parse = |unit| Config::parse(&format!("[agents.a]\nunit = '{unit}'"));
        for unit in ["", "bot.service ", "bot.timer", "bot@.service", "bot*", "/etc/bot.service"] {
            assert!(parse(unit).is_err(), "{unit:?}");
        }
        for unit in ["bot", "org.example.bot", "bot@1.service", r"system-a\x2db.slice"] {
            assert!(parse(unit).is_ok(), "{unit:?}");
        }
    }

    #[test]
    fn a_cgroup_that_could_match_no_process_is_refused() {
        for cgroup in ["/a//b", "/a/../b", "/a/*", "./a"] {
            assert!(refusal(&format!("[agents.a]\ncgroup = '{cgroup}'")).contains("as /proc/PID"));
        }
        Config::parse("[agents.a]\ncgroup = '/sys/fs/cgroup/a.slice/b/'").unwrap();
    }

    #[test]
    fn more_names_than_a_host_has_are_refused_wherever_they_stand() {
        let tables = String::from_iter((1..MAX_AGENTS).map(|it| format!("[agents.a{it}]\n")));
        let with =
            |name| format!("{tables}[[grants]]\npath = '/a'\nto = 'runtime'\nagent = '{name}'");
        Config::parse(&with("a1")).unwrap();
        assert_eq!(refusal(&with("b")), "it names 4096 agents, and a host has at most 4095");
    }

    #[test]
    fn a_link_to_nothing_is_not_taken_for_the_defaults() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("link");
        Config::load(&path).unwrap();
        std::os::unix::fs::symlink("gone", &path).unwrap();
        assert!(Config::load(&path).unwrap_err().to_string().contains("fix:"));
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let clean = "[agents.support]\nusers = [\"root\", 1000]\n";
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        assert_eq!(Config::parse(&windows).unwrap(), Config::parse(clean).unwrap());
    }

    #[test]
    fn a_policy_is_named_in_any_case() {
        let config = Config::parse("[agents.a]\npolicy = 'STRICT'").unwrap();
        assert_eq!(config.agents["a"].policy, Policy::Strict);
    }

    #[test]
    fn a_cgroup_enrols_one_agent_and_never_the_whole_host() {
        let twice = "[agents.a]\nunit = \"bot\"\n[agents.b]\nunit = \"bot.service\"";
        assert!(refusal(twice).contains("enrols the agent b too"));
        assert!(refusal("[agents.a]\ncgroup = \"/sys/fs/cgroup/\"").contains("every process"));
    }
}
