//! The `[reflection]` table of the configuration.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Attestation, AttestationRecord, PublicKey, ScanRule};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReflectionSettings {
    pub require_markers: bool,
    pub require_scan: bool,
    pub mark: bool,
    /// Ids of built-in rules to leave out.
    pub disabled_rules: Vec<String>,
    pub rules: Vec<ScanRule>,
    pub tools: BTreeMap<String, ToolSettings>,
}

/// A switch left out here takes its value from [`ReflectionSettings`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolSettings {
    pub require_markers: Option<bool>,
    pub require_scan: Option<bool>,
    pub mark: Option<bool>,
    /// The key of the tool's author. It is pinned for this tool alone.
    pub key: Option<PublicKey>,
    pub attestation: Option<Attestation>,
}

#[derive(Clone, Debug)]
pub(super) struct ToolGates {
    pub require_markers: bool,
    pub require_scan: bool,
    pub mark: bool,
    pub attestation: Option<AttestationRecord>,
}

impl ReflectionSettings {
    pub(super) fn policy(&self, tool: &str, own: &ToolSettings) -> ToolGates {
        ToolGates {
            require_markers: own.require_markers.unwrap_or(self.require_markers),
            require_scan: own.require_scan.unwrap_or(self.require_scan),
            mark: own.mark.unwrap_or(self.mark),
            attestation: (own.attestation.as_ref())
                .map(|attestation| AttestationRecord::check(attestation, tool, own.key)),
        }
    }
}
