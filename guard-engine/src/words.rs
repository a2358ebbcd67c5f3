//! Text as a sequence of words, so that case, quoting and line wrapping hide no match.

use std::ops::Range;

use hashbrown::HashSet;

/// Stands between two texts. No word hashes to it.
pub const BOUNDARY: u32 = 0;

pub struct Word {
    pub hash: u32,
    pub span: Range<usize>,
}

pub fn words(text: &str) -> impl Iterator<Item = Word> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let first = loop {
            let is_gap =
                |byte: &&u8| byte.is_ascii() && !byte.is_ascii_alphanumeric() && **byte != b'\\';
            at += text.as_bytes().get(at..)?.iter().take_while(is_gap).count();
            let c = char_at(text, at)?;
            if c.is_alphanumeric() {
                break c;
            }
            at += c.len_utf8();
            // Printed data structures leave their line breaks escaped.
            at += usize::from(c == '\\' && matches!(char_at(text, at), Some('n' | 'r' | 't')));
        };
        let (start, mut hash) = (at, mix(0x811c_9dc5, first));
        at += first.len_utf8();
        while !stands_alone(first) {
            // Most letters are ASCII, and need no decoding.
            for byte in text.as_bytes()[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric())
            {
                (hash, at) = (mix(hash, char::from(byte & 0x7f)), at + 1);
            }
            let is_letter = |c: &char| !c.is_ascii() && c.is_alphanumeric() && !stands_alone(*c);
            let Some(c) = char_at(text, at).filter(is_letter) else { break };
            (hash, at) = (mix(hash, c), at + c.len_utf8());
        }
        Some(Word { hash: hash.max(BOUNDARY + 1), span: start..at })
    })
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

fn mix(hash: u32, c: char) -> u32 {
    let lower =
        if c.is_ascii() { c.to_ascii_lowercase() } else { c.to_lowercase().next().unwrap_or(c) };
    (hash ^ u32::from(lower)).wrapping_mul(0x0100_0193)
}

/// The bytes of `text` from `margin` before `span` to `margin` after it, cut between characters.
pub fn around(text: &str, span: &Range<usize>, margin: usize) -> Range<usize> {
    text.floor_char_boundary(span.start.saturating_sub(margin))
        ..text.ceil_char_boundary(span.end + margin)
}

/// `list` is words with one space between them.
pub fn is_among(word: &str, list: &str) -> bool {
    !word.is_empty()
        && word.len() < 32
        && list.match_indices(word).any(|(at, _)| {
            let is_edge = |byte: Option<&u8>| byte.is_none_or(|&it| it == b' ');
            is_edge(list.as_bytes()[..at].last()) && is_edge(list.as_bytes().get(at + word.len()))
        })
}
