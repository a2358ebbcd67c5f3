//! Finds where a result repeats its input, in time linear in both.
//!
//! Only letters and digits are compared, so spacing, quoting and punctuation make no difference.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use memchr::memmem;
use serde_json::Value;

use super::MAX_TEXT;
use super::leaves::{self, LeafKind};
use super::letters::{Letters, append_letters, is_letter};
use super::normalise::Normalised;
use super::runs::Runs;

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
/// Up to here, one search for each short value is cheaper than building an automaton.
const FEW_VALUES: usize = 8;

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
        input.index();
    }
}

pub struct EchoSearch {
    /// Sorted and disjoint.
    pub echoes: Vec<Range<usize>>,
    /// False when the arguments were too long to compare in full.
    pub complete: bool,
}

/// `text` is normalised.
pub fn search(text: &str, arguments: &Value, prompts: &Prompts) -> EchoSearch {
    let mut input = IndexedText::<ARGUMENT_RUN>::default();
    let mut size = 0;
    leaves::visit(arguments, |_, place, leaf| {
        // Results often repeat a parameter's name, so a key counts as input only if it has a space.
        if place == LeafKind::Value || leaf.contains(char::is_whitespace) {
            input.push(&leaf[..leaf.floor_char_boundary(MAX_TEXT.saturating_sub(size))]);
            size += leaf.len();
        }
    });
    let result = Letters::of(text);
    if result.letters.len() >= ARGUMENT_RUN {
        input.index();
    }
    let mut found = Vec::new();
    input.find(&result, &mut found);
    prompts.0.find(&result, &mut found);
    found.sort_by_key(|range| range.start);

    let mut echoes: Vec<Range<usize>> = Vec::new();
    for range in found {
        match echoes.last_mut() {
            Some(last) if !text.bytes().take(range.start).skip(last.end).any(is_letter) => {
                last.end = last.end.max(range.end);
            }
            _ => echoes.push(range),
        }
    }
    EchoSearch { echoes, complete: size <= MAX_TEXT }
}

/// Text that a result may repeat.
#[derive(Clone, Debug, Default)]
struct IndexedText<const RUN: usize> {
    letters: Vec<u8>,
    runs: Runs<RUN>,
    short_values: BTreeSet<Vec<u8>>,
}

impl<const RUN: usize> IndexedText<RUN> {
    fn push(&mut self, value: &str) {
        let text = Normalised::new(value);
        let start = self.letters.len();
        append_letters(&mut self.letters, text.as_str().as_bytes());
        let own = &self.letters[start..];
        if own.len() < RUN && is_distinctive(own) {
            self.short_values.insert(own.to_vec());
        }
    }

    fn index(&mut self) {
        self.runs.extend(&self.letters);
    }

    fn find(&self, result: &Letters, found: &mut Vec<Range<usize>>) {
        let shared = self.runs.shared(&self.letters, &result.letters);
        found.extend(shared.into_iter().map(|range| result.trimmed(range)));
        let mut whole = |range| found.extend(result.whole_words(range));
        if self.short_values.len() <= FEW_VALUES {
            for value in &self.short_values {
                let finder = memmem::Finder::new(value);
                let mut from = 0;
                while let Some(at) = finder.find(&result.letters[from..]) {
                    whole(from + at..from + at + value.len());
                    from += at + 1;
                }
            }
        } else {
            AhoCorasick::new(&self.short_values)
                .expect("the values are bounded far below the automaton's limits")
                .find_overlapping_iter(&result.letters)
                .for_each(|value| whole(value.range()));
        }
    }
}

fn is_distinctive(letters: &[u8]) -> bool {
    let word = String::from_utf8_lossy(letters);
    let stem = |suffix| word.strip_suffix(suffix).is_some_and(|stem| COMMON_WORDS.contains(stem));
    (word.len() >= MIN_BYTES || word.chars().count() >= MIN_CHARACTERS)
        && !["", "s", "es", "d", "ed", "ing"].into_iter().any(stem)
}
