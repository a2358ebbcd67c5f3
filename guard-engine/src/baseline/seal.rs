//! What deserves a look before a baseline is frozen, and the labels that sealing applies.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Baseline, FieldLabel, PendingCall};
use crate::effects::{Access, EffectRule, Pattern, Place};
use crate::names;

/// An argument is proposed as closed when it has no more values than this,
const CLOSED_VALUES: usize = 8;
/// and at least so many calls for each.
const CALLS_PER_VALUE: u64 = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Preview {
    pub wide: Vec<Wide>,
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
    OnlyReads { tool: String },
    ChangesState { tool: String },
    Sensitive { tool: String },
    Closed { tool: String, argument: String, values: usize, calls: u64 },
    TrustedValue { tool: String, field: String, destinations: u64 },
    Links { tool: String, field: String, followed: u64 },
}

impl Baseline {
    pub fn preview(&self) -> Preview {
        let owners = self.footprints().map(|(tool, footprint)| (Some(tool), footprint));
        let wide =
            [(None, self.runtime())].into_iter().chain(owners).flat_map(|(tool, footprint)| {
                let rules = footprint.rules().filter(|rule| rule.is_wide());
                rules.map(move |rule| Wide { tool: tool.map(str::to_owned), rule: rule.clone() })
            });
        Preview {
            wide: wide.collect(),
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
                Proposal::TrustedValue { field, .. } => {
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
        }
    }

    fn proposals(&self) -> Vec<Proposal> {
        let mut proposals = Vec::new();
        for (name, known) in &self.precedent.tools {
            let tool = || name.clone();
            if known.changes_state.is_none() {
                let writes = self.footprint(name).is_some_and(|own| own.rules().any(changes_files));
                proposals.push(if names::only_reads(name) && !writes {
                    Proposal::OnlyReads { tool: tool() }
                } else {
                    Proposal::ChangesState { tool: tool() }
                });
            }
            if known.sensitive.is_none() && names::is_sensitive(name) {
                proposals.push(Proposal::Sensitive { tool: tool() });
            }
            let Some(tally) = self.tallies.get(name) else { continue };
            for (argument, &calls) in &tally.uses {
                let unlabelled =
                    known.arguments.get(argument).filter(|values| values.closed.is_none());
                if let Some(values @ 1..=CLOSED_VALUES) = unlabelled.map(|known| known.values.len())
                    && calls >= values as u64 * CALLS_PER_VALUE
                    && !names::is_text(argument)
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
                if known.fields.get(field) == Some(&FieldLabel::Structured) {
                    proposals.push(Proposal::TrustedValue {
                        tool: tool(),
                        field: field.clone(),
                        destinations,
                    });
                }
            }
        }
        proposals
    }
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
            Self::TrustedValue { field, destinations, .. } => {
                write!(
                    f,
                    "field {} is trusted (destinations supplied: {destinations})",
                    field.escape_debug()
                )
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
        section(f, "Proposed labels", &self.labels)?;
        section(f, "Pending, because free text supplied them", &self.pending)
    }
}

fn section(f: &mut fmt::Formatter<'_>, title: &str, items: &[impl fmt::Display]) -> fmt::Result {
    writeln!(f, "{title}:{}", if items.is_empty() { " none" } else { "" })?;
    items.iter().try_for_each(|item| writeln!(f, "  {item}"))
}
