//! Finds where a result repeats its input, in time linear in both.
//!
//! Only letters and digits are compared, so spacing, quoting and punctuation make no difference.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem;

use super::MAX_TEXT;
use super::leaves::{self, LeafKind};
use super::letters::{Letters, append_letters, is_letter};
use super::normalise::Normalised;
use super::runs::Runs;
use crate::budget::{Budget, OverBudget};
use crate::json::Node;

/// A run of this many bytes of letters and digits is an echo, wherever in an argument it starts.
const ARGUMENT_RUN: usize = 16;
/// Prompts are prose, which shares more with other prose by chance.
const PROMPT_RUN: usize = 24;
/// A shorter value is an echo only when it is repeated whole, and has this many characters...
const MIN_CHARACTERS: usize = 6;
/// ...or this many bytes, which is three ideographs.
const MIN_BYTES: usize = 9;
/// How many bytes of a session's latest prompts are always remembered.
const PROMPT_MEMORY: usize = 1 << 20;
/// Up to here, one search for each short value is cheaper than a look at every word.
const FEW_VALUES: usize = 8;
const LOOKUP_STEPS: usize = 24;

static COMMON_WORDS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("common-words.txt").split_whitespace().collect());

/// What the user wrote in one session, indexed once for all its results.
#[derive(Clone, Debug, Default)]
pub struct Prompts(IndexedText<PROMPT_RUN>);

impl Prompts {
    pub fn push(&mut self, text: &str) {
        let input = &mut self.0;
        input.push(&text[text.ceil_char_boundary(text.len().saturating_sub(PROMPT_MEMORY))..]);
        if input.letters.len() > 2 * PROMPT_MEMORY {
            let letters = input.letters.split_off(input.letters.len() - PROMPT_MEMORY);
            *input = IndexedText { letters, ..IndexedText::default() };
        }
        input.runs.extend(&input.letters);
    }

    pub fn bytes(&self) -> usize {
        self.0.letters.capacity() + self.0.runs.bytes() + 2 * PROMPT_RUN * self.0.short_values.len()
    }
}

#[derive(Default)]
pub struct EchoSearch {
    /// Sorted and disjoint.
    pub echoes: Vec<Range<usize>>,
    /// Some of the input was not compared.
    pub is_partial: bool,
}

/// `text` is normalised.
pub fn search(text: &str, arguments: Node, prompts: &Prompts, budget: &Budget) -> EchoSearch {
    let mut input = IndexedText::<ARGUMENT_RUN>::default();
    let (mut size, mut is_whole) = (0, true);
    leaves::visit(arguments, |_, place, leaf| {
        // Results often repeat a parameter's name, so a key counts as input only if it has a space.
        if place == LeafKind::Value || leaf.contains(char::is_whitespace) {
            is_whole &=
                input.push(&leaf[..leaf.floor_char_boundary(MAX_TEXT.saturating_sub(size))]);
            size += leaf.len();
        }
    });
    let result = Letters::of(text);
    let (mut found, prompts) = (EchoedShare::default(), &prompts.0);
    // An index takes ten times its text, so the shorter side gets it.
    let mut runs = Runs::<ARGUMENT_RUN>::default();
    let shared = if input.letters.len() <= result.letters.len() {
        runs.extend(&input.letters);
        runs.shared(&input.letters, &result.letters)
    } else {
        runs.extend(&result.letters);
        runs.shared_with(&result.letters, &input.letters)
    };
    let shared = shared.into_iter().chain(prompts.runs.shared(&prompts.letters, &result.letters));
    shared.for_each(|range| found.add(result.trimmed(range)));
    let outcome = budget.spend(16 * (size + text.len())).and_then(|()| {
        input.find_short_values(&result, &mut found, budget)?;
        prompts.find_short_values(&result, &mut found, budget)
    });
    drop((input, result));
    EchoSearch {
        echoes: found.echoes(text),
        is_partial: size > MAX_TEXT || !is_whole || outcome.is_err(),
    }
}

/// A bit for each byte of a text, since echoes can overlap any number of times.
#[derive(Default)]
struct EchoedShare(Vec<u64>);

impl EchoedShare {
    fn add(&mut self, Range { mut start, end }: Range<usize>) {
        self.0.resize(self.0.len().max(end.div_ceil(64)), 0);
        while start < end {
            let bits = (end - start).min(64 - start % 64);
            self.0[start / 64] |= u64::MAX >> (64 - bits) << (start % 64);
            start += bits;
        }
    }

    /// Two stretches with no letter between them are one echo.
    fn echoes(&self, text: &str) -> Vec<Range<usize>> {
        let mut echoes: Vec<Range<usize>> = Vec::new();
        for (number, mut bits) in self.0.iter().copied().enumerate() {
            while bits != 0 {
                let (skipped, count) =
                    (bits.trailing_zeros(), (bits >> bits.trailing_zeros()).trailing_ones());
                let start = 64 * number + skipped as usize;
                bits &= u64::MAX.checked_shl(skipped + count).unwrap_or(0);
                match echoes.last_mut() {
                    Some(last)
                        if !text.as_bytes()[last.end..start].iter().copied().any(is_letter) =>
                    {
                        last.end = start + count as usize;
                    }
                    _ => echoes.push(start..start + count as usize),
                }
            }
        }
        echoes
    }
}

/// Text that a result may repeat.
#[derive(Clone, Debug, Default)]
struct IndexedText<const RUN: usize> {
    letters: Vec<u8>,
    runs: Runs<RUN>,
    /// Filled up with zeros.
    short_values: BTreeSet<[u8; RUN]>,
}

fn padded<const RUN: usize>(letters: &[u8]) -> [u8; RUN] {
    std::array::from_fn(|at| letters.get(at).copied().unwrap_or(0))
}

fn unpadded(letters: &[u8]) -> &[u8] {
    &letters[..letters.iter().position(|&letter| letter == 0).unwrap_or(letters.len())]
}

impl<const RUN: usize> IndexedText<RUN> {
    /// Says whether all of it was normalised.
    fn push(&mut self, value: &str) -> bool {
        let text = Normalised::new(value);
        let start = self.letters.len();
        append_letters(&mut self.letters, text.as_str().as_bytes());
        let own = &self.letters[start..];
        if (MIN_CHARACTERS..RUN).contains(&own.len()) && is_distinctive(own) {
            self.short_values.insert(padded(own));
        }
        text.is_whole
    }

    fn find_short_values(
        &self,
        result: &Letters,
        found: &mut EchoedShare,
        budget: &Budget,
    ) -> Result<(), OverBudget> {
        let letters = &result.letters;
        let mut add = |range| result.whole_words(range).map(|echo| found.add(echo)).is_some();
        if self.short_values.len() <= FEW_VALUES {
            for value in self.short_values.iter().map(|value| unpadded(value)) {
                let (finder, mut from) = (memmem::Finder::new(value), 0);
                while let Some(at) = finder.find(&letters[from..]) {
                    budget.spend(LOOKUP_STEPS)?;
                    add(from + at..from + at + value.len());
                    from += at + 1;
                }
            }
            return Ok(());
        }
        let bits = (16 * self.short_values.len()).next_power_of_two();
        let bit = |start: &[u8]| {
            let start = u64::from_le_bytes(padded(&start[..MIN_CHARACTERS]));
            (start.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits.ilog2())) as usize
        };
        let mut starts = vec![0u8; bits / 8];
        self.short_values
            .iter()
            .map(|value| bit(value))
            .for_each(|at| starts[at / 8] |= 1 << (at % 8));
        for (at, start) in letters.windows(MIN_CHARACTERS).map(bit).enumerate() {
            if starts[start / 8] & 1 << (start % 8) == 0 || !result.starts_word(at) {
                continue;
            }
            // The greatest value up to these letters shares the most with them.
            let mut sought = &letters[at..letters.len().min(at + RUN)];
            while sought.len() >= MIN_CHARACTERS
                && let Some(value) = self.short_values.range(..=padded::<RUN>(sought)).next_back()
            {
                budget.spend(LOOKUP_STEPS)?;
                let value = unpadded(value);
                let shared =
                    value.iter().zip(sought).take_while(|(one, other)| one == other).count();
                if shared == value.len() && add(at..at + shared) {
                    break;
                }
                sought = &sought[..shared - usize::from(shared == value.len())];
            }
        }
        Ok(())
    }
}

fn is_distinctive(letters: &[u8]) -> bool {
    let word = String::from_utf8_lossy(letters);
    let stem = |suffix| word.strip_suffix(suffix).is_some_and(|stem| COMMON_WORDS.contains(stem));
    (word.len() >= MIN_BYTES || word.chars().count() >= MIN_CHARACTERS)
        && !["", "s", "es", "d", "ed", "ing"].into_iter().any(stem)
}
