//! Splits a result into fields: JSON, YAML, header lines, or an MCP result that holds any of them.

use std::collections::HashSet;

use serde_json::value::RawValue;

use super::yaml;
use crate::budget::{Budget, OverBudget};
use crate::json::{Json, Node};
use crate::{names, reflection, values};

/// JSON in a string in JSON, and so on. Below that it is read as free text.
pub const MOST_EMBEDDED: usize = 4;
const MOST_HEADERS: usize = 1024;
const NODE_STEPS: usize = 16;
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
    /// It was cut out of text that only looks like YAML, a list or headers, as an outsider's text can be made to.
    pub is_guessed: bool,
}

/// `is_echo` tells the keys that repeat the call's arguments, and so name no field. On an error, something that a model
/// can read was not among the fields.
pub fn visit(
    content: Node,
    is_echo: &dyn Fn(&str) -> bool,
    budget: &Budget,
    found: &mut dyn FnMut(ResultField),
) -> Result<(), OverBudget> {
    let (path, outcome) = (String::new(), Ok(()));
    let mut walk = Walk { path, embedded: 0, is_guessed: false, is_echo, found, budget, outcome };
    walk.document(content);
    walk.outcome
}

struct Walk<'a> {
    path: String,
    embedded: usize,
    is_guessed: bool,
    is_echo: &'a dyn Fn(&str) -> bool,
    found: &'a mut dyn FnMut(ResultField),
    budget: &'a Budget,
    outcome: Result<(), OverBudget>,
}

impl Walk<'_> {
    fn spend(&mut self, steps: usize) -> bool {
        let spent = self.budget.spend(steps);
        self.outcome = self.outcome.and(spent);
        spent.is_ok()
    }

    fn document(&mut self, content: Node) {
        if let Some(text) = content.as_str() {
            return self.text(text);
        }
        let blocks = Some(content.get("content").unwrap_or(content)).filter(|it| are_blocks(*it));
        let structured = content.get("structuredContent").filter(|value| !value.is_null());
        if blocks.is_none() && structured.is_none() {
            return self.node(content, false);
        }
        for block in blocks.iter().flat_map(|blocks| blocks.items()) {
            let holder = block.get("resource").filter(|_| block.get("text").is_none());
            let mut texts =
                holder.unwrap_or(block).members().filter(|it| it.0 == "text").peekable();
            if texts.peek().is_none() && block.get("data").is_none() {
                self.node(block, false);
            }
            texts.for_each(|(_, text)| self.document(text));
        }
        structured.into_iter().for_each(|value| self.document(unwrapped(value)));
        // A model may be shown the other members too.
        for (key, value) in content.members() {
            if [blocks, structured].iter().flatten().all(|it| it.position() != value.position()) {
                self.entry(key, value);
            }
        }
    }

    fn text(&mut self, text: &str) {
        let (text, budget) = (text.trim_start_matches('\u{feff}'), self.budget);
        if !self.spend(NODE_STEPS + 8 * text.len()) {
            return;
        }
        if budget.lend(|| self.structured_text(text)).is_err() {
            // A parser would have decoded the escapes, which can hide any word.
            let has_escapes = |text: &str| ["\\u", "\\U", "\\x"].iter().any(|it| text.contains(it));
            if !has_escapes(text) {
                return self.leaf(text, true);
            }
            let decoded = reflection::unescaped(text);
            if self.embedded == MOST_EMBEDDED && has_escapes(&decoded) {
                self.outcome = Err(OverBudget);
            }
            self.leaf(&decoded, true);
        }
    }

    fn structured_text(&mut self, text: &str) -> Result<(), OverBudget> {
        let values = || serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        if text.trim_start().starts_with(['{', '[']) && values().all(|value| value.is_ok()) {
            if self.embedded == MOST_EMBEDDED {
                return Err(OverBudget);
            }
            self.budget.hold(Json::most_bytes(text))?;
            self.embedded += 1;
            values().flatten().for_each(|value| self.document(Json::from(value).root()));
            self.embedded -= 1;
            return Ok(());
        }
        let yaml = yaml::parse(text, self.budget)?;
        self.is_guessed = true;
        if let Some((document, comments)) = yaml {
            self.node(document.root(), false);
            comments.for_each(|comment| self.leaf(comment, true));
        } else if let Some((caption, items)) = plain_list(text) {
            self.leaf(caption, true);
            self.below(&[".[]"], |walk| items.for_each(|item| walk.leaf(item.trim(), false)));
        } else {
            let body = self.headers(text);
            self.is_guessed = false;
            self.leaf(body, body.trim().contains(char::is_whitespace));
        }
        self.is_guessed = false;
        Ok(())
    }

    /// Takes the leading `Name: value` lines, up to the first that free text could have written.
    fn headers<'t>(&mut self, mut text: &'t str) -> &'t str {
        let mut seen = HashSet::new();
        while let Some((line, rest)) = text.split_once('\n')
            && let Some((name, value)) = line.split_once(": ")
            && is_name(name)
            && seen.len() < MOST_HEADERS
            && seen.insert(name)
        {
            self.entry(name, Json::from(value.trim()).root());
            text = rest;
            if names::is_body(name) {
                break;
            }
        }
        text
    }

    fn node(&mut self, node: Node, prose: bool) {
        if !self.spend(NODE_STEPS) {
            return;
        }
        if node.is_array() {
            let step = if self.path.is_empty() { ".[]" } else { "[]" };
            self.below(&[step], |walk| node.items().for_each(|item| walk.node(item, prose)));
        } else if node.is_object() {
            node.members().for_each(|(key, value)| self.entry(key, value));
        } else if let Some(text) = node.text().filter(|_| node.as_bool().is_none()) {
            self.leaf(&text, prose || is_prose(&text));
        }
    }

    fn entry(&mut self, key: &str, value: Node) {
        let proper_noun = key.starts_with(char::is_uppercase);
        if is_name(key) && !(proper_noun && (self.is_echo)(key)) {
            let prose = !value.is_object() && names::is_text(key);
            self.below(&[".", key], |walk| walk.node(value, prose));
        } else {
            // A sentence with a colon is no key and value, and must not be parted from what it asks for.
            let rest = value.text().filter(|_| self.is_guessed && is_prose(key));
            let whole = rest.map(|rest| format!("{key}: {rest}"));
            self.below(&[".~"], |walk| walk.leaf(whole.as_deref().unwrap_or(key), is_prose(key)));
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
        if self.spend(4 * text.len() + self.path.len() / 4) && !text.trim().is_empty() {
            let path = if self.path.is_empty() { WHOLE_RESULT } else { &self.path };
            (self.found)(ResultField { path, text, prose, is_guessed: self.is_guessed });
        }
    }
}

fn are_blocks(value: Node) -> bool {
    let kinds = ["text", "image", "audio", "resource", "resource_link"];
    let payload = ["text", "data", "resource", "uri", "source"];
    let is_block = |block: Node| {
        block.get("type").and_then(Node::as_str).is_some_and(|kind| kinds.contains(&kind))
            && block.members().any(|(key, _)| payload.contains(&key))
    };
    value.is_array() && value.items().all(is_block)
}

/// MCP servers wrap output that is not an object as `{"result": …}`.
fn unwrapped(structured: Node) -> Node {
    let mut members = structured.members();
    match (members.next(), members.next()) {
        (Some(("result", value)), None) => value,
        _ => structured,
    }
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
