//! Combining baselines.

use std::mem::take;

use super::{Baseline, FieldLabel, Tool};
use crate::capability::Capability;
use crate::names;

impl Baseline {
    /// Replaces the baseline with one that was read from text. Where that has no effects or no pinned
    /// definitions at all, as after `learn`, the present ones stay.
    pub fn import(&mut self, other: Self) {
        let mut new = other.precedent;
        if new.effects.is_empty() && new.runtime_effects.is_empty() {
            new.effects = take(&mut self.precedent.effects);
            new.runtime_effects = take(&mut self.precedent.runtime_effects);
        }
        if new.definitions.is_empty() {
            new.definitions = take(&mut self.precedent.definitions);
        }
        self.precedent = new;
        self.tallies.clear();
    }

    /// Lays the baseline over a profile's. Its own labels stand. The profile's effects reach the kernel by tree.
    pub(crate) fn add_profile(&mut self, profile: &Self) {
        let (own, profile) = (&mut self.precedent, &profile.precedent);
        (own.open_ended, own.any_tool) = (profile.open_ended, profile.any_tool);
        for (name, tool) in &profile.tools {
            let known = own.tools.entry(name.clone()).or_default();
            known.changes_state = known.changes_state.or(tool.changes_state);
        }
    }

    /// Adds another host's precedent. Where labels disagree the stricter stands, so the order does not matter.
    pub fn merge(&mut self, other: Self) {
        let (own, other) = (&mut self.precedent, other.precedent);
        own.trust_prompts &= other.trust_prompts;
        own.open_ended &= other.open_ended;
        own.any_tool &= other.any_tool;
        own.destinations.extend(other.destinations);
        own.runtime_effects.extend(other.runtime_effects.rules());
        for (tool, digests) in other.definitions {
            own.definitions.entry(tool).or_default().extend(digests);
        }
        for (tool, secrets) in other.secrets {
            own.secrets.entry(tool).or_default().extend(secrets);
        }
        for (tool, footprint) in other.effects {
            own.effects.entry(tool).or_default().extend(footprint.rules());
        }
        for (name, tool) in other.tools {
            match own.tools.get_mut(&name) {
                Some(known) => known.merge(tool, &name),
                None => _ = own.tools.insert(name, tool),
            }
        }
    }
}

impl Tool {
    /// A label that one side leaves out takes part as its default.
    fn merge(&mut self, other: Self, name: &str) {
        let merged = |field: &String| {
            (field.clone(), self.field_label(field).stricter(other.field_label(field)))
        };
        self.fields = self.fields.keys().chain(other.fields.keys()).map(merged).collect();
        // What a field has fed is precedent, so it adds up. A limit on either side stands.
        for (field, fed) in other.feeds {
            self.feeds.entry(field).or_default().extend(fed);
        }
        let can = |label: Option<Capability>| {
            label.unwrap_or(Capability::of_name(name).max(Capability::Change))
        };
        self.can = self.can.or(other.can).map(|_| can(self.can).max(can(other.can)));
        self.lists_tools = self.lists_tools.min(other.lists_tools);
        self.targets.extend(other.targets);
        self.changes_state = stricter(self.changes_state, other.changes_state, true);
        self.sensitive = stricter(self.sensitive, other.sensitive, names::is_sensitive(name));
        self.after.extend(other.after);
        self.programs.extend(other.programs);
        for (name, argument) in other.arguments {
            let own = self.arguments.entry(name).or_default();
            own.closed = stricter(own.closed, argument.closed, false);
            own.values.extend(argument.values);
            own.flows.extend(argument.flows);
        }
    }
}

/// For a label that denies more when it is true.
fn stricter(one: Option<bool>, other: Option<bool>, default: bool) -> Option<bool> {
    std::cmp::max_by_key(one, other, |label| (label.unwrap_or(default), label.is_some()))
}

impl FieldLabel {
    /// The widest label that permits nothing which either of the two forbids.
    fn stricter(self, other: Self) -> Self {
        use FieldLabel::{FreeText, Structured, Trusted, TrustedValue};
        match (self, other) {
            (Trusted, label) | (label, Trusted) => label,
            (Structured, TrustedValue) | (TrustedValue, Structured) => Structured,
            _ if self == other => self,
            // `links` lets links be followed, and `structured` is never taken for free text, so neither is the stricter.
            _ => FreeText,
        }
    }
}
