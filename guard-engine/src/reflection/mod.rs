//! Guards a result against the input that it repeats.

mod attestation;
mod canonical;
mod echo;
mod gates;
mod keys;
mod leaves;
mod letters;
mod marker;
mod normalise;
mod receipt;
mod replace;
mod runs;
mod scan;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use attestation::{Attestation, AttestationRecord, Promise, Validity};
pub use echo::Prompts;
pub use gates::{GateAction, GateVerdict};
pub(crate) use keys::Purpose;
pub use keys::{KeyError, PublicKey, SecretKey};
pub use leaves::{LeafKind, Span};
pub use marker::{MarkerRecord, mark};
pub(crate) use normalise::unescaped;
pub use receipt::{Receipt, ReceiptError};
pub use scan::{ScanRule, ScanRuleError};
pub use settings::{ReflectionSettings, ToolSettings};

use crate::budget::Budget;
use crate::json::Json;
use leaves::Leaves;
use normalise::Normalised;
use scan::Scanner;
use settings::ToolGates;

/// The most text, in bytes, that is inspected of one result and of one call's arguments. The socket takes no more.
pub const MAX_TEXT: usize = 16 << 20;
/// How many echoes an inspection lists. It counts them all.
pub const MOST_LISTED_ECHOES: usize = 10_000;

/// One result, and the input that it may repeat.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub id: &'a str,
    pub tool: &'a str,
    pub arguments: &'a Json,
    pub prompts: &'a Prompts,
    pub content: &'a Json,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub rule: String,
    /// Only a finding inside an echo halts the result. Any other is evidence.
    pub reflected: bool,
    #[serde(flatten)]
    pub span: Span,
}

#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    pub verdict: GateVerdict,
    pub action: GateAction,
    pub manifest_digest: String,
    /// False when some of the result or of the arguments could not be inspected.
    pub scanned: bool,
    pub rules_version: String,
    pub echo_count: usize,
    pub echoes: Vec<Span>,
    /// The text of the echoes in strings and numbers, a line each.
    #[serde(skip)]
    pub(crate) echoed: String,
    pub findings: Vec<Finding>,
    /// The tool's own markers that are valid.
    pub markers: Vec<MarkerRecord>,
    pub attestation: Option<AttestationRecord>,
    /// What enforce hands on instead: the notice for a withheld result, or the marked content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Json>,
}

/// The reflection gates under one configuration.
#[derive(Clone, Debug)]
pub struct Gates {
    scanner: Scanner,
    default: ToolGates,
    tools: HashMap<String, ToolGates>,
}

impl Default for Gates {
    fn default() -> Self {
        Self::new(&ReflectionSettings::default()).expect("the built-in rules compile")
    }
}

impl Gates {
    pub fn new(settings: &ReflectionSettings) -> Result<Self, ScanRuleError> {
        Ok(Self {
            scanner: Scanner::new(&settings.rules, &settings.disabled_rules)?,
            default: settings.policy("", &ToolSettings::default()),
            tools: (settings.tools.iter())
                .map(|(tool, own)| (tool.clone(), settings.policy(tool, own)))
                .collect(),
        })
    }

    /// One line for each configured attestation that does not count.
    pub fn warnings(&self, now: Timestamp) -> Vec<String> {
        let mut warnings: Vec<String> = (self.tools.iter())
            .filter_map(|(tool, policy)| {
                let problem = policy.attestation.as_ref()?.at(now).standing.problem()?;
                Some(format!("the attestation of tool {tool:?} does not count: {problem}"))
            })
            .collect();
        warnings.sort();
        warnings
    }

    pub fn inspect(&self, subject: &Subject, now: Timestamp) -> Inspection {
        let size = subject.content.root().size() + subject.arguments.root().size();
        self.inspect_within(subject, now, &Budget::for_message(size))
    }

    pub fn inspect_within(&self, subject: &Subject, now: Timestamp, budget: &Budget) -> Inspection {
        let policy = self.tools.get(subject.tool).unwrap_or(&self.default);
        let attestation = policy.attestation.as_ref().map(|record| record.at(now));
        let promised = |promise| attestation.as_ref().and_then(|record| record.key_for(promise));

        let leaves = Leaves::of(subject.content.root());
        let text = Normalised::new(leaves.text());
        let search = match promised(Promise::NeverEchoes) {
            Some(_) => echo::EchoSearch::default(),
            None => echo::search(text.as_str(), subject.arguments.root(), subject.prompts, budget),
        };
        let matches = self.scanner.scan(text.as_str(), &search.echoes);
        let echoes: Vec<_> = search.echoes.into_iter().map(|echo| text.original(echo)).collect();
        let markers = promised(Promise::MarksEchoes)
            .map(|key| marker::valid(&leaves, key, subject))
            .unwrap_or_default();
        let marked: Vec<_> = markers.iter().map(|marker| marker.range.clone()).collect();
        let is_unmarked = |echo: &&Range<usize>| !within(&marked, echo);
        let forged = || marker::tags(&text).filter(|tag| !within(&marked, tag));
        let marks = if policy.mark { echoes.len() + forged().count() } else { 0 };
        let held = text.bytes()
            + size_of_val(&*echoes)
            + marks * (replace::MARK_BYTES + size_of::<Range<usize>>());
        let scanned = leaves.complete()
            && text.is_whole
            && !search.is_partial
            && budget.spend(16 * leaves.text().len()).is_ok()
            && (marks == 0 || held <= budget.free_memory());
        // Only a file can be past the size limit. Anything else that was not scanned was made so.
        let is_oversized =
            [subject.content, subject.arguments].iter().any(|it| it.root().size() > MAX_TEXT);

        let facts = gates::GateFacts {
            reflected: !echoes.is_empty(),
            marked: !echoes.iter().any(|echo| is_unmarked(&echo)),
            injection: matches.iter().any(|found| found.reflected),
            scanned,
            require_markers: policy.require_markers,
            require_scan: policy.require_scan || !is_oversized,
        };
        let (verdict, action) = facts.decide();
        let manifest_digest = facts.digest(subject.id, subject.tool);
        let replacement = if action.withholds() {
            Some(replace::notice(verdict, &manifest_digest))
        } else if policy.mark {
            let unmarked = Vec::from_iter(echoes.iter().filter(is_unmarked).cloned());
            replace::marked(subject.content.root(), &unmarked, &Vec::from_iter(forged()))
        } else {
            None
        };

        let ranges: Vec<_> = matches.iter().map(|m| text.original(m.range.clone())).collect();
        let findings = (matches.iter().zip(leaves.first_spans(&ranges)))
            .filter_map(|(found, span)| {
                Some(Finding {
                    rule: found.rule.to_owned(),
                    reflected: found.reflected,
                    span: span?,
                })
            })
            .collect();
        let mut echoed = String::new();
        let (echoes, echo_count) =
            leaves.spans(&echoes, MOST_LISTED_ECHOES, |text| echoed.extend([text, "\n"]));
        Inspection {
            verdict,
            action,
            manifest_digest,
            scanned: facts.scanned,
            rules_version: self.scanner.version().to_owned(),
            echo_count,
            echoes,
            echoed,
            findings,
            markers: marker::records(markers, &leaves),
            attestation,
            replacement,
        }
    }
}

/// Whether one of `ranges`, which are sorted and disjoint, holds all of `inner`.
fn within(ranges: &[Range<usize>], inner: &Range<usize>) -> bool {
    let candidate = ranges.partition_point(|range| range.end < inner.end);
    ranges.get(candidate).is_some_and(|range| range.start <= inner.start)
}
