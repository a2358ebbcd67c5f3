//! The parsers of the proxy, the hook and traces, held against `serde_json`'s own reading.

use guard_engine::replay::RecordedStep;
use serde_json::Value;
use turnguard::channel::client::DaemonClient;
use turnguard::channel::hook::{self, HookAnswer};
use turnguard::channel::json::{self, JsonView, Outline};
use turnguard::channel::mcp::{Inbound, Outgoing, Relay};
use turnguard::channel::sse::{Splitter, SseEvent};
use turnguard::channel::trace::{TraceFile, TraceReader};
use turnguard::clients::{self, HookStage};

use crate::pieces;
use crate::scripted::Scripted;

fn daemon() -> DaemonClient {
    thread_local!(static DAEMON: Scripted = Scripted::enforce());
    DAEMON.with(|daemon| {
        daemon.heard();
        daemon.client()
    })
}

fn holds(value: &Value, word: &str) -> bool {
    value.to_string().contains(word)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A view reads what a tree holds, and an outline does not depend on how its text arrives.
pub fn json(data: &[u8]) {
    fn agree(view: JsonView, value: &Value) {
        assert_eq!(view.as_str().as_deref(), value.as_str());
        assert_eq!((view.is_null(), view.is_number()), (value.is_null(), value.is_number()));
        assert_eq!(view.items().count(), items(value).len());
        assert_eq!(view.members().count(), value.as_object().map_or(0, |all| all.len()));
        view.items().zip(items(value)).for_each(|(view, value)| agree(view, value));
        view.members().for_each(|(key, view)| agree(view, &value[&*key]));
    }
    let mut outline = Outline::default();
    pieces(data).for_each(|piece| outline.push(piece));
    assert_eq!(outline.finish(), Outline::of(data));

    let Ok(view) = json::read(data) else { return };
    let changed = view.without("a").with("id", view).view().with_item(view);
    json::read(changed.view().source().as_bytes()).expect("a change keeps the text valid");
    assert_eq!(view.with("id", view).view().get("id").source(), view.source());
    if let Ok(value) = serde_json::from_slice(data) {
        agree(view, &value);
    }
}

/// No byte is lost, and chunking changes no field.
pub fn sse(data: &[u8]) {
    let split = |chunks: &mut dyn Iterator<Item = &[u8]>| {
        let (mut splitter, mut bytes, mut events) =
            (Splitter::new(data.len()), Vec::new(), Vec::new());
        for mut chunk in chunks {
            while let Some(mut event) = splitter.take(&mut chunk).expect("it is within the limit") {
                bytes.append(&mut event.raw);
                events.extend((event != SseEvent::default()).then_some(event));
            }
        }
        assert_eq!([&bytes, splitter.unfinished()].concat(), data);
        events
    };
    assert_eq!(split(&mut pieces(data)), split(&mut [data].into_iter()));
}

/// A line that starts with `>` is the client's, and any other the server's. Under enforce no denied call reaches the server,
/// and no withheld text the client.
pub fn mcp(data: &[u8]) {
    let messages = |text: &[u8]| {
        json::read(text).expect("only valid JSON is relayed");
        match serde_json::from_slice(text).unwrap_or_default() {
            Value::Array(batch) => batch,
            message => vec![message],
        }
    };
    let (mut relay, mut calls) = (Relay::new(daemon()), Vec::new());
    for (side, line) in data.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first) {
        if *side == b'>' {
            match relay.client_sent("", line) {
                Outgoing::Forward(_) => {
                    for sent in messages(line).into_iter().filter(|it| it["method"].is_string()) {
                        calls.retain(|id| *id != sent["id"]);
                        if sent["method"] == "tools/call" {
                            assert!(!holds(&sent["params"]["arguments"], "K_DENY"), "{sent}");
                            calls.push(sent["id"].clone());
                        }
                    }
                }
                Outgoing::Answer(answer) | Outgoing::Substitute(answer) => {
                    drop(messages(&answer.into_bytes()))
                }
                Outgoing::Drop => {}
                Outgoing::Ask(..) | Outgoing::Resume(..) => panic!("the daemon asked nothing"),
            }
            continue;
        }
        let relayed = match relay.server_sent("", line) {
            Inbound::Forward => messages(line),
            Inbound::Replace(message) => messages(&message.into_bytes()),
            Inbound::Drop => continue,
        };
        for answer in relayed.iter().filter(|answer| calls.contains(&answer["id"])) {
            let mut blocks = items(&answer["result"]["content"]).iter();
            assert!(!blocks.any(|block| holds(&block["text"], "K_HOLD")), "{answer}");
        }
    }
}

/// Under enforce, no client is left without an answer to a denied call or a withheld text.
pub fn hook(data: &[u8]) {
    let (event, mut daemon) = (serde_json::from_slice::<Value>(data).unwrap_or_default(), daemon());
    for client in clients::ALL {
        let must_object = match event["hook_event_name"].as_str().and_then(|it| client.stage(it)) {
            Some(HookStage::BeforeTool) => holds(&event["tool_input"], "K_DENY"),
            Some(HookStage::AfterTool) => {
                event["tool_response"].is_string() && holds(&event["tool_response"], "K_HOLD")
            }
            Some(HookStage::ToolFailed) => holds(&event["error"], "K_HOLD"),
            _ => false,
        };
        match hook::answer(client, data, &mut daemon) {
            HookAnswer::Silence => assert!(!must_object, "{}", client.name),
            HookAnswer::Json(answer) => {
                assert!(json::read(&answer.into_bytes()).is_ok_and(JsonView::is_object));
            }
            HookAnswer::Block(_) => {}
        }
    }
}

/// A session that is read has lost none of its calls and results.
pub fn trace(data: &[u8]) {
    let Ok(mut file) = TraceFile::new("fuzz".into(), data) else { return };
    let mut reader = TraceReader::default();
    let Ok(Some(read)) = reader.read(&mut file) else {
        let (sessions, _) = reader.finish();
        return assert!(sessions.iter().all(|it| !it.recording.events.is_empty()));
    };
    let recording = read.recording;
    let first = serde_json::Deserializer::from_slice(data).into_iter::<Value>().next();
    let Some(Ok(session)) = first.filter(|_| json::read(data).is_ok()) else { return };
    let steps = |message: &Value| {
        items(&message["tool_calls"]).len()
            + usize::from(message["function_call"].is_object())
            + usize::from(message["role"] == "tool" || message["role"] == "function")
    };
    let read = recording.events.iter().filter(|step| !matches!(step, RecordedStep::Prompt(_)));
    assert!(read.count() >= items(&session["messages"]).iter().map(steps).sum());
}
