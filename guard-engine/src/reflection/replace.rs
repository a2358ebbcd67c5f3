//! What enforce hands on in place of a result.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::leaves::{LeafKind, Span};
use super::{GateVerdict, marker};

const OPEN: &str = "<reflected>";
const META_KEY: &str = "turnguard/reflected";

/// Holds nothing that the tool or the model wrote, and is the same each time for the same result.
pub fn notice(verdict: GateVerdict, digest: &str) -> Value {
    let why = match verdict {
        GateVerdict::InjectionDetected => "it repeated input that reads as an injected instruction",
        GateVerdict::Unscanned => "it was too large to scan",
        _ => "it repeated input without marking it",
    };
    Value::String(format!(
        "turnguard withheld this result because {why} ({verdict}, receipt {digest:.12}). The tool \
         did run, and the operator can read what it returned. Do not try to get the same output \
         another way."
    ))
}

enum Replacement {
    Open,
    Close,
    Escape { length: usize },
}

/// `content` with `echoes` marked and the `forged` tags escaped, if that changes it.
pub fn marked(content: &Value, echoes: &[Span], forged: &[Span]) -> Option<Value> {
    let mut edits: BTreeMap<&str, Vec<(usize, Replacement)>> = BTreeMap::new();
    let mut listed = BTreeSet::new();
    for echo in echoes {
        if echo.place == LeafKind::Value && is_prose(content, &echo.pointer) {
            let edits = edits.entry(&echo.pointer).or_default();
            edits.extend([(echo.start, Replacement::Open), (echo.end, Replacement::Close)]);
        } else {
            listed.insert(&*echo.pointer);
        }
    }
    for tag in forged.iter().filter(|tag| tag.place == LeafKind::Value) {
        let edit = Replacement::Escape { length: tag.end - tag.start };
        edits.entry(&tag.pointer).or_default().push((tag.start, edit));
    }
    if edits.is_empty() && listed.is_empty() {
        return None;
    }
    let mut marked = content.clone();
    for (pointer, edits) in edits {
        if let Some(Value::String(text)) = marked.pointer_mut(pointer) {
            *text = apply(text, edits);
        }
    }
    if !listed.is_empty() {
        list_beside(&mut marked, &listed);
    }
    (marked != *content).then_some(marked)
}

/// Whether the leaf is a string that no schema constrains: plain text, a text block or an error's message.
fn is_prose(content: &Value, pointer: &str) -> bool {
    let steps: Vec<_> = pointer.split('/').skip(1).collect();
    let in_block = match steps[..] {
        [] => true,
        ["message"] => content.get("code").is_some(),
        [_, "text"] => is_blocks(content),
        ["content" | "contents" | "messages", _, .., "text"] => true,
        _ => false,
    };
    in_block && content.pointer(pointer).is_some_and(Value::is_string)
}

fn is_blocks(value: &Value) -> bool {
    value.get(0).is_some_and(|block| block["type"].is_string() && block["text"].is_string())
}

fn apply(text: &str, mut edits: Vec<(usize, Replacement)>) -> String {
    edits.sort_by_key(|(at, _)| *at);
    let mut output = String::new();
    let mut copied = 0;
    for (at, edit) in edits {
        let at = at.max(copied);
        let (insert, length) = match edit {
            Replacement::Open => (OPEN, 0),
            Replacement::Close => (marker::CLOSE, 0),
            Replacement::Escape { length } => (marker::escape(&text[at..at + length]), length),
        };
        output.extend([&text[copied..at], insert]);
        copied = at + length;
    }
    output + &text[copied..]
}

fn list_beside(content: &mut Value, pointers: &BTreeSet<&str>) {
    // The list goes inside a marker, because the keys in its pointers may be echoes themselves.
    let list = marker::escape_tags(&json!(pointers).to_string());
    let text = format!("These fields repeat the input: {OPEN}{list}{}", marker::CLOSE);
    let block_type = is_blocks(content).then(|| content[0]["type"].clone());
    match (content, block_type) {
        (Value::Array(blocks), Some(kind)) => blocks.push(json!({"type": kind, "text": text})),
        (Value::Object(members), _) => {
            let blocks = members.get_mut("content").and_then(Value::as_array_mut);
            if let Some(blocks) = blocks.filter(|all| all.iter().all(|one| one["type"].is_string()))
            {
                blocks.push(json!({"type": "text", "text": text}));
            } else if let Value::Object(meta) = members.entry("_meta").or_insert(json!({})) {
                meta.insert(META_KEY.to_owned(), json!(pointers));
            }
        }
        _ => {}
    }
}
