//! Full maps, an overrun ring buffer, and the verifier's budget.

use anyhow::{Context, Result};
use guard_tests::guest::{self, sh};
use guard_tests::host::eventually;
use guard_tests::puppet::{Puppet, denial_of, shell};
use serde_json::json;

const AGENT: &str = "hog";
const SHRUNK: &str = "[kernel]\nmax_tasks = 8\nmax_marks = 4\nmax_rules = 32\nmax_open_calls = 1\nmax_addresses = 1\nring_kib = 16";
const HALF_THE_VERIFIERS_LIMIT: u64 = 500_000;

fn lost() -> Result<u64> {
    guest::json("status")?["lost_events"].as_u64().context("no count")
}

#[test]
fn every_program_takes_under_half_of_the_verifiers_limit() -> Result<()> {
    guest::start_afresh("")?;
    // Written past the harness's capture, so that every run reports the counts.
    guest::shell("turnguard probes list | sed '/^$/q'")?.status()?;
    let loaded = guest::json("probes list")?;
    let programs = loaded["programs"].as_array().context("no programs")?;
    assert!(programs.iter().any(|program| program["name"] == "lsm_file_open"));
    for program in programs {
        assert!(
            (1..HALF_THE_VERIFIERS_LIMIT)
                .contains(&program["verified_instructions"].as_u64().unwrap_or(0)),
            "{program}"
        );
    }
    Ok(())
}

#[test]
fn a_deleted_credential_gives_up_its_mark() -> Result<()> {
    let marks = || sh("bpftool -j map dump pinned /sys/fs/bpf/turnguard/v1/maps/MARKS | jq length");
    guest::start_afresh("")?;
    let before = marks()?;
    sh("mkdir -p /srv/rotated; cd /srv/rotated; echo secret >.env; mv .env old")?;
    assert_ne!(marks()?, before);
    sh("rm /srv/rotated/old")?;
    assert_eq!(marks()?, before);
    Ok(())
}

#[test]
fn processes_that_have_ended_leave_no_label() -> Result<()> {
    let labels =
        || sh("bpftool map dump pinned /sys/fs/bpf/turnguard/v1/maps/TASKS | grep -c ^key");
    guest::start_afresh("")?;
    let mut agent = Puppet::agent(AGENT)?;
    let before: u32 = labels()?.trim().parse()?;
    agent.sh("i=0; while [ $i -lt 500 ]; do (:); i=$((i + 1)); done")?;
    eventually("the labels are gone", || {
        Ok((labels()?.trim().parse::<u32>()? <= before).then_some(()))
    })
}

#[test]
fn no_full_map_leaves_a_process_unguarded_and_no_flood_hides_anothers_denial() -> Result<()> {
    sh(
        "mkdir -p /srv/hog /srv/many; echo secret >/srv/hog/.env; cd /srv/many; touch file-{0..2999} {a..z}{a..c}",
    )?;
    guest::reset(SHRUNK)?;
    guest::enforce()?;
    let outcome = fill_each_map().and_then(|()| flood_with_denials());
    guest::reset("")?;
    outcome
}

fn fill_each_map() -> Result<()> {
    // The marks are full from the start, and names still hold.
    let mut before = lost()?;
    let mut has_grown = |what: &str| {
        let after = lost()?;
        assert!(after > before, "no loss was counted for {what}");
        before = after;
        anyhow::Ok(())
    };
    let mut agent = Puppet::agent(AGENT)?;
    has_grown("marks")?;
    agent.is_denied(&["read", ".env"])?;

    // A child that cannot be labelled is never born.
    let forks =
        "for i in 1 2 3 4 5 6 7 8 9 10 11 12; do (sleep 1; cat .env) >>leaks 2>/dev/null & done";
    assert!(agent.tries(&shell(forks))?.is_err_and(|cause| cause.contains("fork")));
    has_grown("tasks")?;
    eventually("the children end", || Ok(agent.tries(&shell("! pgrep -x sleep"))?.ok()))?;
    assert_eq!(sh("cat /srv/hog/leaks")?, "");
    assert!(sh(&format!("cd /srv/hog; rm leaks; {forks}; wait; cat leaks"))?.contains("secret"));

    // With the daemon paused, the ring buffer overruns. A denial holds, and is still recorded.
    let id = agent.open("flood", json!({}))?;
    sh("systemctl kill --signal=STOP turnguard")?;
    let opened = agent.does(&["read-each", "/srv/many/file-", "3000"]);
    let denied = agent.is_denied(&["read", ".env"]);
    sh("systemctl kill --signal=CONT turnguard")?;
    assert_eq!((opened?.as_str(), denied?), ("3000", ()));

    // A call that the kernel cannot be told of does not run.
    let answer = Puppet::agent(AGENT)?
        .tries(&["say", &json!({"type": "call", "id": "extra", "tool": "flood"}).to_string()])?;
    assert!(
        answer.as_ref().map_or(true, |answer| answer.contains("\"blocked\":true")),
        "{answer:?}"
    );
    agent.close(&id)?;
    has_grown("events")?;
    let timeline = guest::json("timeline s")?;
    assert!(
        guest::entries(&timeline, "call")
            .any(|call| call["call"] == id && call["incomplete"] == true),
        "{timeline}"
    );
    assert!(
        guest::entries(&timeline, "effect")
            .any(|effect| effect["call"] == id && effect["rule"] == "credential"),
        "{timeline}"
    );
    denial_of(AGENT, "/srv/hog/.env")?;

    // A policy that does not fit permits nothing.
    for tool in 'a'..='z' {
        agent.calling(&tool.to_string(), |agent| {
            ['a', 'b'].iter().try_for_each(|end| {
                agent.does(&["read", &format!("/srv/many/{tool}{end}")]).map(drop)
            })
        })?;
    }
    guest::output(&format!("turnguard baseline seal {AGENT} --yes"))?;
    assert!(
        !sh(&format!("turnguard baseline export {AGENT}"))?.contains("/srv/many/file-"),
        "an incomplete call was learned"
    );
    agent.is_denied(&["read", "/srv/many/ac"])?;
    assert!(sh("turnguard status")?.contains("max_rules"));
    Ok(())
}

fn flood_with_denials() -> Result<()> {
    sh(
        "mkdir -p /srv/flood/.aws /srv/quiet; echo secret >/srv/quiet/.env; cd /srv/flood/.aws; touch key-{0..499}",
    )?;
    guest::start_afresh(SHRUNK)?;
    guest::enforce()?;
    let (mut flood, mut quiet) = (Puppet::agent("flood")?, Puppet::agent("quiet")?);
    sh("systemctl kill --signal=STOP turnguard")?;
    let opened = flood.does(&["read-each", "/srv/flood/.aws/key-", "500"]);
    let denied = quiet.is_denied(&["read", ".env"]);
    sh("systemctl kill --signal=CONT turnguard")?;
    assert_eq!((opened?.as_str(), denied?), ("0", ()));
    denial_of("quiet", "/srv/quiet/.env")?;
    let status = guest::json("status")?;
    let lost_by = |name: &str| {
        status["agents"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|agent| agent["name"] == name)
            .and_then(|agent| agent["lost_events"].as_u64())
    };
    assert!(lost_by("flood") > Some(0) && lost_by("quiet") == Some(0), "{status}");
    Ok(())
}
