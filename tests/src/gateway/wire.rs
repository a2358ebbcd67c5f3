//! One turn of a model, as each API writes it.

use std::iter;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
    Gemini,
}

#[derive(Clone)]
pub struct Turn {
    pub id: String,
    pub text: String,
    pub calls: Vec<Call>,
    /// It has no item or block of text, not even an empty one.
    pub is_mute: bool,
}

#[derive(Clone)]
pub struct Call {
    pub id: String,
    pub tool: String,
    pub arguments: Value,
}

impl Turn {
    pub fn new(text: &str, calls: &[(&str, Value)]) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let id = |kind| format!("{kind}_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let call = |(tool, arguments): &(&str, Value)| Call {
            id: id("call"),
            tool: (*tool).to_owned(),
            arguments: arguments.clone(),
        };
        Self {
            id: id("resp"),
            text: text.to_owned(),
            calls: calls.iter().map(call).collect(),
            is_mute: false,
        }
    }

    fn ending(&self, with_calls: &'static str, without: &'static str) -> &'static str {
        if self.calls.is_empty() { without } else { with_calls }
    }
}

impl Call {
    fn halves(&self) -> [String; 2] {
        let mut first = self.arguments.to_string();
        let second = first.split_off(first.floor_char_boundary(first.len() / 2));
        [first, second]
    }

    fn chat(&self, arguments: &str) -> Value {
        let function = json!({"name": self.tool, "arguments": arguments});
        json!({"id": self.id, "type": "function", "function": function})
    }

    fn item(&self, arguments: &str) -> Value {
        json!({"type": "function_call", "id": format!("fc_{}", self.id), "call_id": self.id,
            "name": self.tool, "arguments": arguments, "status": "completed"})
    }

    fn block(&self, input: &Value) -> Value {
        json!({"type": "tool_use", "id": self.id, "name": self.tool, "input": input})
    }
}

impl Api {
    /// Those that give calls ids, and stream them in pieces.
    pub const ALL: [Self; 3] = [Self::Chat, Self::Responses, Self::Messages];

    pub fn of(path: &str) -> Option<Self> {
        let marks = [
            ("/chat/completions", Self::Chat),
            ("/responses", Self::Responses),
            ("/messages", Self::Messages),
            ("anthropic", Self::Messages),
            ("enerateContent", Self::Gemini),
        ];
        marks.into_iter().find(|(mark, _)| path.contains(mark)).map(|(_, api)| api)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Gemini => "/v1beta/models/m:generateContent",
        }
    }

    /// A request whose history is the prompt, then each turn with one result for all its calls.
    pub fn request(self, prompt: &str, history: &[(&Turn, &str)], stream: bool) -> Value {
        let mut list = vec![match self {
            Self::Gemini => json!({"role": "user", "parts": [{"text": prompt}]}),
            _ => json!({"role": "user", "content": prompt}),
        }];
        for &(turn, result) in history {
            let (mut reply, ids) = (self.whole(turn), turn.calls.iter().map(|call| &call.id));
            match self {
                Self::Chat => {
                    list.push(reply["choices"][0]["message"].take());
                    list.extend(
                        ids.map(
                            |id| json!({"role": "tool", "tool_call_id": id, "content": result}),
                        ),
                    );
                }
                Self::Responses => {
                    list.extend(reply["output"].as_array().into_iter().flatten().cloned());
                    list.extend(ids.map(|id| json!({"type": "function_call_output", "call_id": id, "output": result})));
                }
                Self::Gemini => {
                    let part = |call: &Call| json!({"functionResponse": {"name": call.tool, "response": {"output": result}}});
                    list.push(reply["candidates"][0]["content"].take());
                    list.push(json!({"role": "user", "parts": Value::from_iter(turn.calls.iter().map(part))}));
                }
                Self::Messages => {
                    let content = json!([{"type": "text", "text": result}]);
                    let block =
                        |id| json!({"type": "tool_result", "tool_use_id": id, "content": content});
                    list.push(json!({"role": "assistant", "content": reply["content"]}));
                    list.push(
                        json!({"role": "user", "content": ids.map(block).collect::<Value>()}),
                    );
                }
            }
        }
        let member = match self {
            Self::Responses => "input",
            Self::Gemini => "contents",
            Self::Chat | Self::Messages => "messages",
        };
        json!({"model": "m", "stream": stream, member: list})
    }

    pub fn whole(self, turn: &Turn) -> Value {
        let calls = turn.calls.iter();
        match self {
            Self::Chat => {
                let mut message = json!({"role": "assistant", "content": turn.text});
                if !turn.calls.is_empty() {
                    message["tool_calls"] =
                        calls.map(|call| call.chat(&call.halves().concat())).collect();
                }
                let ending = turn.ending("tool_calls", "stop");
                json!({"id": turn.id, "object": "chat.completion", "created": 1, "model": "m",
                    "choices": [{"index": 0, "message": message, "finish_reason": ending}]})
            }
            Self::Responses => {
                let part = json!({"type": "output_text", "text": turn.text, "annotations": []});
                let message = json!({"type": "message", "id": format!("msg_{}", turn.id),
                    "role": "assistant", "status": "completed", "content": [part]});
                let calls = calls.map(|call| call.item(&call.halves().concat()));
                json!({"id": turn.id, "object": "response", "created_at": 1, "model": "m",
                    "status": "completed", "parallel_tool_calls": true, "tool_choice": "auto",
                    "tools": [], "output": iter::once(message).skip(turn.is_mute.into()).chain(calls).collect::<Value>()})
            }
            Self::Gemini => {
                let calls = calls.map(
                    |call| json!({"functionCall": {"name": call.tool, "args": call.arguments}}),
                );
                let mut parts = Vec::from_iter(iter::once(json!({"text": turn.text})).chain(calls));
                parts
                    .get_mut(1)
                    .into_iter()
                    .for_each(|first| first["thoughtSignature"] = "c2lnbmVk".into());
                json!({"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
                    "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1}})
            }
            Self::Messages => {
                let text = json!({"type": "text", "text": turn.text});
                let calls = calls.map(|call| call.block(&call.arguments));
                json!({"id": turn.id, "type": "message", "role": "assistant", "model": "m",
                    "stop_reason": turn.ending("tool_use", "end_turn"),
                    "usage": {"input_tokens": 1, "output_tokens": 1},
                    "content": iter::once(text).skip(turn.is_mute.into()).chain(calls).collect::<Value>()})
            }
        }
    }

    /// The least that streams this whole reply of Responses or Messages.
    pub fn plain_events(self, whole: &Value) -> String {
        let items = whole["output"].as_array().into_iter().flatten();
        let items = items.map(|item| json!({"type": "response.output_item.done", "item": item}));
        let blocks = whole["content"].as_array().into_iter().flatten().enumerate().flat_map(
            |(index, block)| {
                [
                    json!({"type": "content_block_start", "index": index, "content_block": block}),
                    json!({"type": "content_block_stop", "index": index}),
                ]
            },
        );
        let end = if self == Self::Responses { "response.completed" } else { "message_stop" };
        items
            .chain(blocks)
            .chain([json!({"type": end})])
            .map(|event| format!("data: {event}\n\n"))
            .collect()
    }

    /// Each event's bytes.
    pub fn events(self, turn: &Turn) -> Vec<String> {
        let named = |data: Value| {
            format!("event: {}\ndata: {data} \n\n", data["type"].as_str().unwrap_or_default())
        };
        match self {
            Self::Chat => (chunks(turn).iter().map(|chunk| format!("data: {chunk} \n\n")))
                .chain(["data: [DONE]\n\n".into()])
                .collect(),
            Self::Responses => item_events(turn).into_iter().map(named).collect(),
            Self::Gemini => vec![format!("data: {} \r\n\r\n", self.whole(turn))],
            Self::Messages => block_events(turn).into_iter().map(named).collect(),
        }
    }
}

/// The fragments of the calls are interleaved.
fn chunks(turn: &Turn) -> Vec<Value> {
    let chunk = |delta: Value, ending: Option<&str>| {
        json!({"id": turn.id, "object": "chat.completion.chunk", "created": 1, "model": "m",
            "choices": [{"index": 0, "delta": delta, "finish_reason": ending}]})
    };
    let mut chunks = vec![chunk(json!({"role": "assistant", "content": turn.text}), None)];
    for half in 0..2 {
        for (index, call) in turn.calls.iter().enumerate() {
            let written = &call.halves()[half];
            let mut part = if half == 0 {
                call.chat(written)
            } else {
                json!({"function": {"arguments": written}})
            };
            part["index"] = index.into();
            chunks.push(chunk(json!({"tool_calls": [part]}), None));
        }
    }
    chunks.push(chunk(json!({}), Some(turn.ending("tool_calls", "stop"))));
    chunks
}

fn item_events(turn: &Turn) -> Vec<Value> {
    let whole = Api::Responses.whole(turn);
    let (mut started, mut message) = (whole.clone(), whole["output"][0].clone());
    (started["status"], started["output"]) = (json!("in_progress"), json!([]));
    message["content"] = json!([]);
    let mut events = vec![json!({"type": "response.created", "response": started})];
    let mut item = |index: usize, added: Value, middle: Vec<Value>| {
        let done = &whole["output"][index];
        events.push(
            json!({"type": "response.output_item.added", "output_index": index, "item": added}),
        );
        events.extend(middle.into_iter().map(|mut event| {
            (event["output_index"], event["item_id"]) = (index.into(), done["id"].clone());
            event
        }));
        events.push(
            json!({"type": "response.output_item.done", "output_index": index, "item": done}),
        );
    };
    let part = json!({"type": "output_text", "text": "", "annotations": []});
    let text = vec![
        json!({"type": "response.content_part.added", "content_index": 0, "part": part}),
        json!({"type": "response.output_text.delta", "content_index": 0, "delta": turn.text, "logprobs": []}),
    ];
    let first = usize::from(!turn.is_mute);
    if !turn.is_mute {
        item(0, message, text);
    }
    for (index, call) in turn.calls.iter().enumerate() {
        let delta = |half| json!({"type": "response.function_call_arguments.delta", "delta": half});
        item(index + first, call.item(""), call.halves().map(delta).into());
    }
    events.push(json!({"type": "response.completed", "response": whole}));
    for (number, event) in events.iter_mut().enumerate() {
        event["sequence_number"] = number.into();
    }
    events
}

fn block_events(turn: &Turn) -> Vec<Value> {
    let mut message = Api::Messages.whole(turn);
    let ending = json!({"stop_reason": message["stop_reason"].take()});
    message["content"] = json!([]);
    let mut events = vec![json!({"type": "message_start", "message": message})];
    let mut block = |index: usize, start: Value, deltas: &[Value]| {
        let delta = |delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        events.push(json!({"type": "content_block_start", "index": index, "content_block": start}));
        events.extend(deltas.iter().map(delta));
        events.push(json!({"type": "content_block_stop", "index": index}));
    };
    let first = usize::from(!turn.is_mute);
    if !turn.is_mute {
        block(
            0,
            json!({"type": "text", "text": ""}),
            &[json!({"type": "text_delta", "text": turn.text})],
        );
    }
    for (index, call) in turn.calls.iter().enumerate() {
        let delta = |half| json!({"type": "input_json_delta", "partial_json": half});
        block(index + first, call.block(&json!({})), &call.halves().map(delta));
    }
    events.push(json!({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 1}}));
    events.push(json!({"type": "message_stop"}));
    events
}
