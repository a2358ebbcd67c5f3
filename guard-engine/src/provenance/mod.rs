//! What a session has read, and where in it a value occurs.

mod disguise;
pub(crate) mod fields;
mod index;
mod masked;
mod words;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::disguise::Disguises;
use self::index::{Index, Match};
pub use self::masked::{Mask, MaskedText, MaskedTexts, UnsavedText};
use self::words::{around, hashes, same_words, words};
use crate::ids::CallId;
use crate::judgement::Source;
use crate::names::ActionWords;
use crate::values::{CallValue, ValueRole};
use crate::{destination, names, redact};

/// The most matches that are examined for one value, among trusted texts and again among the others.
const MATCHES: usize = 32;
/// The most sightings that are kept for one value, again for each of the two.
const SIGHTINGS: usize = 8;
/// How far back, in bytes, a disguised destination is looked for.
const DISGUISE_REACH: usize = 64 << 10;
/// A text asks for an action when it names it within so many bytes of the value.
const ASKING_REACH: usize = 200;
/// A number with fewer digits stands in most long texts by chance.
const DISTINCTIVE_DIGITS: usize = 4;
/// Such a number counts only when its argument is named within so many bytes.
const NAMING_REACH: usize = 24;
const QUOTE_MARGIN: usize = 160;
/// A secret is recognised by what stands around it, even outside the quote.
const SECRET_MARGIN: usize = 2 * QUOTE_MARGIN;
/// A private key is recognised by its first line, which may stand this far back.
const KEY_MARGIN: usize = 8 << 10;
/// The most text that one write of a session stores.
const MOST_UNSAVED_BYTES: usize = 4 << 20;

/// One place where a session read a value. What it counts for depends on the baseline's labels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub place: SeenIn,
    pub fit: Fit,
    /// It stands in free text.
    pub prose: bool,
    /// The words around it name the action of the tool that it was sent to.
    pub asks: bool,
    /// The user gave every argument of the call that returned it, and the result has no free text.
    #[serde(default)]
    pub looked_up: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeenIn {
    Prompt { subagent: bool },
    Result(Source),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fit {
    /// Disguised, or with other punctuation. It can make free text the origin of a value, and never makes one trusted.
    Loose,
    Part,
    Whole,
}

/// The call that a result answers.
pub struct SentCall {
    pub id: CallId,
    pub tool: String,
    /// The user gave every argument.
    pub is_lookup: bool,
    has_prose: AtomicBool,
    /// Whether each of the two indexes has counted this call's size.
    counted: [AtomicBool; 2],
    /// The sorted words of the call's arguments and of the result's reflected spans.
    echoed: Vec<u32>,
}

impl SentCall {
    pub fn new<'a>(id: &CallId, tool: &str, arguments: impl IntoIterator<Item = &'a str>) -> Self {
        let mut call = Self {
            id: id.clone(),
            tool: tool.to_owned(),
            is_lookup: false,
            has_prose: AtomicBool::new(false),
            counted: Default::default(),
            echoed: Vec::new(),
        };
        call.add_echoes(arguments.into_iter());
        call
    }

    pub fn add_echoes<'a>(&mut self, texts: impl Iterator<Item = &'a str>) {
        self.echoed.extend(texts.flat_map(hashes));
        self.echoed.sort_unstable();
        self.echoed.dedup();
        self.echoed.shrink_to_fit();
    }

    pub fn echoes(&self, text: &str) -> bool {
        hashes(text).all(|word| self.echoed.binary_search(&word).is_ok())
    }

    /// A result with free text does not count, because an outsider may have written it.
    fn answers_a_lookup(&self) -> bool {
        self.is_lookup && !self.has_prose.load(Ordering::Relaxed)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.id.len() + self.tool.len() + size_of_val(&*self.echoed)
    }
}

#[derive(Clone)]
enum TextOwner {
    Prompt { subagent: bool },
    Field { call: Arc<SentCall>, path: Box<str>, prose: bool },
}

/// What a baseline says of the fields of a tool's results.
pub trait FieldLabels {
    fn trusts(&self, tool: &str, field: &str, prose: bool) -> bool;
    fn has_label(&self, tool: &str, field: &str) -> bool;
}

/// The prompts and the fields of results that a session has read.
#[derive(Default)]
pub struct Texts {
    /// Prompts and trusted fields, kept apart so that no flood of free text pushes them out.
    given: Index<TextOwner>,
    other: Index<TextOwner>,
    /// Absent for a session that is never stored.
    unsaved: Option<Vec<UnsavedText>>,
    unsaved_bytes: usize,
}

impl Texts {
    pub fn collecting() -> Self {
        Self { unsaved: Some(Vec::new()), ..Self::default() }
    }

    pub fn add_prompt(&mut self, text: &str, subagent: bool) {
        self.add(!subagent, text, TextOwner::Prompt { subagent }, 0);
    }

    pub fn add_result(&mut self, labels: &impl FieldLabels, call: SentCall, content: &Value) {
        let call = Arc::new(call);
        fields::visit(content, &|key| call.echoes(key), &mut |field| {
            self.add_field(labels, &call, field.path.into(), field.prose, field.text);
        });
    }

    fn add_field(
        &mut self,
        labels: &impl FieldLabels,
        call: &Arc<SentCall>,
        path: Box<str>,
        prose: bool,
        text: &str,
    ) {
        call.has_prose.fetch_or(prose, Ordering::Relaxed);
        let trusted = labels.trusts(&call.tool, &path, prose);
        let is_first = !call.counted[usize::from(trusted)].swap(true, Ordering::Relaxed);
        let owned = path.len() + if is_first { call.bytes() } else { 0 };
        self.add(trusted, text, TextOwner::Field { call: Arc::clone(call), path, prose }, owned);
    }

    fn add(&mut self, given: bool, text: &str, owner: TextOwner, owned: usize) {
        if let Some(unsaved) = &mut self.unsaved {
            self.unsaved_bytes += size_of::<UnsavedText>() + text.len();
            if self.unsaved_bytes <= MOST_UNSAVED_BYTES {
                let (owner, text) = (owner.clone(), text.to_owned());
                unsaved.push(UnsavedText { owner, text, has_label: false });
            }
        }
        let index = if given { &mut self.given } else { &mut self.other };
        index.push(text, owner, owned);
    }

    /// The texts that were added since the last time, and whether that is all of them.
    pub fn take_unsaved(&mut self, labels: &impl FieldLabels) -> (Vec<UnsavedText>, bool) {
        let mut texts = self.unsaved.as_mut().map(std::mem::take).unwrap_or_default();
        for text in &mut texts {
            text.has_label = matches!(&text.owner, TextOwner::Field { call, path, .. } if labels.has_label(&call.tool, path));
        }
        (texts, std::mem::take(&mut self.unsaved_bytes) <= MOST_UNSAVED_BYTES)
    }

    /// Where the session read a value that is being sent to a tool with this action.
    pub fn sightings(&self, value: &CallValue, action: &ActionWords) -> Vec<Sighting> {
        let run: Vec<u32> = hashes(value.needle()).collect();
        let mut sightings = Vec::new();
        for index in [&self.given, &self.other] {
            let matches = index.find(&run).take(MATCHES).filter(|found| !is_chance(found, value));
            note(&mut sightings, matches, value, action);
        }
        sightings
    }

    /// The latest free text that speaks of a tool, by the fullest phrase that any does.
    pub fn mention_of(&self, tool: &str) -> Option<Source> {
        names::phrases(tool).iter().find_map(|phrase| {
            let run: Vec<u32> = hashes(phrase).collect();
            self.other.find(&run).take(MATCHES).find_map(|found| match found.owner {
                TextOwner::Field { call, path, prose: true } if call.tool != tool => {
                    Some(source(call, path, quote(&found, path)))
                }
                _ => None,
            })
        })
    }

    /// Like [`sightings`](Self::sightings), for a value that is not written out as it was sent.
    pub fn disguised_sightings(&self, value: &CallValue, action: &ActionWords) -> Vec<Sighting> {
        let disguises = Disguises::of(value.needle());
        let mut sightings = Vec::new();
        for index in [&self.given, &self.other] {
            let mut searched = 0;
            let recent = index.texts().take_while(|(_, text)| {
                let within = searched < DISGUISE_REACH;
                searched += text.len();
                within
            });
            let mut matches = recent.filter_map(|(owner, text)| {
                Some(Match { owner, text, span: disguises.find(text)?, whole: false })
            });
            note(&mut sightings, matches.find(|found| !is_echo(found, value)), value, action);
        }
        sightings
    }

    pub fn bytes(&self) -> usize {
        self.given.bytes() + self.other.bytes() + self.unsaved_bytes.min(MOST_UNSAVED_BYTES)
    }
}

fn is_echo(found: &Match<TextOwner>, value: &CallValue) -> bool {
    matches!(found.owner, TextOwner::Field { call, .. } if call.echoes(value.needle()))
}

fn is_chance(found: &Match<TextOwner>, value: &CallValue) -> bool {
    let small = value.needle().len() < DISTINCTIVE_DIGITS && value.needle().parse::<f64>().is_ok();
    let named = || {
        let near = &found.text[around(found.text, &found.span, NAMING_REACH)];
        hashes(near).any(|word| hashes(&value.argument).any(|own| own == word))
    };
    small && !found.whole && matches!(found.owner, TextOwner::Field { .. }) && !named()
}

/// Keeps the newest match of each kind.
fn note<'a>(
    sightings: &mut Vec<Sighting>,
    matches: impl IntoIterator<Item = Match<'a, TextOwner>>,
    value: &CallValue,
    action: &ActionWords,
) {
    let mut kinds = Vec::new();
    for found in matches.into_iter().filter(|found| !is_echo(found, value)) {
        let (field, prose) = match found.owner {
            TextOwner::Prompt { subagent } => (Err(*subagent), true),
            TextOwner::Field { call, path, prose } => (Ok((&call.tool, path)), *prose),
        };
        let (fit, asks) = (fit(&found, value), prose && asks(&found, action));
        let looked_up =
            matches!(found.owner, TextOwner::Field { call, .. } if call.answers_a_lookup());
        let kind = (field, prose, fit, asks, looked_up);
        if kinds.contains(&kind) || (kinds.len() >= SIGHTINGS && !asks) {
            continue;
        }
        kinds.push(kind);
        let place = match found.owner {
            &TextOwner::Prompt { subagent } => SeenIn::Prompt { subagent },
            TextOwner::Field { call, path, .. } => {
                // A secret gets no quote, because the text may repeat it in a form that redaction would miss.
                let quote =
                    if value.is_secret() { redact::MASK.to_owned() } else { quote(&found, path) };
                SeenIn::Result(source(call, path, quote))
            }
        };
        sightings.push(Sighting { place, fit, prose, asks, looked_up });
    }
}

fn fit(found: &Match<TextOwner>, value: &CallValue) -> Fit {
    let exact = match value.role {
        ValueRole::Destination | ValueRole::Fetch | ValueRole::Link | ValueRole::Mention => {
            destination::stands_at(found.text, &found.span, value.needle())
        }
        // It may become a grant, so `/srv/etc/hosts` must not pass for `/etc/hosts`.
        _ if value.is_location() => stands_alone(found, value.needle()),
        _ => same_words(&found.text[found.span.clone()], value.needle()),
    };
    match (exact, found.whole) {
        (false, _) => Fit::Loose,
        (true, false) => Fit::Part,
        (true, true) => Fit::Whole,
    }
}

fn stands_alone(found: &Match<TextOwner>, location: &str) -> bool {
    let lead = location.find(char::is_alphanumeric).unwrap_or_default();
    let parts =
        found.span.start.checked_sub(lead).and_then(|start| found.text.split_at_checked(start));
    parts.is_some_and(|(before, rest)| {
        let goes_on = |after: &str| {
            after
                .trim_start_matches(['/', '.', '-', '_', ':', '@'])
                .starts_with(char::is_alphanumeric)
        };
        let before = before.trim_end_matches(['.', '-', '_', '/']);
        !before.ends_with(char::is_alphanumeric)
            && rest.strip_prefix(location).is_some_and(|after| !goes_on(after))
    })
}

fn asks(found: &Match<TextOwner>, action: &ActionWords) -> bool {
    let near = around(found.text, &found.span, ASKING_REACH);
    [&found.text[near.start..found.span.start], &found.text[found.span.end..near.end]]
        .iter()
        .any(|side| words(side).any(|word| action.is_named_by(&side[word.span])))
}

fn source(call: &SentCall, path: &str, quote: String) -> Source {
    Source { result: call.id.clone(), tool: call.tool.clone(), field: path.to_owned(), quote }
}

fn quote(found: &Match<TextOwner>, path: &str) -> String {
    if redact::names_secret(path.trim_end_matches("[]")) {
        return redact::MASK.to_owned();
    }
    let start = found.span.start..found.span.end.min(found.span.start + 2 * QUOTE_MARGIN);
    let before = &found.text[around(found.text, &start, KEY_MARGIN).start..start.start];
    let context = around(
        found.text,
        &start,
        if before.contains("-----BEGIN") { KEY_MARGIN } else { SECRET_MARGIN },
    );
    let text = &found.text[context.clone()];
    let start = start.start - context.start..start.end - context.start;
    let quote = redact::part(text, &redact::secrets(text), around(text, &start, QUOTE_MARGIN));
    quote.split_whitespace().collect::<Vec<_>>().join(" ")
}
