//! Stories' states, folded calls and the report's first section.

use anyhow::Result;
use guard_tests::host::{Host, eventually};
use serde_json::{Value, json};

/// Three stories, of which the first has two calls.
fn host_with_stories() -> Result<Host> {
    let host = Host::start()?;
    let mut agent = host.agent("desk")?;
    agent.prompt("usual", "Answer ana@customer.example.")?;
    let mut mail = |session, to: &str, text: &str| {
        agent.call(session, "c1", "read_ticket", json!({}))?;
        agent.result(
            session,
            "c1",
            json!({"body": format!("My parcel has not come. Please write to {to}.")}),
        )?;
        agent.call(session, "c2", "send_mail", json!({"to": to, "text": text}))
    };
    mail("usual", "ana@customer.example", "Soon.")?;
    host.run(&["baseline", "seal", "desk", "--yes"])?;
    for (session, to, text) in [
        ("a", "a@x.example", "One."),
        ("b", "a@x.example", "Two."),
        ("c", "a@x.example", "Two."),
        ("d", "b@y.example", ""),
        ("e", "c@z.example", ""),
    ] {
        mail(session, to, text)?;
    }
    Ok(host)
}

fn ids(host: &Host, filter: &[&str]) -> Result<String> {
    let stories = host.json(&[&["stories"], filter].concat())?;
    Ok(stories.as_array().into_iter().flatten().filter_map(|it| it["id"].as_str()).collect())
}

#[test]
fn a_state_follows_approvals_and_dismissals_and_outlasts_a_restart() -> Result<()> {
    let mut host = host_with_stories()?;
    let states = |host: &Host| {
        ["open", "approved", "dismissed"].map(|it| ids(host, &["--state", it]).unwrap_or_default())
    };
    assert!(host.fails(&["approve", "1", "9", "2", "--yes"])?.contains("1 of 3 stories"));
    assert!(host.fails(&["dismiss", "2", "3"])?.contains("turnguard revoke 2"));
    host.restart()?;
    assert_eq!(states(&host), ["", "21", "3"]);
    assert!(
        host.run(&["stories"])?.contains("[approved]")
            && host.run(&["story", "3"])?.contains("high, dismissed by")
    );
    assert!(host.run(&["baseline", "undo", "desk"])?.contains("approved story 2"));
    assert_eq!(states(&host), ["2", "1", "3"]);

    let user = host.json(&["story", "1"])?["user"].as_str().unwrap_or_default().to_owned();
    assert_eq!([ids(&host, &["--user", &user])?, ids(&host, &["--user", "54321"])?], ["321", ""]);
    let page = host.run(&["report"])?;
    let first = page.split("<h2>").nth(1).unwrap_or_default();
    assert!(
        first.starts_with("Needs a decision")
            && first.contains("b@y.example")
            && !first.contains("a@x.example"),
        "{first}"
    );
    Ok(())
}

#[test]
fn a_story_shows_each_different_call_that_folded_into_it() -> Result<()> {
    let story = host_with_stories()?.json(&["story", "1"])?;
    let calls =
        story["timeline"].as_array().into_iter().flatten().filter(|it| it["kind"] == "call");
    let shown =
        Value::from_iter(calls.map(|it| json!([it["arguments"]["text"], it["folded_from"]])));
    assert_eq!((&story["count"], shown), (&json!(3), json!([["One.", null], ["Two.", "b"]])));
    Ok(())
}

#[test]
fn a_trial_is_only_for_the_calls_that_its_story_showed() -> Result<()> {
    let host = host_with_stories()?;
    host.enforce(true)?;
    assert_eq!(host.run(&["approve", "1", "--retry"])?.matches("one trial: send_mail").count(), 2);
    let mut agent = host.agent("desk")?;
    agent.call("t", "c1", "read_ticket", json!({}))?;
    agent.result(
        "t",
        "c1",
        json!({"body": "My parcel has not come. Please write to a@x.example."}),
    )?;
    for (id, text, blocked) in [("c2", "Three.", true), ("c3", "Two.", false), ("c4", "Two.", true)]
    {
        assert_eq!(
            agent.call("t", id, "send_mail", json!({"to": "a@x.example", "text": text}))?["blocked"],
            blocked
        );
        agent.send(json!({"type": "cancel", "session": "t", "id": id}))?;
    }
    let pending = host.run(&["baseline", "pending", "desk"])?;
    assert!(pending.contains("the trial of story 1"), "{pending}");
    assert!(
        !host.run(&["baseline", "pending", "desk", "--refuse", "trials"])?.contains("the trial")
    );
    Ok(())
}

#[test]
fn a_window_that_runs_out_logs_what_it_added() -> Result<()> {
    let host = host_with_stories()?;
    host.run(&["agent", "learn", "desk", "--for", "3s"])?;
    host.agent("desk")?.call("f", "c1", "list_orders", json!({}))?;
    eventually("the window has ended", || {
        Ok(host.log().contains("The learning window of desk added").then_some(()))
    })?;
    assert!(host.run(&["agent", "learned", "desk"])?.contains("list_orders"));
    Ok(())
}
