//! Combining baselines.

use std::mem::take;

use super::{Baseline, Tool};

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

    /// Adds another host's precedent. Where labels disagree the stricter stands, so the order does not matter.
    pub fn merge(&mut self, other: Self) {
        let (own, other) = (&mut self.precedent, other.precedent);
        own.trust_prompts &= other.trust_prompts;
        own.destinations.extend(other.destinations);
        own.runtime_effects.extend(other.runtime_effects.rules().cloned());
        for (tool, digests) in other.definitions {
            own.definitions.entry(tool).or_default().extend(digests);
        }
        for (tool, footprint) in other.effects {
            own.effects.entry(tool).or_default().extend(footprint.rules().cloned());
        }
        for (name, tool) in other.tools {
            own.tools.entry(name).or_default().merge(tool);
        }
    }
}

impl Tool {
    fn merge(&mut self, other: Self) {
        self.changes_state = self.changes_state.max(other.changes_state);
        self.sensitive = self.sensitive.max(other.sensitive);
        self.after.extend(other.after);
        self.programs.extend(other.programs);
        for (name, argument) in other.arguments {
            let own = self.arguments.entry(name).or_default();
            own.closed = own.closed.max(argument.closed);
            own.values.extend(argument.values);
        }
        for (field, label) in other.fields {
            let own = self.fields.entry(field).or_default();
            *own = label.max(*own);
        }
    }
}
