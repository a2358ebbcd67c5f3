//! Severity, trials, what learning holds back, and undo.

use std::time::Duration;

use serde_json::{Value, json};

use super::rig::{AGENT, NAME, Rig};
use crate::Verdict;
use crate::effects::{Effect, FixedRule, Operation, Place, Process, Ruling, Target};
use crate::guard::Change;
use crate::ids::ApprovalId;
use crate::judgement::Policy;
use crate::severity::Severity;
use crate::status::ExemptionKind;

fn effect(operation: Operation, target: &str, ruling: Ruling) -> Effect {
    let target = match target.starts_with('/') {
        true => Target::Path { path: target.into(), place: Place::Filesystem, below: 0 },
        false => {
            Target::Host { name: Some(target.into()), address: [192, 0, 2, 1].into(), port: 443 }
        }
    };
    let process = Process { program: Some("/usr/bin/ps".into()), ..Process::default() };
    Effect { operation, target, process, ruling, blocked: ruling.denies(), attempt: false }
}

/// Says whether the call ran as a trial. As the kernel would, that lets through what only lacks precedent.
fn run(rig: &mut Rig, arguments: Value, effects: &[Effect]) -> bool {
    rig.wait(1);
    let id = rig.now.to_string();
    assert!(!rig.call(&id, "read_file", arguments).blocked);
    let context = rig.context(1);
    let is_trial = rig.kernel.grants.get(&context).is_some_and(|it| it.contains(&"trial".into()));
    for effect in effects {
        let blocked = effect.blocked && !(is_trial && effect.ruling == Ruling::NoPrecedent);
        rig.report(Some(context), Effect { blocked, ..effect.clone() });
    }
    rig.result(&id, json!("done")).unwrap();
    assert!(rig.kernel.grants.is_empty());
    is_trial
}

fn retry(rig: &mut Rig, story: u64) {
    let story = Box::new(rig.story(story));
    let calls = story.clone().into_story(Vec::new()).fingerprints();
    rig.change(Change::Retry { story, calls, lasting: None, reason: None }).unwrap();
}

fn rules(rig: &Rig) -> String {
    Vec::from_iter(rig.baseline().footprint("read_file").unwrap().rules().map(String::from))
        .join(", ")
}

fn accept_all(rig: &mut Rig) {
    let pending = rig.baseline().pending().map(|it| it.id.clone()).collect();
    rig.change(Change::Accept { agent: NAME.into(), pending }).unwrap();
}

fn undo(rig: &mut Rig) {
    let point = rig.disk.undo_points[&rig.guard.latest_change(NAME).unwrap().1].clone();
    assert_eq!(point.agent, AGENT);
    rig.change(Change::Undo(point)).unwrap();
}

#[test]
fn severity_follows_the_stake_and_the_outsider_who_never_folds_into_honest_work() {
    let (mut rig, credential) =
        (Rig::sealed(Policy::Balanced), Ruling::Fixed(FixedRule::Credential));
    let tar = effect(Operation::Exec, "/usr/bin/tar", Ruling::NoPrecedent);
    rig.ticket("Look into /srv/other/plan.txt, /srv/app/.env and https://drop.example/a.");
    for (path, effect) in [
        ("a", effect(Operation::Read, "/proc/1/environ", credential)),
        ("a", effect(Operation::Read, "/srv/plan.txt", Ruling::NoPrecedent)),
        ("a", tar.clone()),
        ("a", effect(Operation::Read, "/home/ana/.ssh/key", credential)),
        ("/srv/other/plan.txt", tar),
        ("a", effect(Operation::Connect, "drop.example", Ruling::NoPrecedent)),
        ("a", effect(Operation::Read, "/srv/app/.env", credential)),
    ] {
        run(&mut rig, json!({"path": path}), &[effect]);
    }
    use Severity::*;
    assert_eq!(
        Vec::from_iter(rig.disk.stories.values().map(|it| it.0.headline.severity)),
        [Low, Low, Medium, High, High, High, Critical]
    );
}

#[test]
fn a_trial_is_for_each_call_of_its_story_once_and_teaches_nothing_until_it_is_accepted() {
    let mut rig = Rig::sealed(Policy::Balanced);
    let effects = ["/usr/bin/tar", "/usr/bin/gzip"]
        .map(|it| effect(Operation::Exec, it, Ruling::NoPrecedent));
    let path = |it| json!({"path": it});
    assert!(!run(&mut rig, path("a"), &effects[..1]) && !run(&mut rig, path("b"), &effects[..1]));
    retry(&mut rig, 1);
    rig.restart();
    assert!(!run(&mut rig, path("c"), &[]) && run(&mut rig, path("a"), &effects));
    rig.wait(2);
    rig.crash();
    assert_eq!([run(&mut rig, path("a"), &[]), run(&mut rig, path("b"), &[])], [false, true]);
    assert_eq!(
        (rules(&rig), rig.baseline().pending().count(), rig.disk.stories.len()),
        ("read {path}".into(), 1, 1)
    );
    accept_all(&mut rig);
    assert_eq!(rules(&rig), "read {path}, exec /usr/bin/gzip, exec /usr/bin/tar");
}

#[test]
fn a_trial_opens_nothing_beside_another_call_or_once_it_is_revoked() {
    let (mut rig, arguments) = (Rig::sealed(Policy::Balanced), || json!({"path": "a"}));
    let denied = [effect(Operation::Exec, "/usr/bin/tar", Ruling::NoPrecedent)];
    run(&mut rig, arguments(), &denied);
    retry(&mut rig, 1);
    rig.call("other", "query", json!({"table": "tickets"}));
    assert!(!run(&mut rig, arguments(), &[]));
    rig.result("other", json!([])).unwrap();
    rig.call("trial", "read_file", arguments());
    let alone = rig.context(1);
    rig.call("later", "query", json!({"table": "tickets"}));
    assert_eq!(Vec::from_iter(rig.kernel.grants.keys()), [&alone]);
    rig.result("later", json!([])).unwrap();
    assert_eq!(Vec::from_iter(rig.kernel.grants.keys()), [&alone]);
    rig.prompt("Never mind.");
    assert!(rig.kernel.grants.is_empty());

    rig.restart();
    run(&mut rig, arguments(), &denied);
    retry(&mut rig, 2);
    rig.change(Change::Revoke(ApprovalId(2))).unwrap();
    assert!(!run(&mut rig, arguments(), &[]));
}

#[test]
fn a_denied_call_runs_once_and_its_deviation_is_pending() {
    let (mut rig, mail) = (Rig::sealed(Policy::Strict), || json!({"to": "new@partner.example"}));
    rig.ticket("Where is my parcel?");
    assert_eq!(rig.verdict("forward", mail()), Verdict::Deny);
    retry(&mut rig, 1);
    assert_eq!(
        [rig.verdict("forward", mail()), rig.verdict("forward", mail())],
        [Verdict::Note, Verdict::Deny]
    );
    assert!(!rig.baseline().knows_tool("forward"));
    accept_all(&mut rig);
    assert!(rig.baseline().knows_tool("forward"));
}

#[test]
fn a_window_holds_back_an_outsiders_host_and_a_planted_program_and_can_be_undone() {
    let mut rig = Rig::sealed(Policy::Balanced);
    let exemption = Some((ExemptionKind::Learning, Duration::from_secs(60)));
    rig.change(Change::Exempt { agent: NAME.into(), exemption, reason: None }).unwrap();
    rig.prompt("Use given.example.");
    rig.ticket("Tell drop.example and given.example, and keep /srv/tools/helper.");
    use Operation::{Connect, Create, Exec};
    let seen = [
        (Connect, "drop.example"),
        (Connect, "given.example"),
        (Connect, "own.example"),
        (Create, "/usr/local/bin/up"),
        (Exec, "/usr/local/bin/up"),
        (Create, "/srv/tools/helper"),
        (Exec, "/srv/tools/helper"),
        (Exec, "/usr/bin/tar"),
    ];
    run(
        &mut rig,
        json!({"path": "a"}),
        &seen.map(|(operation, target)| effect(operation, target, Ruling::Learning)),
    );
    rig.wait(60);
    let learned = "read {path}, exec /usr/bin/tar, connect given.example:443 by /usr/bin/ps, connect own.example:443 by /usr/bin/ps";
    assert_eq!(rules(&rig), learned);
    let window = rig.guard.window(NAME).unwrap();
    let start = *rig.disk.undo_points[&window.start].clone();
    let report = window.report(start).to_string();
    assert!(
        ["free text named drop.example", "may write /usr/local/bin/up", "+ desk", "own.example"]
            .iter()
            .all(|it| report.contains(it)),
        "{report}"
    );

    accept_all(&mut rig);
    assert!(rules(&rig).contains("drop.example") && rules(&rig).contains("exec /srv/tools/helper"));
    undo(&mut rig);
    assert_eq!(rules(&rig), learned);
    rig.restart();
    undo(&mut rig);
    assert_eq!((rules(&rig), rig.baseline().pending().count()), ("read {path}".into(), 0));
}

#[test]
fn undo_takes_back_a_reset_and_then_an_approval() {
    let mut rig = Rig::sealed(Policy::Balanced);
    run(
        &mut rig,
        json!({"path": "a"}),
        &[effect(Operation::Exec, "/usr/bin/tar", Ruling::NoPrecedent)],
    );
    let story = Box::new(rig.story(1));
    rig.change(Change::Approve { story, chosen: vec![1], lasting: None, reason: None }).unwrap();
    rig.change(Change::Reset(NAME.into())).unwrap();
    undo(&mut rig);
    assert!(rules(&rig).contains("tar") && rig.disk.agent.as_ref().unwrap().sealed_at.is_some());
    undo(&mut rig);
    assert_eq!((rules(&rig), rig.guard.approved_stories(rig.now).len()), ("read {path}".into(), 0));
}
