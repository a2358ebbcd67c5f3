//! Gives a tree what its agent's profile permits: at its enrolment, and as its calls add checkouts.

use super::action::Action;
use super::agent::Agent;
use super::host::HostState;
use crate::effects::Pattern;
use crate::ids::{RequestId, TreeId};
use crate::judgement::{CallRule, Deviation};
use crate::profile::Surroundings;
use crate::stored::AgentRecord;

/// The destinations of so many trees of an agent are stored. The calls of an earlier one are asked about them.
const KEPT_TREES: usize = 32;

pub fn enrol(
    agent: &mut Agent,
    host: &mut HostState,
    (request, tree): (RequestId, TreeId),
    found: Option<Surroundings>,
) {
    let Some(profile) = agent.layers.profile else { return };
    let rules = Box::new(Surroundings::rules(profile, found.as_ref()));
    if host.settings.proxied_as(&agent.record.name).is_some() {
        let hosts = [&rules.all, &rules.runtime].map(|all| {
            all.iter().filter(|it| matches!(it.pattern, Pattern::Host(..))).cloned().collect()
        });
        keep_latest(&mut agent.record.tree_hosts, tree, hosts);
    }
    host.actions.push(Action::AddTreeRules { tree, rules, request: Some(request) });
    let Some(found) = found else { return };
    keep_latest(&mut agent.record.destinations, tree, found.destinations());
    agent.tree(host, tree).neighbours = found.into_neighbours();
    agent.unsaved.record = true;
}

fn keep_latest<T>(known: &mut Vec<(TreeId, T)>, tree: TreeId, value: T) {
    known.retain(|(own, _)| *own != tree);
    known.drain(..known.len().saturating_sub(KEPT_TREES - 1));
    known.push((tree, value));
}

pub fn add_checkouts(agent: &mut Agent, host: &mut HostState, tree: TreeId, folders: &[String]) {
    for folder in folders {
        let rules = agent.tree(host, tree).neighbours.claim(folder).map(Box::new);
        host.actions.extend(rules.map(|rules| Action::AddTreeRules { tree, rules, request: None }));
    }
}

impl AgentRecord {
    /// Whether it is a registry or a remote of this tree.
    pub(super) fn has_destination(&self, tree: TreeId, name: &str) -> bool {
        self.destinations.iter().any(|(own, names)| *own == tree && names.contains(name))
    }

    pub(super) fn excuses(&self, tree: TreeId, deviation: &Deviation) -> bool {
        deviation.rule == CallRule::NewDestination && self.has_destination(tree, &deviation.key)
    }
}
