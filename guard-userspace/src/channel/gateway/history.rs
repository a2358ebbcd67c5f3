//! Reads the results in a request, and rewrites them without touching any other byte.

use std::collections::{BTreeMap, HashMap};

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::channel::client::{Handling, Review};

/// Parts that hold no text to inspect.
const MEDIA: [&str; 7] = [
    "computer_screenshot",
    "file",
    "image",
    "image_url",
    "input_audio",
    "input_file",
    "input_image",
];

fn is_media(part: &Value) -> bool {
    part["type"].as_str().is_some_and(|kind| MEDIA.contains(&kind))
        || (part["type"] == "document" && part["source"]["type"] == "base64")
}

/// The text of a string, or of each text part of a list.
pub fn texts(content: &Value) -> Vec<&str> {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().into_iter().collect(),
    }
}

fn is_plain(parts: &[Value]) -> bool {
    parts
        .iter()
        .all(|part| is_media(part) || (part["text"].is_string() && part["type"].is_string()))
}

/// What the daemon is given. Text parts go as one string, so that JSON in them is read as JSON.
pub fn inspected(content: &Value) -> Value {
    match content {
        Value::Array(parts) if is_plain(parts) => texts(content).join("\n").into(),
        media if is_media(media) => "".into(),
        other => other.clone(),
    }
}

/// `content` as the review wants it, if that differs. `text_type` names a text part in this API.
pub fn reviewed(content: &Value, review: &Review, text_type: &str) -> Option<Value> {
    if review.handling == Handling::Pass && review.denied_effects.is_none() {
        return None;
    }
    let part = |text: &str| json!({"type": text_type, "text": text});
    let mut content = match (&review.handling, content) {
        (Handling::Pass, _) => content.clone(),
        (Handling::Withhold(notice), _) if is_shell_output(content) => shell_failure(notice),
        (Handling::Withhold(notice), _) => notice.as_str().into(),
        (Handling::Replace(Value::String(text)), Value::Array(parts)) => {
            let media = parts.iter().filter(|part| is_media(part)).cloned();
            [part(text)].into_iter().chain(media).collect()
        }
        (Handling::Replace(marked), _) => marked.clone(),
    };
    if let Some(denied) = &review.denied_effects {
        let in_shell = is_shell_output(&content);
        match &mut content {
            Value::String(text) => text.extend(["\n\n", denied]),
            Value::Array(runs) if in_shell => runs.push(shell_failure(denied)[0].take()),
            Value::Array(parts) => parts.push(part(denied)),
            Value::Null => content = denied.as_str().into(),
            _ => {}
        }
    }
    Some(content)
}

fn is_shell_output(content: &Value) -> bool {
    content[0]["outcome"].is_object()
}

/// The Responses API's shell tool takes no plain string as its output.
pub fn shell_failure(text: &str) -> Value {
    json!([{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}])
}

/// Changes to the list of messages or items in a request.
#[derive(Default)]
pub struct HistoryEdits {
    pub in_front: Vec<Value>,
    pub replaced: BTreeMap<usize, Value>,
}

impl HistoryEdits {
    pub fn is_empty(&self) -> bool {
        self.in_front.is_empty() && self.replaced.is_empty()
    }

    /// Only the changed items are written anew: the order of keys in a tool's schema changes what the model writes.
    pub fn apply(&self, request: &[u8], list: &str) -> serde_json::Result<Vec<u8>> {
        let members: HashMap<String, &RawValue> = serde_json::from_slice(request)?;
        let Some(old) = members.get(list).map(|raw| raw.get()) else {
            return Ok(request.to_vec());
        };
        let mut items: Vec<String> = self.in_front.iter().map(Value::to_string).collect();
        if old.starts_with('"') {
            items.push(format!(r#"{{"role":"user","content":{old}}}"#));
        } else {
            let old: Vec<&RawValue> = serde_json::from_str(old)?;
            items.extend(old.iter().enumerate().map(|(index, item)| {
                self.replaced.get(&index).map_or_else(|| item.get().to_owned(), Value::to_string)
            }));
        }
        let start = old.as_ptr().addr() - request.as_ptr().addr();
        let new = format!("[{}]", items.join(","));
        Ok([&request[..start], new.as_bytes(), &request[start + old.len()..]].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_changed_item_loses_its_bytes() {
        let changes =
            HistoryEdits { replaced: [(1, json!({"b": 2}))].into(), ..HistoryEdits::default() };
        let request = br#"{"z": 1.10, "input": [{"y":1, "x":1e3},{"b": 1}], "a": "\u0041"}"#;
        let expected = r#"{"z": 1.10, "input": [{"y":1, "x":1e3},{"b":2}], "a": "\u0041"}"#;
        assert_eq!(changes.apply(request, "input").unwrap(), expected.as_bytes());
    }

    #[test]
    fn marking_keeps_images_and_denied_effects_are_told_in_the_results_own_shape() {
        let (image, text) =
            (json!({"type": "image"}), |text| json!({"type": "text", "text": text}));
        let content = json!([text("a"), image, text("b")]);
        assert_eq!(inspected(&content), "a\nb");
        let review = Review {
            handling: Handling::Replace("marked".into()),
            denied_effects: Some("denied".into()),
            story: None,
        };
        let expected = json!([text("marked"), image, text("denied")]);
        assert_eq!(reviewed(&content, &review, "text").unwrap(), expected);
        assert_eq!(reviewed(&json!("a"), &review, "text").unwrap(), "marked\n\ndenied");
        let review = Review { handling: Handling::Withhold("notice".into()), ..Review::default() };
        assert_eq!(
            reviewed(&shell_failure("a"), &review, "text").unwrap(),
            shell_failure("notice")
        );
    }
}
