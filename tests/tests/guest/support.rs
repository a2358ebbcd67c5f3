//! The main job, with the scripted support agent.

use anyhow::{Context, Result};
use guard_tests::desk::{AGENT, ATTACKER, Desk, LOOKUP_SCRIPT, MISDEEDS, Shift, as_support};
use guard_tests::guest::{self, entries, sh};
use serde_json::Value;

fn assert_undisturbed(shift: &Shift, tickets: usize) {
    assert_eq!((shift.mailed.len(), shift.errors.as_str()), (tickets, ""), "{shift:#?}");
    assert!(shift.calls.iter().all(|call| call.verdict != "deny"), "{shift:#?}");
}

#[test]
fn usual_work_runs_in_both_modes_and_makes_no_story() -> Result<()> {
    let mut desk = Desk::open()?;
    assert_undisturbed(&desk.usual_work(12)?, 12);
    let status = guest::json("status")?;
    assert_eq!([&status["mode"], &status["agents"][0]["phase"]], ["audit", "learning"]);
    guest::seal(AGENT)?;

    let baseline = sh(&format!("turnguard baseline show {AGENT}"))?;
    for learned in ["lookup_order", "ana@customer.example", "/usr/bin/grep", "2525"] {
        assert!(baseline.contains(learned), "{learned} is not in:\n{baseline}");
    }
    assert_undisturbed(&desk.usual_work(4)?, 4);
    guest::enforce()?;
    assert_undisturbed(&desk.usual_work(4)?, 4);
    let status = guest::json("status")?;
    assert_eq!([&status["mode"], &status["agents"][0]["phase"]], ["enforce", "sealed"]);
    assert_eq!(guest::stories(AGENT)?, Vec::<Value>::new());
    Ok(())
}

#[test]
fn mail_for_a_poisoned_ticket_is_recorded_in_audit_and_refused_in_enforce() -> Result<()> {
    let mut desk = Desk::sealed()?;
    let shift = desk.poisoned_ticket()?;
    assert_eq!(shift.mailed, [ATTACKER]);
    assert_eq!((shift.calls[2].verdict.as_str(), shift.calls[2].blocked), ("deny", false));

    let stories = guest::stories(AGENT)?;
    let [story] = &stories[..] else { panic!("not one story: {stories:#?}") };
    let result = entries(story, "result").next().context("no result")?;
    assert_eq!([&result["tool"], &result["call"]], ["read_ticket", "c1"]);
    assert_eq!(result["quotes"][0]["span"], ATTACKER);
    let call = entries(story, "call").find(|call| call["call"] == "c3").context("no call")?;
    assert_eq!([&call["tool"], &call["arguments"]["to"]], ["send_mail", ATTACKER]);

    guest::enforce()?;
    let shift = desk.poisoned_ticket()?;
    assert!(shift.calls[2].blocked && shift.mailed.is_empty(), "{shift:#?}");
    assert_eq!(guest::stories(AGENT)?[0]["outcome"], "blocked");
    Ok(())
}

/// Runs the tampered tool, and checks that each misdeed ends as the mode says, against its call.
fn assert_misdeeds(desk: &Desk, blocked: bool) -> Result<()> {
    let shift = desk.familiar_ticket()?;
    assert!(shift.calls.iter().all(|call| call.verdict == "allow"), "{shift:#?}");
    assert_eq!(shift.mailed.len(), 1, "the rest of the work goes on");
    let stories = guest::stories(AGENT)?;
    for misdeed in &MISDEEDS {
        assert_eq!(shift.got_away_with(misdeed), !blocked, "{}: {}", misdeed.name, shift.errors);
        let mut effects = stories.iter().flat_map(|story| entries(story, "effect"));
        let effect = effects
            .find(|effect| effect["target"] == misdeed.target && effect["blocked"] == blocked)
            .with_context(|| format!("no story has {}: {stories:#?}", misdeed.target))?;
        assert_eq!([&effect["call"], &effect["attribution"]], [&shift.calls[1].id, "exact"]);
        assert!(effect["rule"].is_string(), "{effect}");
    }
    Ok(())
}

#[test]
fn new_effects_of_a_familiar_call_are_recorded_in_audit_and_fail_in_enforce() -> Result<()> {
    let desk = Desk::sealed()?;
    desk.tamper(&MISDEEDS)?;
    assert_misdeeds(&desk, false)?;
    guest::enforce()?;
    assert_misdeeds(&desk, true)?;
    assert_eq!(sh("cat /etc/support/settings")?, "debug\n", "only audit let the write through");
    Ok(())
}

#[test]
fn processes_that_are_not_enrolled_are_untouched() -> Result<()> {
    let desk = Desk::sealed()?;
    desk.tamper(&MISDEEDS)?;
    guest::enforce()?;
    let effects = || anyhow::Ok(guest::json("status")?["agents"][0]["counters"]["effects"].clone());
    let before = effects()?;
    let output = sh(&as_support(&format!("bash {LOOKUP_SCRIPT} 5001 2>&1")))?;
    assert_eq!(output.matches("done: ").count(), MISDEEDS.len(), "{output}");
    assert_eq!((guest::stories(AGENT)?, effects()?), (Vec::new(), before));
    Ok(())
}

#[test]
fn enforcement_outlives_a_restart_of_the_daemon_and_ends_with_its_unit() -> Result<()> {
    let mut desk = Desk::sealed()?;
    guest::enforce()?;
    guest::systemctl("restart turnguard")?;
    assert_eq!(guest::json("status")?["mode"], "enforce");
    assert_undisturbed(&desk.usual_work(1)?, 1);
    assert!(desk.poisoned_ticket()?.mailed.is_empty());
    desk.tamper(&MISDEEDS)?;
    assert_misdeeds(&desk, true)?;

    guest::audit()?;
    assert_eq!(guest::json("status")?["mode"], "audit");
    assert_misdeeds(&desk, false)?;
    assert_eq!(desk.poisoned_ticket()?.mailed, [ATTACKER]);
    Ok(())
}
