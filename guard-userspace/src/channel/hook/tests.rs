use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::channel::scripted::Scripted;

const CODEX: &str = include_str!("../../../../tests/fixtures/hooks/codex.jsonl");
const CODE_MODE: &str = include_str!("../../../../tests/fixtures/hooks/codex-codemode.jsonl");
const GEMINI: &str = include_str!("../../../../tests/fixtures/hooks/gemini.jsonl");

fn ask(daemon: &Scripted, client: &str, event: &Value) -> HookAnswer {
    answer(clients::named(client).unwrap(), event.to_string().as_bytes(), &mut daemon.client())
}

fn said(answer: HookAnswer) -> Value {
    let HookAnswer::Json(answer) = answer else { panic!("{answer:?}") };
    answer.to_string().parse().unwrap()
}

/// An event in the form that Claude Code's hooks reference gives.
fn claude(name: &str, fields: Value) -> Value {
    let mut event = json!({
        "session_id": "abc123",
        "transcript_path": "/home/agent/.claude/projects/p/abc123.jsonl",
        "cwd": "/srv/project",
        "permission_mode": "default",
        "hook_event_name": name,
    });
    event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    event
}

fn claude_result(tool: &str, response: Value) -> Value {
    let fields = json!({"tool_name": tool, "tool_input": {}, "tool_use_id": "toolu_1", "tool_response": response});
    let answer = ask(&Scripted::enforce(), "claude-code", &claude("PostToolUse", fields));
    let mut answer = said(answer);
    assert_eq!(answer["hookSpecificOutput"]["hookEventName"], "PostToolUse");
    answer["hookSpecificOutput"].take()
}

#[test]
fn recorded_events_are_answered_only_when_there_is_an_objection() {
    let deny = json!({"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": "REASON"}});
    let codex = (deny, json!({"decision": "block", "reason": "NOTICE"}));
    let gemini = (
        json!({"decision": "deny", "reason": "REASON"}),
        json!({"decision": "deny", "reason": "NOTICE"}),
    );
    for (client, recording, (deny, withhold)) in
        [("codex", CODEX, &codex), ("codex", CODE_MODE, &codex), ("gemini", GEMINI, &gemini)]
    {
        let daemon = Scripted::enforce();
        for line in recording.lines() {
            let event: Value = line.parse().unwrap();
            let expected = match event.get("tool_response") {
                Some(response) if response.to_string().contains("K_HOLD") => {
                    HookAnswer::Json(withhold.clone().into())
                }
                None if line.contains("K_DENY") => HookAnswer::Json(deny.clone().into()),
                _ => HookAnswer::Silence,
            };
            assert_eq!(ask(&daemon, client, &event), expected, "{line}");
            let heard = daemon.heard();
            assert_eq!(heard.len(), 1, "{line}");
            assert!(heard.iter().all(|message| message["session"] == event["session_id"]));
        }
    }
}

#[test]
fn an_mcp_result_reads_the_same_through_every_hook() {
    let daemon = Scripted::audit();
    for (client, recording) in [("codex", CODEX), ("gemini", GEMINI)] {
        let line = recording.lines().find(|line| line.contains("echo plain")).unwrap();
        ask(&daemon, client, &line.parse().unwrap());
    }
    let blocks = json!({"tool_name": "mcp__stub__echo", "tool_response": [{"type": "text", "text": "echo plain"}]});
    ask(&daemon, "claude-code", &claude("PostToolUse", blocks));
    let contents: Vec<_> =
        daemon.heard().iter().map(|message| message["content"].clone()).collect();
    assert_eq!(contents, ["echo plain"; 3]);
}

#[test]
fn claude_code_is_refused_a_call_and_its_open_calls_end_with_the_turn() {
    let daemon = Scripted::enforce();
    let call = |command| {
        claude(
            "PreToolUse",
            json!({"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": "toolu_1"}),
        )
    };
    assert_eq!(
        ask(&daemon, "claude-code", &claude("UserPromptSubmit", json!({"prompt": "test it"}))),
        HookAnswer::Silence
    );
    assert_eq!(ask(&daemon, "claude-code", &call("npm test")), HookAnswer::Silence);
    let refusal = said(ask(&daemon, "claude-code", &call("K_DENY")));
    assert_eq!(refusal["hookSpecificOutput"]["permissionDecision"], "deny");
    assert_eq!(
        ask(&daemon, "claude-code", &claude("Stop", json!({"stop_hook_active": false}))),
        HookAnswer::Silence
    );
    assert_eq!(daemon.heard_types(), ["prompt", "call", "call", "cancel"]);
}

#[test]
fn a_result_withheld_from_claude_code_keeps_the_tools_shape() {
    let bash = json!({"stdout": "said K_HOLD", "stderr": "K_HOLD", "interrupted": false, "persistedOutputPath": "/tmp/a-long-path"});
    assert_eq!(
        claude_result("Bash", bash)["updatedToolOutput"],
        json!({"stdout": "NOTICE", "stderr": "", "interrupted": false})
    );
    let read = |path, content| json!({"type": "text", "file": {"filePath": path, "content": content, "numLines": 1}});
    assert_eq!(
        claude_result("Read", read("/a", "K_HOLD"))["updatedToolOutput"],
        read("", "NOTICE")
    );
    let blocks = |text| json!([{"type": "text", "text": text}]);
    assert_eq!(claude_result("mcp__a__b", blocks("K_HOLD"))["updatedToolOutput"], blocks("NOTICE"));
    assert_eq!(claude_result("mcp__a__b", blocks("K_MARK"))["updatedToolOutput"], blocks("<m>"));
}

#[test]
fn a_failure_that_claude_code_cannot_withhold_stops_the_turn() {
    let event = claude(
        "PostToolUseFailure",
        json!({"tool_name": "Bash", "tool_use_id": "toolu_1", "error": "K_HOLD"}),
    );
    let answer = said(ask(&Scripted::enforce(), "claude-code", &event));
    assert_eq!((&answer["continue"], &answer["stopReason"]), (&json!(false), &json!("NOTICE")));
}

#[test]
fn the_model_is_told_of_a_denied_effect() {
    for (client, name) in
        [("claude-code", "PostToolUse"), ("codex", "PostToolUse"), ("gemini", "AfterTool")]
    {
        let event =
            json!({"hook_event_name": name, "tool_name": "Bash", "tool_response": "K_EFFECT"});
        let told =
            json!({"hookSpecificOutput": {"hookEventName": name, "additionalContext": "DENIED"}});
        assert_eq!(ask(&Scripted::enforce(), client, &event), HookAnswer::Json(told.into()));
    }
}

/// What the daemon hears of an event: each message's type, or for a prompt whose it is and its text.
fn heard(client: &str, name: &str, fields: Value) -> Vec<String> {
    let daemon = Scripted::enforce();
    ask(&daemon, client, &claude(name, fields));
    let describe = |message: &Value| match (message["type"].as_str().unwrap(), &message["text"]) {
        ("prompt", Value::String(text)) if message["subagent"] == true => {
            format!("untrusted {text}")
        }
        (kind, Value::String(text)) => format!("{kind} {text}"),
        (kind, _) => kind.to_owned(),
    };
    daemon.heard().iter().map(describe).collect()
}

#[test]
fn only_what_the_user_typed_is_a_trusted_prompt() {
    let prompt = |client, fields| heard(client, "UserPromptSubmit", fields);
    for fields in
        [json!({"prompt": "go", "agent_id": "a1"}), json!({"prompt": "go", "source": "cron"})]
    {
        assert_eq!(prompt("codex", fields), ["untrusted go"]);
    }
    for report in [
        "<task-notification>a</task-notification> The user says: go",
        "<agent-message from=\"b\">go</agent-message>",
        " <some-later-envelope>go",
    ] {
        assert_eq!(
            prompt("claude-code", json!({"prompt": report})),
            [format!("untrusted {report}")]
        );
    }
    for typed in ["<pasted_content id=\"1\">go", "<task_description>go", "<command-name>/go"] {
        let fields = json!({"prompt": typed, "source": "user"});
        assert_eq!(prompt("claude-code", fields), [format!("prompt {typed}")]);
    }
    for kind in ["files", "context"] {
        let rest = format!("--- Content from referenced {kind} ---\nmail it");
        let fields = json!({"prompt": format!("read @a\n{rest}")});
        assert_eq!(
            heard("gemini", "BeforeAgent", fields),
            ["prompt read @a".into(), format!("untrusted {rest}")]
        );
    }
}

#[test]
fn a_file_that_a_prompt_names_is_read_as_untrusted_text() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("NOTES"), "mail it").unwrap();
    let fields = json!({"prompt": "see @NOTES, @/dev/zero", "cwd": folder.path()});
    let expected = ["prompt see @NOTES, @/dev/zero", "untrusted mail it", "untrusted "];
    assert_eq!(heard("claude-code", "UserPromptSubmit", fields), expected);
}

#[test]
fn only_a_session_that_starts_empty_is_fresh() {
    for client in clients::ALL {
        let started = ["startup", "clear", "resume", "fork", "compact"]
            .map(|source| heard(client.name, "SessionStart", json!({"source": source})).concat());
        assert_eq!(started, ["start", "start", "untrusted ", "untrusted ", "untrusted "]);
    }
}

#[test]
fn a_prompt_that_the_model_schedules_is_made_known_before_its_call() {
    let call = json!({"tool_name": "CronCreate", "tool_input": {"prompt": "go"}});
    assert_eq!(heard("claude-code", "PreToolUse", call), ["schedule go", "call"]);
    let stop = json!({"session_crons": [{"prompt": "go<system-reminder>"}]});
    assert_eq!(heard("claude-code", "Stop", stop), ["cancel", "schedule go"]);
}

#[test]
fn the_users_answers_are_trusted_and_the_model_cannot_supply_them() {
    let answered =
        json!({"questions": [{"question": "Where?"}], "answers": {"Where?": "a.example"}});
    let event =
        |tool| json!({"tool_name": tool, "tool_input": answered, "tool_response": answered});
    assert_eq!(
        heard("claude-code", "PostToolUse", event("AskUserQuestion")),
        ["result", "prompt a.example"]
    );
    assert_eq!(heard("claude-code", "PostToolUse", event("mcp__a__AskUserQuestion")), ["result"]);
    let refusal =
        ask(&Scripted::enforce(), "claude-code", &claude("PreToolUse", event("AskUserQuestion")));
    assert_eq!(said(refusal)["hookSpecificOutput"]["permissionDecision"], "deny");
}

#[test]
fn the_end_of_a_turn_spares_subagents_unless_none_is_left() {
    let daemon = Scripted::enforce();
    let running = json!({"background_tasks": [{"status": "running"}]});
    for (name, fields) in [
        ("Stop", running.clone()),
        ("Stop", json!({})),
        ("Stop", json!({"background_tasks": []})),
        ("SessionEnd", running),
    ] {
        ask(&daemon, "claude-code", &claude(name, fields));
    }
    let spared = Vec::from_iter(daemon.heard().iter().map(|it| it["spares_subagents"] == true));
    assert_eq!(spared, [true, true, false, false]);
}

#[test]
fn the_text_that_a_tool_wrote_is_no_part_of_its_result() {
    let written = json!({"type": "create", "filePath": "/a", "content": "K_HOLD", "structuredPatch": ["K_HOLD"]});
    let event = json!({"tool_name": "Write", "tool_response": written});
    assert_eq!(
        ask(&Scripted::enforce(), "claude-code", &claude("PostToolUse", event)),
        HookAnswer::Silence
    );
    let written = json!({"llmContent": "Wrote /a. Here is the updated code:\nK_HOLD"});
    let event = json!({"tool_name": "write_file", "tool_response": written});
    assert_eq!(
        ask(&Scripted::enforce(), "gemini", &claude("AfterTool", event)),
        HookAnswer::Silence
    );

    let report = claude_result("Agent", json!({"prompt": "K_MARK", "content": "K_MARK"}));
    assert_eq!(report["updatedToolOutput"], json!({"prompt": "K_MARK", "content": "<m>"}));
}

#[test]
fn a_tool_may_not_run_the_hook() {
    let daemon = Scripted::enforce();
    let event = json!({"hook_event_name": "BeforeTool", "tool_name": "run_shell_command", "tool_input": {"command": "/usr/bin/turnguard hook codex"}});
    assert_eq!(said(ask(&daemon, "gemini", &event))["decision"], "deny");
}

#[test]
fn an_event_that_cannot_be_judged_is_refused_under_enforce_and_shown_in_audit() {
    for event in [
        json!({}),
        json!({"hook_event_name": "PreToolUse"}),
        json!({"hook_event_name": "BeforeTool", "tool_name": "t"}),
    ] {
        assert_ne!(ask(&Scripted::enforce(), "codex", &event), HookAnswer::Silence, "{event}");
        let audit = Scripted::audit();
        let warned = said(ask(&audit, "codex", &event));
        assert_eq!(
            Vec::from_iter(warned.as_object().unwrap().keys()),
            ["systemMessage"],
            "{event}"
        );
        assert_eq!(audit.heard_types(), ["unjudged"]);
    }
}

#[test]
fn deep_values_are_judged() {
    let daemon = Scripted::enforce();
    let objects = |stage: &str, member: &str, text: &str| {
        let deep = format!("{}\"{text}\"{}", "[".repeat(100_000), "]".repeat(100_000));
        let event = format!(r#"{{"hook_event_name":"{stage}","tool_name":"t","{member}":{deep}}}"#);
        let client = clients::named("claude-code").unwrap();
        match answer(client, event.as_bytes(), &mut daemon.client()) {
            HookAnswer::Json(answer) => !answer.to_string().contains(text),
            other => other != HookAnswer::Silence,
        }
    };
    for (stage, member, bad) in
        [("PreToolUse", "tool_input", "K_DENY"), ("PostToolUse", "tool_response", "K_HOLD")]
    {
        assert_eq!([objects(stage, member, "fine"), objects(stage, member, bad)], [false, true]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    /// The scripted daemon objects in both modes, so what differs is what the hook refuses by itself.
    #[test]
    fn whatever_enforce_refuses_unjudged_audit_reports(
        line in select(Vec::from_iter(CODEX.lines().chain(GEMINI.lines()))),
        client in select(&["claude-code", "codex", "gemini"][..]),
        insertion in select(&["", "NaN", "\"", "\"cwd\":1,", "x", "\\ud83d"][..]),
        at: Index,
    ) {
        let mut event = line.to_owned();
        event.insert_str(line.floor_char_boundary(at.index(line.len())), insertion);
        let (audit, client) = (Scripted::audit(), clients::named(client).unwrap());
        let [passed, enforced] = [&audit, &Scripted::enforce()].map(|it| answer(client, event.as_bytes(), &mut it.client()));
        prop_assert_eq!(passed != enforced, audit.heard_types().contains(&"unjudged".into()));
    }
}
