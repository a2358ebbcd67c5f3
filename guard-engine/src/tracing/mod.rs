//! Finds where a session read each value of a call, in batches, so that a call of any size takes bounded memory.

mod following;

use hashbrown::{HashMap, HashSet};

use crate::baseline::Baseline;
use crate::budget::Budget;
use crate::capability::Capability;
use crate::json::Json;
use crate::observation::TracedValue;
use crate::own_files::OwnFiles;
use crate::policy::{self, ValueFacts};
use crate::provenance::{
    Asking, Fit, Ignored, MaskedTexts, Need, QUOTE_STEPS, SeenIn, Sought, Texts,
};
use crate::values::{self, CallValue, ValueRole};

/// So many values of a call are kept as they come, and as many destinations and programs. All are judged.
pub const KEPT_VALUES: usize = 512;
/// Of the rest, so many of each kind that the rules tell apart.
const KEPT_OF_A_KIND: usize = 4;
/// So many quotes are made for one call, besides one for each value.
const MOST_QUOTES: usize = 256;
/// The most memory that searching for one value takes, besides its text.
const VALUE_BYTES: usize = 1536;
/// The words that ask for a package.
const FETCHING: &str = "add clone curl download execute fetch get install npx post pull replace report run send set use wget";

/// Which of a call's values are looked for in what the session has read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tracing {
    /// Learning, grants and the history need this.
    AllValues,
    /// Enough for a verdict.
    NewValues,
}

pub struct Tracer<'a> {
    pub texts: &'a Texts,
    pub earlier: Option<&'a MaskedTexts>,
    /// The session has read more than these hold.
    pub lacks_text: bool,
    pub baseline: &'a Baseline,
    pub tool: &'a str,
    /// Absent unless the baseline is open-ended.
    pub capability: Option<Capability>,
    /// The start of the user's latest prompt, in lower case.
    pub request: &'a str,
    /// The file that it names.
    pub file: Option<&'a str>,
    pub files: &'a OwnFiles,
    pub links_wanted: bool,
    /// Free text has chosen an argument of a call since that prompt.
    pub is_steered: bool,
    pub tracing: Tracing,
    pub budget: &'a Budget,
}

#[derive(Default)]
struct KeptValues {
    values: Vec<TracedValue>,
    seen: HashSet<(String, ValueRole, String)>,
    /// Of destinations and programs, and of the others.
    counts: [usize; 2],
    kinds: HashMap<(ValueFacts, [bool; 2]), usize>,
    quotes: usize,
    query: Option<Vec<Box<str>>>,
    is_query_lost: bool,
}

pub struct TracedCall {
    pub values: Vec<TracedValue>,
    pub is_partial: bool,
    /// The values that free text chose, if it chose any. It is empty if they are not known.
    pub query: Option<Box<[Box<str>]>>,
}

impl<'a> Tracer<'a> {
    pub fn trace(&self, arguments: &'a Json) -> TracedCall {
        let Self { baseline, tool, budget, .. } = *self;
        let of_tool = std::cell::LazyCell::new(|| ValueFacts {
            changes_state: baseline.changes_state(tool),
            capability: self.capability.unwrap_or_default(),
            tool_is_sensitive: baseline.is_sensitive(tool),
            ..ValueFacts::default()
        });
        let (mut kept, mut batch, mut bytes) = (KeptValues::default(), Vec::new(), 0);
        let room = budget.free_memory();
        let read =
            values::visit((tool, self.capability), arguments.root(), budget, &mut |mut value| {
                let knows = |key: &String| baseline.knows(tool, &value.argument, value.role, key);
                if let Some(key) = value.plain_key().filter(knows) {
                    value.key = key;
                }
                let is_known = baseline.knows(tool, &value.argument, value.role, &value.key);
                let (role, argument_is_closed) =
                    (value.role, baseline.is_closed(tool, &value.argument));
                let need = if is_known {
                    Need::Nothing
                } else {
                    let need = policy::need(ValueFacts { role, argument_is_closed, ..*of_tool });
                    if need == Need::Nothing && self.may_steer(&value) { Need::Text } else { need }
                };
                bytes += VALUE_BYTES + value.needle().len().min(16 << 10) * 8;
                batch.push((value, is_known, need));
                if bytes > room {
                    self.trace_batch(std::mem::take(&mut batch), &mut kept);
                    bytes = 0;
                }
            });
        self.trace_batch(batch, &mut kept);
        // A destination comes before the whole value that holds it, so that it leads in a story.
        let mut values = kept.values;
        values.sort_by(|one, other| {
            let role = |value: &TracedValue| !value.role.is_destination();
            (role(one), &one.argument).cmp(&(role(other), &other.argument))
        });
        let query =
            kept.query.map(|it| if kept.is_query_lost { Box::default() } else { it.into() });
        TracedCall { values, is_partial: read.is_err() || arguments.is_flattened(), query }
    }

    /// Whether the value could choose what a lookup returns. A small number stands in any text.
    fn may_steer(&self, value: &CallValue) -> bool {
        matches!(
            self.capability,
            Some(Capability::Read | Capability::ClaimToRead | Capability::Change)
        ) && matches!(value.role, ValueRole::Plain | ValueRole::Name)
            && (value.needle().len() > 3 || value.needle().contains(char::is_alphabetic))
    }

    fn trace_batch(&self, batch: Vec<(CallValue<'a>, bool, Need)>, kept: &mut KeptValues) {
        use ValueRole::{Content, Package, Program};
        let askings = [Asking::ForTool(self.tool), Asking::Words(FETCHING)];
        let mut groups = askings.map(|it| (it, Vec::new(), Vec::new()));
        for (value, is_known, need) in batch {
            // A path may become a grant, and a destination is noted with its origin.
            let names_a_place =
                || value.text().contains(['/', '.']) && !value.text().contains(char::is_whitespace);
            let is_mere_content =
                value.role == Content && need == Need::Nothing && !names_a_place();
            if matches!(value.role, Program | ValueRole::Repository)
                || is_mere_content
                || (is_known && self.tracing == Tracing::NewValues)
            {
                self.keep(&Sought::new(value, Need::Nothing), is_known, kept);
                continue;
            }
            let group = usize::from(value.role == Package);
            let ignored = match value.role {
                _ if value.runs_later || value.role == Package => Ignored::FilesThatRun(self.file),
                ValueRole::Plain if self.capability.is_some() && value.shape().is_opaque() => {
                    Ignored::Confirmations
                }
                _ => Ignored::Nothing,
            };
            groups[group].1.push(Sought::new(value, need).ignoring(ignored));
            groups[group].2.push(is_known);
        }
        for (asking, sought, are_known) in groups.into_iter().filter(|it| !it.1.is_empty()) {
            self.trace_group(asking, sought, are_known, kept);
        }
    }

    fn trace_group(
        &self,
        asking: Asking,
        mut sought: Vec<Sought<'a>>,
        are_known: Vec<bool>,
        kept: &mut KeptValues,
    ) {
        use ValueRole::{Destination, Fetch, Link, Name, Package};
        let (labels, budget) = ((asking, self.baseline), self.budget);
        let searched =
            self.texts.search(self.earlier, &mut sought, labels, budget).and_then(|()| {
                self.follow_queries(&mut sought)?;
                let unseen = sought.iter_mut().zip(&are_known).filter(|(it, is_known)| {
                    matches!(it.value.role, Destination | Fetch | Link | Name | Package)
                        && !**is_known
                        && it.hits.iter().all(|hit| hit.fit == Fit::Loose)
                });
                let mut unseen = Vec::from_iter(unseen.map(|(it, _)| it));
                // Such a destination is denied whatever is found.
                unseen
                    .iter_mut()
                    .filter(|it| it.value.role == Destination)
                    .for_each(|it| it.need = Need::Nothing);
                self.texts.search_disguised(self.earlier, &mut unseen, labels, budget)
            });
        for (mut it, is_known) in sought.into_iter().zip(are_known) {
            it.unsearched |= it.need != Need::Nothing && (self.lacks_text || searched.is_err());
            self.keep(&it, is_known, kept);
        }
    }

    fn keep(&self, sought: &Sought<'a>, is_known: bool, kept: &mut KeptValues) {
        let Sought { value, hits, unsearched, .. } = sought;
        let mut traced = TracedValue {
            argument: value.argument.to_string(),
            role: value.role,
            shown: value.shown(),
            key: value.key.clone(),
            sightings: hits.iter().map(|hit| hit.to_sighting()).collect(),
            unsearched: *unsearched,
            shape: value.shape(),
            is_described: false,
            is_suspect: false,
        };
        if self.capability.is_some() && !is_known {
            traced.is_suspect = self.is_suspect(value, &traced);
            traced.is_described = self.is_described(value, &traced);
            self.add_to_query(sought, &traced, kept);
        }
        // Steps of one kind share a key.
        let key = if value.role == ValueRole::Step {
            values::digest(value.text())
        } else {
            traced.key.clone()
        };
        let identity = (traced.argument.clone(), traced.role, key);
        if kept.seen.contains(&identity) {
            return;
        }
        let is_minor = matches!(
            value.role,
            ValueRole::Plain | ValueRole::Mention | ValueRole::Command | ValueRole::Content
        );
        let mut count = &mut kept.counts[usize::from(is_minor)];
        if *count == KEPT_VALUES {
            let facts = policy::facts_of(&traced, (self.tool, self.links_wanted), self.baseline);
            count = kept.kinds.entry((facts, [is_known, *unsearched])).or_default();
            if *count == KEPT_OF_A_KIND {
                return;
            }
        }
        *count += 1;
        let best = self
            .baseline
            .best(self.tool, &traced)
            .map(|(_, sighting)| std::ptr::from_ref(sighting));
        for (sighting, hit) in traced.sightings.iter_mut().zip(hits) {
            // A verdict shows only the best, and other labels can make another the best in the history.
            let is_wanted = (self.tracing == Tracing::AllValues && kept.quotes < MOST_QUOTES)
                || best == Some(std::ptr::from_ref(sighting));
            if let SeenIn::Result(source) = &mut sighting.place
                && is_wanted
                && !is_known
            {
                // A quote decides nothing, so it is made even when the budget is spent.
                let _ = self.budget.spend(QUOTE_STEPS.min(hit.found.text.len()));
                source.quote = hit.quote(value);
                kept.quotes += 1;
            }
        }
        kept.seen.insert(identity);
        kept.values.push(traced);
    }
}
