//! Which fields of results feed which arguments: how that is counted in learning, and what it then excuses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Baseline, MOST_TOOLS, Standing};
use crate::flow::Flow;
use crate::judgement::ValueRole;
use crate::observation::{Observation, TracedValue};
use crate::provenance::fields::WHOLE_RESULT;
use crate::provenance::{FieldLabels, SeenIn};

/// A flow is proposed once so many values of one shape have come from free text, if that is half of all.
const FEWEST_VALUES: u64 = 2;
/// For each tool, and again for each of its arguments.
const MOST_FLOWS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FlowTally {
    new_values: u64,
    flows: Vec<(Flow, u64)>,
}

impl FlowTally {
    /// Words can say what to do, so they flow only into a tool that reads.
    pub fn usual(&self, only_reads: bool) -> impl Iterator<Item = &(Flow, u64)> {
        let mut by_shape = BTreeMap::<_, u64>::new();
        self.flows
            .iter()
            .for_each(|(flow, count)| *by_shape.entry(flow.shape).or_default() += count);
        let fewest = FEWEST_VALUES.max(self.new_values.div_ceil(2));
        self.flows.iter().filter(move |(flow, _)| {
            by_shape[&flow.shape] >= fewest && (only_reads || flow.shape.is_opaque())
        })
    }
}

impl Baseline {
    /// Whether all the free text that holds the value is such as usually feeds its argument.
    ///
    /// Tools that return records with the same field, as for new and for old mail, count as one.
    pub(crate) fn has_flow(&self, tool: &str, value: &TracedValue) -> bool {
        let flows = self.values(tool, &value.argument).map(|it| &it.flows);
        let Some(flows) = flows.filter(|it| !it.is_empty() && value.role == ValueRole::Plain)
        else {
            return false;
        };
        let mut in_text =
            value.sightings.iter().filter(|it| self.standing(tool, value, it).is_text());
        !value.unsearched
            && in_text.all(|sighting| {
                let SeenIn::Result(source) = &sighting.place else { return false };
                flows.iter().any(|flow| {
                    (flow.shape, &flow.field) == (value.shape, &source.field)
                        && (flow.tool == source.tool || flow.field != WHOLE_RESULT)
                })
            })
    }

    pub(crate) fn count_flows(&mut self, call: &Observation) {
        if !self.is_open_ended()
            || (self.tallies.len() >= MOST_TOOLS && !self.tallies.contains_key(&call.tool))
        {
            return;
        }
        let is_plain = |value: &&TracedValue| value.role == ValueRole::Plain;
        for value in Vec::from_iter(self.new_values(call).filter(is_plain)) {
            let flow = match self.best(&call.tool, value).map(|(it, at)| (it, &at.place)) {
                Some((Standing::Text | Standing::AskingText, SeenIn::Result(source)))
                    if self.has_label(&source.tool, &source.field) =>
                {
                    Some(Flow {
                        tool: source.tool.clone(),
                        field: source.field.clone(),
                        shape: value.shape,
                    })
                }
                _ => None,
            };
            let tallies = &mut self.tallies.entry(call.tool.clone()).or_default().flows;
            if tallies.len() == MOST_FLOWS && !tallies.contains_key(&value.argument) {
                continue;
            }
            let FlowTally { new_values, flows } =
                tallies.entry(value.argument.clone()).or_default();
            *new_values += 1;
            match flows.iter().position(|(known, _)| Some(known) == flow.as_ref()) {
                Some(at) => flows[at].1 += 1,
                None if flows.len() < MOST_FLOWS => flows.extend(flow.map(|it| (it, 1))),
                None => {}
            }
        }
    }
}
