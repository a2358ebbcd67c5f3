//! What a session has read, and where in it a value occurs.

mod action;
mod disguise;
pub(crate) mod fields;
mod forgotten;
mod log;
mod masked;
mod packed;
mod search;
mod sighting;
mod unsaved;
mod yaml;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::{HashMap, HashSet};

pub(crate) use self::action::Asking;
use self::forgotten::ForgottenWords;
use self::log::TextLog;
pub use self::masked::{Mask, MaskedText, MaskedTexts};
use self::search::Search;
pub(crate) use self::search::{Ignored, Need, Sought};
pub use self::sighting::{Fit, SeenIn, Sighting};
pub(crate) use self::sighting::{Hit, QUOTE_STEPS};
pub use self::unsaved::UnsavedText;
use self::unsaved::UnsavedTexts;
use crate::budget::{Budget, OverBudget};
use crate::ids::CallId;
use crate::json::Node;
use crate::judgement::Source;
use crate::own_files::FileUse;
use crate::values::{CallValue, ValueRole};
use crate::words::hashes;
use crate::{names, redact};

/// Past so many different fields in one result, those without a label share one name.
const MOST_PATHS: usize = 1024;
/// A field this short is kept once, since a copy of it takes more memory than text.
const TINY_FIELD: usize = 4;
const MOST_TINY_FIELDS: usize = 56_000;

/// The call that a result answers.
#[derive(Default)]
pub struct SentCall {
    pub id: CallId,
    pub tool: String,
    /// The user gave every argument.
    pub is_lookup: bool,
    /// The fields of its result are about to get labels.
    pub is_learned: bool,
    /// Its tool changes something, and runs no program.
    pub changes: bool,
    /// It runs a program or reads a file, so what looks like fields in its result is anyone's text.
    pub returns_text: bool,
    pub file: Option<FileUse>,
    pub reads_file_that_runs: bool,
    /// The arguments that free text chose, if it chose any. It is empty if they are not known.
    pub query: Option<Box<[Box<str>]>>,
    has_prose: AtomicBool,
    /// The sorted words of the call's arguments and of the result's reflected spans.
    echoed: Vec<u32>,
}

impl SentCall {
    pub fn new(id: &CallId, tool: &str) -> Self {
        let (id, tool) = (id.clone(), tool.to_owned());
        Self { id, tool, ..Self::default() }
    }

    pub fn add_echoes(&mut self, texts: impl Iterator<Item = impl AsRef<str>>) {
        texts.for_each(|text| self.echoed.extend(hashes(text.as_ref())));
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

    fn source(&self, path: &str, quote: String) -> Source {
        Source { result: self.id.clone(), tool: self.tool.clone(), field: path.to_owned(), quote }
    }

    pub fn bytes(&self) -> usize {
        let query: usize = self.query.iter().flatten().map(|it| 32 + it.len()).sum();
        let names =
            self.id.len() + self.tool.len() + self.file.as_ref().map_or(0, |it| it.path().len());
        size_of::<Self>() + names + size_of_val(&*self.echoed) + query
    }
}

pub(crate) enum TextOwner {
    Prompt { subagent: bool },
    Field { call: Arc<SentCall>, path: Box<str>, prose: bool },
}

impl TextOwner {
    pub fn call(&self) -> Option<&SentCall> {
        if let Self::Field { call, .. } = self { Some(call) } else { None }
    }

    pub fn query(&self) -> Option<&[Box<str>]> {
        self.call()?.query.as_deref()
    }

    fn has_the_call_of(&self, other: &Self) -> bool {
        self.call().map(std::ptr::from_ref) == other.call().map(std::ptr::from_ref)
    }

    pub fn is_prose(&self) -> bool {
        !matches!(self, Self::Field { prose: false, .. })
    }

    /// Whether an outsider may have written it.
    pub fn is_free_text(&self, labels: &impl FieldLabels) -> bool {
        match self {
            Self::Prompt { subagent } => *subagent || !labels.trusts_prompts(),
            Self::Field { call, path, prose } => {
                *prose || call.query.is_some() || labels.is_free_text(&call.tool, path)
            }
        }
    }

    /// All of it that labels and rules ask about.
    fn kind(&self) -> impl PartialEq {
        match self {
            Self::Prompt { subagent } => Err(*subagent),
            Self::Field { call, path, prose } => {
                Ok((&call.tool, path, *prose, call.answers_a_lookup(), call.query.is_some()))
            }
        }
    }

    /// With what the allocator adds.
    fn bytes(&self) -> usize {
        size_of::<Self>() + 48 + if let Self::Field { path, .. } = self { path.len() } else { 0 }
    }
}

/// What a baseline says of prompts, and of the fields of a tool's results.
pub trait FieldLabels {
    fn trusts_prompts(&self) -> bool;
    fn trusts(&self, tool: &str, field: &str, prose: bool) -> bool;
    /// Whether that trust reaches only the arguments that the field has fed.
    fn limits_trust(&self, tool: &str, field: &str) -> bool;
    fn is_free_text(&self, tool: &str, field: &str) -> bool;
    fn lists_tools(&self, tool: &str) -> bool;
    fn has_label(&self, tool: &str, field: &str) -> bool;
}

/// By path: the owner, and whether it is trusted.
type FieldOwners = HashMap<Box<str>, (Arc<TextOwner>, bool)>;

/// A result while its fields are added.
struct Reading {
    call: Arc<SentCall>,
    /// Of structured fields, and of prose.
    owners: [FieldOwners; 2],
    tiny: HashSet<(usize, [u8; TINY_FIELD])>,
}

impl Reading {
    fn of(call: SentCall) -> Self {
        Self { call: Arc::new(call), owners: Default::default(), tiny: HashSet::new() }
    }

    fn owner(
        &mut self,
        labels: &impl FieldLabels,
        mut path: &str,
        prose: bool,
    ) -> (Arc<TextOwner>, bool) {
        let (call, owners) = (&self.call, &mut self.owners[usize::from(prose)]);
        if owners.len() >= MOST_PATHS
            && !owners.contains_key(path)
            && !labels.has_label(&call.tool, path)
        {
            path = redact::NOT_KEPT;
        }
        let new = || {
            let owner = TextOwner::Field { call: Arc::clone(call), path: path.into(), prose };
            (Arc::new(owner), labels.trusts(&call.tool, path, prose))
        };
        owners.entry_ref(path).or_insert_with(new).clone()
    }

    fn is_repeat(&mut self, owner: &Arc<TextOwner>, text: &str) -> bool {
        let mut padded = [0xff; TINY_FIELD];
        let Some(start) = padded.get_mut(..text.len()) else { return false };
        start.copy_from_slice(text.as_bytes());
        if self.tiny.len() == MOST_TINY_FIELDS {
            self.tiny.clear();
        }
        !self.tiny.insert((Arc::as_ptr(owner).addr(), padded))
    }
}

/// The prompts and the fields of results that a session has read.
#[derive(Default)]
pub struct Texts {
    /// Prompts and trusted fields, kept apart so that no flood of free text pushes them out.
    given: TextLog,
    other: TextLog,
    forgotten: ForgottenWords,
    /// Absent for a session that is never stored.
    unsaved: Option<UnsavedTexts>,
}

impl Texts {
    pub fn collecting() -> Self {
        Self { unsaved: Some(UnsavedTexts::default()), ..Self::default() }
    }

    pub fn add_prompt(&mut self, labels: &impl FieldLabels, text: &str, subagent: bool) {
        self.add(labels, !subagent, text, &Arc::new(TextOwner::Prompt { subagent }));
    }

    /// On an error, some of the result is missing.
    pub fn add_result(
        &mut self,
        labels: &impl FieldLabels,
        call: SentCall,
        content: Node,
        budget: &Budget,
    ) -> Result<(), OverBudget> {
        let mut reading = Reading::of(call);
        let call = Arc::clone(&reading.call);
        fields::visit(content, &|key| call.echoes(key), budget, &mut |field| {
            let is_known = || {
                if call.returns_text {
                    labels.trusts(&call.tool, field.path, false)
                } else {
                    call.is_learned || call.is_lookup || labels.has_label(&call.tool, field.path)
                }
            };
            let prose = field.prose || (field.is_guessed && !is_known());
            self.add_field(labels, &mut reading, (field.path, prose), field.text);
        })
    }

    fn add_field(
        &mut self,
        labels: &impl FieldLabels,
        reading: &mut Reading,
        (path, prose): (&str, bool),
        text: &str,
    ) {
        reading.call.has_prose.fetch_or(prose, Ordering::Relaxed);
        let (owner, trusted) = reading.owner(labels, path, prose);
        if !reading.is_repeat(&owner, text) {
            self.add(labels, trusted, text, &owner);
        }
    }

    fn add(&mut self, labels: &impl FieldLabels, given: bool, text: &str, owner: &Arc<TextOwner>) {
        self.unsaved.iter_mut().for_each(|unsaved| unsaved.push(text, owner));
        let log = if given { &mut self.given } else { &mut self.other };
        for dropped in log.push(text, owner) {
            let free = dropped.iter().filter(|(owner, _)| owner.is_free_text(labels));
            free.for_each(|(_, text)| self.forgotten.add(text));
        }
    }

    /// The texts that were added since the last time.
    pub fn take_unsaved(&mut self, labels: &impl FieldLabels) -> Vec<UnsavedText> {
        self.unsaved.as_mut().map(|unsaved| unsaved.take(labels)).unwrap_or_default()
    }

    /// Finds where the session read values here or in its `earlier` texts.
    pub(crate) fn search<'a>(
        &'a self,
        earlier: Option<&'a MaskedTexts>,
        sought: &mut [Sought<'a>],
        (asking, labels): (Asking, &impl FieldLabels),
        budget: &Budget,
    ) -> Result<(), OverBudget> {
        Search::new(sought, (asking, None), labels, budget).run(self)?;
        let Some(MaskedTexts { mask, texts, .. }) = earlier else { return Ok(()) };
        Search::new(sought, (asking, Some(*mask)), labels, budget).run(texts)
    }

    /// Like [`search`](Self::search), in prompts and trusted fields alone.
    pub(crate) fn search_given<'a>(
        &'a self,
        earlier: Option<&'a MaskedTexts>,
        sought: &mut [Sought<'a>],
        labels: &impl FieldLabels,
        budget: &Budget,
    ) -> Result<(), OverBudget> {
        let asking = Asking::Words("");
        Search::new(sought, (asking, None), labels, budget).run_given(self)?;
        let Some(MaskedTexts { mask, texts, .. }) = earlier else { return Ok(()) };
        Search::new(sought, (asking, Some(*mask)), labels, budget).run_given(texts)
    }

    /// Like [`search`](Self::search), for values that are not written out as they were sent.
    pub(crate) fn search_disguised<'a>(
        &'a self,
        earlier: Option<&MaskedTexts>,
        sought: &mut [&mut Sought<'a>],
        (asking, labels): (Asking, &impl FieldLabels),
        budget: &Budget,
    ) -> Result<(), OverBudget> {
        let has_digests = earlier.is_some_and(|it| it.texts.other.segments().next().is_some());
        disguise::search(
            (self, has_digests || !self.forgotten.is_empty()),
            sought,
            (asking, labels),
            budget,
        )
    }

    /// The latest free text that speaks of a tool, by the fullest phrase that any does.
    pub fn mention_of(
        &self,
        tool: &str,
        labels: &impl FieldLabels,
        budget: &Budget,
    ) -> Option<Source> {
        let phrases = names::phrases(tool);
        let sought =
            |phrase| Sought::new(CallValue::plain(ValueRole::Plain, phrase), Need::Nothing);
        let mut sought = Vec::from_iter(phrases.iter().map(String::as_str).map(sought));
        self.search(None, &mut sought, (Asking::ForTool(tool), labels), budget).ok()?;
        sought.iter().flat_map(|it| &it.hits).find_map(|hit| match hit.found.owner {
            TextOwner::Field { call, path, prose: true }
                if call.tool != tool && !hit.is_trusted(labels) =>
            {
                Some(call.source(path, hit.found.quote()))
            }
            _ => None,
        })
    }

    /// What was forgotten before the last such call no longer counts.
    pub fn start_day(&mut self) {
        self.forgotten.start_day();
    }

    pub fn bytes(&self) -> usize {
        let unsaved = self.unsaved.as_ref().map_or(0, UnsavedTexts::bytes);
        self.given.bytes() + self.other.bytes() + self.forgotten.bytes() + unsaved
    }
}
