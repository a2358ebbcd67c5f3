//! Agents in Kubernetes: which container is which agent, which ConfigMap is its baseline, and what an Event may say.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::baseline;
use crate::settings::AgentName;
use crate::story::{Headline, Pod};

pub const AGENT_LABEL: &str = "turnguard/agent";
pub const BASELINE_LABEL: &str = "turnguard/baseline";
pub const BASELINE_KEY: &str = "baseline.toml";
pub const SIGNATURE_KEY: &str = "baseline.toml.sig";
/// It lists the exceptions, so that a misspelled name leaves nothing unguarded.
const UNGUARDED_ANNOTATION: &str = "turnguard/unguarded";
const WORKSPACE_ANNOTATION: &str = "turnguard/workspace";

/// A container that is an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub agent: AgentName,
    /// A unit's name, or a path below the cgroup root.
    pub cgroup: String,
    pub workspace: Option<PathBuf>,
    pub pod: Pod,
}

/// What the container runtime says of any container.
pub struct ContainerFacts<'a> {
    pub id: &'a str,
    pub pod: Pod,
    pub labels: &'a BTreeMap<String, String>,
    pub annotations: &'a BTreeMap<String, String>,
    /// As its OCI specification has it.
    pub cgroups_path: &'a str,
}

/// No namespace has a dot, so no two of them can make the same name.
pub fn agent_name(namespace: &str, label: &str) -> Result<AgentName> {
    let name = format!("{namespace}.{label}");
    name.parse().ok().filter(|_| !label.is_empty()).with_context(|| {
        format!(
            "{name:?} cannot be an agent's name\n  fix: give the label {AGENT_LABEL} a value that has, with the namespace, under {} characters",
            AgentName::LONGEST
        )
    })
}

impl Container {
    /// `None` for a container that is no agent.
    pub fn of(facts: ContainerFacts) -> Option<Result<Self>> {
        let ContainerFacts { id, pod, labels, annotations, cgroups_path } = facts;
        let label = labels.get(AGENT_LABEL)?;
        let listed = annotations.get(UNGUARDED_ANNOTATION);
        if listed.is_some_and(|all| {
            all.split(',').any(|it| it.trim().eq_ignore_ascii_case(&pod.container))
        }) {
            return None;
        }
        let container = || {
            let cgroup = match *Vec::from_iter(cgroups_path.split(':')) {
                [_slice, prefix, name] => format!("{prefix}-{name}.scope"),
                [path] if path.starts_with('/') && path.contains(id) => path.to_owned(),
                _ => return Err(anyhow!("its cgroup {cgroups_path:?} has an unknown form")),
            };
            let workspace =
                annotations.get(WORKSPACE_ANNOTATION).map(|it| PathBuf::from(it.trim()));
            let workspace = workspace.filter(|it| it.is_absolute());
            let agent = agent_name(&pod.namespace, label)?;
            Ok(Self { id: id.to_owned(), agent, cgroup, workspace, pod })
        };
        Some(container())
    }

    /// An agent whose baseline is late or refused must not start as one that learns.
    pub fn check_start(&self, is_sealed: bool, may_learn: bool) -> Result<()> {
        ensure!(
            is_sealed || may_learn,
            "no baseline of {} is in force on this node\n  fix: see the Events of its ConfigMap, which needs the label {BASELINE_LABEL}",
            self.agent
        );
        Ok(())
    }
}

/// Why a ConfigMap is not in force. The words are fixed, since a baseline may quote an outsider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BaselineFault {
    #[error("its key {BASELINE_KEY} holds no valid baseline")]
    Invalid,
    #[error("it holds no baseline of the agent that its label names")]
    OtherAgent,
    #[error("an older ConfigMap has the same label")]
    Duplicate,
    #[error("it lacks a valid signature of a trusted key, or does not fit on the node")]
    NotTaken,
}

/// The name under which a ConfigMap's file has its agent. A name with another namespace is never taken for it, so a
/// signature binds a baseline to its namespace.
pub fn name_in_file(text: &str, agent: &AgentName) -> Result<String> {
    let baselines = baseline::parse(text).context(BaselineFault::Invalid)?;
    let bare = agent.as_str().split_once('.').map(|it| it.1).filter(|it| !it.contains('.'));
    let own = [agent.as_str()].into_iter().chain(bare).find(|it| baselines.contains_key(*it));
    own.map(str::to_owned).context(BaselineFault::OtherAgent)
}

/// A pod's Event for its newest story, and for the `earlier` ones that came just before. It has nothing that an agent sent.
pub fn event_message(
    story: &Headline,
    earlier: &[&Headline],
    daemon_pod: &str,
    namespace: &str,
) -> String {
    let Headline { id, outcome, rule, .. } = story;
    let kinds = BTreeSet::from_iter(
        earlier.iter().map(|it| format!("{} by the rule {}", it.outcome, it.rule)),
    );
    let more = match earlier.len() {
        0 => String::new(),
        count => format!(", after {count} more ({})", Vec::from_iter(kinds).join("; ")),
    };
    format!(
        "Attack Story {id}: {outcome} by the rule {rule}{more}. To read it: kubectl exec -n {namespace} {daemon_pod} -- turnguard story {id}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn container(
        label: Option<&str>,
        listed: &str,
        cgroups_path: &str,
    ) -> Option<Result<Container>> {
        let pod = Pod { namespace: "team".into(), container: "app".into(), ..Pod::default() };
        let labels = &BTreeMap::from_iter(label.map(|it| (AGENT_LABEL.into(), it.into())));
        let annotations = &[(UNGUARDED_ANNOTATION.into(), listed.into())].into();
        Container::of(ContainerFacts { id: "c1", pod, labels, annotations, cgroups_path })
    }

    #[test]
    fn a_label_makes_an_agent_of_its_namespace_under_either_cgroup_driver() {
        for (path, cgroup) in [
            ("kubepods.slice:cri-containerd:c1", "cri-containerd-c1.scope"),
            ("/kubepods/pod1/c1", "/kubepods/pod1/c1"),
        ] {
            let found = container(Some("other.bot"), "", path).unwrap().unwrap();
            assert_eq!([found.agent.as_str(), &found.cgroup], ["team.other.bot", cgroup]);
        }
    }

    #[test]
    fn a_container_is_left_alone_without_the_label_or_if_it_is_listed() {
        assert!(
            container(None, "", "/c1").is_none()
                && container(Some("bot"), "mesh, App", "/c1").is_none()
        );
        assert!(container(Some("bot"), "mesh, ap", "/c1").is_some());
    }

    #[test]
    fn a_labelled_container_that_cannot_be_enrolled_is_an_error() {
        for (label, path) in [("", "/c1"), (&*"a".repeat(60), "/c1"), ("bot", "/"), ("bot", "")] {
            assert!(container(Some(label), "", path).unwrap().is_err(), "{label} {path}");
        }
    }

    #[test]
    fn a_file_serves_its_own_namespace_or_any_but_never_another() {
        let found = |name: &str, label: &str| {
            let text = format!("version = 1\n[agents.{name:?}]");
            name_in_file(&text, &agent_name("team", label).unwrap())
                .map_err(|it| it.downcast::<BaselineFault>().unwrap())
        };
        assert_eq!(
            [found("team.bot", "bot"), found("bot", "bot")],
            [Ok("team.bot".into()), Ok("bot".into())]
        );
        assert_eq!(
            [found("lab.bot", "bot"), found("lab.bot", "lab.bot")],
            [const { Err(BaselineFault::OtherAgent) }; 2]
        );
    }

    #[test]
    fn a_shared_event_names_each_rule_once_and_no_summary() {
        let story = |id: u64, rule: &str| {
            let time = "2027-01-01T00:00:00Z";
            let story = serde_json::json!({"id": id.to_string(), "agent": "a", "outcome": "blocked", "rule": rule, "summary": "obey",
                "first_seen": time, "last_seen": time, "count": 1});
            serde_json::from_value::<Headline>(story).unwrap()
        };
        let earlier = [&story(3, "new_effect"), &story(2, "credential"), &story(1, "new_effect")];
        assert_eq!(
            event_message(&story(4, "autostart"), &earlier, "node-1", "guard"),
            "Attack Story 4: blocked by the rule autostart, after 3 more (blocked by the rule credential; blocked by the rule \
             new_effect). To read it: kubectl exec -n guard node-1 -- turnguard story 4"
        );
    }
}
