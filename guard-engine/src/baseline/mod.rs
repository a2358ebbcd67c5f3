//! What one agent has precedent for: tools, argument values, call order and each tool's effects.

mod diff;
mod flows;
mod inventory;
mod learn;
mod merge;
mod pending;
mod seal;
mod signed;
mod text;
mod trust;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::diff::{Difference, diff};
pub use self::inventory::{Inventory, ToolInventory, rank};
pub use self::learn::EffectOwner;
pub use self::pending::PendingCall;
pub use self::seal::{Preview, Proposal, Wide};
pub use self::signed::{BaselineImport, sign};
pub use self::text::{ParseError, export, parse};
pub use self::trust::Standing;
use crate::capability::Capability;
use crate::effects::Footprint;
use crate::flow::Flow;
use crate::json::Node;
use crate::judgement::{CallRule, Deviation, ValueRole};
use crate::provenance::FieldLabels;
use crate::provenance::fields::WHOLE_RESULT;
use crate::values::DIGEST;
use crate::{Verdict, names};

/// Learning stops at so many.
const MOST_TOOLS: usize = 4096;
const NEAREST: usize = 3;
/// The most precedents that are compared with a value to find the nearest.
const COMPARED: usize = 256;

/// By agent name.
pub type Baselines = BTreeMap<String, Baseline>;

/// Serialised, this is the stored form. [`export`] writes the one for people.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    version: Version,
    precedent: Precedent,
    /// The evidence for the labels that the next seal proposes, by tool.
    tallies: BTreeMap<String, Tally>,
    pending: BTreeMap<String, PendingCall>,
    /// The configuration's `trust_prompts`, which overrides the baseline's and is never stored with it.
    #[serde(skip)]
    pub(crate) configured_trust: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
struct Version;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        1
    }
}

impl TryFrom<u32> for Version {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        let known = u32::from(Self);
        if number == known {
            return Ok(Self);
        }
        Err(format!("the baseline has version {number}, and this turnguard reads version {known}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Precedent {
    trust_prompts: bool,
    /// A baseline that was stored without it keeps the rules that it was sealed under.
    #[serde(default = "bool::default", skip_serializing_if = "std::ops::Not::not")]
    open_ended: bool,
    /// A new tool of any capability passes, unless free text orders it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    any_tool: bool,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    destinations: BTreeSet<String>,
    #[serde(skip_serializing_if = "Footprint::is_empty")]
    runtime_effects: Footprint,
    /// Digests, by tool. They are kept apart from `tools`, because a tool that was only offered has no precedent.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    definitions: BTreeMap<String, BTreeSet<String>>,
    /// By tool, the known secrets that a call may carry, each as `$NAME` or `$NAME to DESTINATION`. None is ever learned.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    secrets: BTreeMap<String, BTreeSet<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    effects: BTreeMap<String, Footprint>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    tools: BTreeMap<String, Tool>,
}

impl Default for Precedent {
    fn default() -> Self {
        Self {
            trust_prompts: true,
            open_ended: true,
            any_tool: false,
            destinations: BTreeSet::new(),
            runtime_effects: Footprint::default(),
            definitions: BTreeMap::new(),
            secrets: BTreeMap::new(),
            effects: BTreeMap::new(),
            tools: BTreeMap::new(),
        }
    }
}

/// A label that is `None` has been neither proposed nor set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tool {
    #[serde(skip_serializing_if = "Option::is_none")]
    changes_state: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sensitive: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    can: Option<Capability>,
    /// Its results are a catalogue of tools, so naming one there orders no call of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    lists_tools: Option<bool>,
    /// The tools whose calls have come just before this one's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    after: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    programs: BTreeSet<String>,
    /// Packages, repositories, guarded files and operations.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    targets: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    arguments: BTreeMap<String, Values>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    fields: BTreeMap<String, FieldLabel>,
    /// For a `trusted_value` field, the only arguments that its trust reaches, each as `TOOL.ARGUMENT`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    feeds: BTreeMap<String, BTreeSet<String>>,
}

impl Tool {
    /// An outsider can write plain text that parses as fields. So if a tool returns plain text, a new field is free text.
    fn field_label(&self, field: &str) -> FieldLabel {
        match (self.fields.get(field), self.fields.get(WHOLE_RESULT)) {
            (Some(&label), _) => label,
            (None, Some(whole)) if whole.is_free_text() => FieldLabel::FreeText,
            (None, _) => FieldLabel::Structured,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Values {
    #[serde(skip_serializing_if = "Option::is_none")]
    closed: Option<bool>,
    values: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    flows: BTreeSet<Flow>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Tally {
    /// How many calls used each argument.
    uses: BTreeMap<String, u64>,
    /// How many destinations each structured field supplied.
    supplied: BTreeMap<String, u64>,
    /// How many links were followed from each free-text field.
    #[serde(default)]
    followed: BTreeMap<String, u64>,
    /// The arguments that destinations from each field went to.
    #[serde(default)]
    fed: BTreeMap<String, BTreeSet<String>>,
    /// By argument.
    #[serde(default)]
    flows: BTreeMap<String, flows::FlowTally>,
    /// How many new tools its results had listed.
    #[serde(default)]
    listed: u64,
    /// The gravest that any of its calls suggested.
    #[serde(default)]
    capability: Option<Capability>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum FieldLabel {
    #[default]
    Structured,
    /// Whatever it holds is trusted, even free text.
    Trusted,
    /// Its value is trusted, as long as that is no free text.
    TrustedValue,
    /// Free text whose links a reading tool may follow, as written, when the user asks about links.
    Links,
    FreeText,
}

crate::any_case::any_case!(FieldLabel);

impl FieldLabel {
    pub fn trusts(self, prose: bool) -> bool {
        self == Self::Trusted || (self == Self::TrustedValue && !prose)
    }

    pub fn is_free_text(self) -> bool {
        matches!(self, Self::Links | Self::FreeText)
    }
}

impl std::fmt::Display for FieldLabel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Baseline {
    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("every key of a baseline is a string")
    }

    /// Unlike the default, which is there to learn, it passes no new tool as harmless.
    pub fn without_precedent() -> Self {
        let mut empty = Self::default();
        empty.precedent.open_ended = false;
        empty
    }

    pub fn is_open_ended(&self) -> bool {
        self.precedent.open_ended
    }

    pub fn takes_any_tool(&self) -> bool {
        self.precedent.any_tool && self.is_open_ended()
    }

    /// What a tool can do by its labels or, without them, by a guess. Absent unless the baseline is open-ended.
    pub fn capability(&self, tool: &str, guess: Capability) -> Option<Capability> {
        self.is_open_ended().then(|| match self.tool(tool).map(|it| (it.changes_state, it.can)) {
            Some((Some(false), _)) => Capability::Read,
            Some((None, None)) => guess,
            Some((_, Some(can))) => can.max(Capability::ClaimToRead),
            Some((Some(true), None)) => guess.max(Capability::Change),
            None => guess.max(Capability::ClaimToRead),
        })
    }

    pub fn trusts_prompts(&self) -> bool {
        self.configured_trust.unwrap_or(self.precedent.trust_prompts)
    }

    pub fn set_trust_prompts(&mut self, trust: bool) {
        self.precedent.trust_prompts = trust;
    }

    pub fn tools(&self) -> impl Iterator<Item = &str> {
        self.precedent.tools.keys().map(String::as_str)
    }

    pub fn runtime(&self) -> &Footprint {
        &self.precedent.runtime_effects
    }

    pub fn footprint(&self, tool: &str) -> Option<&Footprint> {
        self.precedent.effects.get(tool)
    }

    pub fn footprints(&self) -> impl Iterator<Item = (&str, &Footprint)> {
        self.precedent.effects.iter().map(|(tool, footprint)| (tool.as_str(), footprint))
    }

    pub fn knows_tool(&self, tool: &str) -> bool {
        self.tool(tool).is_some()
    }

    pub fn changes_state(&self, tool: &str) -> bool {
        self.tool(tool).and_then(|tool| tool.changes_state).unwrap_or(true)
    }

    /// Before the seal there is no label yet, so the tool's name decides.
    pub(crate) fn probably_changes_state(&self, tool: &str) -> bool {
        self.tool(tool).and_then(|it| it.changes_state).unwrap_or_else(|| !names::only_reads(tool))
    }

    pub fn is_sensitive(&self, tool: &str) -> bool {
        self.tool(tool).and_then(|tool| tool.sensitive).unwrap_or_else(|| names::is_sensitive(tool))
    }

    pub fn is_closed(&self, tool: &str, argument: &str) -> bool {
        self.values(tool, argument).is_some_and(|values| values.closed == Some(true))
    }

    pub fn field_label(&self, tool: &str, field: &str) -> FieldLabel {
        self.tool(tool).map(|tool| tool.field_label(field)).unwrap_or_default()
    }

    /// The deviation, if definitions are pinned for this tool and none has this digest.
    pub(crate) fn check_definition(&self, tool: &str, digest: &str) -> Option<Deviation> {
        let changed = !self.precedent.definitions.get(tool)?.contains(digest);
        changed
            .then(|| Deviation::of_tool(CallRule::ChangedDefinition, Verdict::Note, tool, digest))
    }

    /// The names of the tool's arguments, and all the values that a call of it has precedent for.
    pub(crate) fn words_of(&self, tool: &str) -> impl Iterator<Item = &String> {
        let own = self.tool(tool).into_iter().flat_map(|tool| {
            let arguments = tool.arguments.iter();
            arguments
                .flat_map(|(name, it)| it.values.iter().chain([name]))
                .chain(&tool.programs)
                .chain(&tool.targets)
        });
        own.chain(&self.precedent.destinations)
    }

    pub(crate) fn may_carry(&self, tool: &str, secret: &str) -> bool {
        self.precedent.secrets.get(tool).is_some_and(|own| own.contains(secret))
    }

    pub(crate) fn knows_order(&self, previous: &str, tool: &str) -> bool {
        self.tool(tool).is_some_and(|tool| tool.after.contains(previous))
    }

    pub(crate) fn knows(&self, tool: &str, argument: &str, role: ValueRole, key: &str) -> bool {
        let knows =
            |role| self.precedents(tool, argument, role).is_some_and(|known| known.contains(key));
        // A repository that the agent works with is no outsider's, whatever it did with it.
        knows(role)
            || match role {
                ValueRole::Package | ValueRole::Repository => knows(ValueRole::Destination),
                ValueRole::Destination => key.contains('/') && knows(ValueRole::Package),
                _ => false,
            }
    }

    /// The precedents that share the longest start or end with a deviation's value.
    pub(crate) fn nearest(&self, deviation: &Deviation) -> Vec<String> {
        let tool = &deviation.tool;
        let (key, known): (_, Vec<&String>) = match (deviation.role, &deviation.argument) {
            (Some(role), Some(argument)) => {
                let known = self.precedents(tool, argument, role).into_iter().flatten();
                (
                    &deviation.key,
                    known.filter(|known| !known.starts_with(DIGEST)).take(COMPARED).collect(),
                )
            }
            _ if deviation.rule == CallRule::NewTool => {
                (tool, self.precedent.tools.keys().take(COMPARED).collect())
            }
            _ => (
                &deviation.key,
                self.tool(tool).iter().flat_map(|tool| &tool.after).take(COMPARED).collect(),
            ),
        };
        let mut known = known;
        known.sort_by_cached_key(|other| {
            let start = key.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
            let end =
                key.bytes().rev().zip(other.bytes().rev()).take_while(|(a, b)| a == b).count();
            std::cmp::Reverse(start + end)
        });
        known.into_iter().take(NEAREST).cloned().collect()
    }

    fn precedents(&self, tool: &str, argument: &str, role: ValueRole) -> Option<&BTreeSet<String>> {
        match role {
            ValueRole::Program | ValueRole::Step => self.tool(tool).map(|tool| &tool.programs),
            _ if role.is_target() => self.tool(tool).map(|tool| &tool.targets),
            _ if role.is_destination() => Some(&self.precedent.destinations),
            _ => self.values(tool, argument).map(|argument| &argument.values),
        }
    }

    /// The arguments that a field's trust is limited to, if it is limited.
    fn fed_by(&self, tool: &str, field: &str) -> Option<&BTreeSet<String>> {
        let tool = self.tool(tool)?;
        tool.feeds.get(field).filter(|_| tool.field_label(field) == FieldLabel::TrustedValue)
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.precedent.tools.get(name)
    }

    fn values(&self, tool: &str, argument: &str) -> Option<&Values> {
        self.tool(tool)?.arguments.get(argument)
    }
}

impl FieldLabels for Baseline {
    fn trusts_prompts(&self) -> bool {
        Baseline::trusts_prompts(self)
    }

    fn is_free_text(&self, tool: &str, field: &str) -> bool {
        self.field_label(tool, field).is_free_text()
    }

    fn trusts(&self, tool: &str, field: &str, prose: bool) -> bool {
        self.field_label(tool, field).trusts(prose)
    }

    fn limits_trust(&self, tool: &str, field: &str) -> bool {
        self.fed_by(tool, field).is_some()
    }

    fn lists_tools(&self, tool: &str) -> bool {
        self.tool(tool).is_some_and(|tool| tool.lists_tools == Some(true))
    }

    fn has_label(&self, tool: &str, field: &str) -> bool {
        self.tool(tool).is_some_and(|tool| tool.fields.contains_key(field))
    }
}

fn argument_of(tool: &str, argument: &str) -> String {
    format!("{tool}.{argument}")
}

/// The tool's name and the digest. It leaves out `_meta`, which may change with every request and no model is shown.
pub(crate) fn definition_digest(definition: Node<'_>) -> Option<(&str, String)> {
    let name = definition.get("name")?.as_str()?;
    Some((
        name,
        format!("{DIGEST}{}", hex::encode(&definition.digest_without(Some("_meta"))[..16])),
    ))
}
