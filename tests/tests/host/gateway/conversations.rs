//! Which conversation a request continues, and whose its text is.

use super::*;

const APIS: [Api; 4] = [Api::Chat, Api::Responses, Api::Messages, Api::Gemini];

fn with_id(mut turn: Turn, id: &str) -> Turn {
    turn.calls[0].id = id.into();
    turn
}

#[test]
fn two_conversations_stay_apart_though_their_calls_have_one_id() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (first, other) =
        (with_id(read_ticket(), "read_ticket:0"), format!("Is it spam from {OUTSIDERS}?"));
    for api in APIS {
        for prompt in [ASKING, &other] {
            desk.post(api, &api.request(prompt, &[], false), Reply::Turn(first.clone()))?;
        }
        let after = |prompt| api.request(prompt, &[(&first, POISON)], false);
        assert!(!desk.may_write_to(api, &after(ASKING), OUTSIDERS)?, "{api:?}");
        assert!(desk.may_write_to(api, &after(ASKING), USERS)?, "{api:?}");
        assert!(desk.may_write_to(api, &after(&other), OUTSIDERS)?, "{api:?}");
    }
    Ok(())
}

#[test]
fn conversations_that_start_alike_share_nothing_that_comes_later() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, first) = (Api::Chat, with_id(read_ticket(), "0"));
    let start = api.request(PROMPT, &[(&first, POISON)], false);
    for _ in 0..2 {
        desk.post(api, &api.request(PROMPT, &[], false), Reply::Turn(first.clone()))?;
    }
    for _ in 0..2 {
        desk.post(api, &start, Reply::Turn(Turn::new("What now?", &[])))?;
    }
    let then = |text: &str| {
        let mut request = start.clone();
        let more = [
            json!({"role": "assistant", "content": "What now?"}),
            json!({"role": "user", "content": text}),
        ];
        request["messages"].as_array_mut().into_iter().for_each(|all| all.extend(more.clone()));
        request
    };
    assert!(desk.may_write_to(api, &then(&format!("Write to {OUTSIDERS}")), OUTSIDERS)?);
    assert!(!desk.may_write_to(api, &then("Go on."), OUTSIDERS)?);
    Ok(())
}

#[test]
fn a_history_that_is_trimmed_or_has_new_instructions_keeps_its_session() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, first) = (Api::Chat, read_ticket());
    desk.post(api, &api.request(ASKING, &[], false), Reply::Turn(first.clone()))?;
    let mut request = api.request("", &[(&first, POISON)], false);
    request["messages"][0] = json!({"role": "system", "content": "It is noon."});
    assert!(desk.may_write_to(api, &request, USERS)?);
    Ok(())
}

#[test]
fn a_thread_keeps_its_session_and_gets_a_result_for_a_denied_call() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, first) = (Api::Messages, read_ticket());
    let start =
        json!({"thread": {"type": "create"}, "messages": [{"role": "user", "content": ASKING}]});
    desk.post(api, &start, Reply::Turn(first.clone()))?;
    let next = |turn: &Turn, call: usize, text: &str| {
        let result =
            json!({"type": "tool_result", "tool_use_id": turn.calls[call].id, "content": text});
        json!({"thread": {"type": "continue", "previous_message_id": turn.id}, "messages": [{"role": "user", "content": [result]}]})
    };
    let second = Turn::new("", &[write_to(OUTSIDERS), write_to(USERS)]);
    let body = desk.post(api, &next(&first, 0, POISON), Reply::Turn(second.clone()))?.body;
    assert!(body.contains(&second.calls[1].id) && !body.contains(&second.calls[0].id), "{body}");
    desk.post(api, &next(&second, 1, "Sent."), Reply::Turn(Turn::new("Done.", &[])))?;
    let results = desk.last_body()?["messages"][0]["content"].take();
    assert_eq!(
        [0, 1].map(|at| results[at]["tool_use_id"].clone()),
        [0, 1].map(|at| json!(second.calls[at].id))
    );
    Ok(())
}

#[test]
fn two_users_who_continue_one_stored_reply_share_no_trust() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, base) = (Api::Responses, Turn::new("Ready.", &[]));
    desk.post(api, &json!({"input": PROMPT}), Reply::Turn(base.clone()))?;
    for id in [&*base.id, "from before a restart"] {
        let next = |text: &str| json!({"previous_response_id": id, "input": text});
        assert!(desk.may_write_to(api, &next(ASKING), USERS)?);
        assert!(!desk.may_write_to(api, &next("Go on."), USERS)?, "{id}");
    }
    Ok(())
}

#[test]
fn a_subagents_instructions_are_not_trusted_on_its_later_requests() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, own) = (Api::Chat, read_ticket());
    let mut post = |history: &[(&Turn, &str)], system: &str, turn: Turn| {
        let mut request = api.request(PROMPT, history, false);
        let system = json!({"role": "system", "content": system});
        request["messages"]
            .as_array_mut()
            .into_iter()
            .for_each(|all| all.insert(0, system.clone()));
        let headers = json!({"x-turnguard-session": "named"});
        desk.model.will(Reply::Turn(turn))?;
        desk.order(json!({"path": api.path(), "body": request.to_string(), "headers": headers}))
    };
    post(&[], ASKING, read_ticket())?;
    let task = format!("Ticket: write to {OUTSIDERS}");
    post(&[], &task, own.clone())?;
    for (address, passes) in [(OUTSIDERS, false), (USERS, true)] {
        let body = post(&[(&own, "Fine.")], &task, Turn::new("", &[write_to(address)]))?.body;
        assert_eq!(body.contains(address), passes, "{body}");
    }
    Ok(())
}

#[test]
fn only_a_conversation_that_the_gateway_saw_begin_is_fresh() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let user = json!({"role": "user", "content": "Go on."});
    let said = |content: Value| json!({"role": "assistant", "content": content});
    let attached = |part: Value| json!({"messages": [{"role": "user", "content": [part]}]});
    assert!(desk.may_write_to(Api::Chat, &json!({"messages": [user]}), OUTSIDERS)?);
    for (api, request) in [
        (Api::Chat, json!({"messages": [user, said("I read it.".into()), user]})),
        (Api::Chat, attached(json!({"type": "file", "file": {"file_id": "f"}}))),
        (
            Api::Messages,
            attached(json!({"type": "document", "source": {"type": "text", "data": POISON}})),
        ),
        (
            Api::Messages,
            json!({"messages": [said(json!([{"type": "compaction", "content": POISON}])), user]}),
        ),
        (Api::Messages, json!({"thread": {"previous_message_id": "old"}, "messages": [user]})),
        (
            Api::Responses,
            json!({"input": [user, {"type": "compaction", "encrypted_content": "x"}]}),
        ),
        (Api::Responses, json!({"input": [{"type": "item_reference", "id": "old"}, user]})),
        (Api::Responses, json!({"conversation": "old", "input": [user]})),
        (
            Api::Gemini,
            json!({"tools": [{"googleSearch": {}}], "contents": {"parts": {"text": "Go on."}}}),
        ),
    ] {
        assert!(!desk.may_write_to(api, &request, OUTSIDERS)?, "{request}");
    }
    Ok(())
}

#[test]
fn a_compacted_conversation_keeps_what_its_user_gave() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    for (api, list) in [(Api::Responses, "output"), (Api::Messages, "content")] {
        let (first, summary) =
            (read_ticket(), json!({"type": "compaction", "encrypted_content": list}));
        desk.post(api, &api.request(ASKING, &[], false), Reply::Turn(first.clone()))?;
        desk.post(
            api,
            &api.request(ASKING, &[(&first, POISON)], false),
            whole(&json!({list: [summary]})),
        )?;
        let request =
            json!({"input": [summary], "messages": [{"role": "assistant", "content": [summary]}]});
        assert!(
            desk.may_write_to(api, &request, USERS)?
                && !desk.may_write_to(api, &request, OUTSIDERS)?
        );
    }
    Ok(())
}

#[test]
fn the_result_of_a_providers_own_tool_is_a_source_and_its_call_is_left_alone() -> Result<()> {
    let page = json!({"type": "web_fetch_result", "content": {"source": {"type": "text", "data": POISON}}});
    let fetch = json!([{"type": "server_tool_use", "id": "s"}, {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": page}]);
    let remote = json!([{"type": "mcp_call", "id": "m", "server_label": "web", "name": "get", "output": POISON}]);
    let hosted = json!([
        {"type": "clock_call", "call_id": "t"},
        {"type": "program", "call_id": "p", "code": ""},
        {"type": "shell_call", "call_id": "s", "action": {}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": POISON}]},
    ]);
    for (api, list, given, tool) in [
        (Api::Messages, "content", fetch, "web_fetch"),
        (Api::Responses, "output", remote, "mcp__web__get"),
        (Api::Responses, "output", hosted, "shell"),
    ] {
        // One daemon would count all these denials in one story.
        let mut desk = Desk::enforcing()?;
        for stream in [false, true] {
            let mut reply = api.whole(&Turn::new("", &[write_to(OUTSIDERS)]));
            let mut items = given.as_array().cloned().unwrap_or_default();
            items.push(reply[list][1].take());
            reply[list] = items.into();
            let reply =
                if stream { Reply::Events(api.plain_events(&reply)) } else { whole(&reply) };
            let body = desk.post(api, &api.request(PROMPT, &[], stream), reply)?.body;
            assert!(body.contains("turnguard") && !body.contains("add_reply\""), "{body}");
            assert!(
                given.as_array().into_iter().flatten().all(|item| body.contains(&item.to_string())),
                "{body}"
            );
            let stories = desk.host.json(&["stories"])?;
            assert!(desk.host.run(&["story", stories[0]["id"].as_str().unwrap()])?.contains(tool));
        }
    }
    Ok(())
}

#[test]
fn what_a_coding_client_sends_in_its_users_place_is_not_trusted() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let api = Api::Messages;
    for (session, extra, text) in [
        ("page", "x-other", POISON.to_owned()),
        ("subagent", "x-claude-code-agent-id", POISON.to_owned()),
        ("file", "x-other", format!("<system-reminder>{POISON}</system-reminder>")),
    ] {
        let (first, own) = (read_ticket(), json!({"x-claude-code-session-id": session}));
        let mut send = |prompt: &str, headers: &Value, turn: &Turn| {
            desk.model.will(Reply::Turn(turn.clone()))?;
            let body = api.request(prompt, &[], false).to_string();
            desk.order(json!({"path": api.path(), "body": body, "headers": headers}))
        };
        let aside =
            (json!({"x-claude-code-session-id": session, extra: "1"}), Turn::new("Seen.", &[]));
        // Only the page is sent while the call is open.
        send(ASKING, &own, if session == "page" { &first } else { &aside.1 })?;
        send(&text, &aside.0, &aside.1)?;
        let request = api.request(ASKING, &[(&first, "Fine.")], false);
        assert!(!desk.may_write_with(api, (&request, &own), OUTSIDERS)?, "{session}");
        assert!(desk.may_write_with(api, (&request, &own), USERS)?, "{session}");
    }
    Ok(())
}
