//! The egress proxy's questions. The rig's agent has a secret for `api.test`.

use serde_json::json;

use super::rig::{AGENT, NAME, Rig};
use crate::effects::{HttpRequest, Process};
use crate::egress::{Outbound, OutboundStage, Passage, ProxyClient};
use crate::guard::{AgentInput, Answer, Change, Input};
use crate::ids::{ContextId, HolderId};
use crate::profile::Profile;
use crate::settings::Egress;

fn proxied() -> Rig {
    let mut rig = Rig::learning();
    (rig.config.egress, rig.enforcing) = (Egress::Proxy, true);
    rig.configure();
    rig
}

/// A child that was started in this context, or else the runtime.
fn ask_as(
    rig: &mut Rig,
    inherited: Option<ContextId>,
    outbound: Outbound,
    stage: OutboundStage,
) -> Passage {
    let process = Process { program: Some("/usr/bin/curl".into()), ..Process::default() };
    let holder = inherited.is_none().then_some(HolderId(1));
    let client = Box::new(ProxyClient {
        agent: AGENT,
        process,
        holder,
        inherited,
        ..ProxyClient::default()
    });
    let input =
        |request| Input::Agent(AGENT, AgentInput::Outbound { request, client, outbound, stage });
    let Ok(Answer::Passage(passage)) = rig.ask(input) else { panic!("no passage") };
    passage
}

fn passes(rig: &mut Rig, outbound: Outbound) -> bool {
    let passage = ask_as(rig, None, outbound.clone(), OutboundStage::Asked);
    if passage.teaches {
        ask_as(rig, None, outbound, OutboundStage::Done);
    }
    passage.refusal.is_none()
}

fn host(host: &str) -> Outbound {
    Outbound::Host { host: host.into(), port: 443 }
}

fn request(method: &str, path: &str) -> Outbound {
    Outbound::Request(HttpRequest {
        method: method.into(),
        host: "api.test".into(),
        port: 443,
        path: path.into(),
    })
}

fn address(host: &str, address: &str) -> Outbound {
    Outbound::Address { host: host.into(), port: 443, address: address.parse().unwrap() }
}

fn sealed() -> Rig {
    let mut rig = proxied();
    rig.call("1", "issues", json!({}));
    for outbound in [
        host("api.test"),
        request("GET", "/issues/1"),
        host("wiki.test"),
        address("wiki.test", "10.0.0.1"),
    ] {
        assert!(passes(&mut rig, outbound));
    }
    assert!(ask_as(&mut rig, None, host("down.test"), OutboundStage::Asked).teaches);
    rig.result("1", json!("done")).unwrap();
    rig.call("2", "other", json!({}));
    rig.result("2", json!("done")).unwrap();
    rig.change(Change::Seal(NAME.into())).unwrap();
    rig
}

#[test]
fn what_has_answered_is_learned_for_its_tool_alone() {
    let mut rig = sealed();
    let baseline = rig.baseline();
    let rules = Vec::from_iter(baseline.footprint("issues").unwrap().rules().map(String::from));
    assert_eq!(
        rules,
        [
            "connect wiki.test:443 by /usr/bin/curl",
            "request GET api.test/issues/#",
            "reach wiki.test@private"
        ]
    );
    assert_eq!(baseline.preview().requests.len(), 2);
    rig.call("3", "issues", json!({}));
    let started_in = rig.context(1);
    assert!(passes(&mut rig, request("GET", "/issues/22")));
    rig.result("3", json!("done")).unwrap();
    rig.call("4", "other", json!({}));
    assert!(!passes(&mut rig, request("GET", "/issues/22")));
    assert_eq!(
        ask_as(&mut rig, Some(started_in), request("GET", "/issues/22"), OutboundStage::Asked)
            .refusal,
        None
    );
}

#[test]
fn a_denied_request_is_in_its_calls_story_and_can_be_approved() {
    let mut rig = sealed();
    rig.call("3", "issues", json!({}));
    let refusal =
        ask_as(&mut rig, None, request("POST", "/gists"), OutboundStage::Asked).refusal.unwrap();
    assert!(
        refusal.starts_with("turnguard denied request POST api.test/gists (new_effect)"),
        "{refusal}"
    );
    assert!(
        rig.result("3", json!("403"))
            .unwrap()
            .denied_effects
            .unwrap()
            .contains("POST api.test/gists")
    );
    let story = Box::new(rig.story(1));
    rig.change(Change::Approve { story, chosen: vec![1], lasting: None, reason: None }).unwrap();
    rig.call("4", "issues", json!({}));
    assert!(passes(&mut rig, request("POST", "/gists")));
}

#[test]
fn a_name_leads_inside_only_with_precedent_and_never_to_a_metadata_service() {
    let mut rig = sealed();
    rig.call("3", "issues", json!({}));
    let all = ["192.0.2.1", "10.2.2.2", "127.0.0.1", "169.254.169.254"];
    assert_eq!(
        all.map(|it| passes(&mut rig, address("wiki.test", it))),
        [true, true, false, false]
    );
    assert_eq!(
        all.map(|it| passes(&mut rig, address("api.test", it))),
        [true, false, false, false]
    );
    assert_eq!(
        all.map(|it| passes(&mut proxied(), address("api.test", it))),
        [true, true, true, false]
    );
}

#[test]
fn without_the_proxy_no_host_is_opened_and_only_enforce_refuses() {
    let mut rig = proxied();
    for enforcing in [true, false] {
        rig.feed(Input::Enforcing(enforcing));
        let passage = ask_as(&mut rig, None, host("api.test"), OutboundStage::AskedWithoutProxy);
        assert_eq!(
            (passage.opened_as, passage.refusal.is_some_and(|it| it.contains("is down"))),
            (None, enforcing)
        );
    }
}

#[test]
fn a_repeat_of_a_call_whose_request_was_denied_is_put_to_the_user() {
    let mut rig = sealed();
    rig.config.profile = Some(Profile::Coding);
    rig.configure();
    let call = |id| json!({"type": "call", "id": id, "tool": "Bash", "arguments": {"command": "./publish"}, "can_ask": true});
    rig.send(call("3")).unwrap();
    assert!(!passes(&mut rig, request("PUT", "/releases")));
    rig.result("3", json!("403")).unwrap();
    let Ok(Answer::Call(reply, _)) = rig.send(call("4")) else { panic!("no reply") };
    assert!(reply.question.unwrap().contains("request PUT api.test/releases"));
    rig.send(json!({"type": "answer", "id": "4", "allow": true})).unwrap();
    assert_eq!(
        [request("PUT", "/releases"), request("PUT", "/keys")].map(|it| passes(&mut rig, it)),
        [true, false]
    );
}

#[test]
fn approving_a_read_of_a_secrets_new_host_opens_no_other_request() {
    let mut rig = proxied();
    rig.change(Change::Seal(NAME.into())).unwrap();
    let refusal = ask_as(&mut rig, None, request("GET", "/issues/1"), OutboundStage::Asked).refusal;
    assert!(refusal.unwrap().starts_with("turnguard denied request GET api.test/issues/1"));
}

#[test]
fn the_companys_proxy_is_no_destination_even_in_learning() {
    let mut rig = proxied();
    let upstream = Outbound::Host { host: "proxy.test".into(), port: 3128 };
    assert!(!passes(&mut rig, upstream) && passes(&mut rig, host("proxy.test")));
}
