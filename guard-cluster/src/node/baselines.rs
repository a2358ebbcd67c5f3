//! Gives the daemon the ConfigMap of each agent that has a container on this node, and then those containers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use guard_engine::baseline::BaselineImport;
use guard_engine::pods::{
    self, BASELINE_KEY, BASELINE_LABEL, BaselineFault, Container, SIGNATURE_KEY, agent_name,
};
use guard_engine::settings::AgentName;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use turnguard::admin::{Phase, Request, Status};
use turnguard::containers;

use super::daemon::ask;
use super::events::EventWriter;

pub struct NodeBaselines {
    store: Store<ConfigMap>,
    /// By each ConfigMap's uid: what was last tried, and why that is not in force.
    tried: BTreeMap<String, (ConfigMapState, Option<String>)>,
}

/// Its version, and whether it is its agent's oldest.
type ConfigMapState = (Option<String>, bool);

fn agent_of(map: &ConfigMap) -> Option<AgentName> {
    agent_name(&map.namespace()?, map.labels().get(BASELINE_LABEL)?).ok()
}

async fn import(map: &ConfigMap, agent: &AgentName) -> Result<()> {
    let value = |key| map.data.as_ref()?.get(key).cloned();
    let text = value(BASELINE_KEY).context(BaselineFault::Invalid)?;
    let only = Some(pods::name_in_file(&text, agent)?);
    let file = BaselineImport {
        text,
        signature: value(SIGNATURE_KEY),
        only,
        renamed: Some(agent.to_string()),
    };
    ask(Request::ImportFile(file)).await.context(BaselineFault::NotTaken)
}

impl NodeBaselines {
    pub fn new(store: Store<ConfigMap>) -> Self {
        Self { store, tried: BTreeMap::new() }
    }

    /// For a daemon that has started anew.
    pub fn forget(&mut self) {
        self.tried.clear();
    }

    fn is_listed(&self) -> bool {
        self.store.wait_until_ready().now_or_never().is_some()
    }

    /// Returns why each container that is not enrolled is not, by its id.
    pub async fn apply(&mut self, events: &EventWriter) -> Result<BTreeMap<String, String>> {
        let running = BTreeSet::from_iter(containers::read()?.into_iter().map(|it| it.agent));
        let mut maps = self.store.state();
        maps.sort_by_key(|it| (it.creation_timestamp(), it.name_any()));
        self.tried.retain(|uid, _| maps.iter().any(|it| it.metadata.uid.as_ref() == Some(uid)));
        let (mut served, mut refused) = (BTreeSet::new(), BTreeMap::new());
        for map in maps {
            let Some((agent, uid)) =
                agent_of(&map).filter(|it| running.contains(it)).zip(map.uid())
            else {
                continue;
            };
            let state = (map.resource_version(), served.insert(agent.clone()));
            if self.tried.get(&uid).is_none_or(|it| it.0 != state) {
                // An import would introduce its agent, past the limit of names that a namespace has.
                ask::<serde_json::Value>(Request::FollowContainers).await?;
                let Status { agents, .. } = ask(Request::Status).await?;
                if agents.iter().all(|it| it.name != agent.as_str()) {
                    continue;
                }
                let error = if state.1 {
                    import(&map, &agent).await.err()
                } else {
                    Some(BaselineFault::Duplicate.into())
                };
                // A daemon that is down has refused nothing.
                ask::<serde_json::Value>(Request::HostKey).await?;
                if let Some(fault) = error.as_ref().and_then(|it| it.downcast_ref()) {
                    events.refused(&map, *fault);
                }
                self.tried.insert(
                    uid.clone(),
                    (state, error.map(|it| format!("{}: {it:#}", map.name_any()))),
                );
            }
            refused.extend(self.tried[&uid].1.clone().map(|it| (agent.to_string(), it)));
        }
        ask::<()>(Request::RefusedBaselines(refused)).await?;
        ask(Request::FollowContainers).await
    }

    pub async fn admit(
        &mut self,
        events: &EventWriter,
        container: &Container,
        needs_baseline: bool,
    ) -> Result<()> {
        // Looked at first, since the list may arrive meanwhile.
        let has_none = self.is_listed()
            && self.store.state().iter().all(|it| agent_of(it).as_ref() != Some(&container.agent));
        if let Some(cause) = self.apply(events).await?.remove(&container.id) {
            bail!(cause);
        }
        let Status { agents, .. } = ask(Request::Status).await?;
        let is_sealed = agents
            .iter()
            .any(|it| it.name == container.agent.as_str() && it.phase == Phase::Sealed);
        container.check_start(is_sealed, has_none && !needs_baseline)
    }
}
