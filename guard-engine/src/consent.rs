//! What the user has allowed in one session, by a yes or by typing a host, and what the kernel has refused there.

use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::effects::EffectRule;
use crate::ids::TreeId;
use crate::judgement::Deviation;
use crate::profile::Endpoint;
use crate::values::fingerprint;

/// Of each kind. Past that, the user is asked again.
const MOST_ALLOWED: usize = 256;
const MOST_TYPED: usize = 64;
/// So many calls are remembered to have had an effect denied, each with so many rules.
const MOST_REFUSED: usize = 16;
const MOST_RULES: usize = 4;

/// It belongs to one process tree, so a session that is resumed later asks again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Consent {
    tree: TreeId,
    /// Digests.
    values: BTreeSet<String>,
    effects: BTreeSet<EffectRule>,
    /// Oldest first. Prompts stay off the disk, and so do these.
    #[serde(skip)]
    typed: VecDeque<Endpoint>,
    /// By what tells a repeat of the call.
    #[serde(skip)]
    refused: VecDeque<(String, Vec<EffectRule>)>,
}

/// A destination is the user's own whichever tool names it.
fn key_of(deviation: &Deviation) -> String {
    match deviation.role {
        Some(role) if role.is_destination() || role.is_target() => fingerprint(&deviation.key),
        _ => deviation.fold_key(),
    }
}

impl Consent {
    pub fn enter(&mut self, tree: TreeId) {
        if self.tree != tree {
            *self = Self { tree, ..Self::default() };
        }
    }

    pub fn to_store(&self) -> Option<Self> {
        let Self { tree, values, effects, .. } = self;
        (!values.is_empty() || !effects.is_empty()).then(|| Self {
            tree: *tree,
            values: values.clone(),
            effects: effects.clone(),
            ..Self::default()
        })
    }

    pub fn allows(&self, deviation: &Deviation) -> bool {
        // A destination is also its argument's whole value, and a question names it once.
        let as_destination = || deviation.role.map(|_| fingerprint(&deviation.key));
        !self.values.is_empty()
            && [Some(key_of(deviation)), as_destination()]
                .iter()
                .flatten()
                .any(|it| self.values.contains(it))
    }

    pub fn allow(&mut self, deviations: &[Deviation], effects: &[EffectRule]) {
        let room = |used: usize| MOST_ALLOWED.saturating_sub(used);
        self.values.extend(deviations.iter().take(room(self.values.len())).map(key_of));
        self.effects.extend(effects.iter().take(room(self.effects.len())).cloned());
        self.refused.iter_mut().for_each(|(_, rules)| rules.retain(|it| !effects.contains(it)));
    }

    pub fn add_typed(&mut self, prompt: &str) {
        for endpoint in Endpoint::all_in(prompt) {
            self.typed.retain(|it| *it != endpoint);
            self.typed.push_back(endpoint);
        }
        self.typed.drain(..self.typed.len().saturating_sub(MOST_TYPED));
    }

    pub fn has_typed(&self, host: &str) -> bool {
        self.typed.iter().any(|it| it.host == host)
    }

    /// What each call of the session may do.
    pub fn grants(&self) -> impl Iterator<Item = EffectRule> {
        self.effects.iter().cloned().chain(self.typed.iter().filter_map(Endpoint::rule))
    }

    pub fn add_refused(&mut self, call: &str, rules: Vec<EffectRule>) {
        let known =
            self.refused.iter().position(|it| it.0 == call).and_then(|at| self.refused.remove(at));
        let (call, mut all) = known.unwrap_or_else(|| (call.to_owned(), Vec::new()));
        for rule in rules {
            if all.len() < MOST_RULES && !all.contains(&rule) {
                all.push(rule);
            }
        }
        self.refused.truncate(MOST_REFUSED - 1);
        self.refused.push_front((call, all));
    }

    pub fn refused(&self, call: &str) -> &[EffectRule] {
        self.refused.iter().find(|it| it.0 == call).map_or(&[], |it| &it.1)
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        256 * (self.values.len()
            + self.effects.len()
            + self.typed.len()
            + MOST_RULES * self.refused.len())
    }
}
