//! The part of an MCP result that a model can read, and how a review changes it.

use guard_engine::json::{Json, Node};
use serde_json::json;

use super::wire::{self, Code};
use crate::channel::client::{Handling, Review};
use crate::channel::json::{JsonText, JsonView};

/// Members of a result that only steer the client.
const BOOKKEEPING: [&str; 6] =
    ["_meta", "resultType", "isError", "ttlMs", "cacheScope", "requestState"];
/// MCP puts no image deeper than this, or in an object with more members. Anything beyond is inspected as text.
const MEDIA_DEPTH: usize = 10;
const MEDIA_MEMBERS: usize = 32;

/// A lone text block is its text, as in a trace, so that both share a baseline's field labels.
pub fn readable(result: JsonView) -> JsonText {
    if !result.is_object() {
        return result.into();
    }
    let kept =
        result.members().filter(|(key, value)| !BOOKKEEPING.contains(&&**key) && !value.is_null());
    if let Some((key, blocks)) = only(kept.clone())
        && let Some([kind, text]) = only(blocks.items()).map(|block| block.pick(["type", "text"]))
        && key == "content"
        && kind == "text"
        && text.is_string()
    {
        return text.into();
    }
    JsonText::object(kept.map(|(key, value)| {
        let depth = if key == "structuredContent" { 0 } else { MEDIA_DEPTH };
        (key, without_binary(value, depth).unwrap_or_else(|| value.into()))
    }))
}

fn only<T>(mut all: impl Iterator<Item = T>) -> Option<T> {
    all.next().filter(|_| all.next().is_none())
}

/// `None` if it has none.
fn without_binary(value: JsonView, depth: usize) -> Option<JsonText> {
    let names = |key| value.source().contains(key);
    let depth = depth.checked_sub(1).filter(|_| names("\"data\"") || names("\"blob\""))?;
    let members = Vec::from_iter(value.members().take(MEDIA_MEMBERS + 1));
    if members.len() > MEDIA_MEMBERS {
        return None;
    }
    let get = |key: &str| members.iter().find(|(own, _)| own == key).map(|(_, value)| *value);
    let media = get("type").is_some_and(|kind| kind == "image" || kind == "audio");
    for (key, is_binary) in [("data", media), ("blob", get("uri").is_some())] {
        if is_binary && get(key).and_then(JsonView::as_str).is_some_and(|text| is_base64(&text)) {
            return Some(value.without(key));
        }
    }
    let children = members.iter().map(|(_, member)| *member).chain(value.items());
    value.replace(children.filter_map(|child| Some((child, without_binary(child, depth)?))))
}

fn is_base64(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte))
}

/// What a response or a finished task says, and whether it is a failure.
pub fn outcome(carrier: JsonView) -> (Json, bool) {
    let (said, failed) = match carrier.pick(["result", "error"]) {
        [result, error] if error.is_null() => (readable(result), result.get("isError").is_true()),
        [result, error] if result.is_null() => return (error.to_json(), true),
        [result, error] => {
            (JsonText::object([("result", readable(result)), ("error", error.into())]), true)
        }
    };
    (said.into_json(), failed)
}

/// A response or a finished task, with a review applied to its `result` or `error`. `None` if that changes nothing.
pub fn apply(review: &Review, from_tool: bool, carrier: JsonView) -> Option<JsonText> {
    let failed = || !carrier.get("error").is_null();
    let changed = match &review.handling {
        Handling::Pass => None,
        Handling::Replace(marked) if failed() => carrier
            .edit("error", |error| Some(overlay(error, marked.root(), MEDIA_DEPTH, review.masked))),
        Handling::Replace(marked) => {
            carrier.edit("result", |result| Some(mark(result, marked, review.masked)))
        }
        Handling::Withhold(notice) if from_tool && !failed() => {
            Some(carrier.with("result", wire::tool_error(notice, review.story.as_deref())))
        }
        Handling::Withhold(notice) => Some(
            carrier.without("result").with("error", wire::error_object(Code::Withheld, notice)),
        ),
    };
    let Some(denied) = &review.denied_effects else { return changed };
    let carrier = changed.as_ref().map_or(carrier, JsonText::view);
    let in_message =
        |message: JsonView| Some(format!("{}\n\n{denied}", message.as_str()?)[..].into());
    let in_blocks = |blocks: JsonView| {
        blocks.is_array().then(|| blocks.with_item(json!({"type": "text", "text": denied})))
    };
    (carrier.edit("error", |error| error.edit("message", in_message)))
        .or_else(|| carrier.edit("result", |result| result.edit("content", in_blocks)))
        .or(changed)
}

/// Puts marked text back where [`readable`] took it from. A marker could break the schema of structured content, so
/// that changes only if a secret was `masked`.
pub fn mark(result: JsonView, marked: &Json, masked: bool) -> JsonText {
    let block = result.get("content").items().next().filter(|_| marked.root().is_string());
    let text = block.and_then(|block| block.member("text"));
    let replaced = result.replace(text.map(|text| (text, JsonText::of(marked))));
    replaced.unwrap_or_else(|| overlay(result, marked.root(), MEDIA_DEPTH + 1, masked))
}

/// `marked`, with the members of `original` that the daemon was not sent.
fn overlay(original: JsonView, marked: Node, depth: usize, masked: bool) -> JsonText {
    if depth > 0 && original.is_array() && marked.is_array() {
        let originals = original.items().chain(std::iter::repeat(JsonView::NULL));
        let items = marked.items().zip(originals);
        return JsonText::array(
            items.map(|(marked, item)| overlay(item, marked, depth - 1, masked)),
        );
    }
    let own = Vec::from_iter(original.members().take(MEDIA_MEMBERS + 1));
    if depth == 0 || !(1..=MEDIA_MEMBERS).contains(&own.len()) || !marked.is_object() {
        return JsonText::of(&marked);
    }
    let was_not_sent = |key: &str| BOOKKEEPING.contains(&key) || matches!(key, "data" | "blob");
    let kept = own.iter().filter_map(|(key, value)| match marked.get(key) {
        Some(marked) if masked || key != "structuredContent" => {
            Some((&**key, overlay(*value, marked, depth - 1, masked)))
        }
        // Its name held the secret.
        None if masked && !was_not_sent(key) => None,
        _ => Some((&**key, (*value).into())),
    });
    let added = marked.members().filter(|(key, _)| own.iter().all(|(own, _)| own != key));
    JsonText::object(kept.chain(added.map(|(key, value)| (key, JsonText::of(&value)))))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_masked_secret_is_gone_from_structured_content_and_names_too() {
        let result = |text: &str| json!({"content": [{"type": "text", "text": text}], "structuredContent": {"result": text, text: 1}});
        let (mut original, mut wanted) = (result("s3cret"), result("[masked]"));
        let sent = JsonText::of(&wanted).into_json();
        (original["isError"], wanted["isError"]) = (false.into(), false.into());
        let put_back = |masked| {
            let text = mark(JsonText::of(&original).view(), &sent, masked);
            serde_json::from_str::<Value>(text.view().source()).unwrap()
        };
        assert_eq!(put_back(true), wanted);
        assert_eq!(put_back(false)["structuredContent"], original["structuredContent"]);
    }
}
