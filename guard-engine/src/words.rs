//! Text as a sequence of words, so that case, quoting and line wrapping hide no match.

use std::ops::Range;

use hashbrown::HashSet;

/// Stands between two texts. No word hashes to it.
pub const BOUNDARY: u32 = 0;

/// By a byte's value: its lower case if it is an ASCII letter or digit, zero if it always parts words, and else [`LOOK_CLOSER`].
const BYTES: [u8; 256] = {
    let (mut table, mut byte) = ([LOOK_CLOSER; 256], 0_u8);
    while byte.is_ascii() {
        table[byte as usize] = match byte {
            b'\\' => LOOK_CLOSER,
            _ if byte.is_ascii_alphanumeric() => byte.to_ascii_lowercase(),
            _ => 0,
        };
        byte += 1;
    }
    table
};
const LOOK_CLOSER: u8 = 1;
const EMPTY_HASH: u32 = 0x811c_9dc5;

pub struct Word {
    pub hash: u32,
    pub span: Range<usize>,
}

pub fn words(text: &str) -> impl Iterator<Item = Word> {
    let (bytes, mut at) = (text.as_bytes(), 0);
    // Most words are ASCII, and need no decoding.
    std::iter::from_fn(move || {
        while BYTES[usize::from(*bytes.get(at)?)] == 0 {
            at += 1;
        }
        let (start, mut hash) = (at, EMPTY_HASH);
        while let Some(lower @ 2..) = bytes.get(at).map(|&it| BYTES[usize::from(it)]) {
            (hash, at) = (mix(hash, char::from(lower & 0x7f)), at + 1);
        }
        if at > start && bytes.get(at).is_none_or(u8::is_ascii) {
            return Some(Word { hash: hash.max(BOUNDARY + 1), span: start..at });
        }
        let word = decoded_word(text, start);
        at = word.as_ref().map_or(bytes.len(), |it| it.span.end);
        word
    })
}

/// The first word from `at` on, in any script.
#[inline(never)]
fn decoded_word(text: &str, mut at: usize) -> Option<Word> {
    let first = loop {
        let c = char_at(text, at)?;
        if c.is_alphanumeric() {
            break c;
        }
        at += c.len_utf8();
        // Printed data structures leave their line breaks escaped.
        at += usize::from(c == '\\' && matches!(char_at(text, at), Some('n' | 'r' | 't')));
    };
    let (start, mut hash) = (at, mix(EMPTY_HASH, lower(first)));
    at += first.len_utf8();
    let goes_on = |c: &char| !stands_alone(first) && c.is_alphanumeric() && !stands_alone(*c);
    while let Some(c) = char_at(text, at).filter(goes_on) {
        (hash, at) = (mix(hash, lower(c)), at + c.len_utf8());
    }
    Some(Word { hash: hash.max(BOUNDARY + 1), span: start..at })
}

fn char_at(text: &str, at: usize) -> Option<char> {
    match *text.as_bytes().get(at)? {
        byte if byte.is_ascii() => Some(byte.into()),
        _ => text[at..].chars().next(),
    }
}

pub fn hashes(text: &str) -> impl Iterator<Item = u32> {
    words(text).map(|word| word.hash)
}

/// The words that touch one of `spans`, which are sorted, and that stand nowhere else in the text.
pub fn only_within(text: &str, spans: &[Range<usize>]) -> HashSet<u32> {
    let is_within = |word: &Word| {
        let next = spans.get(spans.partition_point(|span| span.end <= word.span.start));
        next.is_some_and(|span| span.start < word.span.end)
    };
    let mut within = HashSet::from_iter(words(text).filter(is_within).map(|word| word.hash));
    words(text).filter(|word| !is_within(word)).for_each(|word| _ = within.remove(&word.hash));
    within
}

/// Compares letters, because an outsider can make a word that has the same hash as a trusted one.
pub fn same_words(one: &str, other: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        words(text)
            .flat_map(|word| text[word.span].chars().flat_map(char::to_lowercase).chain([' ']))
    }
    letters(one).eq(letters(other))
}

/// Thai and the East Asian scripts put no spaces between words.
fn stands_alone(c: char) -> bool {
    matches!(c, '\u{0e00}'..='\u{0eff}' | '\u{2e80}'..='\u{9fff}')
}

fn lower(c: char) -> char {
    if c.is_ascii() { c.to_ascii_lowercase() } else { c.to_lowercase().next().unwrap_or(c) }
}

fn mix(hash: u32, lower: char) -> u32 {
    (hash ^ u32::from(lower)).wrapping_mul(0x0100_0193)
}

/// The bytes of `text` from `margin` before `span` to `margin` after it, cut between characters.
pub fn around(text: &str, span: &Range<usize>, margin: usize) -> Range<usize> {
    text.floor_char_boundary(span.start.saturating_sub(margin))
        ..text.ceil_char_boundary(span.end + margin)
}

/// `list` is words with one space between them.
pub fn is_among(word: &str, list: &str) -> bool {
    let (word, list) = (word.as_bytes(), list.as_bytes());
    let is_edge = |byte: Option<&u8>| byte.is_none_or(|&it| it == b' ');
    (1..32).contains(&word.len())
        && memchr::memchr_iter(word[0], list).any(|at| {
            is_edge(list[..at].last())
                && is_edge(list.get(at + word.len()))
                && list[at..].starts_with(word)
        })
}
