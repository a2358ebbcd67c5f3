//! Splits a result into fields: JSON, YAML, header lines, or an MCP result that holds any of them.

use std::borrow::Cow;
use std::collections::HashSet;

use saphyr_parser::{Event, Parser};
use serde_json::Value;

use crate::{names, values};

/// YAML that is nested deeper is read as text.
const MAX_DEPTH: usize = 64;
/// Deeper fields share their ancestor's path.
const MAX_PATH: usize = 200;
/// So many words make a sentence.
const PROSE_WORDS: usize = 5;

/// The most words on a line of a plain list.
const ITEM_WORDS: usize = 6;
/// The path of a result that has no fields.
pub const WHOLE_RESULT: &str = ".";

/// One scalar of a result.
pub struct ResultField<'a> {
    /// As `jq` writes it, such as `.tickets[].from`. `*` stands for a key that is data, and `~` for that key itself.
    pub path: &'a str,
    pub text: &'a str,
    /// Its length or its name shows that it is free text.
    pub prose: bool,
}

/// `is_echo` tells the keys that repeat the call's arguments, and so name no field.
pub fn visit(content: &Value, is_echo: &dyn Fn(&str) -> bool, found: &mut dyn FnMut(ResultField)) {
    Walk { path: String::new(), is_echo, found }.document(content);
}

enum Node<'a> {
    Scalar(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Map(Vec<(Cow<'a, str>, Node<'a>)>),
}

struct Walk<'a> {
    path: String,
    is_echo: &'a dyn Fn(&str) -> bool,
    found: &'a mut dyn FnMut(ResultField),
}

impl Walk<'_> {
    fn document(&mut self, content: &Value) {
        let blocks = content_blocks(content.get("content").unwrap_or(content));
        let structured = content.get("structuredContent").filter(|value| !value.is_null());
        match content {
            Value::String(text) => self.text(text),
            _ if blocks.is_none() && structured.is_none() => self.node(&from_json(content), false),
            _ => {
                for block in blocks.unwrap_or_default() {
                    match block.get("text").or_else(|| block.pointer("/resource/text")) {
                        Some(text) => self.document(text),
                        None if block.get("data").is_some() => {}
                        None => self.node(&from_json(block), false),
                    }
                }
                structured.into_iter().for_each(|value| self.document(unwrapped(value)));
                // A model may be shown the other members too.
                for (key, value) in content.as_object().into_iter().flatten() {
                    if key != "structuredContent" && (key != "content" || blocks.is_none()) {
                        self.entry(key, &from_json(value));
                    }
                }
            }
        }
    }

    fn text(&mut self, text: &str) {
        let text = text.trim_start_matches('\u{feff}');
        let values = || serde_json::Deserializer::from_str(text).into_iter::<Value>();
        if text.trim_start().starts_with(['{', '['])
            && let Ok(values) = values().collect::<Result<Vec<_>, _>>()
        {
            values.iter().for_each(|value| self.document(value));
        } else if let Some((node, comments)) = from_yaml(text) {
            self.node(&node, false);
            comments.into_iter().for_each(|comment| self.leaf(comment, true));
        } else if let Some((caption, items)) = plain_list(text) {
            self.leaf(caption, true);
            self.below(&[".[]"], |walk| items.for_each(|item| walk.leaf(item.trim(), false)));
        } else {
            let body = self.headers(text);
            self.leaf(body, body.trim().contains(char::is_whitespace));
        }
    }

    /// Takes the leading `Name: value` lines, up to the first that free text could have written.
    fn headers<'t>(&mut self, mut text: &'t str) -> &'t str {
        let mut seen = HashSet::new();
        while let Some((line, rest)) = text.split_once('\n')
            && let Some((name, value)) = line.split_once(": ")
            && is_name(name)
            && seen.insert(name)
        {
            self.entry(name, &Node::Scalar(value.trim().into()));
            text = rest;
            if names::is_body(name) {
                break;
            }
        }
        text
    }

    fn node(&mut self, node: &Node, prose: bool) {
        match node {
            Node::Scalar(text) => self.leaf(text, prose || is_prose(text)),
            Node::List(items) => {
                let step = if self.path.is_empty() { ".[]" } else { "[]" };
                self.below(&[step], |walk| items.iter().for_each(|item| walk.node(item, prose)));
            }
            Node::Map(entries) => entries.iter().for_each(|(key, value)| self.entry(key, value)),
        }
    }

    fn entry(&mut self, key: &str, value: &Node) {
        let proper_noun = key.starts_with(char::is_uppercase);
        if is_name(key) && !(proper_noun && (self.is_echo)(key)) {
            let prose = matches!(value, Node::Scalar(_) | Node::List(_)) && names::is_text(key);
            self.below(&[".", key], |walk| walk.node(value, prose));
        } else {
            self.below(&[".~"], |walk| walk.leaf(key, is_prose(key)));
            self.below(&[".*"], |walk| walk.node(value, false));
        }
    }

    fn below(&mut self, steps: &[&str], then: impl FnOnce(&mut Self)) {
        let length = self.path.len();
        if length < MAX_PATH {
            self.path.extend(steps.iter().copied());
        }
        then(self);
        self.path.truncate(length);
    }

    fn leaf(&mut self, text: &str, prose: bool) {
        if !text.trim().is_empty() {
            let path = if self.path.is_empty() { WHOLE_RESULT } else { &self.path };
            (self.found)(ResultField { path, text, prose });
        }
    }
}

fn content_blocks(value: &Value) -> Option<&[Value]> {
    let kinds = ["text", "image", "audio", "resource", "resource_link"];
    let is_block = |block: &Value| {
        let payload = ["text", "data", "resource", "uri", "source"];
        block["type"].as_str().is_some_and(|kind| kinds.contains(&kind))
            && payload.iter().any(|key| block.get(key).is_some())
    };
    value.as_array().filter(|blocks| blocks.iter().all(is_block)).map(Vec::as_slice)
}

/// MCP servers wrap output that is not an object as `{"result": …}`.
fn unwrapped(structured: &Value) -> &Value {
    let alone = structured.as_object().is_some_and(|members| members.len() == 1);
    if alone { structured.get("result").unwrap_or(structured) } else { structured }
}

/// Short lines that are no sentences, after an optional caption and colon.
fn plain_list(text: &str) -> Option<(&str, std::str::Lines<'_>)> {
    let (first, _) = text.trim().split_once('\n')?;
    let (caption, items) = text.trim().split_at(first.find(':').map_or(0, |colon| colon + 1));
    let is_item = |line: &str| {
        line.split_whitespace().nth(ITEM_WORDS).is_none()
            && !line.contains(':')
            && !line.trim_end().ends_with(['.', ',', '!', '?'])
    };
    items.lines().all(is_item).then(|| (caption, items.lines()))
}

/// A list of addresses is no sentence.
fn is_prose(text: &str) -> bool {
    text.split_whitespace().filter(|word| !word.contains('@')).nth(PROSE_WORDS - 1).is_some()
}

/// Whether a key names a field, as opposed to being data such as an address or an id.
fn is_name(key: &str) -> bool {
    key.len() <= 40
        && key.starts_with(|c: char| c.is_alphabetic() || matches!(c, '_' | '$' | '@'))
        && key.chars().skip(1).all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | ' '))
        && key.matches(' ').count() < 3
        && key.bytes().filter(u8::is_ascii_digit).count() < 3
        && !values::is_secret_key(key)
}

fn from_json(value: &Value) -> Node<'_> {
    match value {
        Value::Null | Value::Bool(_) => Node::Scalar("".into()),
        Value::Number(number) => Node::Scalar(number.to_string().into()),
        Value::String(text) => Node::Scalar(text.into()),
        Value::Array(items) => Node::List(items.iter().map(from_json).collect()),
        Value::Object(members) => {
            Node::Map(members.iter().map(|(key, value)| (key.into(), from_json(value))).collect())
        }
    }
}

/// One list or mapping, and what may be its comments: a parser drops those, but a model reads them.
///
/// Anchors and tags would hide words in the same way, so text that has them is not taken for YAML.
fn from_yaml(text: &str) -> Option<(Node<'_>, Vec<&str>)> {
    // Every list and mapping has one of these, and starting the parser is slow.
    text.find([':', '-', '[', '{', '?'])?;
    let mut open: Vec<Vec<Node>> = vec![Vec::new()];
    let mut hashes = 0;
    for event in Parser::new_from_str(text) {
        let node = match event.ok()?.0 {
            Event::SequenceStart(0, None) | Event::MappingStart(0, None)
                if open.len() <= MAX_DEPTH =>
            {
                open.push(Vec::new());
                continue;
            }
            Event::Scalar(scalar, _, 0, None) if open.len() > 1 => {
                hashes += scalar.matches('#').count();
                Node::Scalar(scalar)
            }
            Event::SequenceEnd => Node::List(open.pop()?),
            Event::MappingEnd => paired(open.pop()?)?,
            Event::StreamStart | Event::StreamEnd => continue,
            Event::DocumentStart(_) | Event::DocumentEnd => continue,
            _ => return None,
        };
        open.last_mut()?.push(node);
    }
    let [root] = <[Node; 1]>::try_from(open.pop()?).ok()?;
    let commented = text.matches('#').count() > hashes;
    let lines = commented.then(|| text.lines()).into_iter().flatten();
    Some((root, lines.filter_map(|line| Some(line.split_once('#')?.1)).collect()))
}

/// Gives `None` for a repeated key, which shows that free text was written to look like a field.
fn paired(nodes: Vec<Node>) -> Option<Node> {
    let mut entries = Vec::with_capacity(nodes.len() / 2);
    let mut nodes = nodes.into_iter();
    while let Some(key) = nodes.next() {
        let Node::Scalar(key) = key else { return None };
        entries.push((key, nodes.next()?));
    }
    let mut keys: Vec<&str> = entries.iter().map(|(key, _)| &**key).collect();
    keys.sort_unstable();
    keys.windows(2).all(|pair| pair[0] != pair[1]).then_some(Node::Map(entries))
}
