//! Reads the results in a request, and rewrites them without touching any other byte.

use std::borrow::Cow;

use guard_engine::json::Json;
use serde_json::{Value, json};

use crate::channel::client::{Handling, Review};
use crate::channel::json::{JsonText, JsonView};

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

fn is_media(part: JsonView) -> bool {
    let [kind, source] = part.pick(["type", "source"]);
    MEDIA.contains(&&*kind.text()) || (kind == "document" && source.get("type") == "base64")
}

/// The text of a string, or of each text part of a list.
pub fn texts(content: JsonView<'_>) -> impl Iterator<Item = Cow<'_, str>> {
    content.items().filter_map(|part| part.get("text").as_str()).chain(content.as_str())
}

fn is_plain(part: JsonView) -> bool {
    part.pick(["text", "type"]).iter().all(|member| member.is_string()) || is_media(part)
}

/// What the daemon is given. Text parts go as one string, so that JSON in them is read as JSON.
pub fn inspected(content: JsonView) -> Json {
    if content.is_array() && content.items().all(is_plain) {
        let text = String::from_iter(texts(content).flat_map(|text| [text, "\n".into()]));
        text.strip_suffix('\n').unwrap_or_default().into()
    } else if is_media(content) {
        "".into()
    } else {
        content.to_json()
    }
}

/// The same for Gemini's `response`, which must stay an object.
pub fn reviewed_object(content: JsonView, review: &Review) -> Option<JsonText> {
    let changed = match &review.handling {
        Handling::Pass => None,
        Handling::Withhold(notice) => Some(json!({"error": notice}).into()),
        Handling::Replace(marked) => Some(JsonText::of(marked)),
    };
    let Some(denied) = review.denied_effects.as_deref() else { return changed };
    Some(changed.as_ref().map_or(content, JsonText::view).with("turnguard", denied))
}

/// `content` as the review wants it, if that differs. `text_type` names a text part in this API.
pub fn reviewed(content: JsonView, review: &Review, text_type: &str) -> Option<JsonText> {
    let part = |text: &str| JsonText::from(json!({"type": text_type, "text": text}));
    let changed = match &review.handling {
        Handling::Pass => None,
        Handling::Withhold(notice) if is_shell_output(content) => {
            Some(shell_failure(notice).into())
        }
        Handling::Withhold(notice) => Some(notice.as_str().into()),
        Handling::Replace(marked) => Some(match marked.root().as_str() {
            Some(text) if content.is_array() => {
                let media = content.items().filter(|part| is_media(*part)).map(JsonText::from);
                JsonText::array([part(text)].into_iter().chain(media))
            }
            _ => JsonText::of(marked),
        }),
    };
    let Some(denied) = review.denied_effects.as_deref() else { return changed };
    Some(match changed.as_ref().map_or(content, JsonText::view) {
        text if text.is_string() => format!("{}\n\n{denied}", text.text()).as_str().into(),
        runs if is_shell_output(runs) => runs.with_item(shell_failure(denied)[0].take()),
        parts if parts.is_array() => parts.with_item(part(denied)),
        nothing if nothing.is_null() => denied.into(),
        fields if fields.is_object() && !is_media(fields) => fields.with("turnguard", denied),
        _ => return changed,
    })
}

fn is_shell_output(content: JsonView) -> bool {
    content.items().next().is_some_and(|run| run.get("outcome").is_object())
}

/// The Responses API's shell tool takes no plain string as its output.
pub fn shell_failure(text: &str) -> Value {
    json!([{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reviewed(content: &Value, review: &Review, text_type: &str) -> Option<Value> {
        super::reviewed(JsonText::of(content).view(), review, text_type)?.to_string().parse().ok()
    }

    #[test]
    fn marking_keeps_images_and_denied_effects_are_told_in_the_results_own_shape() {
        let (image, text) =
            (json!({"type": "image"}), |text| json!({"type": "text", "text": text}));
        let content = json!([text("a"), image, text("b")]);
        assert_eq!(inspected(JsonText::of(&content).view()), "a\nb".into());
        let review = Review {
            notice: None,
            handling: Handling::Replace("marked".into()),
            masked: false,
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
