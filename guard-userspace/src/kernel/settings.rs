//! The parts of the configuration that the probes act on.

use std::net::IpAddr;

use serde::Deserialize;

/// The `[kernel]` table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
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

impl Default for Settings {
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

/// One `[[grants]]` entry. It lifts a fixed rule for one path.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub path: String,
    /// `runtime`, or the path of a root-owned program.
    pub to: String,
    /// Every agent, when absent.
    pub agent: Option<String>,
}
