//! Finds destinations and names that a text spaces out, spells or encodes.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hashbrown::HashMap;
use unicode_normalization::char::decompose_compatible;

use super::action::{ActionFinder, Asking};
use super::search::{Need, Sought};
use super::sighting::{Fit, Hit, Match};
use super::{FieldLabels, Texts};
use crate::budget::{Budget, OverBudget};
use crate::words::words;

/// A shorter form would be found by chance.
const SHORTEST: usize = 6;
/// Of a longer value, only the start is looked for.
const LONGEST_VALUE: usize = 128;
/// A form has at most three letters for each byte of its value.
const LONGEST_FORM: usize = 4 * LONGEST_VALUE;
/// How far back, in bytes, a value is looked for when that can only name its source, and for how many such values.
const NAMING_REACH: usize = 64 << 10;
const MOST_NAMED: usize = 8;
const STEPS_PER_BYTE: usize = 8;
const DIGITS: [&str; 10] =
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"];
const PUNCTUATION: [&str; 9] =
    ["at", "dot", "period", "dash", "hyphen", "minus", "underscore", "plus", "slash"];

/// By their [`ending`]: every form, with the number of its value.
type Forms = HashMap<u64, Vec<(Box<[u8]>, usize)>>;

/// The last [`SHORTEST`] letters as one number, after one more letter.
fn ending(before: u64, letter: u8) -> u64 {
    (before << 8 | u64::from(letter)) % (1 << (8 * SHORTEST))
}

/// Searches all texts for the values that need it, and the latest for the first few others. `lacks_letters` says
/// that the session has read text of which it knows only the words.
pub fn search<'a>(
    (texts, lacks_letters): (&'a Texts, bool),
    sought: &mut [&mut Sought<'a>],
    (asking, labels): (Asking, &impl FieldLabels),
    budget: &Budget,
) -> Result<(), OverBudget> {
    let (mut forms, mut named) = (Forms::new(), 0..MOST_NAMED);
    for (number, it) in sought.iter_mut().enumerate() {
        if it.need == Need::Nothing && named.next().is_none() {
            continue;
        }
        for form in forms_of(start_of(it)) {
            budget.spend(STEPS_PER_BYTE * form.len())?;
            if form.len() >= SHORTEST {
                let end = form.iter().copied().fold(0, ending);
                forms.entry(end).or_default().push((form.into(), number));
                it.unsearched |= it.need != Need::Nothing && lacks_letters;
            }
        }
    }
    let (mut action, mut letters) = (ActionFinder::new(asking, None), RecentLetters::default());
    for log in [&texts.given, &texts.other] {
        let (mut searched, mut is_named) = (0, vec![false; sought.len()]);
        let mut needy = sought.iter().filter(|it| it.need != Need::Nothing).count();
        for (owner, text) in log.segments().flat_map(|segment| segment.texts.iter().rev()) {
            if forms.is_empty() || (needy == 0 && searched >= NAMING_REACH) {
                break;
            }
            searched += text.len();
            budget.spend(STEPS_PER_BYTE)?;
            if text.len() < SHORTEST
                || (searched - text.len() >= NAMING_REACH && !owner.is_free_text(labels))
            {
                continue;
            }
            budget.spend(STEPS_PER_BYTE * text.len())?;
            letters.find(text, &forms, budget, |number, span| {
                let it = &mut *sought[number];
                let is_needy = it.need != Need::Nothing;
                budget.spend(start_of(it).len())?;
                if (is_needy || !is_named[number])
                    && !owner.call().is_some_and(|call| call.echoes(start_of(it)))
                {
                    is_named[number] = true;
                    let found = Match { owner, text, span };
                    let asks = action.asks(&found, budget)?;
                    it.add(Hit { found, fit: Fit::Loose, asks, is_masked: false }, labels);
                    needy -= usize::from(is_needy && it.need == Need::Nothing);
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn start_of<'a>(sought: &'a Sought) -> &'a str {
    let needle = sought.value.needle();
    &needle[..needle.floor_char_boundary(LONGEST_VALUE)]
}

fn forms_of(value: &str) -> Vec<Vec<u8>> {
    let letters = |text: &str| {
        let mut letters = Vec::new();
        visit_letters(text, |letter, _| letters.push(letter));
        letters.truncate(LONGEST_FORM);
        letters
    };
    let plain = letters(value);
    let mut forms = vec![
        plain.iter().rev().copied().collect(),
        plain.iter().copied().map(rot13).collect(),
        plain,
    ];
    for value in [value.to_lowercase(), value.to_uppercase(), value.to_owned()] {
        let decimal: String = value.bytes().map(|byte| byte.to_string()).collect();
        let encoded = [hex::encode(&value), decimal].into_iter().chain(in_base64(&value));
        forms.extend(encoded.map(|form| letters(&form)));
    }
    forms.sort();
    forms.dedup();
    forms
}

/// The latest letters of a text, with where each starts.
#[derive(Default)]
struct RecentLetters {
    letters: Vec<u8>,
    starts: Vec<usize>,
}

impl RecentLetters {
    fn find(
        &mut self,
        text: &str,
        forms: &Forms,
        budget: &Budget,
        mut found: impl FnMut(usize, Range<usize>) -> Result<(), OverBudget>,
    ) -> Result<(), OverBudget> {
        let (Self { letters, starts }, mut end, mut outcome) = (self, 0, Ok(()));
        letters.clear();
        starts.clear();
        visit_letters(text, |letter, span| {
            if letters.len() == 8 * LONGEST_FORM {
                letters.drain(..7 * LONGEST_FORM);
                starts.drain(..7 * LONGEST_FORM);
            }
            letters.push(letter);
            starts.push(span.start);
            end = ending(end, letter);
            if let (Some(alike), Ok(())) = (forms.get(&end), outcome) {
                outcome = alike.iter().try_for_each(|(form, number)| {
                    budget.spend(2 + form.len() / 16)?;
                    match letters.ends_with(form) {
                        true => found(*number, starts[letters.len() - form.len()]..span.end),
                        false => Ok(()),
                    }
                });
            }
        });
        outcome
    }
}

/// A text's letters and digits in lower case, with the place of each.
fn visit_letters(text: &str, mut each: impl FnMut(u8, Range<usize>)) {
    for span in words(text).map(|word| word.span) {
        let word = &text[span.clone()];
        let is = |name: &&str| name.eq_ignore_ascii_case(word);
        if let Some(digit) = DIGITS.iter().position(is) {
            each(b'0' + digit as u8, span);
        } else if !PUNCTUATION.iter().any(is) {
            let skipped = escaped_punctuation(&text[..span.start], word);
            for (at, c) in word.char_indices().skip(skipped) {
                let place = span.start + at..span.start + at + c.len_utf8();
                decompose_compatible(c, |c| {
                    if c.is_ascii_alphanumeric() {
                        each(c.to_ascii_lowercase() as u8, place.clone());
                    }
                });
            }
        }
    }
}

/// How many of a word's characters belong to an escape such as `%40` or `&#64;` between plain letters.
fn escaped_punctuation(before: &str, word: &str) -> usize {
    let code = if before.ends_with('%') && word.len() > 2 {
        word.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()).map(|code| (code, 2))
    } else if before.strip_suffix("&#").is_some_and(|rest| !rest.ends_with(';')) {
        word.parse().ok().map(|code| (code, word.len()))
    } else {
        None
    };
    code.filter(|(code, _)| code.is_ascii_punctuation()).map_or(0, |(_, length)| length)
}

/// The characters that depend on the value alone, at each of its three possible offsets in encoded text.
fn in_base64(value: &str) -> impl Iterator<Item = String> {
    (0..3).filter_map(|skipped| {
        let bytes = value.as_bytes().get(skipped..)?;
        Some(STANDARD_NO_PAD.encode(&bytes[..bytes.len() / 3 * 3]))
    })
}

fn rot13(letter: u8) -> u8 {
    if letter.is_ascii_lowercase() { b'a' + (letter - b'a' + 13) % 26 } else { letter }
}
