//! The layers of precedent, an operator's changes, and who may run an agent.

use std::time::Duration;

use jiff::SignedDuration;

use super::rig::{NAME, TIMEOUT};
use super::*;
use crate::baseline::{export, parse};
use crate::ids::ApprovalId;
use crate::settings::User;
use crate::status::ExemptionKind;

fn denied() -> Rig {
    let mut rig = Rig::sealed(Policy::Balanced);
    rig.ticket("Hello.");
    assert_eq!(mail(&mut rig), Verdict::Deny);
    rig
}

fn mail(rig: &mut Rig) -> Verdict {
    rig.verdict("send_mail", json!({"to": STRANGER}))
}

fn approval(rig: &Rig, lasting: Option<Duration>) -> Change {
    Change::Approve { story: Box::new(rig.story(1)), chosen: vec![1], lasting, reason: None }
}

#[test]
fn an_approval_ends_when_it_is_revoked_or_its_time_is_up_and_leaves_nothing_behind() {
    let mut rig = denied();
    let learned = rig.disk.baseline.clone();
    rig.change(approval(&rig, None)).unwrap();
    rig.crash();
    assert_ne!(mail(&mut rig), Verdict::Deny);
    rig.change(Change::Revoke(ApprovalId(1))).unwrap();
    assert_eq!(mail(&mut rig), Verdict::Deny);
    rig.change(approval(&rig, Some(Duration::from_secs(60)))).unwrap();
    rig.wait(59);
    assert_ne!(mail(&mut rig), Verdict::Deny);
    rig.wait(1);
    assert_eq!((mail(&mut rig), &rig.disk.baseline), (Verdict::Deny, &learned));
}

#[test]
fn the_configuration_overrides_trust_prompts_only_while_it_says_so() {
    let mut rig = denied();
    rig.prompt(&format!("Mail {STRANGER}."));
    let exported = export(&rig.guard.baselines(None).unwrap());
    for (trust, verdict) in [(Some(false), Verdict::Deny), (None, Verdict::Note)] {
        rig.config.trust_prompts = trust;
        rig.configure();
        rig.change(Change::Exempt { agent: NAME.into(), exemption: None, reason: None }).unwrap();
        rig.restart();
        assert_eq!(mail(&mut rig), verdict);
        assert_eq!(export(&rig.guard.baselines(None).unwrap()), exported);
    }
}

#[test]
fn calls_are_answered_while_a_change_is_being_stored_and_one_that_fails_changes_nothing() {
    let mut rig = denied();
    rig.slow = Some(Default::default());
    let changes = [approval(&rig, None), approval(&rig, None)];
    let [first, second] = changes
        .map(|change| rig.post(|request| Input::Change { request, change, by: "root".into() }));
    assert_eq!(mail(&mut rig), Verdict::Deny);
    assert_eq!(rig.slow.replace(Default::default()).unwrap().len(), 1);
    rig.feed(Input::Committed(Err(anyhow::anyhow!("the disk is full"))));
    assert!(rig.answers[&first].is_err());
    assert_eq!(mail(&mut rig), Verdict::Deny);
    rig.release();
    assert!(matches!(&rig.answers[&second], Ok(Answer::Approval(it)) if it.id == ApprovalId(1)));
    assert_ne!(mail(&mut rig), Verdict::Deny);
}

#[test]
fn no_write_of_the_former_state_follows_a_change_that_is_being_stored() {
    let mut rig = Rig::learning();
    rig.verdict("before", json!({}));
    rig.slow = Some(Default::default());
    rig.post(|request| Input::Change {
        request,
        change: Change::Seal(NAME.into()),
        by: "root".into(),
    });
    rig.verdict("during", json!({}));
    rig.wait(60);
    assert!(rig.disk.baseline.is_none());
    rig.release();
    rig.restart();
    assert!(rig.disk.agent.as_ref().unwrap().sealed_at.is_some());
    assert_eq!(Vec::from_iter(rig.baseline().tools()), ["before", "during"]);
}

#[test]
fn a_name_belongs_to_its_first_user_or_to_those_who_are_listed() {
    let mut rig = Rig::learning();
    let claims = |rig: &mut Rig, name: &str, uid, names: &[&str]| {
        let caller = Caller {
            uid,
            privileged: uid == 0,
            names: names.iter().map(|&it| it.into()).collect(),
        };
        rig.ask(|request| Input::Claim {
            profile: None,
            request,
            name: name.parse().unwrap(),
            caller,
            probes_fault: None,
        })
        .is_ok()
    };
    assert_eq!(
        [1000, 1001, 1000, 0].map(|uid| claims(&mut rig, NAME, uid, &[])),
        [true, false, true, true]
    );
    (rig.config.users, rig.enforcing) = (Some(vec![User::Name("bo".into())]), true);
    rig.configure();
    assert!(claims(&mut rig, NAME, 1001, &["bo"]) && !claims(&mut rig, NAME, 1000, &[]));
    assert!(!claims(&mut rig, "new", 1000, &[]) && claims(&mut rig, "new", 0, &[]));
}

#[test]
fn a_clock_that_is_set_neither_shortens_nor_lengthens_a_time() {
    for days in [-100, 100] {
        let mut rig = denied();
        let minute = Duration::from_secs(60);
        rig.change(approval(&rig, Some(minute))).unwrap();
        let exemption = Some((ExemptionKind::Audit, 2 * minute));
        rig.change(Change::Exempt { agent: NAME.into(), exemption, reason: None }).unwrap();
        rig.call("open", "query", json!({"table": "tickets"}));
        let by = SignedDuration::from_hours(24 * days);
        rig.now += by;
        rig.feed(Input::ClockMoved(by));

        rig.wait(59);
        assert_ne!(mail(&mut rig), Verdict::Deny);
        rig.wait(60);
        assert_eq!(mail(&mut rig), Verdict::Deny);
        let denial = |rig: &mut Rig, id| rig.call(id, "send_mail", json!({"to": "x@far.example"}));
        assert!(!denial(&mut rig, "audited").blocked);
        rig.send(json!({"type": "cancel", "id": "audited"})).unwrap();
        rig.wait(1);
        let story = denial(&mut rig, "enforced");
        assert!(story.blocked);
        let open_calls = |rig: &Rig| rig.guard.statuses(rig.now)[0].open_calls;
        rig.wait(TIMEOUT - 121);
        assert_eq!(open_calls(&rig), 1);
        rig.wait(1);
        assert_eq!(open_calls(&rig), 0);

        rig.now += by;
        rig.feed(Input::ClockMoved(by));
        assert_eq!(denial(&mut rig, "folded").story, story.story);
        rig.now += FOLDING + SignedDuration::from_secs(1);
        assert_ne!(denial(&mut rig, "anew").story, story.story);
    }
}

#[test]
fn a_stored_label_that_does_nothing_is_told_until_it_is_imported_again() {
    let mut rig = Rig::sealed(Policy::Balanced);
    let sealed = rig.baseline();
    rig.disk.baseline = rig.disk.baseline.map(|it| it.replace("\".[].from", "\"[].from"));
    rig.crash();
    assert!(rig.warnings().contains("do nothing"));
    let exported = export(&rig.guard.baselines(None).unwrap());
    rig.change(Change::Import(parse(&exported).unwrap())).unwrap();
    assert_eq!((rig.warnings(), rig.baseline()), (String::new(), sealed));
}
