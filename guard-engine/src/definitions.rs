//! The tool definitions that a server has offered, and that differ from the pinned ones.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::baseline::Baseline;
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
