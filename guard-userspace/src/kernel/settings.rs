//! The parts of the configuration that the probes act on.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use guard_engine::ids::AgentId;
use serde::{Deserialize, Serialize};

use super::pattern::validate;

/// What a grant's `to` says to mean the agent's runtime.
pub const RUNTIME: &str = "runtime";
const MAX_SIZE: u32 = 1 << 24;

/// The `[kernel]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KernelSettings {
    /// Off, calls are judged and can be enforced, but effects are not.
    pub probes: bool,
    /// Paths that are credentials besides the built-in ones.
    pub credentials: Vec<String>,
    /// Addresses that are credentials besides the cloud metadata services.
    pub credential_addresses: Vec<IpAddr>,
    /// Programs that start an agent's runtime as their child.
    pub launchers: Vec<String>,
    pub max_tasks: u32,
    pub max_rules: u32,
    pub max_marks: u32,
    pub max_addresses: u32,
    pub max_open_calls: u32,
    pub ring_kib: u32,
}

impl Default for KernelSettings {
    fn default() -> Self {
        Self {
            probes: true,
            credentials: Vec::new(),
            credential_addresses: Vec::new(),
            launchers: Vec::new(),
            max_tasks: 65_536,
            max_rules: 262_144,
            max_marks: 65_536,
            max_addresses: 16_384,
            max_open_calls: 4096,
            ring_kib: 4096,
        }
    }
}

impl KernelSettings {
    pub fn check(&self) -> Result<()> {
        self.credentials.iter().chain(&self.launchers).try_for_each(|path| validate(path))?;
        let sizes = [
            self.max_tasks,
            self.max_rules,
            self.max_marks,
            self.max_addresses,
            self.max_open_calls,
            self.ring_kib,
        ];
        ensure!(
            sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)),
            "each size is from 1 to {MAX_SIZE}"
        );
        Ok(())
    }
}

/// One `[[grants]]` entry. It lifts a fixed rule for one path or address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub path: String,
    /// `runtime`, or the path of a root-owned program.
    pub to: String,
    /// Every agent, when absent.
    pub agent: Option<String>,
    /// Its path was found where an agent can write, so a symbolic link there is not followed.
    #[serde(skip)]
    pub is_expanded: bool,
    /// The agent in whose workspace that was.
    #[serde(skip)]
    pub found_for: Option<AgentId>,
}
