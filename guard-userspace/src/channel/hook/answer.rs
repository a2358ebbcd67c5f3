//! How each agent is told of a refusal, a withheld result or a denied effect.

use serde_json::{Value, json};

use super::event::{Event, Stage};
use super::{Answer, Dialect};
use crate::channel::client::{Decision, Handling, Review};
use crate::channel::mcp::content;

pub fn to_call(dialect: Dialect, decision: Decision) -> Answer {
    let Decision::Refuse { reason, .. } = decision else { return Answer::Silence };
    Answer::Json(match dialect {
        Dialect::Gemini => json!({"decision": "deny", "reason": reason}),
        Dialect::ClaudeCode | Dialect::Codex => json!({"hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny",
            "permissionDecisionReason": reason,
        }}),
    })
}

pub fn to_result(event: &Event, stage: Stage, review: Review) -> Answer {
    let denied = review.denied_effects;
    let explained = |notice: &str| match &denied {
        Some(denied) => format!("{notice}\n\n{denied}"),
        None => notice.into(),
    };
    let response = &event.fields["tool_response"];
    let replaceable = stage == Stage::After
        && (response.is_string() || response.is_array() || response.is_object());
    let mut specific = json!({"hookEventName": event.fields["hook_event_name"]});
    match (event.dialect, review.handling) {
        (Dialect::Codex, Handling::Withhold(notice)) => {
            return Answer::Json(json!({"decision": "block", "reason": explained(&notice)}));
        }
        (Dialect::Gemini, Handling::Withhold(notice)) => {
            return Answer::Json(json!({"decision": "deny", "reason": explained(&notice)}));
        }
        (Dialect::ClaudeCode, Handling::Withhold(notice)) if replaceable => {
            specific["updatedToolOutput"] = match response {
                Value::String(_) => notice.into(),
                _ if event.is_mcp() => json!([{"type": "text", "text": notice}]),
                _ => emptied(response, &notice),
            };
        }
        // The text cannot be kept from the model, but the model can be kept from acting on it unattended.
        (Dialect::ClaudeCode, Handling::Withhold(notice)) => {
            specific["additionalContext"] = explained(&notice).into();
            return Answer::Json(
                json!({"continue": false, "stopReason": notice, "hookSpecificOutput": specific}),
            );
        }
        (Dialect::ClaudeCode, Handling::Replace(marked)) if replaceable => {
            specific["updatedToolOutput"] = match event.mcp_result() {
                Some(mut result) => {
                    content::mark(&mut result, &marked);
                    if response.is_array() { result["content"].take() } else { result }
                }
                None => marked,
            };
        }
        // The others can replace a result only with an error, which marking is not worth.
        _ if denied.is_none() => return Answer::Silence,
        _ => {}
    }
    if let Some(denied) = denied {
        specific["additionalContext"] = denied.into();
    }
    Answer::Json(json!({"hookSpecificOutput": specific}))
}

/// Claude Code ignores a replacement that lacks the tool's own shape. So the shape stays, the longest text
/// becomes the notice, and all other text goes.
fn emptied(response: &Value, notice: &str) -> Value {
    let mut emptied = response.clone();
    if let Some(members) = emptied.as_object_mut() {
        // Claude Code would show the saved copy of a long output instead.
        members.retain(|key, _| !key.starts_with("persistedOutput"));
    }
    let mut texts = Vec::new();
    collect_texts(&mut emptied, &mut texts);
    texts.sort_by_key(|text| text.len());
    texts.iter_mut().for_each(|text| text.clear());
    if let Some(longest) = texts.last_mut() {
        longest.push_str(notice);
    }
    emptied
}

fn collect_texts<'a>(value: &'a mut Value, texts: &mut Vec<&'a mut String>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter_mut().for_each(|item| collect_texts(item, texts)),
        Value::Object(members) => {
            for (key, member) in members {
                let one_word =
                    member.as_str().is_some_and(|word| word.len() <= 32 && !word.contains(' '));
                let selects_the_shape =
                    one_word && ["type", "mode", "status"].contains(&key.as_str());
                if !selects_the_shape {
                    collect_texts(member, texts);
                }
            }
        }
        _ => {}
    }
}
