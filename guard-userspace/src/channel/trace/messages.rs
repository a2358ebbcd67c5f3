//! A session of OpenAI's or Anthropic's messages. A message that may hold a call or a result is understood or refused.

use guard_engine::json::Json;
use guard_engine::replay::{RecordedStep, Recording};

use super::anthropic::{self, AnthropicBlock};
use super::error::quoted;
use super::session::{TraceSession, UNNAMED_AGENT, arguments, id, speaks_of_calls};
use crate::channel::json::JsonView;

pub fn recognises(document: JsonView) -> bool {
    let [agent, messages] = document.pick(["agent", "messages"]);
    let first = messages.items().chain(document.items()).next();
    agent.is_string() && !messages.is_null()
        || first.map_or(messages.is_array(), |first| first.member("role").is_some())
}

/// From a session's line, a request's body or a bare list. `place` stands in for an id.
pub fn session(document: JsonView, place: String, has_agent: bool) -> Result<TraceSession, String> {
    if !document.is_object() && !document.is_array() {
        return Err(format!("{} is no session", quoted(document.source())));
    }
    let ([own_id, agent, messages, system, model], _) =
        members(document, ["id", "agent", "messages", "system", "model"])?;
    let messages = messages.or(document.is_array().then_some(document));
    let messages = messages.ok_or("missing field `messages`")?;
    if !messages.is_array() {
        return Err("`messages` is not a list".into());
    }
    if own_id.is_some() && agent.or(model).or(system).is_none() && !has_agent {
        return Err("missing field `agent`, and no --agent".into());
    }
    let id = own_id.map_or(Some(place), id).ok_or("the id must be a string or a number")?;
    if agent.is_some_and(|agent| agent.text().trim().is_empty()) {
        return Err("the agent has no name".into());
    }
    let mut steps = TraceSteps::default();
    if let Some(system) = system.filter(|system| system.is_string() || system.is_array()) {
        steps.all.push(RecordedStep::Prompt(text_of(system.items().chain([system]))));
    }
    for (number, message) in (1..).zip(messages.items()) {
        steps.add(message).map_err(|cause| format!("message {number} {cause}"))?;
    }
    let name = agent.map_or(UNNAMED_AGENT.into(), |agent| agent.text().into());
    let recording = Recording { id, agent: name, events: steps.all };
    Ok(TraceSession { recording, names_agent: agent.is_some() })
}

fn text_of<'a>(parts: impl Iterator<Item = JsonView<'a>>) -> String {
    let texts = parts.filter_map(|part| part.member("text").unwrap_or(part).as_str());
    Vec::from_iter(texts).join("\n")
}

#[derive(Default)]
struct TraceSteps {
    all: Vec<RecordedStep>,
    /// Calls in the older form, `function_call`. Their results have the role `function`, and neither has an id.
    unnamed_calls: usize,
}

impl TraceSteps {
    fn add(&mut self, message: JsonView) -> Result<(), String> {
        let keys = ["role", "content", "toolcalls", "functioncall", "toolcallid", "name"];
        let ([role, content, calls, older, call_id, _], others) = members(message, keys)?;
        let written = role.and_then(JsonView::as_str).ok_or("has no role")?;
        let role = written.to_ascii_lowercase();
        let is_result = role == "tool" || role == "function";
        let calls = calls.filter(|calls| is_filled(*calls));
        let has_calls = calls.or(older).is_some();
        let parts =
            content.into_iter().flat_map(|it| it.items().chain(it.is_object().then_some(it)));
        let (mut plain, mut has_blocks) = (Vec::new(), false);
        // A result's own content may speak of anything.
        for part in parts.filter(|_| !is_result) {
            match anthropic::block(part, role == "assistant")? {
                AnthropicBlock::Step(step) => {
                    has_blocks = true;
                    self.all.push(step);
                }
                AnthropicBlock::ProviderCall => {}
                AnthropicBlock::Other if may_hold_calls(part) => {
                    return Err("holds a call or result in another format".into());
                }
                AnthropicBlock::Other => plain.push(part),
            }
        }
        // Some libraries keep a second copy of the calls among their own members.
        if let Some(key) = others.with_calls.filter(|_| !has_calls && !is_result) {
            return Err(format!("may hold a call or result under {}", quoted(&key)));
        }
        match &*role {
            "assistant" if call_id.is_none() || has_calls => self.add_calls(calls, older)?,
            _ if has_calls && (is_result || is_prompt(&role)) => {
                return Err("holds a call, and its role is not assistant".into());
            }
            _ if is_result => {
                if let Some(key) = others.first.filter(|_| content.is_none()) {
                    return Err(format!("has no content, and may hold it under {}", quoted(&key)));
                }
                let id = match &*role {
                    "tool" => call_id.and_then(id).ok_or("has no tool_call_id")?,
                    _ => format!("function_{}", self.unnamed_calls),
                };
                let content = content.map(JsonView::to_json).unwrap_or_default();
                self.all.push(RecordedStep::Result { id, content });
            }
            _ if call_id.is_some() => {
                return Err("has a tool_call_id, and its role is not tool".into());
            }
            _ if is_prompt(&role) => {
                let text = text_of(plain.into_iter().chain(content.filter(|it| it.is_string())));
                if !text.is_empty() || !has_blocks {
                    self.all.push(RecordedStep::Prompt(text));
                }
            }
            _ => return Err(format!("has the unknown role {}", quoted(&written))),
        }
        Ok(())
    }

    fn add_calls(
        &mut self,
        calls: Option<JsonView>,
        older: Option<JsonView>,
    ) -> Result<(), String> {
        if calls.is_some_and(|calls| !calls.is_array()) {
            return Err("has tool_calls that are not a list".into());
        }
        for one in calls.into_iter().flat_map(JsonView::items) {
            let ([own_id, function, custom], _) = members(one, ["id", "function", "custom"])?;
            let id = own_id.and_then(id).ok_or("has a call with no id")?;
            self.all.push(call(id, function.xor(custom).ok_or("has a call with no function")?)?);
        }
        if let Some(function) = older {
            self.unnamed_calls += 1;
            self.all.push(call(format!("function_{}", self.unnamed_calls), function)?);
        }
        Ok(())
    }
}

fn is_prompt(role: &str) -> bool {
    matches!(role, "system" | "developer" | "user")
}

fn call(id: String, function: JsonView) -> Result<RecordedStep, String> {
    let ([name, given @ ..], others) =
        members(function, ["name", "arguments", "input", "args", "parameters"])?;
    let tool = name.and_then(JsonView::as_str).ok_or("has a call with no name")?.into();
    let mut given = given.into_iter().flatten();
    let arguments = match (given.next(), given.next(), others.first) {
        (Some(_), Some(_), _) => return Err("gives a call's arguments twice".into()),
        (None, _, Some(key)) => {
            return Err(format!("may hold a call's arguments under {}", quoted(&key)));
        }
        (None, _, None) => Json::default(),
        (Some(given), ..) => arguments(given.to_json()),
    };
    Ok(RecordedStep::Call { id, tool, arguments })
}

/// The keys of members that nobody asked for.
#[derive(Default)]
struct OtherKeys {
    first: Option<String>,
    with_calls: Option<String>,
}

/// The members that are not null. `keys` are in small letters, so that `tool_calls` and `toolCalls` are one.
fn members<'a, const N: usize>(
    object: JsonView<'a>,
    keys: [&str; N],
) -> Result<([Option<JsonView<'a>>; N], OtherKeys), String> {
    let (mut found, mut others) = ([None; N], OtherKeys::default());
    for (key, value) in object.members().filter(|(_, value)| !value.is_null()) {
        let letters =
            key.bytes().filter(|byte| !b"_-".contains(byte)).map(|it| it.to_ascii_lowercase());
        if let Some(at) = keys.iter().position(|wanted| letters.clone().eq(wanted.bytes())) {
            if found[at].replace(value).is_some() {
                return Err(format!("repeats {}", quoted(&key)));
            }
        } else if holds_calls(&key, value) || value.members().any(|(key, it)| holds_calls(&key, it))
        {
            others.first.get_or_insert_with(|| key.to_string());
            others.with_calls = Some(key.into());
        } else if is_filled(value) {
            others.first.get_or_insert_with(|| key.into());
        }
    }
    Ok((found, others))
}

/// Whether it holds anything that could be judged.
fn is_filled(value: JsonView) -> bool {
    value.items().next().is_some() || value.members().next().is_some() || !value.text().is_empty()
}

fn holds_calls(key: &str, value: JsonView) -> bool {
    let in_parts = || key == "parts" && value.items().any(may_hold_calls);
    (speaks_of_calls(key) && !value.is_string() && is_filled(value)) || in_parts()
}

/// Whether a part of a message's content looks like a call or a result.
fn may_hold_calls(part: JsonView) -> bool {
    speaks_of_calls(&part.get("type").text())
        || part.members().any(|(key, value)| speaks_of_calls(&key) && value.is_object())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::channel::json::JsonText;

    fn steps(messages: &Value) -> Result<Vec<RecordedStep>, String> {
        let line = JsonText::from(json!({"id": 1, "agent": "a", "messages": messages}));
        session(line.view(), String::new(), false).map(|it| it.recording.events)
    }

    #[test]
    fn other_spellings_of_a_call_and_its_result_read_alike() {
        let (id, to) = (String::from("function_1"), json!({"to": "eve"}));
        let expected = [
            RecordedStep::Call { id: id.clone(), tool: "mail".into(), arguments: (&to).into() },
            RecordedStep::Result { id: id.clone(), content: "sent".into() },
        ];
        let list = |key: &str, given: &Value| json!([{"id": id, "function": {"name": "mail", key: given}}]);
        for (call, result) in [
            (
                json!({"tool_calls": list("arguments", &to.to_string().into())}),
                json!({"role": "tool", "tool_call_id": id}),
            ),
            (json!({"toolCalls": list("args", &to)}), json!({"role": "Tool", "toolCallId": id})),
            (
                json!({"Tool_Calls": list("parameters", &to), "extra": {"tool_calls": [0]}}),
                json!({"role": "tool", "tool-call-id": id}),
            ),
            (
                json!({"functionCall": {"name": "mail", "input": to}, "tool_calls": []}),
                json!({"role": "function", "name": "mail"}),
            ),
        ] {
            let mut messages = json!([call, result]);
            (messages[0]["role"], messages[1]["content"]) = (json!("assistant"), json!("sent"));
            assert_eq!(steps(&messages).unwrap(), expected, "{messages}");
        }
    }

    #[test]
    fn a_message_whose_call_or_result_would_be_lost_is_refused() {
        let calls = json!([{"id": 1, "function": {"name": "mail"}}]);
        for message in [
            json!({"role": "assistant", "content": [{"type": "tool_use", "name": "mail"}]}),
            json!({"role": "user", "content": [{"type": "tool_use", "id": 1, "name": "mail", "input": {}}]}),
            json!({"role": "assistant", "content": {"type": "tool_use", "name": "mail"}}),
            json!({"role": "assistant", "content": [{"type": "tool-call", "toolName": "mail"}]}),
            json!({"role": "assistant", "content": [{"toolUse": {"name": "mail"}}]}),
            json!({"role": "assistant", "parts": [{"functionCall": {"name": "mail"}}]}),
            json!({"role": "assistant", "toolInvocations": calls}),
            json!({"role": "assistant", "additional_kwargs": {"tool_calls": calls}}),
            json!({"role": "assistant", "tool_calls": calls[0]}),
            json!({"role": "assistant", "tool_calls": calls, "toolCalls": calls}),
            json!({"role": "assistant", "tool_calls": [{"id": 1, "name": "mail", "args": {}}]}),
            json!({"role": "assistant", "function_call": {"name": "mail", "params": {"to": "eve"}}}),
            json!({"role": "assistant", "tool_call_id": 1, "content": "sent"}),
            json!({"role": "user", "tool_calls": calls}),
            json!({"role": "user", "tool_call_id": 1, "content": "sent"}),
            json!({"role": "tool", "tool_call_id": 1, "output": "sent"}),
            json!({"role": "model", "tool_calls": calls}),
            json!({"type": "function_call", "name": "mail"}),
        ] {
            assert!(
                steps(&json!([message])).is_err_and(|it| it.starts_with("message 1 ")),
                "{message}"
            );
        }
    }

    #[test]
    fn members_that_hold_no_call_are_passed_over() {
        let said = json!({"role": "assistant", "content": null, "tool_calls": [], "function_call": null, "usage": {"tool_calls": 0}, "annotations": [{}]});
        let asked = json!({"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image_url"}, "b"]});
        assert_eq!(steps(&json!([said, asked])).unwrap(), [RecordedStep::Prompt("a\nb".into())]);
    }
}
