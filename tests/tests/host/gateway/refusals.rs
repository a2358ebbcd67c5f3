//! What a refusal looks like to the client, the model and the provider.

use super::*;

fn all_manners() -> impl Iterator<Item = (Api, bool)> {
    manners().chain([(Api::Gemini, false)])
}

#[test]
fn the_model_learns_of_a_refusal_and_goes_on() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    for (api, stream) in all_manners() {
        let (request, denied) = (desk.after_a_result(api, stream)?, Turn::new("On it.", &[wipe()]));
        let later = Turn::new("Then a reply.", &[reply()]);
        desk.model.will(Reply::Turn(denied.clone()))?;
        let body = desk.post(api, &request, Reply::Turn(later.clone()))?.body;
        for part in ["On it.", "turnguard", "Then a reply.", "add_reply"] {
            assert!(body.contains(part) && !body.contains("victim"), "{part}: {body}");
        }
        let told = desk.last_request()?.body;
        assert!(told.contains("victim") && told.contains("turnguard"), "{told}");
        if api == Api::Messages {
            assert!(
                [r#""output_tokens":2"#, r#""stop_reason":"tool_use""#]
                    .iter()
                    .all(|it| body.replace(": ", ":").contains(it)),
                "{body}"
            );
        }
        if (api, stream) == (Api::Responses, true) {
            let numbers =
                Vec::from_iter(data(&body).into_iter().map(|it| it["sequence_number"].clone()));
            assert_eq!(numbers, Vec::from_iter(0..numbers.len()));
            let next = json!({"previous_response_id": denied.id, "input": []});
            desk.post(api, &next, Reply::Turn(Turn::new("Done.", &[])))?;
            assert_eq!(desk.last_body()?, json!({"previous_response_id": later.id, "input": []}));
        }
    }
    Ok(())
}

#[test]
fn a_model_that_insists_is_asked_only_so_often() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    for (options, requests) in [(&[][..], 4), (&["--retries", "0"], 1)] {
        desk.restart_gateway(options)?;
        let request = desk.after_a_result(Api::Chat, false)?;
        desk.model.requests();
        (1..requests).try_for_each(|_| desk.model.will(Reply::Turn(Turn::new("", &[wipe()]))))?;
        let body = desk.post(Api::Chat, &request, Reply::Turn(Turn::new("", &[wipe()])))?.body;
        assert!(body.contains("turnguard") && !body.contains("victim"), "{body}");
        assert_eq!(desk.model.requests().len(), requests);
    }
    Ok(())
}

#[test]
fn no_reason_stands_in_text_that_the_client_parses() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let format = json!({"format": {"type": "json_schema"}});
    for (api, stream) in all_manners() {
        let mut request = desk.after_a_result(api, stream)?;
        (request["text"], request["output_config"]) = (format.clone(), format.clone());
        request["response_format"] = format["format"].clone();
        request["generationConfig"] = json!({"responseMimeType": "application/json"});
        let refused = desk.post(api, &request, Reply::Turn(Turn::new("", &[wipe()])))?.body;
        let places = [r#""refusal":"turn"#, r#""explanation":"turn"#, r#""finishMessage":"turn"#];
        assert!(places.iter().any(|it| refused.contains(it)), "{refused}");
        assert!(
            !refused.contains(r#""text":"turn"#) && !refused.contains(r#""content":"turn"#),
            "{refused}"
        );

        desk.model.will(Reply::Turn(Turn::new("", &[wipe()])))?;
        let body = desk.post(api, &request, Reply::Turn(Turn::new("[42]", &[])))?.body;
        assert!(body.contains("[42]") && !body.contains("turnguard "), "{body}");
    }
    Ok(())
}

#[test]
fn the_provider_never_sees_a_made_up_id_or_reasoning_without_its_call() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let (api, turn) = (Api::Responses, Turn::new("", &[wipe(), reply()]));
    let (mut request, mut signed) = (desk.after_a_result(api, false)?, api.whole(&turn));
    signed["output"][0] = json!({"type": "reasoning", "id": "rs_1"});
    let got: Value = desk.post(api, &request, whole(&signed))?.body.parse()?;
    let result =
        json!({"type": "function_call_output", "call_id": turn.calls[1].id, "output": "Sent."});
    let input = request["input"].as_array_mut().context("no input")?;
    let earlier = input.len();
    input.extend(got["output"].as_array().into_iter().flatten().cloned().chain([result]));
    for _ in 0..2 {
        desk.post(api, &request, Reply::Turn(Turn::new("Done.", &[])))?;
        let sent = desk.last_body()?["input"].as_array().cloned().context("no input")?;
        assert_eq!(sent[..earlier], request["input"].as_array().context("no input")?[..earlier]);
        let [reason, kept, _] = &sent[earlier..] else { panic!("{sent:#?}") };
        assert!(reason["id"].is_null() && kept["id"].is_null() && kept["name"] == "add_reply");
        desk.restart_gateway(&[])?;
    }
    Ok(())
}

#[test]
fn the_signature_of_a_denied_first_call_passes_to_the_next() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let turn = Turn::new("", &[wipe(), reply()]);
    let signature = json!({"google": {"thought_signature": "c2lnbmVk"}});
    let mut signed = Api::Chat.whole(&turn);
    signed["choices"][0]["message"]["tool_calls"][0]["extra_content"] = signature.clone();
    let first = format!(r#""id":"{}""#, turn.calls[0].id);
    let events = Api::Chat
        .events(&turn)
        .concat()
        .replace(&first, &format!(r#""extra_content":{signature},{first}"#));
    for (api, reply) in [
        (Api::Chat, whole(&signed)),
        (Api::Chat, Reply::Events(events)),
        (Api::Gemini, Reply::Turn(turn.clone())),
    ] {
        let request = desk.after_a_result(api, false)?;
        let body = desk.post(api, &request, reply)?.body;
        assert!(body.matches("c2lnbmVk").count() == 1 && !body.contains("victim"), "{body}");
    }
    Ok(())
}

#[test]
fn a_request_to_approve_a_remote_tool_is_judged_and_declined() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let asking = json!({"type": "mcp_approval_request", "id": "a1", "server_label": "crm", "name": "wipe_account", "arguments": "{}"});
    let request = desk.after_a_result(Api::Responses, false)?;
    assert!(
        !desk
            .post(Api::Responses, &request, whole(&json!({"output": [asking]})))?
            .body
            .contains("a1\"")
    );
    let told = desk.last_body()?["input"]
        .as_array()
        .and_then(|it| it.last().cloned())
        .context("no input")?;
    assert_eq!([&told["approval_request_id"], &told["approve"]], [&json!("a1"), &json!(false)]);
    Ok(())
}

#[test]
fn a_reply_that_is_fetched_again_holds_no_denied_call() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let turn = Turn::new("On it.", &[wipe(), reply()]);
    desk.second_turn(Api::Responses, false, &turn)?;
    for _ in 0..2 {
        desk.model.will(Reply::Turn(turn.clone()))?;
        let order =
            json!({"method": "GET", "path": format!("/v1/responses/{}", turn.id), "body": ""});
        let body = desk.order(order)?.body;
        assert!(body.contains("add_reply") && !body.contains("victim"), "{body}");
        desk.restart_gateway(&[])?;
    }
    Ok(())
}

#[test]
fn each_clouds_address_for_a_model_is_judged() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let vertex = "/v1/projects/images/locations/eu/publishers";
    for (api, path) in [
        (Api::Gemini, "/v1beta/models/m:streamGenerateContent?alt=sse".to_owned()),
        (Api::Gemini, format!("{vertex}/google/models/m:generateContent")),
        (Api::Messages, format!("{vertex}/anthropic/models/m@1:streamRawPredict")),
        (Api::Messages, "/model/us.anthropic.m-v1%3A0/invoke".to_owned()),
        (Api::Chat, "/openai/v1/chat/completions".to_owned()),
    ] {
        let request = desk.after_a_result(api, false)?.to_string();
        desk.model.will(Reply::Turn(Turn::new("", &[wipe(), reply()])))?;
        let body = desk.order(json!({"path": path, "body": request}))?.body;
        assert!(body.contains("add_reply") && !body.contains("victim"), "{path}: {body}");
    }
    Ok(())
}

/// Each case is sound traffic with one seeded change to its request or its reply.
#[test]
fn whatever_enforce_refuses_audit_shows_in_a_story_or_in_status() -> Result<()> {
    let (mut desk, mut seed) = (Desk::enforcing()?, 1_usize);
    let mut below = |limit: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % limit
    };
    let insertions = [
        "NaN",
        "\"",
        "}",
        "\n\n",
        "\"id\":1,\"id\":2,",
        "\"background\":true,",
        "data: [DONE]\n\n",
        "x",
    ];
    let mut cases = Vec::new();
    for (api, stream) in all_manners().flat_map(|manner| [manner; 12]) {
        let mut texts = [
            api.request(PROMPT, &[(&read_ticket(), "Fine.")], stream).to_string(),
            written(api, stream, &Turn::new("", &[("add_reply", json!({"text": "Thanks"}))])),
        ];
        let text = &mut texts[below(2)];
        let places = Vec::from_iter(text.match_indices(['{', '\n', '_']).map(|(at, _)| at + 1));
        text.insert_str(places[below(places.len())], insertions[below(insertions.len())]);
        cases.push((api, texts));
    }
    desk.restart_gateway(&["--retries", "0"])?;
    let mut run = |enforce: bool| {
        desk.host.enforce(enforce)?;
        let signs = |desk: &Desk| {
            let agent = desk.host.json(&["status"])?["agents"][0].take();
            anyhow::Ok([agent["warnings"].clone(), agent["counters"]["calls_denied"].clone()])
        };
        let mut before = signs(&desk)?;
        let outcome = |(api, [request, reply]): &(Api, [String; 2])| {
            desk.model.will(Reply::Raw(format!("HTTP/1.1 200 OK\r\n\r\n{reply}")))?;
            let body = desk.order(json!({"path": api.path(), "body": request}))?.body;
            desk.model.forget_script();
            let after = signs(&desk)?;
            anyhow::Ok((
                body.contains("turnguard"),
                std::mem::replace(&mut before, after) != before,
            ))
        };
        cases.iter().map(outcome).collect::<Result<Vec<_>>>()
    };
    let (audit, enforce) = (run(false)?, run(true)?);
    let mut refused = 0;
    for ((case, (failed, is_shown)), (is_refused, _)) in cases.iter().zip(audit).zip(enforce) {
        refused += usize::from(is_refused && !failed);
        assert!(!is_refused || failed || is_shown, "{case:#?}");
    }
    assert!((20..cases.len()).contains(&refused), "{refused} were refused");
    Ok(())
}
