//! Agents in pods, and sessions as spans.

use serde_json::json;

use super::rig::{AGENT, NAME, Rig};
use crate::effects::Ruling;
use crate::guard::{Answer, Caller, Input};
use crate::ids::{AgentId, StoryId, TreeId};
use crate::judgement::Policy;
use crate::pods::Container;
use crate::spans::SpanSubject;
use crate::story::Pod;

fn run_in_pod(rig: &mut Rig, agent: &str, uid: &str) -> Result<AgentId, String> {
    let pod = Pod { namespace: "team".into(), uid: uid.into(), ..Pod::default() };
    let container = Container {
        id: "c".into(),
        agent: agent.parse().unwrap(),
        cgroup: String::new(),
        workspace: None,
        pod,
    };
    match rig.ask(|request| Input::Containers(request, vec![(TreeId(0), container)])) {
        Ok(Answer::Containers(mut all)) => all.remove("c").unwrap(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_story_names_its_pod_and_folds_only_within_it() {
    let mut rig = Rig::sealed(Policy::Balanced);
    for uid in ["one", "one", "two"] {
        assert_eq!(run_in_pod(&mut rig, NAME, uid), Ok(AGENT));
        rig.effect(None, "/etc/new", Ruling::NoPrecedent);
        rig.wait(3);
    }
    let pods = rig.disk.stories.values().map(|it| it.0.headline.pod.clone().unwrap().uid);
    assert_eq!(Vec::from_iter(pods), ["one", "two"]);
}

#[test]
fn a_pod_and_a_user_of_its_node_never_share_a_name() {
    let mut rig = Rig::learning();
    let claim = |rig: &mut Rig, name: &str| {
        let (name, caller) = (name.parse().unwrap(), Caller { uid: 1000, ..Caller::default() });
        rig.ask(|request| Input::Claim { request, name, profile: None, caller, probes_fault: None })
            .is_ok()
    };
    assert!(claim(&mut rig, "team.users") && run_in_pod(&mut rig, "team.users", "").is_err());
    assert!(run_in_pod(&mut rig, "team.pods", "").is_ok() && !claim(&mut rig, "team.pods"));
}

#[test]
fn one_namespace_cannot_use_up_the_nodes_names() {
    let mut rig = Rig::learning();
    let taken = (0..300).filter(|it| run_in_pod(&mut rig, &format!("team.{it}"), "").is_ok());
    assert_eq!(taken.count(), 256);
    assert!(run_in_pod(&mut rig, "team.0", "").is_ok());
}

#[test]
fn a_session_ends_as_a_span_over_its_turns_and_calls_once_it_pauses() {
    let mut rig = Rig::sealed(Policy::Strict);
    rig.ticket("Hello");
    assert!(rig.call("new", "wipe", json!({})).blocked);
    rig.call("slow", "read_file", json!({}));
    rig.wait(30);
    assert!(rig.spans.iter().all(|it| it.subject != SpanSubject::Session));
    rig.send(json!({"type": "cancel"})).unwrap();
    rig.wait(12);

    let parent = |id| &rig.spans.iter().find(|it| Some(it.id) == id).unwrap().subject;
    let lines = rig.spans.iter().map(|span| match (&span.subject, span.parent) {
        (SpanSubject::Call(call), id) => {
            format!("{} {:?} in {:?}", call.tool, call.failure, parent(id))
        }
        (own, None) => format!("{own:?} {:#}", span.end.duration_since(span.start)),
        (own, id) => format!("{own:?} in {:?}", parent(id)),
    });
    let expected = [
        "query None in Turn(1)",
        "wipe Some(\"blocked\") in Turn(2)",
        "Turn(1) in Session",
        "read_file Some(\"no_result\") in Turn(2)",
        "Turn(2) in Session",
        "Session 31s",
    ];
    assert_eq!(Vec::from_iter(lines), expected);
    assert!(matches!(&rig.spans[1].subject, SpanSubject::Call(it) if it.story == Some(StoryId(1))));
}
