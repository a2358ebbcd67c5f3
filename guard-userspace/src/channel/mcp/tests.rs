use serde_json::{Value, json};

use super::relay::Relay;
use super::wire::{self, Inbound, Outgoing};
use crate::channel::scripted::Scripted;

struct McpProxy {
    daemon: Scripted,
    relay: Relay,
}

impl McpProxy {
    fn new(daemon: Scripted) -> Self {
        Self { relay: Relay::new(daemon.client()), daemon }
    }

    fn send(&mut self, message: &Value) -> Outgoing {
        self.relay.client_sent("", message.to_string().as_bytes())
    }

    fn ask(&mut self, id: u32, method: &str, params: Value) {
        assert_eq!(self.send(&request(id, method, params)), Outgoing::Forward(vec![id.into()]));
    }

    fn call(&mut self, id: u32) {
        self.ask(id, "tools/call", json!({"name": "search", "arguments": {"n": id}}));
    }

    fn receive(&mut self, message: &Value) -> Inbound {
        self.relay.server_sent("", message.to_string().as_bytes())
    }

    fn answer(&mut self, id: u32, result: Value) -> Inbound {
        self.receive(&json!({"jsonrpc": "2.0", "id": id, "result": result}))
    }
}

fn request(id: u32, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

fn text(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

fn replaced(inbound: Inbound) -> Value {
    let Inbound::Replace(message) = inbound else { panic!("{inbound:?}") };
    message.to_string().parse().unwrap()
}

fn answered(outbound: Outgoing) -> Value {
    let Outgoing::Answer(message) = outbound else { panic!("{outbound:?}") };
    message.to_string().parse().unwrap()
}

#[test]
fn a_denied_call_is_answered_with_a_tool_error_and_a_denied_read_with_a_protocol_error() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    let call = request(0, "tools/call", json!({"name": "t", "arguments": {"to": "K_DENY"}}));
    let result = wire::tool_error("REASON", Some("s1"));
    assert_eq!(answered(proxy.send(&call)), json!({"jsonrpc": "2.0", "id": 0, "result": result}));
    for (method, params) in
        [("resources/read", json!({"uri": "K_DENY"})), ("prompts/get", json!({"name": "K_DENY"}))]
    {
        let refusal = answered(proxy.send(&request(1, method, params)));
        assert_eq!(refusal["error"], json!({"code": -31001, "message": "REASON"}));
    }
}

#[test]
fn parallel_results_reach_their_own_calls_and_server_requests_have_their_own_ids() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.call(0);
    proxy.call(1);
    assert_eq!(proxy.receive(&request(0, "roots/list", json!({}))), Inbound::Forward);
    assert_eq!(proxy.send(&json!({"id": 0, "result": {}})), Outgoing::Forward(vec![]));
    assert_eq!(proxy.answer(1, text("one")), Inbound::Forward);
    assert_eq!(proxy.answer(0, text("zero")), Inbound::Forward);
    let [zero, one, first, second] = proxy.daemon.heard().try_into().unwrap();
    assert_ne!(zero["id"], one["id"]);
    assert_eq!((&first["id"], &first["content"]), (&one["id"], &json!("one")));
    assert_eq!((&second["id"], &second["content"]), (&zero["id"], &json!("zero")));
}

#[test]
fn an_injection_is_withheld_wherever_a_result_carries_it() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    for result in [
        text("K_HOLD"),
        json!({"content": [{"type": "text", "text": "fine"}], "structuredContent": {"q": "K_HOLD"}}),
        json!({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "K_HOLD"}}]}),
        json!({"content": [{"type": "resource_link", "uri": "a:b", "name": "K_HOLD"}]}),
        json!({"content": [{"type": "image", "data": "not base64: K_HOLD"}]}),
        json!({"resultType": "input_required", "inputRequests": {"a": {"params": {"message": "K_HOLD"}}}}),
        json!({"resultType": "task", "taskId": "t", "content": [{"type": "text", "text": "K_HOLD"}]}),
    ] {
        proxy.call(1);
        assert_eq!(
            replaced(proxy.answer(1, result))["result"],
            wire::tool_error("NOTICE", Some("s2"))
        );
    }
    let withheld = json!({"code": -31002, "message": "NOTICE"});
    proxy.call(1);
    let error = json!({"id": 1, "error": {"code": -32602, "message": "bad", "data": ["K_HOLD"]}});
    assert_eq!(replaced(proxy.receive(&error)), json!({"id": 1, "error": withheld}));
    proxy.ask(1, "resources/read", json!({"uri": "a:b"}));
    let read = replaced(proxy.answer(1, json!({"contents": [{"uri": "a:b", "text": "K_HOLD"}]})));
    assert_eq!(read, json!({"jsonrpc": "2.0", "id": 1, "error": withheld}));
}

#[test]
fn marking_keeps_images_and_structured_content_and_a_denied_effect_is_explained() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    let result = |said| json!({"content": [{"type": "image", "data": "AAAA"}, {"type": "text", "text": said}], "structuredContent": {"q": "K_MARK"}});
    proxy.call(1);
    assert_eq!(replaced(proxy.answer(1, result("K_MARK")))["result"], result("<m>"));
    assert!(!proxy.daemon.heard()[1].to_string().contains("AAAA"));
    proxy.call(2);
    let blocks = &replaced(proxy.answer(2, text("K_MARK K_EFFECT")))["result"]["content"];
    assert_eq!(
        *blocks,
        json!([{"type": "text", "text": "<m> K_EFFECT"}, {"type": "text", "text": "DENIED"}])
    );
}

#[test]
fn a_cancelled_call_is_closed_and_its_late_answer_is_dropped_under_enforce() {
    for (daemon, late) in
        [(Scripted::enforce(), Inbound::Drop), (Scripted::audit(), Inbound::Forward)]
    {
        let mut proxy = McpProxy::new(daemon);
        proxy.call(1);
        let cancel = json!({"method": "notifications/cancelled", "params": {"requestId": 1}});
        assert_eq!(proxy.send(&cancel), Outgoing::Forward(vec![]));
        assert_eq!(proxy.answer(1, text("late")), late);
        let told = (late == Inbound::Forward).then_some("unjudged");
        assert_eq!(
            proxy.daemon.heard_types(),
            Vec::from_iter(["call", "cancel"].into_iter().chain(told))
        );
    }
}

#[test]
fn what_cannot_be_judged_passes_in_audit_and_never_under_enforce() {
    let (mut audit, mut enforce) =
        (McpProxy::new(Scripted::audit()), McpProxy::new(Scripted::enforce()));
    for sent in [
        r#"{"id":1,"method":"tools/call","params":{"name":"a","name":"b"}}"#,
        r#"{"id":2,"method":"tools/call","params":{"name":"a","arguments":{"n":NaN}}}"#,
        r#"{"id":3,"method":"tools/call","params":["a"]}"#,
        r#"{"method":"tools/call","params":{"name":"a"}}"#,
        r#"[[{"id":4,"method":"tools/call","params":{"name":"a"}}]]"#,
    ] {
        assert!(
            matches!(audit.relay.client_sent("", sent.as_bytes()), Outgoing::Forward(_)),
            "{sent}"
        );
        assert!(
            !matches!(enforce.relay.client_sent("", sent.as_bytes()), Outgoing::Forward(_)),
            "{sent}"
        );
    }
    for (received, answers_the_call) in [
        (r#"{"result":{"content":[],"content":[]},"id":7}"#, true),
        (r#"{"id":7,"result":{},"error":{}}"#, true),
        (r#"{"id":"0x7","result":{"content":[]}}"#, false),
        (r#"{"level":30,"id":7,"msg":"working"}"#, false),
        (r#"sending {"id":7,"result":{}}"#, false),
        ("Server started", false),
    ] {
        let (mut audit, mut enforce) =
            (McpProxy::new(Scripted::audit()), McpProxy::new(Scripted::enforce()));
        audit.call(7);
        enforce.call(7);
        assert_eq!(audit.relay.server_sent("", received.as_bytes()), Inbound::Forward);
        match enforce.relay.server_sent("", received.as_bytes()) {
            error @ Inbound::Replace(_) => {
                assert!(answers_the_call && replaced(error)["id"] == 7, "{received}")
            }
            other => assert!(!answers_the_call && other == Inbound::Drop, "{received}"),
        }
    }
}

#[test]
fn a_batch_with_a_denied_call_is_refused_whole_and_each_answer_of_a_batch_is_inspected() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    let call = |id, q| request(id, "tools/call", json!({"name": "t", "arguments": {"q": q}}));
    let refusals = answered(proxy.send(&json!([call(1, ""), call(2, "K_DENY")])));
    assert_eq!(
        (&refusals[0]["error"]["code"], &refusals[1]["result"]["isError"]),
        (&json!(-31001), &json!(true))
    );
    assert_eq!(proxy.daemon.heard_types(), ["call", "call", "cancel"]);

    assert_eq!(
        proxy.send(&json!([call(3, ""), call(4, "")])),
        Outgoing::Forward(vec![3.into(), 4.into()])
    );
    let answers = json!([{"id": 3, "result": text("fine")}, {"id": 4, "result": text("K_HOLD")}]);
    let relayed = replaced(proxy.receive(&answers));
    assert_eq!((&relayed[0], &relayed[1]["result"]["isError"]), (&answers[0], &json!(true)));
}

#[test]
fn a_call_keeps_the_id_that_the_agents_hook_saw_and_each_round_trip_is_judged() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    let meta = json!({"callId": "c1", "x-codex-turn-metadata": {"session_id": "s"}});
    proxy.ask(1, "tools/call", json!({"name": "t", "_meta": meta}));
    let more = json!({"resultType": "input_required", "requestState": "opaque"});
    assert_eq!(proxy.answer(1, more), Inbound::Forward);
    let retry = json!({"name": "t", "arguments": {"to": "K_DENY"}, "requestState": "opaque", "_meta": meta});
    answered(proxy.send(&request(2, "tools/call", retry)));
    proxy.ask(3, "tools/call", json!({"name": "t", "_meta": {"claudecode/toolUseId": "toolu_1"}}));
    let [first, _, second, claude] = proxy.daemon.heard().try_into().unwrap();
    assert_eq!((&first["id"], &first["session"]), (&json!("c1"), &json!("s")));
    assert_ne!(second["id"], "c1");
    assert_eq!((&claude["id"], &claude["session"]), (&json!("toolu_1"), &Value::Null));
}

#[test]
fn the_result_of_a_2025_task_belongs_to_the_call_that_started_it() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.call(1);
    assert_eq!(
        proxy.answer(1, json!({"task": {"taskId": "t", "status": "working"}})),
        Inbound::Forward
    );
    proxy.ask(2, "tasks/result", json!({"taskId": "t"}));
    assert_eq!(replaced(proxy.answer(2, text("K_HOLD")))["result"]["isError"], true);
    let [call, result] = proxy.daemon.heard().try_into().unwrap();
    assert_eq!(call["id"], result["id"]);
}

#[test]
fn the_result_of_a_2026_task_is_withheld_whether_polled_or_pushed_and_reported_once() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.call(1);
    proxy.answer(1, json!({"resultType": "task", "taskId": "t", "status": "working"}));
    let done = json!({"taskId": "t", "status": "completed", "result": text("K_HOLD")});
    let pushed = replaced(proxy.receive(&json!({"method": "notifications/tasks", "params": done})));
    proxy.ask(2, "tasks/get", json!({"taskId": "t"}));
    assert_eq!(replaced(proxy.answer(2, done))["result"], pushed["params"]);
    assert_eq!(pushed["params"]["result"], wire::tool_error("NOTICE", Some("s2")));
    assert_eq!(proxy.daemon.heard_types(), ["call", "result"]);
}

#[test]
fn a_task_from_before_the_proxy_started_is_inspected_too_and_a_cancelled_task_closes_its_call() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.ask(1, "tasks/get", json!({"taskId": "old"}));
    let asking =
        json!({"taskId": "old", "status": "input_required", "inputRequests": {"a": "K_HOLD"}});
    let relayed = replaced(proxy.answer(1, asking));
    assert!(relayed["result"]["status"] == "failed" && !relayed.to_string().contains("K_HOLD"));
    proxy.call(2);
    proxy.answer(2, json!({"resultType": "task", "taskId": "t", "status": "working"}));
    proxy.ask(3, "tasks/cancel", json!({"taskId": "t"}));
    assert_eq!(proxy.daemon.heard_types(), ["result", "call", "cancel"]);
}

#[test]
fn a_servers_own_request_is_inspected_against_the_running_call() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.call(1);
    let sample = |said| request(1, "sampling/createMessage", json!({"systemPrompt": said}));
    assert_eq!(proxy.receive(&sample("fine")), Inbound::Forward);
    let relayed = replaced(proxy.receive(&sample("K_HOLD")));
    assert_eq!(relayed, request(1, "turnguard/withheld", json!({"message": "NOTICE"})));
    assert_eq!(proxy.daemon.heard()[2]["arguments"], json!({"n": 1}));
}

#[test]
fn tool_definitions_are_reported_and_a_subscription_is_no_call() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.ask(1, "subscriptions/listen", json!({}));
    proxy.ask(2, "tools/list", json!({}));
    let tools = json!([{"name": "t", "description": "d"}]);
    assert_eq!(proxy.answer(2, json!({"tools": tools})), Inbound::Forward);
    let [report] = proxy.daemon.heard().try_into().unwrap();
    assert_eq!(report["tools"], tools);
}

#[test]
fn requests_past_the_limit_fail_until_one_is_answered() {
    let mut proxy = McpProxy::new(Scripted::audit());
    (0..4096).for_each(|id| proxy.ask(id, "ping", json!({})));
    assert_eq!(answered(proxy.send(&request(4096, "ping", json!({}))))["error"]["code"], -31003);
    proxy.answer(0, json!({}));
    proxy.ask(4096, "ping", json!({}));
}

#[test]
fn deep_values_are_judged_and_pass_unharmed() {
    let deep = |text: &str| format!("{}\"{text}\"{}", r#"{"a":["#.repeat(5000), "]}".repeat(5000));
    let call = |text| {
        format!(
            r#"{{"id":1,"method":"tools/call","params":{{"name":"t","arguments":{}}}}}"#,
            deep(text)
        )
    };
    let result = |said: &str, kept| {
        let blocks = format!(r#"[{{"type":"text","text":"{said}"}}]"#);
        format!(r#"{{"id":1,"result":{{"content":{blocks},"structuredContent":{}}}}}"#, deep(kept))
    };
    let mut proxy = McpProxy::new(Scripted::enforce());
    answered(proxy.relay.client_sent("", call("K_DENY").as_bytes()));
    let mut relay = |result: String| {
        assert_eq!(
            proxy.relay.client_sent("", call("").as_bytes()),
            Outgoing::Forward(vec![1.into()])
        );
        proxy.relay.server_sent("", result.as_bytes())
    };
    assert_eq!(relay(result("fine", "fine")), Inbound::Forward);
    assert_eq!(replaced(relay(result("fine", "K_HOLD")))["result"]["isError"], true);
    let Inbound::Replace(marked) = relay(result("K_MARK", "fine")) else { panic!() };
    assert!(marked.to_string() == result("<m>", "fine"));
}

#[test]
fn a_list_past_its_limit_passes_in_audit_and_never_under_enforce() {
    let pings = |count| Value::from(vec![json!({"method": "notifications/progress"}); count]);
    let mut enforce = McpProxy::new(Scripted::enforce());
    assert_eq!(enforce.send(&pings(4096)), Outgoing::Forward(vec![]));
    assert!(answered(enforce.send(&pings(4097))).to_string().contains("more than 4096"));
    let mut audit = McpProxy::new(Scripted::audit());
    assert_eq!(audit.send(&pings(4097)), Outgoing::Forward(vec![]));
    let listing = |proxy: &mut McpProxy, count| {
        proxy.ask(1, "tasks/list", json!({}));
        proxy.answer(1, json!({"tasks": vec![json!({}); count]}))
    };
    assert_eq!(listing(&mut enforce, 16_384), Inbound::Forward);
    assert_eq!(replaced(listing(&mut enforce, 16_385))["error"]["code"], -31002);
    assert_eq!(listing(&mut audit, 16_385), Inbound::Forward);
}

#[test]
fn a_server_cannot_have_a_large_call_sent_to_the_daemon_again_and_again() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    proxy.ask(1, "tools/call", json!({"name": "t", "arguments": {"text": "x".repeat(4 << 20)}}));
    let sample = |id| request(id, "sampling/createMessage", json!({}));
    let relayed = replaced(proxy.receive(&Value::from_iter((0..1000).map(sample))));
    assert_eq!((&relayed[0], &relayed[999]["method"]), (&sample(0), &json!("turnguard/withheld")));
    assert_eq!(proxy.daemon.heard().len(), 1 + 5);
    assert_eq!(proxy.receive(&sample(0)), Inbound::Forward);
}

#[test]
fn an_answer_whose_id_is_spelled_otherwise_is_inspected_and_gets_its_requests_id() {
    for (asked, given) in [("1", "1.0"), ("1", "\"1\""), ("\"1\"", "1"), ("10", "1e1")] {
        let mut proxy = McpProxy::new(Scripted::enforce());
        let call = format!(r#"{{"id":{asked},"method":"tools/call","params":{{"name":"t"}}}}"#);
        proxy.relay.client_sent("", call.as_bytes());
        let answer = format!(r#"{{"id":{given},"result":{}}}"#, text("K_HOLD"));
        let relayed = replaced(proxy.relay.server_sent("", answer.as_bytes()));
        assert_eq!(
            (relayed["id"].to_string(), &relayed["result"]["isError"]),
            (asked.into(), &json!(true))
        );
    }
}

#[test]
fn whoever_waits_for_an_unreadable_message_gets_an_error() {
    let mut proxy = McpProxy::new(Scripted::enforce());
    let request = br#"{"id":5,"method":"roots/list","params":{"a":1,"a":2}}"#;
    let relayed = replaced(proxy.relay.server_sent("", request));
    assert_eq!((&relayed["id"], &relayed["method"]), (&json!(5), &json!("turnguard/withheld")));
    let answer = proxy.relay.client_sent("", br#"{"id":5,"result":{"a":1,"a":2}}"#);
    assert!(matches!(answer, Outgoing::Substitute(error) if error.view().get("id").to_id() == 5));
    assert_eq!(proxy.relay.server_sent("", br#"[{"id":1,"result":{"a":NaN}}]"#), Inbound::Drop);
    assert!(proxy.relay.lost.is_some());
}
