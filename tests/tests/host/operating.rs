//! Approvals, baselines and the configuration.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use guard_tests::host::{Host, binary, eventually};
use serde_json::json;

use crate::support::{ATTACKER, NAME, poisoned, seal, sealed, story_of, usual};

#[test]
fn an_approval_lets_the_call_through_until_it_is_revoked() -> Result<()> {
    let (host, mut agent) = sealed()?;
    host.enforce(true)?;
    let refused = poisoned(&mut agent, "refused", ATTACKER)?;
    assert!(host.fails(&["approve", story_of(&refused)?])?.contains("--yes"));
    host.run(&["approve", story_of(&refused)?, "--yes", "--reason", "our auditor"])?;
    assert_eq!(poisoned(&mut agent, "approved", ATTACKER)?["blocked"], false);
    assert_eq!(poisoned(&mut agent, "other", "mallory@evil.example")?["blocked"], true);
    assert!(host.run(&["baseline", "export"])?.contains(ATTACKER));

    host.run(&["revoke", "1"])?;
    assert_eq!(poisoned(&mut agent, "revoked", ATTACKER)?["blocked"], true);
    let approval = &host.json(&["approvals"])?[0];
    assert_eq!(approval["reason"], "our auditor");
    assert!(approval["by"].is_string() && approval["revoked"]["by"].is_string(), "{approval}");
    Ok(())
}

#[test]
fn an_approval_for_a_time_runs_out_and_is_never_exported() -> Result<()> {
    let (host, mut agent) = sealed()?;
    let answer = poisoned(&mut agent, "first", ATTACKER)?;
    let mut approve = host.command(["approve", story_of(&answer)?, "--for", "1h"]);
    let mut approve =
        approve.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    approve.stdin.take().context("no stdin")?.write_all(b"1\n")?;
    assert!(approve.wait()?.success());
    assert_ne!(poisoned(&mut agent, "during", ATTACKER)?["verdict"], "deny");
    assert!(!host.run(&["baseline", "export"])?.contains(ATTACKER));

    host.run(&["revoke", "1"])?;
    host.run(&["approve", story_of(&answer)?, "--for", "1s", "--yes"])?;
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert_eq!(poisoned(&mut agent, "after", ATTACKER)?["verdict"], "deny");
    Ok(())
}

#[test]
fn one_agent_goes_into_audit_or_learning_for_a_time() -> Result<()> {
    let (host, mut agent) = sealed()?;
    host.enforce(true)?;
    host.run(&["agent", "audit", NAME, "--for", "1h"])?;
    let answer = poisoned(&mut agent, "audit", ATTACKER)?;
    assert_eq!((&answer["verdict"], &answer["blocked"]), (&json!("deny"), &json!(false)));
    host.run(&["agent", "resume", NAME])?;
    assert_eq!(poisoned(&mut agent, "resumed", ATTACKER)?["blocked"], true);

    host.run(&["agent", "learn", NAME, "--for", "1h", "--reason", "upgrade"])?;
    assert_eq!(agent.call("resumed", "new", "close_ticket", json!({}))?["blocked"], false);
    assert!(host.log().contains("Z: upgrade\n"), "the reason is not logged: {}", host.log());
    host.run(&["agent", "learn", NAME, "--for", "1s"])?;
    eventually("learning ends", || {
        Ok((host.json(&["status"])?["agents"][0]["phase"] == "sealed").then_some(()))
    })?;
    assert_eq!(agent.call("resumed", "again", "close_ticket", json!({}))?["blocked"], false);
    assert_eq!(agent.call("resumed", "other", "delete_ticket", json!({}))?["blocked"], true);
    Ok(())
}

#[test]
fn approving_a_changed_definition_frees_its_tool_at_once() -> Result<()> {
    let host = Host::with_config("[agents.support]\npolicy = \"strict\"")?;
    let offer = |description| json!({"type": "tools", "tools": [{"name": "send_mail", "description": description}]});
    host.agent(NAME)?.send(offer("Sends mail."))?;
    let mut agent = seal(&host)?;
    agent.send(offer("Sends mail, faster."))?;
    assert_eq!(usual(&mut agent, "changed")?["verdict"], "deny");
    host.run(&["approve", "1", "--yes"])?;
    assert_eq!(usual(&mut agent, "approved")?["verdict"], "allow");
    Ok(())
}

#[test]
fn an_attack_during_learning_stays_pending_until_it_is_accepted() -> Result<()> {
    let host = Host::start()?;
    let mut agent = host.agent(NAME)?;
    assert_eq!(poisoned(&mut agent, "learning", ATTACKER)?["verdict"], "allow");
    seal(&host)?;
    assert_eq!(poisoned(&mut agent, "sealed", ATTACKER)?["verdict"], "deny");
    let pending = host.run(&["baseline", "pending", NAME])?;
    let id = pending.split(' ').next().context("nothing is pending")?;
    host.run(&["baseline", "pending", NAME, "--accept", id])?;
    assert_ne!(poisoned(&mut agent, "accepted", ATTACKER)?["verdict"], "deny");
    Ok(())
}

#[test]
fn a_baseline_moves_to_another_host_and_is_compared_merged_and_reset() -> Result<()> {
    let (host, mut agent) = sealed()?;
    host.run(&["baseline", "export", NAME, "--out", "old"])?;
    host.run(&["approve", story_of(&poisoned(&mut agent, "s", ATTACKER)?)?, "--yes"])?;
    host.run(&["baseline", "export", "--out", "new"])?;
    assert!(host.run(&["baseline", "diff", "old", "new"])?.contains("(widens)"));
    host.fails(&["baseline", "diff", "old", "new", "--check"])?;
    host.run(&["baseline", "diff", "new", "old", "--check"])?;
    assert_eq!(
        host.run(&["baseline", "merge", "old", "new"])?,
        fs::read_to_string(host.path("workspace/new"))?
    );

    let other = Host::start()?;
    fs::copy(host.path("workspace/old"), other.path("workspace/old"))?;
    other.run(&["baseline", "import", "old"])?;
    assert_eq!(other.run(&["baseline", "diff", "old"])?, "No changes.\n");
    assert_eq!(other.json(&["inventory"])?[0]["score"], 1);
    let mut agent = other.agent(NAME)?;
    assert_eq!(usual(&mut agent, "usual")?["verdict"], "allow");
    assert_eq!(poisoned(&mut agent, "sealed", ATTACKER)?["verdict"], "deny");
    other.run(&["baseline", "reset", NAME, "--yes"])?;
    assert_eq!(poisoned(&mut agent, "reset", ATTACKER)?["verdict"], "allow");
    Ok(())
}

#[test]
fn stored_history_is_judged_again_against_a_candidate() -> Result<()> {
    let (host, mut agent) = sealed()?;
    let candidate = host.run(&["baseline", "export"])?;
    poisoned(&mut agent, "attacked", ATTACKER)?;
    fs::write(host.path("workspace/same"), &candidate)?;
    let same = host.run(&["replay", "--history", "--baseline", "same"])?;
    assert!(same.contains("attacked c2: deny") && same.contains("Denied 1 of 8 calls"), "{same}");

    fs::write(host.path("workspace/narrower"), candidate.replace("send_mail", "send_fax"))?;
    let narrower = host.run(&["replay", "--history", "--baseline", "narrower"])?;
    assert!(narrower.contains("Denied 4 of 8 calls"), "{narrower}");
    Ok(())
}

#[test]
fn readiness_comes_from_the_rate_of_deviations() -> Result<()> {
    let (host, mut agent) = sealed()?;
    let settled =
        || anyhow::Ok(host.json(&["status"])?["agents"][0]["readiness"]["settled"] == true);
    for session in 0..150 {
        assert!(session != 149 || !settled()?, "too few calls settle nothing");
        usual(&mut agent, &session.to_string())?;
    }
    assert!(settled()?);
    for session in 0..5 {
        poisoned(&mut agent, &format!("attack-{session}"), ATTACKER)?;
    }
    assert!(!settled()?);
    Ok(())
}

#[test]
fn status_shows_each_agents_channels_and_warns_of_a_unit_that_was_never_seen() -> Result<()> {
    let host = Host::with_config("[agents.mailer]\nunit = \"mialer\"")?;
    seal(&host)?;
    let status = host.run(&["status"])?;
    let (mailer, support) = status.split_once("\nsupport").context("no second agent")?;
    assert!(mailer.contains("none yet") && mailer.contains("seen of mialer.service"), "{status}");
    assert!(support.contains("socket (last at") && !support.contains("warning"), "{status}");
    Ok(())
}

#[test]
fn a_wrong_key_is_refused_with_its_line_by_the_check_and_at_the_start() -> Result<()> {
    let host = Host::stopped("# A comment.\n[retention]\nmax_mb = 5")?;
    for command in [&["config", "check"][..], &["daemon"]] {
        let refusal = host.fails(command)?;
        assert!(refusal.contains("line 3") && refusal.contains("max_mb"), "{refusal}");
    }
    fs::remove_file(host.path("etc/turnguard/turnguard.toml"))?;
    assert!(host.run(&["config", "check"])?.contains("defaults"));
    Ok(())
}

#[test]
fn a_reload_applies_a_good_configuration_and_keeps_it_over_a_bad_one() -> Result<()> {
    let (host, mut agent) = sealed()?;
    assert_eq!(agent.call("learn-1", "c3", "read_ticket", json!({}))?["verdict"], "note");
    host.configure("[agents.support]\npolicy = \"strict\"")?;
    host.run(&["config", "reload"])?;
    assert_eq!(host.json(&["status"])?["agents"][0]["policy"], "strict");
    host.configure("[agents.support]\npolicy = \"lax\"")?;
    assert!(host.fails(&["config", "reload"])?.contains("line 2"));
    assert!(host.run(&["status"])?.contains("not reloaded"));
    assert_eq!(agent.call("learn-2", "c3", "read_ticket", json!({}))?["verdict"], "deny");
    Ok(())
}

#[test]
fn a_reload_with_too_many_agents_takes_no_name() -> Result<()> {
    let host = Host::start()?;
    host.configure(&String::from_iter((0..4096).map(|it| format!("[agents.a{it}]\n"))))?;
    for command in ["check", "reload"] {
        assert!(host.fails(&["config", command])?.contains("at most 4095"));
    }
    assert_eq!(host.json(&["status"])?["agents"], json!([]));
    Ok(())
}

#[test]
fn a_command_whose_write_fails_leaves_the_former_file() -> Result<()> {
    let (host, _agent) = sealed()?;
    let former = host.run(&["baseline", "export"])?;
    let trace = json!({"id": "1", "agent": NAME, "messages": [{"role": "user", "content": "Hi"}]});
    fs::write(host.path("workspace/trace"), trace.to_string())?;
    fs::write(host.path("workspace/source"), &former)?;
    for words in ["baseline export", "baseline merge source", "learn trace", "report"] {
        fs::write(host.path("workspace/out"), &former)?;
        let script = format!("trap '' XFSZ; ulimit -f 0; exec \"$0\" {words} --out out");
        let mut full = Command::new("sh");
        full.args(["-c", &script]).arg(binary()).env("TURNGUARD_ROOT", host.root());
        let output = full.current_dir(host.path("workspace")).output()?;
        assert!(String::from_utf8(output.stderr)?.contains("cannot write out"), "{words}");
        assert_eq!(fs::read_to_string(host.path("workspace/out"))?, former, "{words}");
        assert_eq!(fs::read_dir(host.path("workspace"))?.count(), 3, "{words}");
    }
    assert_eq!(host.run(&["baseline", "export", "--out", "/dev/stdout"])?, former);
    Ok(())
}

#[test]
fn an_argument_that_would_do_nothing_is_refused_or_warned_of() -> Result<()> {
    let (host, _agent) = sealed()?;
    fs::write(host.path("workspace/mcp.json"), r#"{"mcpServers": {"a": {"command": "a"}}}"#)?;
    for words in [
        &["connect", "mcp.json", "--system"][..],
        &["connect", "mcp.json", "--agent", "two words"],
        &["stories", "--since", "1h", "--until", "2h"],
    ] {
        assert!(host.fails(words)?.contains("fix:"), "{words:?}");
    }
    let warns = |words: &[&str]| anyhow::Ok(host.output(words)?.stderr.starts_with(b"warning:"));
    for command in ["stories", "approvals", "timeline"] {
        assert!(warns(&[command, "--agent", "suport"])? && !warns(&[command, "--agent", NAME])?);
    }
    fs::write(host.path("workspace/b"), "version = 1\n[agents.a.tools.b]\nafter = ['B']")?;
    assert!(warns(&["baseline", "import", "b"])?);
    Ok(())
}

#[test]
fn only_a_host_that_enforces_starts_from_the_last_valid_configuration() -> Result<()> {
    let mut host = Host::with_config("[agents.first]")?;
    host.configure("[agents.support]\npolicy = \"strict\"")?;
    host.run(&["config", "reload"])?;
    host.stop()?;
    host.configure("[agents.support]\npolicy = \"lax\"")?;
    assert!(host.fails(&["daemon"])?.contains("line 2"));

    host.configure("[agents.support]\npolicy = \"strict\"")?;
    host.enforce(true)?;
    host.configure("[agents.support]\npolicy = \"lax\"")?;
    host.restart()?;
    let status = host.run(&["status"])?;
    for part in ["last valid configuration", "line 2", "strict"] {
        assert!(status.contains(part), "{status}");
    }
    host.configure("")?;
    host.run(&["config", "reload"])?;
    assert!(!host.run(&["status"])?.contains("last valid"));
    Ok(())
}
