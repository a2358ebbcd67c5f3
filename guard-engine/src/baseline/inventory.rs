//! Where outsiders' text can enter an agent, and what the agent could be made to do.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::{Baseline, Baselines, FieldLabel};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub agent: String,
    /// Untrusted fields times state-changing tools.
    pub score: usize,
    pub untrusted_fields: usize,
    pub state_changing_tools: usize,
    pub tools: Vec<ToolInventory>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolInventory {
    pub name: String,
    pub changes_state: bool,
    pub sensitive: bool,
    pub free_text_fields: Vec<String>,
    pub trusted_fields: Vec<String>,
    pub closed_arguments: Vec<String>,
}

impl Baseline {
    /// A tool that has no labels yet is listed with those that sealing would give it.
    pub fn inventory(&self, agent: &str) -> Inventory {
        let mut labelled = self.clone();
        labelled.seal();
        let tools = labelled.precedent.tools.iter().map(|(name, tool)| {
            let fields = |labels: &[FieldLabel]| {
                let matching = tool.fields.iter().filter(|(_, label)| labels.contains(label));
                matching.map(|(field, _)| field.clone()).collect()
            };
            let closed =
                tool.arguments.keys().filter(|argument| labelled.is_closed(name, argument));
            ToolInventory {
                name: name.clone(),
                changes_state: labelled.changes_state(name),
                sensitive: labelled.is_sensitive(name),
                free_text_fields: fields(&[FieldLabel::FreeText, FieldLabel::Links]),
                trusted_fields: fields(&[FieldLabel::Trusted, FieldLabel::TrustedValue]),
                closed_arguments: closed.cloned().collect(),
            }
        });
        let tools: Vec<_> = tools.collect();
        let untrusted_fields = tools.iter().map(|tool| tool.free_text_fields.len()).sum();
        let state_changing_tools = tools.iter().filter(|tool| tool.changes_state).count();
        let score = untrusted_fields * state_changing_tools;
        Inventory { agent: agent.to_owned(), score, untrusted_fields, state_changing_tools, tools }
    }
}

/// The most exposed agent first.
pub fn rank(baselines: &Baselines) -> Vec<Inventory> {
    let mut ranked: Vec<_> =
        baselines.iter().map(|(agent, baseline)| baseline.inventory(agent)).collect();
    ranked.sort_by_key(|inventory| Reverse(inventory.score));
    ranked
}
