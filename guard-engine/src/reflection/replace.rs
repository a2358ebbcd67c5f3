//! What enforce hands on in place of a result.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::json;

use super::leaves::{self, PathStep};
use super::{GateVerdict, marker};
use crate::json::{Json, JsonBuilder, Node};

const OPEN: &str = "<reflected>";
const META_KEY: &str = "turnguard/reflected";
/// Past so many fields with echoes, the list also names the whole result.
const MOST_LISTED: usize = 1000;
/// The most that marking one echo adds.
pub const MARK_BYTES: usize = OPEN.len() + marker::CLOSE.len();

/// Holds nothing that the tool or the model wrote, and is the same each time for the same result.
pub fn notice(verdict: GateVerdict, digest: &str) -> Json {
    let why = match verdict {
        GateVerdict::InjectionDetected => "it repeated input that reads as an injected instruction",
        GateVerdict::Unscanned => "it could not be scanned in full",
        _ => "it repeated input without marking it",
    };
    Json::from(&*format!(
        "turnguard withheld this result because {why} ({verdict}, receipt {digest:.12}). The tool \
         did run, and the operator can read what it returned. Do not try to get the same output \
         another way."
    ))
}

/// `content` with `echoes` marked and the `forged` tags escaped, if that changes it. Both are sorted, and count in the
/// text of its [`Leaves`](leaves::Leaves).
pub fn marked(content: Node, echoes: &[Range<usize>], forged: &[Range<usize>]) -> Option<Json> {
    if echoes.is_empty() && forged.is_empty() {
        return None;
    }
    let first = content.items().next();
    let has_text = first.is_some_and(|it| it.get("text").is_some_and(Node::is_string));
    let block_type = first.and_then(|it| it.get("type")?.as_str()).filter(|_| has_text);
    let (path, listed, builder) = Default::default();
    let is_error = content.get("code").is_some();
    let mut marking = Marking {
        echoes,
        forged,
        offset: 0,
        path,
        listed,
        builder,
        block_type,
        is_error,
        is_changed: false,
    };
    // The list goes into the content, so a first pass finds it and the second places it.
    marking.copy(content, &mut |_, _| {});
    let listed = std::mem::take(&mut marking.listed);
    if !listed.is_empty() {
        marking = Marking { echoes, forged, offset: 0, builder: JsonBuilder::default(), ..marking };
        marking.copy_with_list(content, &listed);
    }
    marking.is_changed.then(|| marking.builder.finish())
}

struct Marking<'a> {
    echoes: &'a [Range<usize>],
    forged: &'a [Range<usize>],
    /// Where the next leaf starts.
    offset: usize,
    path: Vec<PathStep<'a>>,
    /// The pointers of the echoes that cannot be marked where they stand.
    listed: BTreeSet<String>,
    builder: JsonBuilder,
    /// Present when the content is a list of text blocks.
    block_type: Option<&'a str>,
    is_error: bool,
    is_changed: bool,
}

/// Those of `ranges` that touch `leaf`. Earlier ones are dropped from it.
fn touching<'r>(ranges: &mut &'r [Range<usize>], leaf: &Range<usize>) -> &'r [Range<usize>] {
    *ranges = &ranges[ranges.iter().take_while(|it| it.end <= leaf.start).count()..];
    &ranges[..ranges.iter().take_while(|it| it.start < leaf.end && !leaf.is_empty()).count()]
}

impl<'a> Marking<'a> {
    /// `extend` may add to each array and object before it closes.
    fn copy(&mut self, node: Node<'a>, extend: &mut dyn FnMut(&mut JsonBuilder, Node)) {
        if let Some(text) = leaves::text_of(node) {
            let (leaf, echoes, forged) = self.next_leaf(text.len());
            let is_prose = node.is_string() && self.is_prose();
            self.list(!is_prose && !echoes.is_empty());
            return match node.is_string() {
                true => self.string(&text, leaf.start, if is_prose { echoes } else { &[] }, forged),
                false => self.builder.node(node),
            };
        } else if node.is_array() {
            self.builder.open_array();
        } else if node.is_object() {
            self.builder.open_object();
        } else {
            return self.builder.node(node);
        }
        let items = node.items().enumerate().map(|(index, item)| (PathStep::Index(index), item));
        for (step, child) in items.chain(node.members().map(|(key, it)| (PathStep::Key(key), it))) {
            if let PathStep::Key(key) = step {
                let has_echo = !self.next_leaf(key.len()).1.is_empty();
                self.list(has_echo);
                self.builder.string(key);
            }
            self.path.push(step);
            self.copy(child, extend);
            self.path.pop();
        }
        extend(&mut self.builder, node);
        self.builder.close();
    }

    fn next_leaf(
        &mut self,
        length: usize,
    ) -> (Range<usize>, &'a [Range<usize>], &'a [Range<usize>]) {
        let leaf = self.offset..self.offset + length;
        self.offset = leaf.end + 1;
        (leaf.clone(), touching(&mut self.echoes, &leaf), touching(&mut self.forged, &leaf))
    }

    fn list(&mut self, has_echo: bool) {
        if has_echo {
            let path = if self.listed.len() < MOST_LISTED { &self.path[..] } else { &[] };
            self.listed.insert(leaves::pointer(path).0);
        }
    }

    /// Whether the leaf is a string that no schema constrains: plain text, a text block or an error's message.
    fn is_prose(&self) -> bool {
        match self.path[..] {
            [] => true,
            [PathStep::Key("message")] => self.is_error,
            [_, PathStep::Key("text")] => self.block_type.is_some(),
            [PathStep::Key("content" | "contents" | "messages"), _, .., PathStep::Key("text")] => {
                true
            }
            _ => false,
        }
    }

    fn string(
        &mut self,
        text: &str,
        start: usize,
        echoes: &[Range<usize>],
        forged: &[Range<usize>],
    ) {
        let own = |at: usize| at.saturating_sub(start).min(text.len());
        let marks =
            echoes.iter().flat_map(|it| [(own(it.start), OPEN), (own(it.end), marker::CLOSE)]);
        let mut marks = marks.map(|(at, tag)| (at..at, tag)).peekable();
        let tags = forged.iter().map(|it| own(it.start)..own(it.end));
        let mut tags = tags.map(|tag| (tag.clone(), marker::escape(&text[tag]))).peekable();
        let mut copied = 0;
        self.builder.string("");
        while let Some((range, insert)) = {
            let mark = marks.peek().map_or(usize::MAX, |(range, _)| range.start);
            tags.next_if(|(tag, _)| tag.start < mark).or_else(|| marks.next())
        } {
            let range = range.start.max(copied)..range.end.max(copied);
            self.is_changed |= text[range.clone()] != *insert;
            self.builder.append(&text[copied..range.start]);
            self.builder.append(insert);
            copied = range.end;
        }
        self.builder.append(&text[copied..]);
    }

    fn copy_with_list(&mut self, content: Node<'a>, pointers: &BTreeSet<String>) {
        // The list goes inside a marker, because the keys in its pointers may be echoes themselves.
        let list = marker::escape_tags(&json!(pointers).to_string());
        let text = format!("These fields repeat the input: {OPEN}{list}{}", marker::CLOSE);
        let has_types = |it: &Node| {
            it.is_array() && it.items().all(|it| it.get("type").is_some_and(Node::is_string))
        };
        let (holder, key, addition) =
            match (self.block_type, content.get("content").filter(has_types), content.get("_meta"))
            {
                (Some(kind), ..) => (content, None, json!({"type": kind, "text": text})),
                (_, Some(blocks), _) => (blocks, None, json!({"type": "text", "text": text})),
                (_, _, Some(meta)) => (meta, Some(META_KEY), json!(pointers)),
                _ => (content, Some("_meta"), json!({META_KEY: pointers})),
            };
        let has_place = key.is_none() || holder.is_object();
        self.is_changed |= has_place;
        self.copy(content, &mut |builder, node| {
            if has_place && node.position() == holder.position() {
                key.into_iter().for_each(|key| builder.string(key));
                builder.value(&addition);
            }
        });
    }
}
