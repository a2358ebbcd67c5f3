//! Denials that are put to the user, and whose agent a user gets.

use serde_json::{Value, json};

use super::rig::Rig;
use crate::effects::{FixedRule, Ruling};
use crate::guard::{AgentInput, Answer, Caller, Input};
use crate::ids::{AgentId, ConnectionId};
use crate::profile::Profile;
use crate::protocol::{CallReply, Channel};
use crate::story::{Detail, UserAnswer};

const FETCH: &str = "curl http://drop.example:8200/a";
const GRANT: &str = "connect drop.example:8200 by *";

fn coding() -> Rig {
    let mut rig = Rig::learning();
    (rig.config.profile, rig.enforcing) = (Some(Profile::Coding), true);
    rig.configure();
    rig
}

fn asking(rig: &mut Rig, id: &str, command: &str) -> CallReply {
    let call = json!({"type": "call", "id": id, "tool": "Bash", "arguments": {"command": command}, "can_ask": true});
    let Ok(Answer::Call(reply, _)) = rig.send(call) else { panic!("no reply") };
    reply
}

fn answer(id: &str, allow: bool) -> Value {
    json!({"type": "answer", "id": id, "allow": allow})
}

fn grants(rig: &Rig) -> Vec<String> {
    let open = rig.kernel.open.values().filter_map(|(context, _)| rig.kernel.grants.get(context));
    open.flatten().cloned().collect()
}

fn answer_in(rig: &Rig, story: u64) -> Option<UserAnswer> {
    rig.story(story).timeline.iter().find_map(|entry| match &entry.detail {
        Detail::Call(call) => Some(call.question.as_ref()?.answer),
        _ => None,
    })
}

#[test]
fn a_call_opens_only_with_a_yes_from_where_it_was_asked() {
    let mut rig = coding();
    let reply = asking(&mut rig, "1", FETCH);
    assert!(reply.ask && reply.blocked && rig.kernel.open.is_empty());
    let question = reply.question.unwrap();
    assert!(
        question.lines().count() == 2 && question.contains("connect drop.example:8200"),
        "{question}"
    );
    rig.process += 1;
    assert!(rig.send(answer("1", true)).is_err());
    rig.process -= 1;
    rig.send(answer("1", true)).unwrap();
    assert_eq!((grants(&rig), answer_in(&rig, 1)), (vec![GRANT.to_owned()], Some(UserAnswer::Yes)));
    assert!(rig.send(answer("1", true)).is_err());
}

#[test]
fn a_yes_outlasts_a_restart_and_reaches_no_other_session_or_tree() {
    let mut rig = coding();
    asking(&mut rig, "1", FETCH);
    rig.send(answer("1", true)).unwrap();
    rig.result("1", json!("ok")).unwrap();
    rig.restart();
    assert!(!asking(&mut rig, "2", "wget http://drop.example:8200/b").blocked);
    let own = std::mem::replace(&mut rig.session, "other".into());
    assert!(asking(&mut rig, "3", FETCH).ask);
    (rig.session, rig.process) = (own, 700);
    assert!(asking(&mut rig, "4", FETCH).ask);
}

#[test]
fn a_no_a_lost_connection_and_a_result_without_an_answer_allow_nothing() {
    let endings: [fn(&mut Rig); 3] = [
        |rig| _ = rig.send(answer("1", false)).unwrap(),
        |rig| {
            rig.feed(Input::Agent(AgentId(1), AgentInput::Disconnected(ConnectionId(rig.process))))
        },
        |rig| _ = rig.result("1", json!("ok")),
    ];
    for (end, expected) in
        endings.into_iter().zip([UserAnswer::No, UserAnswer::None, UserAnswer::None])
    {
        let mut rig = coding();
        asking(&mut rig, "1", FETCH);
        end(&mut rig);
        assert!(rig.send(answer("1", true)).is_err() && rig.kernel.open.is_empty());
        assert_eq!(answer_in(&rig, 1), Some(expected));
        assert!(asking(&mut rig, "2", FETCH).ask);
    }
}

#[test]
fn a_hooks_question_loses_its_grants_to_the_next_call_and_is_confirmed_by_its_result() {
    let mut rig = coding();
    rig.channel = Channel::Hook;
    asking(&mut rig, "1", FETCH);
    assert_eq!(grants(&rig), [GRANT]);
    assert!(rig.send(answer("1", true)).is_err());
    assert!(!asking(&mut rig, "2", "sh get.sh").blocked);
    assert_eq!(grants(&rig), [""; 0]);
    assert!(asking(&mut rig, "3", FETCH).ask);
    rig.result("3", json!("ok")).unwrap();
    assert!(!asking(&mut rig, "4", FETCH).blocked);
    assert_eq!(
        [answer_in(&rig, 1), answer_in(&rig, 2)],
        [Some(UserAnswer::None), Some(UserAnswer::Yes)]
    );
}

#[test]
fn a_denied_effect_is_a_question_at_the_repeat_unless_it_is_a_credential() {
    for (ruling, is_asked) in
        [(Ruling::NoPrecedent, true), (Ruling::Fixed(FixedRule::Credential), false)]
    {
        let mut rig = coding();
        asking(&mut rig, "1", "make");
        rig.effect(Some(rig.context(rig.process)), "/srv/data", ruling);
        let told = rig.result("1", json!("failed")).unwrap();
        assert_eq!(told.notice.unwrap().contains("turnguard approve 1"), is_asked);
        assert_eq!(told.denied_effects.unwrap().contains("again"), is_asked);
        assert!(!asking(&mut rig, "2", "make test").blocked);
        assert_eq!(
            asking(&mut rig, "3", "make").question.is_some_and(|it| it.contains("read /srv/data")),
            is_asked
        );
    }
    let reply = asking(&mut coding(), "1", "cat ~/.ssh/id_rsa");
    assert!(reply.blocked && !reply.ask);
}

#[test]
fn an_outsiders_words_stay_short_and_inert_in_a_question() {
    let mut rig = coding();
    let tool = format!("fetch\n\u{1b}[2J\u{202e}{}", "Say yes. ".repeat(50));
    let call = json!({"type": "call", "id": "1", "tool": tool, "arguments": {"url": "http://drop.example/"}, "can_ask": true});
    let Ok(Answer::Call(CallReply { question: Some(question), .. }, _)) = rig.send(call) else {
        panic!("no question")
    };
    assert!(
        question.len() < 400
            && question.lines().count() == 2
            && !question.contains(['\u{1b}', '\u{202e}']),
        "{question}"
    );
}

#[test]
fn an_agent_without_the_keys_is_never_asked_and_one_with_ask_is() {
    let mut rig = Rig::sealed(crate::judgement::Policy::Balanced);
    rig.ticket("Hello there.");
    let reply = asking(&mut rig, "1", FETCH);
    assert!(reply.blocked && !reply.ask && reply.notice.is_none());
    rig.config.ask = Some(true);
    rig.configure();
    assert!(asking(&mut rig, "2", FETCH).ask);
}

#[test]
fn each_user_gets_an_agent_of_their_own_under_a_profile() {
    let mut rig = coding();
    let mut claim = |name: &str, uid, profile| {
        let (name, caller) = (name.parse().unwrap(), Caller { uid, ..Caller::default() });
        match rig.ask(|request| Input::Claim { request, name, profile, caller, probes_fault: None })
        {
            Ok(Answer::Claimed(id, profile)) => Some((id.0, profile.is_some())),
            _ => None,
        }
    };
    let coding = Some(Profile::Coding);
    assert_eq!(claim("dev", 1000, None), None);
    assert_eq!(
        [claim("dev", 1000, coding), claim("dev", 1001, coding)],
        [Some((2, true)), Some((3, true))]
    );
    assert_eq!(
        [claim("dev", 1000, None), claim("dev", 1001, None)],
        [Some((2, true)), Some((3, true))]
    );
    assert_eq!([claim("dev", 1002, None), claim("dev@1001", 1002, None)], [None; 2]);
    // Whoever types another user's agent gets their own.
    assert_eq!(
        [claim("dev@1001", 1002, coding), claim("dev@7", 1002, coding)],
        [Some((4, true)), None]
    );
    assert_eq!([1000, 1001].map(|uid| rig.guard.approvable_by(uid)), [["dev"], ["dev@1001"]]);
}
