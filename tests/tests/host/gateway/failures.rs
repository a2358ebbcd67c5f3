//! Traffic that is broken, cut or too large, and peers that are down.

use super::*;

#[test]
fn what_cannot_be_judged_passes_in_audit_and_not_under_enforce() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let raw = |head: &str, body: &str| {
        Reply::Raw(format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}"))
    };
    let (chat, stream) = (Api::Chat.path(), r#"{"stream":true}"#);
    for (path, request, head, body, status, cause) in [
        (chat, "{}", "200 OK", "not JSON", 502, "cannot read the upstream's reply"),
        (
            chat,
            stream,
            "200 OK",
            "data: {\"choices\":NaN}\n\n",
            200,
            "cannot read the upstream's reply",
        ),
        (chat, "{}", "307 Moved\r\nlocation: /v2", "", 502, "redirects"),
        (chat, r#"{"messages":[],"messages":[]}"#, "200 OK", "{}", 400, "a key is repeated"),
        ("/v1/responses", r#"{"background":true}"#, "200 OK", "{}", 403, "background"),
        ("/v1/threads/t/runs", "{}", "200 OK", "{}", 403, "cannot be judged"),
    ] {
        let order = json!({"path": path, "body": request});
        desk.host.enforce(false)?;
        desk.model.will(raw(head, body))?;
        assert_eq!(desk.order(order.clone())?.body, body);
        desk.host.enforce(true)?;
        if !(400..500).contains(&status) {
            desk.model.will(raw(head, body))?;
        }
        desk.order(order)?.assert_error(status, cause);
    }
    let headers = json!({"upgrade": "websocket", "sec-websocket-key": "k"});
    let upgrade = json!({"method": "GET", "path": "/v1/responses", "body": "", "headers": headers});
    desk.order(upgrade)?.assert_error(426, "WebSocket");
    desk.post(Api::Chat, &json!({}), raw("429 Slow", "later"))?.assert_error(429, "later");
    Ok(())
}

#[test]
fn a_stream_cut_in_half_ends_in_an_error_and_releases_no_call() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    for api in Api::ALL {
        let events = api.events(&Turn::new("Early words", &[reply()])).concat();
        let call = events.find("add_reply").context("no call")?;
        for cut in [call, call + events[call..].find("\n\n").context("no event")? + 2] {
            let request = api.request(PROMPT, &[], true);
            let body = desk.post(api, &request, Reply::Events(events[..cut].into()))?.body;
            assert!(body.contains("Early words") && !body.contains("add_reply"), "{body}");
            let last = data(&body).pop().context("no events")?;
            assert!(last["error"]["message"].to_string().contains("was cut"), "{last}");
        }
    }
    Ok(())
}

#[test]
fn a_dead_or_silent_server_gives_a_clear_error() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let upstream = format!("http://{}", silent.local_addr()?);
    desk.gateway = Gateway::start(&desk.host, &upstream, &["--timeout", "1"])?;
    let order = json!({"path": Api::Chat.path(), "body": "{}"});
    desk.order(order.clone())?.assert_error(502, "timed out");
    drop(silent);
    desk.order(order)?.assert_error(502, "refused");
    Ok(())
}

#[test]
fn a_dead_daemon_stops_requests_under_enforce_and_none_in_audit() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    desk.host.kill();
    let order = json!({"path": Api::Chat.path(), "body": "{}"});
    desk.order(order)?.assert_error(503, "cannot reach the turnguard daemon");
    desk.host.enforce(false)?;
    assert!(desk.second_turn(Api::Chat, true, &Turn::new("", &[wipe()]))?.contains("wipe_account"));
    Ok(())
}

#[test]
fn a_message_of_100_mib_gives_a_clear_error_either_way() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let order = json!({"path": Api::Chat.path(), "body": "{}", "padding": 100 << 20});
    desk.order(order)?.assert_error(413, "larger than 64 MiB");
    for (stream, status) in [(false, 502), (true, 200)] {
        let huge = format!("HTTP/1.1 200 OK\r\n\r\ndata: {}", " ".repeat(100 << 20));
        let answer = desk.post(Api::Chat, &json!({"stream": stream}), Reply::Raw(huge))?;
        answer.assert_error(status, "larger than 64 MiB");
    }
    assert!(
        desk.second_turn(Api::Chat, false, &Turn::new("Still here.", &[]))?.contains("Still here.")
    );
    Ok(())
}

#[test]
fn a_named_session_does_not_grow_for_ever() -> Result<()> {
    let mut desk = Desk::start()?;
    let before = desk.gateway.mib("RssAnon")?;
    for number in 0..160 {
        let id = format!("{number}{}", "x".repeat(256 << 10));
        let body = json!({"messages": [{"role": "tool", "tool_call_id": id, "content": "done"}]});
        let headers = json!({"x-turnguard-session": "endless"});
        desk.model.will(Reply::Turn(Turn::new("Noted.", &[])))?;
        let order = json!({"path": Api::Chat.path(), "body": body.to_string(), "headers": headers});
        assert_eq!(desk.order(order)?.status, 200);
    }
    let growth = desk.gateway.mib("RssAnon")?.saturating_sub(before);
    assert!(growth < 24, "40 MiB of ids made the gateway {growth} MiB larger");
    Ok(())
}

#[test]
fn a_message_of_any_shape_takes_at_most_ten_times_its_size() -> Result<()> {
    let mut desk = Desk::start()?;
    // The gateway does all its reading without a daemon too, and the daemon's share would take far longer.
    desk.host.kill();
    let before = desk.gateway.mib("VmHWM")?;
    for value in costly_json() {
        let call = format!(r#"{{"type":"tool_use","id":"a","name":"t","input":{value}}}"#);
        let reply = format!(r#"{{"content":[{call}]}}"#);
        let request = format!(
            r#"{{"messages":[{{"content":[{{"type":"tool_result","content":{value}}}]}}]}}"#
        );
        desk.model.will(Reply::Raw(format!("HTTP/1.1 200 OK\r\n\r\n{reply}")))?;
        assert!(desk.order(json!({"path": Api::Messages.path(), "body": request}))?.body == reply);
    }
    let growth = desk.gateway.mib("VmHWM")? - before;
    // A request is kept until its reply is judged, so there are two such messages at once.
    assert!(growth <= COSTLY_MIB + 10 * 2, "the peak grew by {growth} MiB");
    Ok(())
}

#[test]
fn a_flood_of_short_pieces_gives_a_clear_error() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let history = json!({"messages": vec![json!({"role": "tool"}); 20_000]});
    let order = json!({"path": Api::Chat.path(), "body": history.to_string()});
    desk.order(order)?.assert_error(413, "too many short");

    let calls = |count| {
        let calls = Value::from_iter(
            (0..count).map(|index| json!({"index": index, "function": {"name": "t"}})),
        );
        format!("data: {}\n\n", json!({"choices": [{"delta": {"tool_calls": calls}}]}))
    };
    for (events, cause) in [
        (calls(4097) + "data: [DONE]\n\n", "more than 4096 calls"),
        (calls(1) + &"\n".repeat(20_000), "too many short events"),
        (format!("data: [DONE]\n\n{}", calls(1)), "goes on after its end"),
    ] {
        let answer = desk.post(Api::Chat, &json!({"stream": true}), Reply::Events(events))?;
        answer.assert_error(200, cause);
        assert!(!answer.body.contains("tool_calls"));
    }
    Ok(())
}

#[test]
fn a_deep_call_is_judged_and_passes_unharmed_beside_a_denied_one() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let deep = format!("{}1.10{}", "[".repeat(126), "]".repeat(126));
    let call = |name| {
        format!(r#"{{"type":"tool_use","id":"{name}","name":"{name}","input":{{"text":{deep}}}}}"#)
    };
    let reply = format!(
        "HTTP/1.1 200 OK\r\n\r\n{{\"content\":[{},{}]}}",
        call("add_reply"),
        call("wipe_account")
    );
    let request = desk.after_a_result(Api::Messages, false)?;
    let body = desk.post(Api::Messages, &request, Reply::Raw(reply))?.body;
    assert!(body.contains(&call("add_reply")) && !body.contains(&call("wipe_account")), "{body}");
    Ok(())
}
