//! What is kept of the tool definitions that servers have offered.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::baseline::Baseline;
use crate::capability::Capability;
use crate::judgement::Deviation;
use crate::names::same_tool;

/// Past this many for one tool, the newest takes the last place. Only pinned tools can change, which bounds the tools.
const MOST_DIGESTS: usize = 16;

/// Digests, by tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangedDefinitions(BTreeMap<String, Vec<String>>);

impl ChangedDefinitions {
    pub fn add(&mut self, changed: &[Deviation]) {
        for Deviation { tool, key, .. } in changed {
            let digests = self.0.entry(tool.clone()).or_default();
            if !digests.contains(key) {
                digests.truncate(MOST_DIGESTS - 1);
                digests.push(key.clone());
            }
        }
    }

    /// Takes a new list of tools in place of what was known of them. Returns whether anything differs.
    pub fn replace(&mut self, listed: &[&str], changed: &[Deviation]) -> bool {
        let before = self.clone();
        listed.iter().for_each(|&tool| drop(self.0.remove(tool)));
        self.add(changed);
        *self != before
    }

    /// Those of this tool that have not become precedent since.
    pub fn of(&self, tool: &str, baseline: &Baseline) -> Vec<Deviation> {
        let own = self.0.iter().filter(|(changed, _)| same_tool(changed, tool));
        let digests = own.flat_map(|(tool, digests)| digests.iter().map(move |it| (tool, it)));
        digests.filter_map(|(tool, digest)| baseline.check_definition(tool, digest)).collect()
    }
}

const MOST_OFFERED: usize = 1024;
const LONGEST_OFFERED: usize = 128;

/// What tools can do by their definitions, where that is more than their names tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferedTools {
    tools: BTreeMap<String, Capability>,
    /// A grave tool found no room, so any that is not listed may be that one.
    is_full: bool,
}

impl OfferedTools {
    /// The gravest stands, so that one server cannot speak for another's tool. Returns whether anything differs.
    pub fn add(&mut self, tool: &str, capability: Capability) -> bool {
        let before = (self.tools.get(tool).copied(), self.is_full);
        if before.0.is_some() || (self.tools.len() < MOST_OFFERED && tool.len() <= LONGEST_OFFERED)
        {
            self.tools.insert(tool.to_owned(), capability.max(before.0.unwrap_or(capability)));
        } else {
            self.is_full |= capability.is_grave();
        }
        before != (self.tools.get(tool).copied(), self.is_full)
    }

    pub fn of(&self, tool: &str) -> Option<Capability> {
        let own = self.tools.iter().filter(|(offered, _)| same_tool(offered, tool));
        own.map(|(_, &capability)| capability).max().or(self.is_full.then_some(Capability::Destroy))
    }
}
