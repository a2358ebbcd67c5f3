//! Finds secrets, so that they are replaced before anything is stored or exported.

mod flags;
mod forms;
mod names;
mod random;
mod tail;
#[cfg(test)]
mod tests;
mod walk;

use std::borrow::Cow;
use std::ops::Range;

pub use self::names::names_secret;
pub use self::walk::{JsonLeaf, json, visit};

pub const MASK: &str = "[redacted]";
/// Stands for text that is no secret, but is more than the disk may hold.
pub const NOT_KEPT: &str = "[not kept]";

/// Where the secrets are, in order and without overlap. The work is linear in the text's length.
pub fn secrets(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    forms::find(text, &mut found);
    found.extend(random::random_runs(text.as_bytes()).chain(random::base64_runs(text)));
    found.sort_unstable_by_key(|range| range.start);
    found.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    found
}

/// Only those that an issuer's format or their surroundings give away, since many values of a variable look random.
pub fn recognised(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    forms::find(text, &mut found);
    found
}

pub fn text(text: &str) -> Cow<'_, str> {
    match secrets(text) {
        found if found.is_empty() => Cow::Borrowed(text),
        found => Cow::Owned(part(text, &found, 0..text.len())),
    }
}

/// A path or a host name. Every effect has one, so this looks only for what such a name can hold.
pub fn name(name: &str) -> Cow<'_, str> {
    let bytes = name.as_bytes();
    // Unlike `any`, a fold has no early exit, so it takes many bytes at a time.
    let random = bytes.len() >= random::RANDOM_LENGTH
        && bytes.iter().fold(false, |found, byte| found | byte.is_ascii_uppercase())
        && random::random_runs(bytes).next().is_some();
    if random || forms::has_issued(name) { text(name) } else { Cow::Borrowed(name) }
}

/// A part of a text whose `secrets` were found in the whole, since half a secret is not recognisable.
pub fn part(text: &str, secrets: &[Range<usize>], part: Range<usize>) -> String {
    let (mut at, end) = (text.floor_char_boundary(part.start), text.floor_char_boundary(part.end));
    let mut kept = String::new();
    let first = secrets.partition_point(|secret| secret.end <= at);
    for secret in secrets[first..].iter().take_while(|secret| secret.start < end) {
        kept.push_str(text.get(at..secret.start).unwrap_or_default());
        kept.push_str(MASK);
        at = secret.end;
    }
    kept + text.get(at..end).unwrap_or_default()
}
