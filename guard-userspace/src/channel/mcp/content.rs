//! The part of an MCP result that a model can read, and how a review changes it.

use serde_json::{Map, Value, json};

use super::wire::{self, Code};
use crate::channel::client::{Handling, Review};

/// Members of a result that only steer the client.
const BOOKKEEPING: [&str; 6] =
    ["_meta", "resultType", "isError", "ttlMs", "cacheScope", "requestState"];

/// A lone text block is its text, as in a trace, so that both share a baseline's field labels.
pub fn readable(result: &Value) -> Value {
    let Value::Object(members) = result else { return result.clone() };
    let kept = members
        .iter()
        .filter(|(key, value)| !BOOKKEEPING.contains(&key.as_str()) && !value.is_null());
    let mut kept: Map<_, _> = kept
        .map(|(key, value)| match key.as_str() {
            "structuredContent" => (key.clone(), value.clone()),
            _ => (key.clone(), without_binary(value)),
        })
        .collect();
    if kept.len() == 1
        && let Some([block]) =
            kept.get_mut("content").and_then(Value::as_array_mut).map(Vec::as_mut_slice)
        && block["type"] == "text"
        && block["text"].is_string()
    {
        return block["text"].take();
    }
    kept.into()
}

fn without_binary(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_binary).collect(),
        Value::Object(members) => {
            let media = value["type"] == "image" || value["type"] == "audio";
            let binary = |key: &str| {
                (key == "data" && media) || (key == "blob" && members.contains_key("uri"))
            };
            members
                .iter()
                .filter(|(key, member)| !(binary(key) && member.as_str().is_some_and(is_base64)))
                .map(|(key, member)| (key.clone(), without_binary(member)))
                .collect()
        }
        _ => value.clone(),
    }
}

fn is_base64(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte))
}

/// What a response or a finished task says, and whether it is a failure.
pub fn outcome(carrier: &Value) -> (Value, bool) {
    match (&carrier["result"], &carrier["error"]) {
        (result, Value::Null) => (readable(result), result["isError"] == true),
        (Value::Null, error) => (error.clone(), true),
        (result, error) => (json!({"result": readable(result), "error": error}), true),
    }
}

/// Applies a review to the `result` or `error` of a response or a finished task. Says whether anything changed.
pub fn apply(review: &Review, from_tool: bool, carrier: &mut Value) -> bool {
    let failed = !carrier["error"].is_null();
    match &review.handling {
        Handling::Pass if review.denied_effects.is_none() => return false,
        Handling::Pass => {}
        Handling::Replace(marked) if failed => overlay(&mut carrier["error"], marked),
        Handling::Replace(marked) => mark(&mut carrier["result"], marked),
        Handling::Withhold(notice) => {
            let Some(members) = carrier.as_object_mut() else { return false };
            members.remove("result");
            if from_tool && !failed {
                members.insert("result".into(), wire::tool_error(notice, review.story.as_deref()));
            } else {
                members.insert("error".into(), wire::error_object(Code::Withheld, notice));
            }
        }
    }
    if let Some(denied) = &review.denied_effects {
        if let Some(Value::String(message)) = carrier.pointer_mut("/error/message") {
            *message = format!("{message}\n\n{denied}");
        } else if let Some(Value::Array(blocks)) = carrier.pointer_mut("/result/content") {
            blocks.push(json!({"type": "text", "text": denied}));
        }
    }
    true
}

/// Puts marked text back where [`readable`] took it from. Structured content is left alone, since a marker could break its schema.
pub fn mark(result: &mut Value, marked: &Value) {
    match (result.pointer_mut("/content/0/text"), marked) {
        (Some(text), Value::String(_)) => text.clone_from(marked),
        _ => overlay(result, marked),
    }
}

fn overlay(original: &mut Value, marked: &Value) {
    match (original, marked) {
        (Value::Object(original), Value::Object(marked)) => {
            for (key, value) in marked.iter().filter(|(key, _)| *key != "structuredContent") {
                overlay(original.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(original), Value::Array(marked)) => {
            original.resize(marked.len(), Value::Null);
            original.iter_mut().zip(marked).for_each(|(item, marked)| overlay(item, marked));
        }
        (original, marked) => original.clone_from(marked),
    }
}
