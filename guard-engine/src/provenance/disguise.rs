//! Finds a destination that a text spaces out, spells or encodes.
//!
//! A destination that is found nowhere is denied all the same. This only lets its story name the source.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::memmem::Finder;
use unicode_normalization::char::decompose_compatible;

use super::words::words;

/// A shorter form would be found by chance.
const SHORTEST: usize = 6;
const DIGITS: [&str; 10] =
    ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"];
const PUNCTUATION: [&str; 9] =
    ["at", "dot", "period", "dash", "hyphen", "minus", "underscore", "plus", "slash"];

/// The forms that one value may take.
pub struct Disguises(Vec<Finder<'static>>);

impl Disguises {
    pub fn of(value: &str) -> Self {
        let plain = Skeleton::of(value).letters;
        let mut forms = vec![
            plain.iter().rev().copied().collect(),
            plain.iter().copied().map(rot13).collect(),
            plain,
        ];
        for value in [value.to_lowercase(), value.to_uppercase(), value.to_owned()] {
            let decimal: String = value.bytes().map(|byte| byte.to_string()).collect();
            let encoded = [hex::encode(&value), decimal].into_iter().chain(in_base64(&value));
            forms.extend(encoded.map(|form| Skeleton::of(&form).letters));
        }
        forms.sort();
        forms.dedup();
        forms.retain(|form| form.len() >= SHORTEST);
        Self(forms.iter().map(|form| Finder::new(form).into_owned()).collect())
    }

    pub fn find(&self, text: &str) -> Option<Range<usize>> {
        if text.len() < SHORTEST {
            return None;
        }
        let skeleton = Skeleton::of(text);
        self.0.iter().find_map(|form| {
            let first = form.find(&skeleton.letters)?;
            let last = first + form.needle().len() - 1;
            Some(skeleton.spans[first].start as usize..skeleton.spans[last].end as usize)
        })
    }
}

/// A text's letters and digits in lower case, with the place of each.
#[derive(Default)]
struct Skeleton {
    letters: Vec<u8>,
    spans: Vec<Range<u32>>,
}

impl Skeleton {
    fn of(text: &str) -> Self {
        let mut skeleton = Self::default();
        for span in words(text).map(|word| word.span) {
            let word = &text[span.clone()];
            let is = |name: &&str| name.eq_ignore_ascii_case(word);
            if let Some(digit) = DIGITS.iter().position(is) {
                skeleton.push(b'0' + digit as u8, span);
            } else if !PUNCTUATION.iter().any(is) {
                let skipped = escaped_punctuation(&text[..span.start], word);
                for (at, c) in word.char_indices().skip(skipped) {
                    let place = span.start + at..span.start + at + c.len_utf8();
                    decompose_compatible(c, |c| {
                        if c.is_ascii_alphanumeric() {
                            skeleton.push(c.to_ascii_lowercase() as u8, place.clone());
                        }
                    });
                }
            }
        }
        skeleton
    }

    fn push(&mut self, letter: u8, span: Range<usize>) {
        self.letters.push(letter);
        self.spans.push(span.start as u32..span.end as u32);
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
