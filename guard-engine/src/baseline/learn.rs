//! How a baseline grows: by learning, and by an operator's approval.

use std::collections::{BTreeMap, BTreeSet};

use super::{Baseline, FieldLabel, MOST_TOOLS, argument_of};
use crate::budget::Budget;
use crate::effects::{Argument, Effect, Footprint, is_done_once};
use crate::json::Node;
use crate::judgement::{CallRule, Deviation, Origin, ValueRole};
use crate::observation::{Observation, TracedValue};
use crate::provenance::fields::{self, WHOLE_RESULT};
use crate::provenance::{FieldLabels, Fit, SeenIn, SentCall};

// Learning stops at these sizes, and what it leaves out stays new. Approvals and imports are not limited.
/// For each tool.
const MOST_ARGUMENTS: usize = 256;
const MOST_FIELDS: usize = 512;
/// For each argument.
const MOST_VALUES: usize = 1000;
const MOST_DESTINATIONS: usize = 20_000;

/// Whose effect is being learned.
#[derive(Clone, Copy, Debug)]
pub enum EffectOwner<'a> {
    Runtime,
    Tool(&'a str),
    /// A call for which [`learn`](crate::learning::learn) returned this id.
    Pending(&'a str),
}

impl Baseline {
    pub(crate) fn learn_order(&mut self, call: &Observation) {
        if let Some(tally) = call.listed_by.as_ref().and_then(|tool| self.tallies.get_mut(tool)) {
            tally.listed += 1;
        }
        if let Some(tool) = bounded(&mut self.precedent.tools, &call.tool, MOST_TOOLS) {
            insert_bounded(&mut tool.after, &call.previous, MOST_TOOLS);
            let tally = self.tallies.entry(call.tool.clone()).or_default();
            tally.capability = tally.capability.max(Some(call.capability));
        }
    }

    /// Returns whether what the agent may do has grown.
    pub fn learn_effect(
        &mut self,
        owner: EffectOwner,
        effect: &Effect,
        arguments: &[Argument],
    ) -> bool {
        let for_runtime = is_done_once(effect) && self.precedent.runtime_effects.learn(effect, &[]);
        let for_owner = match owner {
            EffectOwner::Runtime => self.precedent.runtime_effects.learn(effect, arguments),
            EffectOwner::Tool(tool) => bounded(&mut self.precedent.effects, tool, MOST_TOOLS)
                .is_some_and(|footprint| footprint.learn(effect, arguments)),
            EffectOwner::Pending(id) => {
                if let Some(pending) = self.pending.get_mut(id) {
                    pending.effects.learn(effect, arguments);
                }
                false
            }
        };
        for_runtime || for_owner
    }

    /// Makes an MCP tool definition precedent. Returns whether it was new.
    pub(crate) fn pin(&mut self, tool: &str, digest: &str) -> bool {
        bounded(&mut self.precedent.definitions, tool, MOST_TOOLS)
            .is_some_and(|pinned| insert_bounded(pinned, digest, MOST_VALUES))
    }

    /// Makes a deviation precedent.
    pub fn approve(&mut self, deviation: &Deviation) {
        let (name, key) = (deviation.tool.clone(), deviation.key.clone());
        if deviation.rule == CallRule::ChangedDefinition {
            self.precedent.definitions.entry(name).or_default().insert(key);
            return;
        }
        if deviation.rule == CallRule::KnownSecret {
            self.precedent.secrets.entry(name).or_default().insert(key);
            return;
        }
        let tool = self.precedent.tools.entry(name).or_default();
        match (deviation.role, &deviation.argument) {
            (Some(ValueRole::Program | ValueRole::Step), _) => tool.programs.insert(key),
            (Some(role), _) if role.is_target() => tool.targets.insert(key),
            (Some(role), Some(argument)) => {
                if role.is_destination() {
                    self.precedent.destinations.insert(key.clone());
                }
                tool.arguments.entry(argument.clone()).or_default().values.insert(key)
            }
            _ => !key.is_empty() && tool.after.insert(key),
        };
    }

    /// Makes an effect precedent for a tool or, without one, for the runtime. Returns whether anything grew.
    pub fn approve_effect(
        &mut self,
        tool: Option<&str>,
        effect: &Effect,
        arguments: &[Argument],
    ) -> bool {
        self.footprint_mut(tool).approve(effect, arguments)
    }

    pub(crate) fn footprint_mut(&mut self, tool: Option<&str>) -> &mut Footprint {
        match tool {
            Some(tool) => self.precedent.effects.entry(tool.to_owned()).or_default(),
            None => &mut self.precedent.runtime_effects,
        }
    }

    /// The fields of a result, each with whether it held free text.
    pub(crate) fn fields_of(
        call: &SentCall,
        content: Node,
        budget: &Budget,
    ) -> BTreeMap<String, bool> {
        let mut found = BTreeMap::new();
        // A field that is not reached stays without a label, which trusts nothing.
        let _ = fields::visit(content, &|key| call.echoes(key), budget, &mut |field| {
            if let Some(prose) = bounded(&mut found, field.path, 2 * MOST_FIELDS) {
                *prose |= field.prose;
            }
        });
        found
    }

    pub(crate) fn learn_fields(&mut self, tool: &str, fields: &BTreeMap<String, bool>) {
        let Some(tool) = self.precedent.tools.get_mut(tool) else { return };
        for (path, &prose) in fields {
            if let Some(label) = bounded(&mut tool.fields, path, MOST_FIELDS)
                && prose
                && *label == FieldLabel::Structured
            {
                *label = FieldLabel::FreeText;
            }
        }
    }

    pub(crate) fn learn_values(&mut self, call: &Observation, changes_state: bool) {
        if !self.knows_tool(&call.tool) {
            return;
        }
        let mut used = BTreeSet::new();
        for value in &call.values {
            let directs = value.role == ValueRole::Fetch
                || (changes_state
                    && matches!(value.role, ValueRole::Destination | ValueRole::Name));
            if directs {
                self.credit_fields(call, value, changes_state);
            }
            let Some(tool) = self.precedent.tools.get_mut(&call.tool) else { return };
            match value.role {
                ValueRole::Program | ValueRole::Step => {
                    insert_bounded(&mut tool.programs, &value.key, MOST_VALUES)
                }
                role if role.is_target() => {
                    insert_bounded(&mut tool.targets, &value.key, MOST_VALUES)
                }
                role if role.is_destination() => {
                    directs
                        && insert_bounded(
                            &mut self.precedent.destinations,
                            &value.key,
                            MOST_DESTINATIONS,
                        )
                }
                _ => bounded(&mut tool.arguments, &value.argument, MOST_ARGUMENTS).is_some_and(
                    |known| {
                        used.insert(&value.argument);
                        insert_bounded(&mut known.values, &value.key, MOST_VALUES)
                    },
                ),
            };
        }
        let tally = self.tallies.entry(call.tool.clone()).or_default();
        for argument in used {
            *tally.uses.entry(argument.clone()).or_default() += 1;
        }
    }

    /// Counts the fields that held a destination which the call was directed at.
    fn credit_fields(&mut self, call: &Observation, value: &TracedValue, changes_state: bool) {
        let given = self.origin(&call.tool, value) == Origin::Prompt;
        for sighting in value.sightings.iter().filter(|sighting| sighting.fit != Fit::Loose) {
            let SeenIn::Result(source) = &sighting.place else { continue };
            if !self.has_label(&source.tool, &source.field) {
                continue;
            }
            // A plain-text result or a fetched page may hold anyone's links, so following one earns its field no label.
            let followed = value.role == ValueRole::Fetch
                && !given
                && !changes_state
                && source.tool != call.tool
                && source.field != WHOLE_RESULT;
            let tally = self.tallies.entry(source.tool.clone()).or_default();
            if !sighting.prose {
                let fed = tally.fed.entry(source.field.clone()).or_default();
                insert_bounded(fed, &argument_of(&call.tool, &value.argument), MOST_ARGUMENTS);
            }
            let counts = match (sighting.prose, followed) {
                (false, _) => &mut tally.supplied,
                (true, true) => &mut tally.followed,
                (true, false) => continue,
            };
            *counts.entry(source.field.clone()).or_default() += 1;
        }
    }
}

fn bounded<'a, T: Default>(
    map: &'a mut BTreeMap<String, T>,
    key: &str,
    most: usize,
) -> Option<&'a mut T> {
    if map.len() < most && !map.contains_key(key) {
        map.insert(key.to_owned(), T::default());
    }
    map.get_mut(key)
}

fn insert_bounded(set: &mut BTreeSet<String>, item: &str, most: usize) -> bool {
    set.len() < most && !set.contains(item) && set.insert(item.to_owned())
}
