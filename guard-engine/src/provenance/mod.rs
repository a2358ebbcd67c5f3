//! What a session has read, and where in it a value occurs.

mod disguise;
pub(super) mod fields;
mod index;
mod words;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::disguise::Disguises;
use self::index::{Index, Match};
use self::words::{around, hashes, same_words, words};
use crate::baseline::Baseline;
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
/// A number with fewer digits stands in most long texts,
const DISTINCTIVE_DIGITS: usize = 4;
/// so it counts only when its argument is named within so many bytes.
const NAMING_REACH: usize = 24;
const QUOTE_MARGIN: usize = 160;
/// A secret is recognised by what stands around it, even outside the quote.
const SECRET_MARGIN: usize = 2 * QUOTE_MARGIN;
/// A private key, by its first line.
const KEY_MARGIN: usize = 8 << 10;

/// A field of one result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The id of the call that returned the result.
    pub result: String,
    pub tool: String,
    pub field: String,
    /// The value with the text around it, without secrets.
    pub quote: String,
}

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
    /// Disguised, or with other punctuation: enough for blame, never for trust.
    Loose,
    Part,
    Whole,
}

/// The call that a result answers.
pub(super) struct SentCall {
    pub id: String,
    pub tool: String,
    /// The user gave every argument.
    pub is_lookup: bool,
    has_prose: AtomicBool,
    /// The sorted words of the call's arguments and of the result's reflected spans.
    echoed: Vec<u32>,
}

impl SentCall {
    pub fn new<'a>(id: &str, tool: &str, arguments: impl Iterator<Item = &'a str>) -> Self {
        let mut call = Self {
            id: id.to_owned(),
            tool: tool.to_owned(),
            is_lookup: false,
            has_prose: AtomicBool::new(false),
            echoed: Vec::new(),
        };
        call.add_echoes(arguments);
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

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.id.len() + self.tool.len() + size_of_val(&*self.echoed)
    }
}

#[derive(Clone)]
enum TextOwner {
    Prompt { subagent: bool },
    Field { call: Arc<SentCall>, path: Box<str>, prose: bool },
}

#[derive(Default)]
pub(super) struct Memory {
    /// Prompts and trusted fields, kept apart so that no flood of free text pushes them out.
    given: Index<TextOwner>,
    other: Index<TextOwner>,
}

impl Memory {
    pub fn add_prompt(&mut self, text: &str, subagent: bool) {
        let index = if subagent { &mut self.other } else { &mut self.given };
        index.push(text, TextOwner::Prompt { subagent }, 0);
    }

    pub fn add_result(&mut self, baseline: &Baseline, call: SentCall, content: &Value) {
        let call = Arc::new(call);
        let mut uncounted = [call.bytes(); 2];
        fields::visit(content, &|key| call.echoes(key), &mut |field| {
            if field.prose {
                call.has_prose.store(true, Ordering::Relaxed);
            }
            let trusted = baseline.field_label(&call.tool, field.path).trusts(field.prose);
            let index = if trusted { &mut self.given } else { &mut self.other };
            let owned = field.path.len() + std::mem::take(&mut uncounted[usize::from(trusted)]);
            let path = field.path.into();
            let owner = TextOwner::Field { call: Arc::clone(&call), path, prose: field.prose };
            index.push(field.text, owner, owned);
        });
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
        self.given.bytes() + self.other.bytes()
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
        let looked_up = matches!(found.owner, TextOwner::Field { call, .. } if call.is_lookup && !call.has_prose.load(Ordering::Relaxed));
        let kind = (field, prose, fit, asks, looked_up);
        if kinds.contains(&kind) || (kinds.len() >= SIGHTINGS && !asks) {
            continue;
        }
        kinds.push(kind);
        let place = match found.owner {
            &TextOwner::Prompt { subagent } => SeenIn::Prompt { subagent },
            TextOwner::Field { call, path, .. } => {
                // The text may repeat a secret value in forms that nothing would recognise.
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
