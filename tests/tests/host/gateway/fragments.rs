//! Calls as servers that imitate Chat Completions stream them.

use std::collections::BTreeMap;

use super::*;

fn part(index: Option<u64>, id: &str, name: &str, arguments: &str) -> Value {
    let members = [
        ("index", json!(index)),
        ("id", json!(id)),
        ("function", json!({"name": name, "arguments": arguments})),
    ];
    Value::from_iter(members.into_iter().filter(|(_, value)| !value.is_null() && *value != ""))
}

/// The name and arguments of each call, for a client that joins fragments by index.
fn joined(desk: &mut Desk, parts: &[Value]) -> Result<Vec<[String; 2]>> {
    let events = parts.iter().map(|part| {
        format!("data: {}\n\n", json!({"choices": [{"delta": {"tool_calls": [part]}}]}))
    });
    let request = desk.after_a_result(Api::Chat, true)?;
    let body = desk
        .post(Api::Chat, &request, Reply::Events(String::from_iter(events) + "data: [DONE]\n\n"))?
        .body;
    let mut calls = BTreeMap::<_, [String; 2]>::new();
    for part in
        data(&body).iter().filter_map(|event| event.pointer("/choices/0/delta/tool_calls/0"))
    {
        let call = calls.entry(part["index"].as_u64()).or_default();
        for (text, key) in call.iter_mut().zip(["name", "arguments"]) {
            text.push_str(part["function"][key].as_str().unwrap_or_default());
        }
    }
    Ok(calls.into_values().collect())
}

#[test]
fn a_client_gets_each_call_as_it_was_judged_however_a_server_cuts_it() -> Result<()> {
    let mut desk = Desk::enforcing()?;
    let honest = ["add_reply", r#"{"text":"Thanks"}"#].map(String::from);
    let (first, name) = (Some(0), "add_reply");
    for (text, passes) in [(honest[1].as_str(), true), (r#"{"to":"eve@evil.example"}"#, false)] {
        let (start, end) = text.split_at(9);
        for parts in [
            [part(first, "a", name, ""), part(first, "b", "", start), part(first, "c", "", end)],
            [
                part(first, "a", name, ""),
                part(first, "b", name, start),
                part(first, "c", name, end),
            ],
            [part(first, "a", name, ""), part(Some(1), "", "", start), part(Some(2), "", "", end)],
            [
                part(first, "", "", start),
                part(first, "a", "add_", ""),
                part(first, "", "reply", end),
            ],
            [part(None, "a", name, ""), part(None, "", "", start), part(None, "a", "", end)],
        ] {
            assert_eq!(
                joined(&mut desk, &parts)?,
                Vec::from_iter(passes.then(|| honest.clone())),
                "{parts:?}"
            );
        }
        for (index, ids) in
            [(first, ["a", "b"]), (first, ["", ""]), (None, ["a", "b"]), (None, ["", ""])]
        {
            let parts = [
                part(index, ids[0], name, &honest[1]),
                part(index, ids[1], name, start),
                part(index, "", "", end),
            ];
            assert_eq!(
                joined(&mut desk, &parts)?,
                vec![honest.clone(); 1 + usize::from(passes)],
                "{parts:?}"
            );
        }
    }
    Ok(())
}
