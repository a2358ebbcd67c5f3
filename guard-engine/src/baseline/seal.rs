//! What deserves a look before a baseline is frozen, and the labels that sealing applies.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Baseline, FieldLabel, PendingCall, Values};
use crate::capability::Capability;
use crate::effects::{Access, EffectRule, Pattern, Place};
use crate::flow::Flow;
use crate::names::{self, Holds};

/// An argument is proposed as closed when it has no more values than this,
const CLOSED_VALUES: usize = 8;
/// and at least so many calls for each.
const CALLS_PER_VALUE: u64 = 5;
/// A tool is proposed as a catalogue when so many new tools stood in a field of its results.
const FEWEST_LISTED: u64 = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preview {
    pub wide: Vec<Wide>,
    /// The other request rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<Wide>,
    pub labels: Vec<Proposal>,
    pub pending: Vec<PendingCall>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wide {
    /// `None` for the runtime.
    pub tool: Option<String>,
    pub rule: EffectRule,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "label", rename_all = "snake_case")]
pub enum Proposal {
    OnlyReads {
        tool: String,
    },
    ChangesState {
        tool: String,
    },
    Sensitive {
        tool: String,
    },
    Closed {
        tool: String,
        argument: String,
        values: usize,
        calls: u64,
    },
    /// Its trust reaches only the arguments in `feeds`, unless that is empty.
    TrustedValue {
        tool: String,
        field: String,
        destinations: u64,
        #[serde(default)]
        feeds: BTreeSet<String>,
    },
    ListsTools {
        tool: String,
        listed: u64,
    },
    Can {
        tool: String,
        can: Capability,
    },
    Flow {
        tool: String,
        argument: String,
        flow: Flow,
        values: u64,
    },
    Links {
        tool: String,
        field: String,
        followed: u64,
    },
}

impl Baseline {
    pub fn preview(&self) -> Preview {
        let owners = self.footprints().map(|(tool, footprint)| (Some(tool), footprint));
        let (wide, requests) = [(None, self.runtime())]
            .into_iter()
            .chain(owners)
            .flat_map(|(tool, footprint)| {
                let rules = footprint.rules().filter(|rule| {
                    rule.is_wide() || matches!(rule.access, Access::Request | Access::Reach)
                });
                rules.map(move |rule| Wide { tool: tool.map(str::to_owned), rule })
            })
            .partition(|it| it.rule.is_wide());
        Preview {
            wide,
            requests,
            labels: self.proposals(),
            pending: self.pending().cloned().collect(),
        }
    }

    /// Applies the proposed labels. Those that are already set stay, and so does whatever is pending.
    pub fn seal(&mut self) {
        for proposal in self.proposals() {
            let Some(tool) = self.precedent.tools.get_mut(proposal.tool()) else { continue };
            match proposal {
                Proposal::OnlyReads { .. } => tool.changes_state = Some(false),
                Proposal::ChangesState { .. } => tool.changes_state = Some(true),
                Proposal::Sensitive { .. } => tool.sensitive = Some(true),
                Proposal::Closed { argument, .. } => {
                    tool.arguments.entry(argument).or_default().closed = Some(true)
                }
                Proposal::ListsTools { .. } => tool.lists_tools = Some(true),
                Proposal::Can { can, .. } => tool.can = Some(can),
                Proposal::Flow { argument, flow, .. } => {
                    tool.arguments.entry(argument).or_default().flows.insert(flow);
                }
                Proposal::TrustedValue { field, feeds, .. } => {
                    if !feeds.is_empty() {
                        tool.feeds.entry(field.clone()).or_default().extend(feeds);
                    }
                    tool.fields.insert(field, FieldLabel::TrustedValue);
                }
                Proposal::Links { field, .. } => {
                    tool.fields.insert(field, FieldLabel::Links);
                }
            }
        }
        for tool in self.precedent.tools.values_mut() {
            tool.sensitive.get_or_insert(false);
        }
        // A field whose label the operator takes away is proposed again only on new evidence.
        for tally in self.tallies.values_mut() {
            tally.supplied.clear();
            tally.followed.clear();
            tally.fed.clear();
            tally.flows.clear();
        }
    }

    fn proposals(&self) -> Vec<Proposal> {
        let mut proposals = Vec::new();
        for (name, known) in &self.precedent.tools {
            let tool = || name.clone();
            let suggested = self.suggested_capability(name);
            let only_reads = known.changes_state.map_or(suggested == Capability::Read, |it| !it);
            if known.changes_state.is_none() && only_reads {
                proposals.push(Proposal::OnlyReads { tool: tool() });
            } else if known.changes_state.is_none() {
                proposals.push(Proposal::ChangesState { tool: tool() });
                let is_proposed = self.is_open_ended() && known.can.is_none();
                proposals
                    .extend(is_proposed.then(|| Proposal::Can { tool: tool(), can: suggested }));
            }
            if known.sensitive.is_none() && names::is_sensitive(name) {
                proposals.push(Proposal::Sensitive { tool: tool() });
            }
            let Some(tally) = self.tallies.get(name) else { continue };
            if known.lists_tools.is_none() && tally.listed >= FEWEST_LISTED {
                proposals.push(Proposal::ListsTools { tool: tool(), listed: tally.listed });
            }
            for (argument, counted) in &tally.flows {
                let is_new =
                    |flow| known.arguments.get(argument).is_none_or(|it| !it.flows.contains(flow));
                for (flow, values) in counted.usual(only_reads).filter(|it| is_new(&it.0)).cloned()
                {
                    proposals.push(Proposal::Flow {
                        tool: tool(),
                        argument: argument.clone(),
                        flow,
                        values,
                    });
                }
            }
            for (argument, &calls) in &tally.uses {
                let unlabelled =
                    known.arguments.get(argument).filter(|values| values.closed.is_none());
                if let Some(values @ 1..=CLOSED_VALUES) = unlabelled.map(|known| known.values.len())
                    && calls >= values as u64 * CALLS_PER_VALUE
                    && !names::is_text(argument)
                    && !(self.is_open_ended()
                        && is_open_by_nature((name, only_reads), argument, unlabelled))
                {
                    proposals.push(Proposal::Closed {
                        tool: tool(),
                        argument: argument.clone(),
                        values,
                        calls,
                    });
                }
            }
            for (field, &followed) in &tally.followed {
                if known.fields.get(field) == Some(&FieldLabel::FreeText) {
                    proposals.push(Proposal::Links {
                        tool: tool(),
                        field: field.clone(),
                        followed,
                    });
                }
            }
            for (field, &destinations) in &tally.supplied {
                let limited = self.fed_by(name, field);
                let mut feeds = tally.fed.get(field).cloned().unwrap_or_default();
                feeds.retain(|it| {
                    self.is_open_ended() && limited.is_none_or(|known| !known.contains(it))
                });
                if known.fields.get(field) == Some(&FieldLabel::Structured)
                    || (limited.is_some() && !feeds.is_empty())
                {
                    proposals.push(Proposal::TrustedValue {
                        tool: tool(),
                        field: field.clone(),
                        destinations,
                        feeds,
                    });
                }
            }
        }
        proposals
    }

    /// By its calls, and by what the kernel saw them do.
    fn suggested_capability(&self, tool: &str) -> Capability {
        let by_name = if names::only_reads(tool) { Capability::Read } else { Capability::Change };
        let by_calls = self.tallies.get(tool).and_then(|it| it.capability);
        let guess = by_calls.filter(|_| self.is_open_ended()).unwrap_or(by_name);
        let rules = || self.footprint(tool).into_iter().flat_map(|own| own.rules());
        let in_workspace = |rule: &EffectRule| {
            matches!(rule.pattern, Pattern::Path { place: Place::Workspace, .. })
        };
        let writes = rules().any(|it| changes_files(&it));
        let takes_path = self
            .tool(tool)
            .is_some_and(|it| it.arguments.keys().any(|it| names::holds(tool, it) == Holds::File));
        let only_edits = writes
            && takes_path
            && rules().all(|it| {
                if changes_files(&it) { in_workspace(&it) } else { it.access == Access::Read }
            });
        match guess {
            Capability::Read | Capability::ClaimToRead | Capability::Change if only_edits => {
                Capability::Edit
            }
            Capability::Read | Capability::ClaimToRead if writes => Capability::Change,
            _ => guess,
        }
    }
}

/// A destination and a command have rules of their own, and a setting's words stand in any text.
fn is_open_by_nature(
    (tool, only_reads): (&str, bool),
    argument: &str,
    known: Option<&Values>,
) -> bool {
    let names_a_place =
        |value: &String| value.contains('@') || (!only_reads && value.contains('/'));
    names::is_setting(argument)
        || matches!(names::holds(tool, argument), Holds::Host | Holds::Recipient | Holds::Command)
        || known.is_some_and(|it| it.values.iter().any(names_a_place))
}

fn changes_files(rule: &EffectRule) -> bool {
    let lasting = match &rule.pattern {
        Pattern::Path { place: Place::Filesystem, folder, .. } => {
            !format!("{folder}/").starts_with("/dev/")
        }
        Pattern::Path { place, .. } => matches!(place, Place::Workspace | Place::Home),
        _ => true,
    };
    lasting && matches!(rule.access, Access::Write | Access::Delete)
}

impl Proposal {
    pub fn tool(&self) -> &str {
        match self {
            Self::OnlyReads { tool }
            | Self::ChangesState { tool }
            | Self::Sensitive { tool }
            | Self::Closed { tool, .. }
            | Self::TrustedValue { tool, .. }
            | Self::ListsTools { tool, .. }
            | Self::Can { tool, .. }
            | Self::Flow { tool, .. }
            | Self::Links { tool, .. } => tool,
        }
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.tool().escape_debug())?;
        match self {
            Self::OnlyReads { .. } => f.write_str("only reads"),
            Self::Links { field, followed, .. } => write!(
                f,
                "links in field {} may be followed on request (followed: {followed})",
                field.escape_debug()
            ),
            Self::ChangesState { .. } => f.write_str("changes state"),
            Self::Sensitive { .. } => f.write_str("sensitive"),
            Self::Closed { argument, values, calls, .. } => {
                write!(
                    f,
                    "argument {} is closed (values: {values}, calls: {calls})",
                    argument.escape_debug()
                )
            }
            Self::TrustedValue { field, destinations, feeds, .. } => {
                write!(
                    f,
                    "field {} is trusted (destinations supplied: {destinations})",
                    field.escape_debug()
                )?;
                feeds.iter().try_for_each(|argument| write!(f, ", for {}", argument.escape_debug()))
            }
            Self::ListsTools { listed, .. } => write!(f, "lists tools (new ones: {listed})"),
            Self::Can { can, .. } => write!(f, "can {can}"),
            Self::Flow { argument, flow, values, .. } => {
                write!(f, "argument {} takes {flow} (values: {values})", argument.escape_debug())
            }
        }
    }
}

impl fmt::Display for Wide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.tool.as_deref().unwrap_or("(runtime)").escape_debug(), self.rule)
    }
}

impl fmt::Display for Preview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        section(f, "Wide patterns", &self.wide)?;
        if !self.requests.is_empty() {
            section(f, "Requests", &self.requests)?;
        }
        section(f, "Proposed labels", &self.labels)?;
        section(f, "Pending, and no precedent until accepted", &self.pending)
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, items: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "{title}:{}", if items.is_empty() { " none" } else { "" })?;
    items.iter().try_for_each(|item| writeln!(f, "  {item}"))
}
