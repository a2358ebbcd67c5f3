//! A result's keys, strings and numbers as one text, and the way back from that text to JSON pointers.

use std::borrow::Cow;
use std::fmt::Write;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::MAX_TEXT;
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

/// Calls `leaf` with each key, string and number of `value`, in a fixed order.
pub fn visit<'a>(value: &'a Value, mut leaf: impl FnMut(&[PathStep<'a>], LeafKind, &str)) {
    walk(value, &mut Vec::new(), &mut leaf);
}

fn walk<'a>(
    value: &'a Value,
    path: &mut Vec<PathStep<'a>>,
    leaf: &mut impl FnMut(&[PathStep<'a>], LeafKind, &str),
) {
    match value {
        Value::Null | Value::Bool(_) => {}
        Value::Number(number) => leaf(path, LeafKind::Value, &number.to_string()),
        Value::String(text) => leaf(path, LeafKind::Value, text),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                path.push(PathStep::Index(index));
                walk(item, path, leaf);
                path.pop();
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                leaf(path, LeafKind::Key, key);
                path.push(PathStep::Key(key));
                walk(member, path, leaf);
                path.pop();
            }
        }
    }
}

/// One pass over all leaves costs far less than one for each, and finds text that is split between them.
pub struct Leaves<'a> {
    content: &'a Value,
    /// The leaves, a line feed after each but the last. It goes on past [`MAX_TEXT`] if they do.
    joined: Cow<'a, str>,
}

impl<'a> Leaves<'a> {
    pub fn of(content: &'a Value) -> Self {
        if let Value::String(text) = content {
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

    /// Every piece of `ranges`, which are sorted and disjoint.
    pub fn spans(&self, ranges: &[Range<usize>]) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut rest = ranges;
        self.each_leaf(ranges, |path, place, leaf| {
            while rest.first().is_some_and(|range| range.end <= leaf.start) {
                rest = &rest[1..];
            }
            let overlapping = rest.iter().take_while(|range| range.start < leaf.end);
            spans.extend(overlapping.filter_map(|range| span(path, place, &leaf, range)));
        });
        spans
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
    let mut span =
        Span { pointer: String::new(), place, start: start - leaf.start, end: end - leaf.start };
    for step in path {
        match *step {
            PathStep::Key(key)
                if span.pointer.len() + key.len() > MAX_POINTER || redact::name(key) != key =>
            {
                span.place = LeafKind::Nested;
                break;
            }
            PathStep::Key(key) if key.contains(['~', '/']) => {
                span.pointer.extend(["/", &key.replace('~', "~0").replace('/', "~1")]);
            }
            PathStep::Key(key) => span.pointer.extend(["/", key]),
            PathStep::Index(index) => write!(span.pointer, "/{index}").ok()?,
        }
    }
    Some(span)
}
