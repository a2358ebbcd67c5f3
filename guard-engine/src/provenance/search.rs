//! Looks for many values at once in what a session has read.
//!
//! The latest matches of a value are all weighed. The search then goes on, through everything, for the one kind of match
//! that could still lead to a denial. So no amount of other text hides that one.

use std::borrow::Cow;

use hashbrown::HashMap;

use super::action::{ActionFinder, Asking};
use super::fields::WHOLE_RESULT;
use super::log::{
    BlockSet, Candidate, FIRST_WORDS, PlacedWord, RunSample, SHELF, Segment, TextLog, print,
};
use super::masked::Mask;
use super::sighting::{Fit, Hit, Match};
use super::{FieldLabels, TextOwner, Texts};
use crate::budget::{Budget, OverBudget};
use crate::values::CallValue;
use crate::words::{BOUNDARY, hashes, words};

/// So many matches of a value are weighed whatever they are, among trusted texts and again among the others.
const MATCHES: u32 = 32;
/// So many kinds of them are kept, besides those that decide.
const KINDS: usize = 8;
/// So many steered calls that returned one value are followed back.
const MOST_QUERIES: usize = 64;
/// With more values, nearly every block holds one of them.
const FEW_VALUES: usize = 64;
const LONGEST_CONFIRMATION: usize = 160;
const MATCH_STEPS: usize = 32;
const RUN_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// Which matches of a value can change its call's verdict for the worse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    AskingText,
    Text,
    /// It has had few matches so far, so each counts.
    Any,
}

/// Results that are no outsider's request for a value.
#[derive(Clone, Copy, Default)]
pub enum Ignored<'a> {
    #[default]
    Nothing,
    /// What they hold is run already. So is what the file holds that the value is written into, if that is known.
    FilesThatRun(Option<&'a str>),
    Catalogues,
    /// The one line with which a tool that changes something answers, such as the id of what it has made.
    Confirmations,
    /// What stands more than so many bytes into a text.
    PastOpening(usize),
}

/// One value, and what was found of it.
pub struct Sought<'a> {
    pub value: CallValue<'a>,
    pub need: Need,
    pub ignored: Ignored<'a>,
    /// Newest first.
    pub hits: Vec<Hit<'a>>,
    /// Text that could not be searched may hold a match that it needs.
    pub unsearched: bool,
    /// What free text gave to each call that returned it.
    pub queries: Vec<&'a [Box<str>]>,
    /// In the log that is being searched.
    matches: u32,
    kinds: usize,
}

impl<'a> Sought<'a> {
    pub fn new(value: CallValue<'a>, need: Need) -> Self {
        Self {
            value,
            need,
            ignored: Ignored::Nothing,
            hits: Vec::new(),
            unsearched: false,
            queries: Vec::new(),
            matches: 0,
            kinds: 0,
        }
    }

    pub fn ignoring(self, ignored: Ignored<'a>) -> Self {
        Self { ignored, ..self }
    }

    fn wants(&self) -> Need {
        if self.matches < MATCHES { Need::Any } else { self.need }
    }

    fn add_query(&mut self, query: &'a [Box<str>]) {
        if !self.queries.iter().any(|it| std::ptr::eq(*it, query)) {
            let has_room = self.queries.len() < MOST_QUERIES;
            self.queries.extend(has_room.then_some(query));
            self.unsearched |= !has_room && self.need != Need::Nothing;
        }
    }

    pub(crate) fn add(&mut self, hit: Hit<'a>, labels: &impl FieldLabels) {
        hit.found.owner.query().into_iter().for_each(|query| self.add_query(query));
        let before = self.need;
        if hit.is_trusted(labels) || (hit.asks && hit.found.owner.is_free_text(labels)) {
            self.need = Need::Nothing;
        } else if hit.found.owner.is_free_text(labels) {
            self.need = self.need.min(Need::AskingText);
        }
        if self.hits.iter().any(|other| other.is_like(&hit)) {
            return;
        }
        if self.kinds < KINDS || self.need != before {
            self.kinds += 1;
            self.hits.push(hit);
        }
    }
}

/// One way in which a value may be written.
struct Needle<'n> {
    sought: usize,
    text: Cow<'n, str>,
    sample: RunSample,
    /// Those of its [`FIRST_WORDS`].
    prints: Vec<u16>,
    is_long: bool,
}

/// The needles that start with the same [`FIRST_WORDS`], and the most that any of them wants.
struct NeedleGroup {
    needles: Vec<u32>,
    wants: Need,
}

pub struct Search<'a, 's, L> {
    sought: &'s mut [Sought<'a>],
    needles: Vec<Needle<'a>>,
    /// By a first word, a bit for each number of words that needles with it have.
    lengths: HashMap<u32, u32>,
    groups: HashMap<u64, NeedleGroup>,
    mask: Option<Mask>,
    action: ActionFinder<'s>,
    labels: &'s L,
    budget: &'s Budget,
}

fn run_hash(so_far: u64, word: u32) -> u64 {
    (so_far.rotate_left(23) ^ u64::from(word)).wrapping_mul(RUN_FACTOR)
}

impl<'a, 's, L: FieldLabels> Search<'a, 's, L> {
    /// With a mask, it searches texts that were masked by it.
    pub fn new(
        sought: &'s mut [Sought<'a>],
        (asking, mask): (Asking<'s>, Option<Mask>),
        labels: &'s L,
        budget: &'s Budget,
    ) -> Self {
        let (needles, lengths, groups) = Default::default();
        let action = ActionFinder::new(asking, mask);
        Self { sought, needles, lengths, groups, mask, action, labels, budget }
    }

    pub fn run_given(&mut self, texts: &'a Texts) -> Result<(), OverBudget> {
        for number in 0..self.sought.len() {
            let value = &self.sought[number].value;
            match self.mask {
                Some(mask) => {
                    for text in mask.spellings(value.needle()) {
                        self.add_needle(number, text.into())?;
                    }
                }
                None => self.add_needle(number, value.shared_needle())?,
            }
        }
        self.log(&texts.given)
    }

    pub fn run(mut self, texts: &'a Texts) -> Result<(), OverBudget> {
        self.run_given(texts)?;
        self.log(&texts.other)?;
        for needle in &self.needles {
            let sought = &mut self.sought[needle.sought];
            sought.unsearched |=
                sought.need != Need::Nothing && texts.forgotten.may_hold(&needle.text);
        }
        Ok(())
    }

    fn add_needle(&mut self, sought: usize, text: Cow<'a, str>) -> Result<(), OverBudget> {
        self.budget.spend(MATCH_STEPS + text.len())?;
        let mut run = Vec::from_iter(hashes(&text).take(FIRST_WORDS + 1));
        let is_long = run.len() > FIRST_WORDS;
        run.truncate(FIRST_WORDS);
        let Some(last) = run.len().checked_sub(1) else { return Ok(()) };
        *self.lengths.entry(run[0]).or_default() |= 1 << last;
        let group = self.groups.entry(run.iter().copied().fold(0, run_hash));
        let group = group.or_insert(NeedleGroup { needles: Vec::new(), wants: Need::Any });
        group.needles.push(self.needles.len() as u32);
        let sample = RunSample::of(&run);
        let prints = run.into_iter().map(print).collect();
        self.needles.push(Needle { sought, text, sample, prints, is_long });
        Ok(())
    }

    fn log(&mut self, log: &'a TextLog) -> Result<(), OverBudget> {
        self.sought.iter_mut().for_each(|it| (it.matches, it.kinds) = (0, 0));
        self.groups.values_mut().for_each(|group| group.wants = Need::Any);
        let (mut words, mut texts) = (Vec::new(), Vec::new());
        let ahead = self.lengths.values().fold(0, |all, own| all | own).checked_ilog2();
        let Some(ahead) = ahead else { return Ok(()) };
        let (is_few, mut places) = (self.needles.len() <= FEW_VALUES, Vec::new());
        for (segment, shelf) in log.shelves() {
            let mut blocks = segment.blocks_on(shelf);
            if is_few {
                if self.sought.iter().all(|it| it.wants() == Need::Nothing) {
                    break;
                }
                self.budget.spend(8 * self.needles.len())?;
                places.clear();
                places.extend(self.needles.iter().map(|it| segment.may_start(shelf, &it.sample)));
                blocks &= places.iter().fold(0, |all, own| all | own);
            }
            while let Some(last) = blocks.checked_ilog2() {
                let block = SHELF * shelf + last as usize;
                blocks ^= 1 << last;
                self.choose_texts((segment, block), is_few.then_some(&places), &mut texts)?;
                for &only in texts.iter().rev() {
                    let (own, bytes) = segment.read((block, only), ahead as usize, &mut words);
                    self.budget.spend(bytes + 2 * words.len())?;
                    for first in (0..own).rev() {
                        self.try_at(segment, &words[first..])?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills `texts` with those of a block that are worth reading, oldest first. `None` stands for all. `places` says where
    /// on this shelf each needle may start.
    fn choose_texts(
        &self,
        (segment, block): (&Segment, usize),
        places: Option<&[BlockSet]>,
        texts: &mut Vec<Option<usize>>,
    ) -> Result<(), OverBudget> {
        texts.clear();
        let Some(places) = places else {
            texts.push(None);
            return Ok(());
        };
        // Past so many, reading the whole block once is cheaper.
        let (mut steps, most) = (0, 16 * segment.block_length(block));
        for (needle, blocks) in self.needles.iter().zip(places) {
            if blocks & 1 << (block % SHELF) == 0
                || self.sought[needle.sought].wants() == Need::Nothing
            {
                continue;
            }
            steps += segment.block_length(block) / 4;
            for candidate in segment.candidates(block, &needle.prints) {
                steps += MATCH_STEPS + candidate.parts[1].len() + needle.text.len();
                if steps > most {
                    break;
                }
                if self.may_count(needle, segment.texts.get(candidate.text).0, &candidate) {
                    texts.push(Some(candidate.text));
                }
            }
            if steps > most {
                (*texts, steps) = (vec![None], most);
                break;
            }
        }
        texts.sort_unstable();
        texts.dedup();
        self.budget.spend(steps + places.len())
    }

    /// False only if [`try_group`](Self::try_group) would make nothing of the needle there.
    fn may_count(&self, needle: &Needle, owner: &TextOwner, candidate: &Candidate) -> bool {
        let is_echo = || {
            self.mask.is_none()
                && !needle.is_long
                && owner.call().is_some_and(|call| call.echoes(&needle.text))
        };
        let may_ask = || needle.is_long || (owner.is_prose() && self.action.may_ask(candidate));
        match self.sought[needle.sought].wants() {
            Need::Any => true,
            Need::Nothing => false,
            Need::Text => owner.is_free_text(self.labels) && !is_echo(),
            Need::AskingText => {
                (owner.query().is_some() || (may_ask() && owner.is_free_text(self.labels)))
                    && !is_echo()
            }
        }
    }

    /// Finds the needles that `words` start with.
    fn try_at(&mut self, segment: &'a Segment, words: &[PlacedWord]) -> Result<(), OverBudget> {
        let Some(&lengths) = self.lengths.get(&words[0].hash) else { return Ok(()) };
        let (longest, mut hash) = (lengths.ilog2() as usize + 1, 0);
        self.budget.spend(longest + 4 * lengths.count_ones() as usize)?;
        for (at, word) in
            words.iter().take(longest).take_while(|it| it.hash != BOUNDARY).enumerate()
        {
            hash = run_hash(hash, word.hash);
            if lengths & 1 << at != 0 && self.groups.contains_key(&hash) {
                let (owner, text) = segment.texts.get(word.text);
                let span = words[0].span.start..word.span.end;
                self.try_group(hash, &Match { owner, text, span }, at + 1 == FIRST_WORDS)?;
            }
        }
        Ok(())
    }

    fn try_group(&mut self, key: u64, found: &Match<'a>, has_long: bool) -> Result<(), OverBudget> {
        let Some(group) = self.groups.get_mut(&key) else { return Ok(()) };
        if group.wants == Need::Nothing {
            return Ok(());
        }
        self.budget.spend(MATCH_STEPS)?;
        // A long value is asked for by what follows its end, which is not known yet.
        let least = match found.owner.is_free_text(self.labels) {
            _ if found.owner.query().is_some() => Need::AskingText,
            false => Need::Any,
            true if has_long || self.action.asks(found, self.budget)? => Need::AskingText,
            true => Need::Text,
        };
        if group.wants < least {
            return Ok(());
        }
        let (needles, mut wants) = (std::mem::take(&mut group.needles), Need::Nothing);
        self.budget.spend(needles.len())?;
        for &number in &needles {
            let sought = self.needles[number as usize].sought;
            if self.sought[sought].wants() >= least {
                self.weigh(number as usize, found.clone())?;
            }
            wants = wants.max(self.sought[sought].wants());
        }
        self.groups.insert(key, NeedleGroup { needles, wants });
        Ok(())
    }

    fn weigh(&mut self, needle: usize, mut found: Match<'a>) -> Result<(), OverBudget> {
        let Needle { sought, text: needle, is_long, .. } = &self.needles[needle];
        let sought = &mut self.sought[*sought];
        self.budget.spend(MATCH_STEPS)?;
        if matches!(sought.ignored, Ignored::PastOpening(bytes) if found.span.start > bytes) {
            return Ok(());
        }
        if found.owner.call().is_some_and(|call| match sought.ignored {
            Ignored::Nothing | Ignored::PastOpening(_) => false,
            Ignored::FilesThatRun(own) => call.reads_file_that_runs || call.file.as_ref().is_some_and(|it| Some(it.path()) == own),
            Ignored::Confirmations => {
                call.changes && found.text.len() <= LONGEST_CONFIRMATION
                    && matches!(found.owner, TextOwner::Field { path, .. } if **path == *WHOLE_RESULT)
            }
            Ignored::Catalogues => self.labels.lists_tools(&call.tool) && found.owner.is_prose(),
        }) {
            return Ok(());
        }
        sought.matches = sought.matches.saturating_add(1);
        if *is_long && sought.matches > MATCHES {
            // In a text that repeats itself, comparing all of it each time would be quadratic. It may end anywhere.
            let asks = self.action.asks_from(&found, self.budget)?;
            let is_masked = self.mask.is_some();
            sought.add(Hit { found, fit: Fit::Loose, asks, is_masked }, self.labels);
            return Ok(());
        }
        if *is_long {
            let (start, mut own) = (found.span.start, words(&found.text[found.span.start..]));
            let is_next = |hash| {
                own.next().is_some_and(|word| {
                    found.span.end = start + word.span.end;
                    word.hash == hash
                })
            };
            let is_same = hashes(needle).all(is_next);
            self.budget.spend(2 * found.span.len())?;
            if !is_same {
                return Ok(());
            }
        }
        // Punctuation is skipped on the way to the nearest words, and there can be any amount of it.
        let gaps = [&found.text[found.span.end..], found.text]
            .map(|text| words(text).next().map_or(text.len(), |word| word.span.end));
        self.budget.spend(2 * MATCH_STEPS + 3 * needle.len() + gaps[0] + gaps[1])?;
        let (value, is_whole) = (&sought.value, found.is_whole());
        let fit =
            |plain: &Match| (!plain.is_chance(value, is_whole)).then(|| plain.fit(value, is_whole));
        let fit = match self.mask {
            Some(mask) => mask.with_revealed(&found, value, self.budget, fit)?.flatten(),
            None if found.owner.call().is_some_and(|call| call.echoes(needle)) => None,
            None => fit(&found),
        };
        if let Some(fit) = fit {
            let asks = self.action.asks(&found, self.budget)?;
            sought.add(Hit { found, fit, asks, is_masked: self.mask.is_some() }, self.labels);
        }
        Ok(())
    }
}
