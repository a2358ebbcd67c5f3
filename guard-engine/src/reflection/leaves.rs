//! A result's keys, strings and numbers as one text, and the way back from that text to JSON pointers.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::MAX_TEXT;
use crate::json::Node;
use crate::redact;

/// Each span carries its pointer, which is made of keys that an attacker may have written, so its length is bounded.
const MAX_POINTER: usize = 256;

/// Bytes of one leaf.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// RFC 6901. Empty when the content is one string.
    pub pointer: String,
    pub place: LeafKind,
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeafKind {
    /// In the string or number at the pointer.
    Value,
    /// In a key of the object at the pointer.
    Key,
    /// Somewhere below the pointer, because the whole pointer is too long to keep or holds a secret.
    Nested,
}

#[derive(Clone, Copy)]
pub enum PathStep<'a> {
    Key(&'a str),
    Index(usize),
}

/// Calls `leaf` with each key, string and number of `value`, in their order.
pub fn visit<'a>(value: Node<'a>, mut leaf: impl FnMut(&[PathStep<'a>], LeafKind, &str)) {
    walk(value, &mut Vec::new(), &mut leaf);
}

fn walk<'a>(
    value: Node<'a>,
    path: &mut Vec<PathStep<'a>>,
    leaf: &mut impl FnMut(&[PathStep<'a>], LeafKind, &str),
) {
    if let Some(text) = text_of(value) {
        return leaf(path, LeafKind::Value, &text);
    }
    for (index, item) in value.items().enumerate() {
        path.push(PathStep::Index(index));
        walk(item, path, leaf);
        path.pop();
    }
    for (key, member) in value.members() {
        leaf(path, LeafKind::Key, key);
        path.push(PathStep::Key(key));
        walk(member, path, leaf);
        path.pop();
    }
}

pub fn text_of(value: Node<'_>) -> Option<Cow<'_, str>> {
    value.text().filter(|_| value.as_bool().is_none())
}

/// One pass over all leaves costs far less than one for each, and finds text that is split between them.
pub struct Leaves<'a> {
    content: Node<'a>,
    /// The leaves, a line feed after each but the last. It goes on past [`MAX_TEXT`] if they do.
    joined: Cow<'a, str>,
}

impl<'a> Leaves<'a> {
    pub fn of(content: Node<'a>) -> Self {
        if let Some(text) = content.as_str() {
            return Self { content, joined: text.into() };
        }
        let mut joined = String::new();
        visit(content, |_, _, leaf| {
            if joined.len() <= MAX_TEXT + 1 {
                joined.push_str(leaf);
                joined.push('\n');
            }
        });
        joined.pop();
        Self { content, joined: joined.into() }
    }

    pub fn text(&self) -> &str {
        &self.joined[..self.joined.floor_char_boundary(MAX_TEXT)]
    }

    pub fn complete(&self) -> bool {
        self.joined.len() <= MAX_TEXT
    }

    /// The first `most` pieces of `ranges`, which are sorted and disjoint, and how many there are. `of_value` hears the
    /// text of each that is in no key.
    pub fn spans(
        &self,
        ranges: &[Range<usize>],
        most: usize,
        mut of_value: impl FnMut(&str),
    ) -> (Vec<Span>, usize) {
        let (mut spans, mut count) = (Vec::new(), 0);
        let mut rest = ranges;
        self.each_leaf(ranges, |path, place, leaf| {
            while rest.first().is_some_and(|range| range.end <= leaf.start) {
                rest = &rest[1..];
            }
            for range in rest.iter().take_while(|range| range.start < leaf.end) {
                let piece = range.start.max(leaf.start)..range.end.min(leaf.end);
                count += usize::from(!piece.is_empty());
                if place == LeafKind::Value {
                    of_value(self.joined.get(piece).unwrap_or_default());
                }
                if spans.len() < most {
                    spans.extend(span(path, place, &leaf, range));
                }
            }
        });
        (spans, count)
    }

    /// The first piece of each of `ranges`, which are sorted by their start.
    pub fn first_spans(&self, ranges: &[Range<usize>]) -> Vec<Option<Span>> {
        let mut spans = Vec::new();
        self.each_leaf(ranges, |path, place, leaf| {
            while let Some(range) = ranges.get(spans.len()).filter(|range| range.start < leaf.end) {
                spans.push(span(path, place, &leaf, range));
            }
        });
        spans
    }

    fn each_leaf(
        &self,
        ranges: &[Range<usize>],
        mut f: impl FnMut(&[PathStep], LeafKind, Range<usize>),
    ) {
        if ranges.is_empty() {
            return;
        }
        let mut start = 0;
        visit(self.content, |path, place, leaf| {
            f(path, place, start..start + leaf.len());
            start += leaf.len() + 1;
        });
    }
}

fn span(
    path: &[PathStep],
    place: LeafKind,
    leaf: &Range<usize>,
    range: &Range<usize>,
) -> Option<Span> {
    let (start, end) = (range.start.max(leaf.start), range.end.min(leaf.end));
    if start >= end {
        return None;
    }
    let (pointer, is_whole) = pointer(path);
    let place = if is_whole { place } else { LeafKind::Nested };
    Some(Span { pointer, place, start: start - leaf.start, end: end - leaf.start })
}

/// Also says whether it leads all the way.
pub fn pointer(path: &[PathStep]) -> (String, bool) {
    let mut pointer = String::new();
    for step in path {
        match *step {
            PathStep::Key(key)
                if pointer.len() + key.len() > MAX_POINTER || redact::name(key) != key =>
            {
                return (pointer, false);
            }
            PathStep::Index(_) if pointer.len() > MAX_POINTER => return (pointer, false),
            PathStep::Key(key) => pointer.extend(["/", &key.replace('~', "~0").replace('/', "~1")]),
            PathStep::Index(index) => _ = write!(pointer, "/{index}"),
        }
    }
    (pointer, true)
}
