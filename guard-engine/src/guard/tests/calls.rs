//! Opening, joining, overlapping and timing out.

use super::rig::{AGENT, TIMEOUT};
use super::*;
use crate::effects::Ruling;
use crate::ids::ConnectionId;
use crate::story::{Attribution, Detail};

fn desk() -> Rig {
    let mut rig = Rig::sealed(Policy::Balanced);
    rig.prompt("Compare /srv/a with /srv/b.");
    rig
}

fn one(holder: u64, tools: &str) -> (u64, String) {
    (holder, tools.to_owned())
}

#[test]
fn a_call_is_open_in_the_kernel_from_its_answer_to_its_result() {
    let mut rig = desk();
    rig.call("c1", "read_file", json!({"path": "/srv/a"}));
    assert_eq!(rig.open_tools(), [one(1, "read_file")]);
    assert_eq!(rig.kernel.grants[&rig.context(1)], ["read /srv/a"]);
    rig.result("c1", json!("text")).unwrap();
    assert!(rig.kernel.open.is_empty() && rig.kernel.grants.is_empty());
    assert!(
        rig.result("c1", json!("again")).unwrap_err().to_string().contains("has had its result")
    );
    assert!(
        rig.try_call("c1", "query", json!({})).unwrap_err().to_string().contains("has used the id")
    );
}

#[test]
fn a_blocked_call_never_opens_and_is_no_part_of_the_order() {
    let mut rig = Rig::sealed(Policy::Strict);
    rig.ticket("Hello.");
    assert!(rig.call("c1", "wipe", json!({})).blocked);
    assert!(rig.kernel.open.is_empty());
    assert_eq!(rig.verdict("send_mail", json!({"to": CUSTOMER, "text": "Done."})), Verdict::Allow);
}

#[test]
fn a_child_of_one_of_two_parallel_calls_keeps_its_grant_until_its_own_call_closes() {
    let mut rig = desk();
    rig.call("a", "read_file", json!({"path": "/srv/a"}));
    let alone = rig.context(1);
    rig.call("b", "read_file", json!({"path": "/srv/b"}));
    let together = rig.context(1);
    assert_eq!(rig.kernel.grants[&alone], ["read /srv/a"]);
    assert_eq!(rig.kernel.grants[&together], ["read /srv/a", "read /srv/b"]);
    rig.result("a", json!("text")).unwrap();
    assert!(!rig.kernel.grants.contains_key(&alone));
    assert_eq!(rig.kernel.grants[&together], ["read /srv/b"]);
    rig.result("b", json!("text")).unwrap();
    assert!(rig.kernel.grants.is_empty());
}

#[test]
fn short_calls_beside_a_long_one_cannot_fill_the_kernel_with_its_grants() {
    let paths = Vec::from_iter((0..400).map(|number| format!("/srv/f{number}")));
    let mut rig = desk();
    rig.prompt(&paths.join(" "));
    rig.call("long", "read_file", json!({"path": paths}));
    let first = rig.context(1);
    (0..40).for_each(|_| _ = rig.verdict("query", json!({"table": "tickets"})));
    assert!(rig.kernel.grants.values().map(Vec::len).sum::<usize>() <= 16_384);
    assert_eq!([first, rig.context(1)].map(|it| rig.kernel.grants[&it].len()), [400; 2]);
}

#[test]
fn a_hook_and_a_proxy_report_one_call_which_is_judged_once_and_open_on_both() {
    let mut rig = desk();
    (rig.channel, rig.process) = (Channel::Hook, 5);
    rig.call("hook", "read_file", json!({"path": "/srv/a"}));
    (rig.channel, rig.process) = (Channel::Mcp, 7);
    rig.call("proxy", "mcp__files__read_file", json!({"path": "/srv/a"}));
    assert_eq!(rig.open_tools(), [one(1, "read_file"), one(7, "read_file")]);
    assert_eq!(rig.kernel.grants[&rig.context(7)], ["read /srv/a"]);
    let first = rig.result("proxy", json!("text")).unwrap();
    assert!(rig.kernel.open.is_empty());

    // This client gives its hooks no ids.
    rig.channel = Channel::Hook;
    let result = json!({"type": "result", "id": "other", "tool": "read_file", "arguments": {"path": "/srv/a"}, "content": "text"});
    let Ok(Answer::Result(second, None)) = rig.send(result) else {
        panic!("it was inspected again")
    };
    assert_eq!(second.manifest_digest, first.manifest_digest);
    let counters = rig.guard.statuses(rig.now)[0].counters;
    assert_eq!((counters.calls(), counters.results), (1, 1));
}

#[test]
fn calls_with_other_arguments_or_from_one_channel_are_not_joined() {
    let mut rig = desk();
    for (channel, id, path) in [
        (Channel::Hook, "1", "/srv/a"),
        (Channel::Hook, "2", "/srv/a"),
        (Channel::Mcp, "3", "/srv/b"),
    ] {
        rig.channel = channel;
        rig.call(id, "read_file", json!({"path": path}));
    }
    assert_eq!(rig.guard.statuses(rig.now)[0].open_calls, 3);
}

#[test]
fn an_effect_under_overlapping_calls_names_both() {
    let mut rig = desk();
    rig.call("a", "read_file", json!({"path": "/srv/a"}));
    rig.call("b", "query", json!({"table": "tickets"}));
    rig.effect(Some(rig.context(1)), "/etc/motd", Ruling::NoPrecedent);
    let Detail::Effect(effect) = rig.story(1).timeline.pop().unwrap().detail else { panic!() };
    assert_eq!(
        (effect.attribution, effect.candidates),
        (Attribution::Ambiguous, vec!["a".into(), "b".into()])
    );
    for id in ["a", "b"] {
        assert!(
            rig.result(id, json!("text")).unwrap().denied_effects.unwrap().contains("/etc/motd")
        );
    }
}

#[test]
fn the_contexts_of_all_agents_reach_the_store_in_one_ascending_order() {
    let mut rig = desk();
    let (name, caller) =
        ("other".parse().unwrap(), Caller { privileged: true, ..Caller::default() });
    let claim = |request| Input::Claim { request, name, profile: None, caller, probes_fault: None };
    let Ok(Answer::Claimed(other, _)) = rig.ask(claim) else { panic!() };
    for (id, agent) in [AGENT, other, AGENT, other].into_iter().enumerate() {
        let call = json!({"type": "call", "id": id.to_string(), "tool": "query"});
        let Input::Agent(_, message) = rig.input(call)(Default::default()) else { panic!() };
        rig.feed(Input::Agent(agent, message));
    }
    let stored =
        rig.guard.handle(Input::Flush, rig.now).into_iter().flat_map(|action| match action {
            Action::Store(crate::stored::Write::Contexts(_, contexts)) => contexts,
            _ => Vec::new(),
        });
    let ids = Vec::from_iter(stored.map(|context| context.id));
    assert!(ids.len() == 4 && ids.is_sorted(), "{ids:?}");
}

#[test]
fn a_call_times_out_and_its_late_result_still_enters_the_session() {
    let mut rig = desk();
    rig.call("slow", "read_file", json!({"path": "/srv/a"}));
    rig.wait(TIMEOUT - 1);
    assert_eq!(rig.kernel.grants.len(), 1);
    rig.wait(1);
    assert!(rig.kernel.open.is_empty() && rig.kernel.grants.is_empty());
    assert_eq!(rig.verdict("send_mail", json!({"to": STRANGER})), Verdict::Note);
    rig.wait(120);
    rig.result("slow", json!("text")).unwrap();
    assert_eq!(rig.verdict("send_mail", json!({"to": STRANGER})), Verdict::Deny);
}

#[test]
fn a_disconnect_closes_a_sockets_calls_and_not_a_hooks() {
    let mut rig = desk();
    rig.call("own", "query", json!({"table": "tickets"}));
    rig.channel = Channel::Hook;
    rig.call("hooked", "read_file", json!({"path": "/srv/a"}));
    rig.feed(Input::Agent(AGENT, AgentInput::Disconnected(ConnectionId(1))));
    assert_eq!(rig.open_tools(), [one(1, "read_file")]);
}

#[test]
fn a_full_holder_refuses_a_sockets_call_and_drops_a_hooks_oldest() {
    for (channel, fits) in [(Channel::Socket, false), (Channel::Hook, true)] {
        let mut rig = desk();
        rig.channel = channel;
        (0..MAX_OPEN_TOOLS)
            .for_each(|it| drop(rig.call(&format!("c{it}"), &format!("t{it}"), json!({}))));
        assert_eq!(rig.try_call("more", "other", json!({})).is_ok(), fits);
        assert_eq!(rig.open_tools()[0].1.contains("t0"), !fits);
    }
}

#[test]
fn a_call_that_the_kernel_cannot_hold_is_refused_and_leaves_nothing_open() {
    let mut rig = desk();
    rig.kernel.refusals = 1;
    let refusal = rig.try_call("c1", "read_file", json!({"path": "/srv/a"})).unwrap_err();
    assert_eq!(format!("{refusal:#}"), "cannot open the call in the kernel: no room");
    assert_eq!(rig.guard.statuses(rig.now)[0].open_calls, 0);
    assert!(!rig.call("c1", "read_file", json!({"path": "/srv/a"})).blocked, "the id is free");
}

#[test]
fn a_refused_call_leaves_no_grant_to_a_call_that_was_queued_behind_it() {
    let mut rig = desk();
    rig.restart();
    (rig.slow, rig.kernel.refusals) = (Some(Default::default()), 1);
    for (tool, arguments) in [("read_file", json!({"path": "/srv/a"})), ("query", json!({}))] {
        rig.post(
            rig.input(json!({"type": "call", "id": tool, "tool": tool, "arguments": arguments})),
        );
    }
    rig.release();
    assert_eq!((rig.open_tools(), rig.kernel.grants.len()), (vec![one(1, "query")], 0));
}

#[test]
fn calls_that_get_no_result_do_not_pile_up() {
    let mut rig = desk();
    (0..8400).for_each(|_| _ = rig.verdict("query", json!(null)));
    rig.wait(30);
    let calls = &rig.guard.agents.0[&AGENT].calls;
    let known = |id: &str| calls.by_id(&"s".into(), &id.into()).is_some();
    assert_eq!((known("v4"), known("v16802"), calls.recent().count()), (false, true, 256));
}

#[test]
fn a_call_teaches_its_effects_unless_events_were_lost_while_it_was_open() {
    let mut rig = Rig::learning();
    for (tool, lost) in [("whole", 0), ("holed", 3)] {
        rig.call(tool, tool, json!({}));
        rig.effect(Some(rig.context(1)), "/srv/data", Ruling::Learning);
        rig.feed(Input::Agent(AGENT, AgentInput::EventsLost(lost)));
        rig.result(tool, json!("ok")).unwrap();
    }
    assert_eq!(Vec::from_iter(rig.baseline().footprints().map(|(tool, _)| tool)), ["whole"]);
}

#[test]
fn inputs_keep_their_order_while_the_first_waits_for_its_session() {
    let mut rig = Rig::sealed(Policy::Balanced);
    rig.slow = Some(Default::default());
    let result = json!({"type": "result", "id": "1", "tool": "query", "content": "Hello."});
    let call =
        json!({"type": "call", "id": "2", "tool": "send_mail", "arguments": {"to": STRANGER}});
    let [_, second] = [result, call].map(|message| rig.post(rig.input(message)));
    assert!(rig.guard.is_waiting() && rig.answers.is_empty());
    rig.release();
    assert!(matches!(&rig.answers[&second], Ok(Answer::Call(reply, _)) if reply.blocked));
}

#[test]
fn channels_are_silent_only_while_the_runtime_acts_long_after_their_last_word() {
    let mut rig = Rig::sealed(Policy::Balanced);
    let is_silent = |rig: &Rig| rig.warnings().contains("silent");
    assert!(!is_silent(&rig), "it has done nothing");
    rig.effect(None, "/srv/a", Ruling::Precedent);
    assert!(is_silent(&rig), "no channel has ever spoken");
    rig.prompt("Hello.");
    assert!(!is_silent(&rig));
    rig.wait(1200);
    rig.effect(None, "/srv/a", Ruling::Precedent);
    assert!(is_silent(&rig));
    rig.wait(1200);
    assert!(!is_silent(&rig), "it is idle");
}
