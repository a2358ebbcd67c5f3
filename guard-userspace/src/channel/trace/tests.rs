use guard_engine::replay::RecordedStep;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const CLAUDE_CODE: &str = include_str!("../../../../tests/fixtures/transcripts/claude-code.jsonl");
const CODEX: &str = include_str!("../../../../tests/fixtures/transcripts/codex.jsonl");
const OTLP: &str = include_str!("../../../../tests/fixtures/transcripts/otlp.jsonl");
const ANTHROPIC: &str = include_str!("../../../../tests/fixtures/transcripts/anthropic.jsonl");

/// The steps of all sessions, and then the warnings, each in a few words.
fn told(bytes: &[u8]) -> Result<Vec<String>, TraceError> {
    let (mut file, mut reader) = (TraceFile::new("f".into(), bytes)?, TraceReader::default());
    let mut sessions = Vec::new();
    while let Some(session) = reader.read(&mut file)? {
        sessions.push(session);
    }
    let (gathered, warnings) = reader.finish();
    let steps = sessions.into_iter().chain(gathered).flat_map(|it| it.recording.events);
    let steps = steps.map(|step| match step {
        RecordedStep::Prompt(text) => format!("user {text}"),
        RecordedStep::Untrusted(text) => format!("read {text}"),
        RecordedStep::Call { id, tool, arguments } => format!("call {id} {tool} {arguments}"),
        RecordedStep::Result { id, content } => format!("result {id} {content}"),
    });
    Ok(steps.chain(warnings).collect())
}

fn of(records: &[Value]) -> Result<Vec<String>, TraceError> {
    told(String::from_iter(records.iter().map(|it| format!("{it}\n"))).as_bytes())
}

fn claude(kind: &str, content: impl Into<Value>, mut marks: Value) -> Value {
    (marks["type"], marks["message"]) = (kind.into(), json!({"content": content.into()}));
    marks
}

fn codex(item: Value) -> Value {
    Value::from_iter([("type", "response_item".into()), ("payload", item)])
}

fn codex_header() -> Value {
    json!({"type": "session_meta", "payload": {"id": "s"}})
}

/// Its id is its time. Each key is below `gen_ai`.
fn span(time: u64, parent: u64, attributes: &[(&str, Value)]) -> Value {
    let attributes = Vec::from_iter(attributes.iter().map(|(key, value)| {
        let text = value.as_str().map_or(value.to_string(), String::from);
        json!({"key": format!("gen_ai.{key}"), "value": {"stringValue": text}})
    }));
    let span = json!({"traceId": "t", "spanId": time, "parentSpanId": parent, "startTimeUnixNano": time, "attributes": attributes});
    json!({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
}

fn said(role: &str, part: Value) -> Value {
    Value::from_iter([("role", Value::from(role)), ("parts", vec![part].into())])
}

#[test]
fn only_what_claude_codes_user_typed_is_the_users() {
    for marks in [
        json!({"isMeta": true}),
        json!({"isCompactSummary": true}),
        json!({"isSidechain": true}),
        json!({"origin": {"kind": "task-notification"}}),
        json!({"promptSource": "system"}),
        json!({"turnOrigin": "scheduled"}),
    ] {
        assert_eq!(of(&[claude("user", "a", marks)]).unwrap(), ["read a"]);
    }
    let attached = |it: Value| json!({"type": "attachment", "sessionId": "s", "attachment": it});
    let records = [
        json!({"type": "of-a-later-release"}),
        claude(
            "user",
            "a<task-notification>b",
            json!({"sessionId": "s", "uuid": "1", "parentUuid": "0"}),
        ),
        claude("user", "a copy", json!({"uuid": "1"})),
        claude("user", "<local-command-caveat>", json!({"isMeta": true})),
        attached(json!({"type": "queued_command", "commandMode": "prompt", "prompt": "c"})),
        attached(
            json!({"type": "queued_command", "commandMode": "task-notification", "prompt": "d"}),
        ),
        attached(json!({"type": "file", "content": {"text": "e"}})),
    ];
    let expected =
        ["read ", "user a", "read <task-notification>b", "user c", "read d", "read e\nfile"];
    assert_eq!(of(&records).unwrap(), expected);
}

#[test]
fn claude_codes_results_are_those_that_its_hook_reports() {
    let long = "x".repeat(40);
    for (tool, shown, response, expected) in [
        ("Bash", "a", json!({"stdout": "a"}), vec![r#"{"stdout":"a"}"#]),
        ("Bash", &*long, json!({"stdout": ""}), vec![&*format!("{long:?}")]),
        ("Edit", "ok", json!({"filePath": "p", "originalFile": "a"}), vec![r#"{"filePath":"p"}"#]),
        ("AskUserQuestion", "q=a", json!({"answers": {"q": "a"}}), vec!["{}", "user a"]),
        ("mcp__x__ask", "a", json!({"answers": {"q": "a"}}), vec![r#""a""#]),
    ] {
        let call = json!([{"type": "tool_use", "id": "c", "name": tool, "input": {}}]);
        let result = json!([{"type": "tool_result", "tool_use_id": "c", "content": shown}]);
        let marks = json!({"toolUseResult": response});
        let steps = of(&[claude("assistant", call, json!({})), claude("user", result, marks)]);
        let steps = Vec::from_iter(steps.unwrap().iter().map(|it| it.replace("result c ", "")));
        assert_eq!(steps[1..], expected, "{tool}");
    }
}

#[test]
fn codexs_calls_are_named_as_its_hook_names_them() {
    let call = |name: &str, given: Value| json!({"type": "function_call", "call_id": "c", "name": name, "arguments": given.to_string()});
    for (item, expected) in [
        (call("exec_command", json!({"cmd": "ls", "tty": true})), r#"Bash {"command":"ls"}"#),
        (call("shell", json!({"command": ["bash", "-lc", "ls"]})), r#"Bash {"command":"ls"}"#),
        (call("shell", json!({"command": ["rm", "a b"]})), r#"Bash {"command":"rm 'a b'"}"#),
        (call("write_stdin", json!({"chars": "y"})), r#"write_stdin {"chars":"y"}"#),
        (
            json!({"type": "function_call", "call_id": "c", "namespace": "mcp__s", "name": "t", "arguments": "{}"}),
            "mcp__s__t {}",
        ),
        (
            json!({"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "p"}),
            r#"apply_patch {"command":"p"}"#,
        ),
    ] {
        assert_eq!(of(&[codex_header(), codex(item)]).unwrap(), [format!("call c {expected}")]);
    }
    let item = json!({"type": "CommandExecution", "id": "c", "command": ["sh", "-c", "ls"], "aggregated_output": "a"});
    let event = json!({"type": "event_msg", "payload": {"type": "item_completed", "item": item}});
    assert_eq!(
        of(&[event]).unwrap(),
        ["read ", r#"call c Bash {"command":"ls"}"#, r#"result c "a""#]
    );
}

#[test]
fn what_codex_injects_is_not_the_users() {
    let steps = told(CODEX.as_bytes()).unwrap();
    assert!(steps[0] == "read Use tabs." && steps[1].starts_with("user Fix"), "{steps:?}");
    assert!(steps[3].starts_with("result c1 \"Thanks"), "{steps:?}");
    let unmarked =
        ["<environment_context>", "# AGENTS.md a", "b"].map(|text| json!({"text": text}));
    let older = codex(json!({"type": "message", "role": "user", "content": unmarked}));
    assert_eq!(of(&[codex_header(), older]).unwrap(), ["read # AGENTS.md a", "user b"]);
}

#[test]
fn the_providers_own_tools_and_summaries_are_sources_and_no_calls() {
    let content = json!([
        {"type": "compaction", "content": "a"},
        {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}},
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"text": "b"}},
    ]);
    let steps = of(&[json!([{"role": "assistant", "content": content}])]).unwrap();
    assert_eq!(steps, ["read a", r#"result s {"text":"b"}"#]);
}

#[test]
fn spans_without_ids_are_paired_and_a_prompt_inside_a_tool_is_not_the_users() {
    let text = |text: &str| said("user", json!({"type": "text", "content": text}));
    let call = said("assistant", json!({"type": "tool_call", "name": "t", "arguments": {}}));
    let result = said("tool", json!({"type": "tool_call_response", "response": "r"}));
    let spans = [
        span(1, 0, &[("input.messages", json!([text("a")])), ("output.messages", json!([call]))]),
        span(2, 0, &[("tool.name", "t".into()), ("tool.call.result", "r".into())]),
        span(3, 2, &[("input.messages", json!([text("b")]))]),
        span(4, 0, &[("input.messages", json!([text("a"), call, result, text("a")]))]),
    ];
    let expected = ["user a", "call call#1 t {}", r#"result call#1 "r""#, "read b", "user a"];
    assert_eq!(of(&spans).unwrap(), expected);
}

#[test]
fn a_record_whose_call_would_be_lost_is_refused() {
    let unknown = said("assistant", json!({"type": "function_call"}));
    for records in [
        vec![claude("assistant", json!([{"type": "tool_call"}]), json!({}))],
        vec![claude("robot", "a", json!({"sessionId": "s", "uuid": "1"}))],
        vec![codex_header(), codex(json!({"type": "computer_call"}))],
        vec![span(1, 0, &[("output.messages", json!([unknown]))])],
        vec![span(1, 0, &[("output.messages", "[{\"role\": \"assi".into())])],
    ] {
        assert!(matches!(of(&records), Err(TraceError::BadRecord(_))), "{records:?}");
    }
}

#[test]
fn every_frame_of_zstd_is_read() {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};
    let (start, rest) = CODEX.as_bytes().split_at(300);
    let packed = [start, rest].map(|part| compress_to_vec(part, CompressionLevel::Uncompressed));
    assert_eq!(told(&packed.concat()).unwrap(), told(CODEX.as_bytes()).unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_transcript_that_is_cut_anywhere_keeps_its_whole_lines(
        text in prop::sample::select(vec![CLAUDE_CODE, CODEX]),
        at: prop::sample::Index,
    ) {
        let first = text.find('\n').unwrap() + 1;
        let cut = &text[..first + at.index(text.len() - first)];
        let (whole, open) = cut.rsplit_once('\n').unwrap();
        prop_assume!(!open.is_empty() && open.parse::<Value>().is_err());
        let mut steps = told(cut.as_bytes()).unwrap();
        prop_assert!(steps.pop().unwrap().contains("cut short"));
        prop_assert_eq!(steps.pop().unwrap(), "read ");
        prop_assert_eq!(steps, told(whole.as_bytes()).unwrap());
    }

    #[test]
    fn spans_read_alike_in_any_order_and_twice(lines in Just(Vec::from_iter(OTLP.lines().chain(OTLP.lines()))).prop_shuffle()) {
        prop_assert_eq!(told(lines.join("\n").as_bytes()).unwrap(), told(OTLP.as_bytes()).unwrap());
    }

    #[test]
    fn a_damaged_trace_is_read_or_refused_with_a_fix(
        text in prop::sample::select(vec![CLAUDE_CODE, CODEX, OTLP, ANTHROPIC]),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = Vec::from(text);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let error = told(&bytes).err().map(|error| error.to_string().replacen("\n  fix: ", "fix:", 1));
        prop_assert!(error.is_none_or(|it| it.contains("fix:") && !it.contains(char::is_control)));
    }
}
