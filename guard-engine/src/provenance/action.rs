//! Tells whether the words around a value name the action of the tool that it is sent to.

use std::cell::OnceCell;
use std::ops::Range;

use super::log::{Candidate, print};
use super::masked::Mask;
use super::sighting::Match;
use crate::budget::{Budget, OverBudget};
use crate::names;
use crate::words::{around, hashes, words};

/// A text asks for an action when it names it within so many bytes of the value.
const ASKING_REACH: usize = 200;
/// As many digests as there are words of three letters in that reach, so that distances err towards a denial.
const MASKED_REACH: usize = ASKING_REACH / 4 * 9;

/// The words with which a text asks for something.
#[derive(Clone, Copy)]
pub enum Asking<'a> {
    ForTool(&'a str),
    /// With one space between them.
    Words(&'a str),
}

pub struct ActionFinder<'a> {
    asking: Asking<'a>,
    mask: Option<Mask>,
    /// Sorted.
    forms: OnceCell<Vec<u32>>,
    prints: OnceCell<Vec<u16>>,
    /// What was last read before a match, and after one. Matches come backwards, and can be a word apart.
    read: [ReadStretch; 2],
    /// The address of a text, and where it last names the action.
    last_action: (usize, Option<usize>),
}

#[derive(Default)]
struct ReadStretch {
    /// The address of the text.
    text: usize,
    range: Range<usize>,
    actions: Vec<Range<usize>>,
}

impl<'a> ActionFinder<'a> {
    pub fn new(asking: Asking<'a>, mask: Option<Mask>) -> Self {
        let (forms, prints, read, last_action) = Default::default();
        Self { asking, mask, forms, prints, read, last_action }
    }

    fn forms(&self) -> &[u32] {
        self.forms.get_or_init(|| {
            let words = match self.asking {
                Asking::ForTool(tool) => names::action_words(tool),
                Asking::Words(words) => words.split(' ').map(str::to_owned).collect(),
            };
            let (mut forms, mut form) = (Vec::with_capacity(8 * words.len()), String::new());
            for parts in words.iter().map(String::as_str).flat_map(names::forms) {
                form.clear();
                form.extend(parts);
                let digest = self.mask.map(|it| it.digest(&form));
                forms.extend(hashes(digest.as_ref().unwrap_or(&form)).next());
            }
            forms.sort_unstable();
            forms
        })
    }

    /// False only if the text asks for no value in the candidate's place.
    pub fn may_ask(&self, Candidate { parts: [before, own, after], .. }: &Candidate) -> bool {
        let forms = self.prints.get_or_init(|| self.forms().iter().map(|&it| print(it)).collect());
        // With its gap, a word takes two bytes at least.
        let (most, in_text) = (self.reach() / 2 + 1, |it: &&u16| **it != 0);
        let before =
            &before[before.len() - before.iter().rev().take(most).take_while(in_text).count()..];
        let after = &after[..after.iter().take(most).take_while(in_text).count()];
        forms.iter().any(|form| [before, own, after].iter().any(|it| it.contains(form)))
    }

    fn reach(&self) -> usize {
        if self.mask.is_some() { MASKED_REACH } else { ASKING_REACH }
    }

    /// Like [`asks`](Self::asks), for a match that may go on to the end of its text.
    pub fn asks_from(&mut self, found: &Match, budget: &Budget) -> Result<bool, OverBudget> {
        let Match { text, span, .. } = found;
        if self.last_action.0 != text.as_ptr().addr() {
            budget.spend(text.len())?;
            let actions = words(text).filter(|word| self.forms().binary_search(&word.hash).is_ok());
            self.last_action = (text.as_ptr().addr(), actions.last().map(|word| word.span.start));
        }
        let is_near = |last| last + self.reach() >= span.start;
        Ok(found.owner.is_prose() && self.last_action.1.is_some_and(is_near))
    }

    pub fn asks(&mut self, found: &Match, budget: &Budget) -> Result<bool, OverBudget> {
        if !found.owner.is_prose() {
            return Ok(false);
        }
        let reach = self.reach();
        let (text, near) = (found.text, around(found.text, &found.span, reach));
        let sides = [near.start..found.span.start, found.span.end..near.end];
        for (number, side) in sides.into_iter().enumerate() {
            let read = &self.read[number];
            if read.text != text.as_ptr().addr()
                || side.start < read.range.start
                || side.end > read.range.end
            {
                let range = text.floor_char_boundary(side.start.saturating_sub(reach))..side.end;
                budget.spend(range.len())?;
                let actions = words(&text[range.clone()])
                    .filter(|word| self.forms().binary_search(&word.hash).is_ok())
                    .map(|word| range.start + word.span.start..range.start + word.span.end);
                let actions = actions.collect();
                self.read[number] = ReadStretch { text: text.as_ptr().addr(), range, actions };
            }
            let actions = &self.read[number].actions;
            let first = actions.get(actions.partition_point(|it| it.start < side.start));
            if first.is_some_and(|it| it.end <= side.end) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
