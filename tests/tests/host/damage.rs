//! State that was lost or damaged, and clocks that are wrong.

mod clocks;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use guard_tests::host::{Host, eventually};
use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::json;

use crate::support::{ATTACKER, NAME, ids, poisoned, sealed, story_of, usual};

const AUDITOR: &str = "auditor@partner.example";

fn state(host: &Host, name: &str) -> PathBuf {
    host.path("var/lib/turnguard").join(name)
}

fn sql(host: &Host, statements: &str) -> Result<()> {
    Ok(rusqlite::Connection::open(state(host, "turnguard.db"))?.execute_batch(statements)?)
}

fn overwrite(host: &Host, name: &str, at: u64, length: usize) -> Result<()> {
    Ok(File::options()
        .write(true)
        .open(state(host, name))?
        .write_all_at(&vec![0xaa; length], at)?)
}

/// The host's warnings and its agents'.
fn warnings(host: &Host) -> Result<String> {
    let status = host.json(&["status"])?;
    let owners = status["agents"].as_array().into_iter().flatten().chain([&status]);
    let all = owners.flat_map(|it| it["warnings"].as_array()).flatten();
    Ok(Vec::from_iter(all.filter_map(|it| it.as_str())).join("\n"))
}

fn is_blocked(host: &Host, session: &str, to: &str) -> Result<bool> {
    Ok(poisoned(&mut host.agent(NAME)?, session, to)?["blocked"] == true)
}

/// Under enforce, with an approval that holds and one that was revoked. The daemon was killed, so all is in the log.
fn crashed() -> Result<Host> {
    let (mut host, mut agent) = sealed()?;
    for to in [AUDITOR, ATTACKER] {
        host.run(&["approve", story_of(&poisoned(&mut agent, to, to)?)?, "--yes"])?;
    }
    host.run(&["revoke", "2"])?;
    host.run(&["baseline", "export", "--out", "exported"])?;
    host.enforce(true)?;
    host.kill();
    Ok(host)
}

fn fill_disk(host: &Host) -> Result<()> {
    let limit = Rlimit { current: Some(0), maximum: None };
    Ok(prlimit(Some(host.pid()?), Resource::Fsize, limit).map(drop)?)
}

#[test]
fn no_damage_to_the_database_changes_a_verdict_or_reuses_a_story_id_and_each_is_told() -> Result<()>
{
    type Damage = fn(&Host) -> Result<()>;
    let damages: [Damage; 17] = [
        |host| Ok(fs::remove_file(state(host, "turnguard.db"))?),
        |host| Ok(fs::write(state(host, "turnguard.db"), "")?),
        |host| Ok(fs::remove_file(state(host, "turnguard.db-wal"))?),
        |host| overwrite(host, "turnguard.db-wal", 0, 32),
        |host| {
            let log = File::options().write(true).open(state(host, "turnguard.db-wal"))?;
            Ok(log.set_len(log.metadata()?.len() - 5 * 4096)?)
        },
        |host| sql(host, "VACUUM").and_then(|()| overwrite(host, "turnguard.db", 0, 100)),
        |host| sql(host, "VACUUM").and_then(|()| overwrite(host, "turnguard.db", 8192, 65_536)),
        |host| sql(host, "VACUUM").and_then(|()| overwrite(host, "turnguard.db", 44, 4)),
        |host| sql(host, "PRAGMA user_version = 0"),
        |host| sql(host, "PRAGMA user_version = -1"),
        |host| sql(host, "DROP TABLE sessions"),
        |host| sql(host, "DELETE FROM baselines"),
        |host| sql(host, "UPDATE baselines SET body = '{'"),
        |host| sql(host, "DELETE FROM agents"),
        |host| sql(host, "UPDATE agents SET body = json_remove(body, '$.sealed_at')"),
        |host| sql(host, "UPDATE approvals SET body = 'x'"),
        |host| sql(host, "UPDATE approvals SET body = json_remove(body, '$.revoked')"),
    ];
    for (number, damage) in damages.into_iter().enumerate() {
        let mut host = crashed()?;
        damage(&host)?;
        // As after a boot, the run folder knows nothing.
        fs::remove_file(host.path("run/turnguard/agent.support.json"))?;
        host.restart()?;
        let told = warnings(&host)?;
        assert!(told.contains("turnguard.db") && told.contains("fix:"), "{number}: {told}");
        assert_eq!(host.run(&["baseline", "diff", "exported"])?, "No changes.\n", "{number}");
        let attack = poisoned(&mut host.agent(NAME)?, "attack", ATTACKER)?;
        assert_eq!((&attack["blocked"], story_of(&attack)?), (&json!(true), "3"), "{number}");
        assert!(!is_blocked(&host, "approved", AUDITOR)?, "{number}");

        for entry in fs::read_dir(state(&host, ""))?.flatten() {
            if entry.file_name().to_string_lossy().contains(".damaged-") {
                fs::remove_file(entry.path())?;
            }
        }
        host.restart()?;
        assert!(!warnings(&host)?.contains("fix:"), "{number}: {}", warnings(&host)?);
    }
    Ok(())
}

#[test]
fn the_stories_of_a_database_that_is_put_aside_are_kept() -> Result<()> {
    let mut host = crashed()?;
    sql(&host, "DROP TABLE contexts")?;
    host.restart()?;
    assert!(warnings(&host)?.contains("turnguard.db.damaged-"));
    assert_eq!(ids(&host, &[])?, ["2", "1"]);
    host.run(&["story", "1"]).map(drop)
}

#[test]
fn a_deleted_state_folder_leaves_the_agent_sealed_under_its_own_id_until_an_import() -> Result<()> {
    let mut host = crashed()?;
    fs::remove_dir_all(state(&host, ""))?;
    host.configure("[agents.newcomer]")?;
    host.restart()?;
    host.restart()?;
    assert!(warnings(&host)?.contains("baseline import"));
    assert!(is_blocked(&host, "attack", ATTACKER)? && is_blocked(&host, "approved", AUDITOR)?);
    let database = rusqlite::Connection::open(state(&host, "turnguard.db"))?;
    let first = database.query_row("SELECT name FROM agents WHERE id = 1", [], |row| row.get(0));
    assert_eq!(first, Ok(NAME.to_owned()));

    host.run(&["baseline", "import", "exported"])?;
    assert!(!warnings(&host)?.contains("fix:"));
    assert_eq!(usual(&mut host.agent(NAME)?, "usual")?["verdict"], "allow");
    assert!(is_blocked(&host, "again", ATTACKER)?);
    Ok(())
}

#[test]
fn in_audit_a_deleted_state_folder_starts_afresh_and_says_so() -> Result<()> {
    let mut host = crashed()?;
    host.enforce(false)?;
    fs::remove_dir_all(state(&host, ""))?;
    host.restart()?;
    assert!(warnings(&host)?.contains("was deleted, with 1 agents"));
    assert_eq!(host.json(&["status"])?["agents"], json!([]));
    Ok(())
}

#[test]
fn enforce_after_an_empty_start_is_told_until_an_agent_is_sealed() -> Result<()> {
    let host = Host::start()?;
    let told = || anyhow::Ok(warnings(&host)?.matches("was empty at this start").count());
    assert_eq!(told()?, 0);
    host.enforce(true)?;
    assert_eq!(told()?, 1);
    fs::write(host.path("workspace/new"), "version = 1\n[agents.new]")?;
    host.run(&["baseline", "import", "new"])?;
    assert_eq!(told()?, 0);
    Ok(())
}

#[test]
fn the_baselines_copy_alone_keeps_an_agent_sealed() -> Result<()> {
    for is_deleted in [false, true] {
        let mut host = crashed()?;
        let copy = state(&host, "agent.support.json");
        fs::remove_file(host.path("run/turnguard/agent.support.json"))?;
        if is_deleted {
            fs::remove_file(copy)?;
            sql(&host, "DELETE FROM agents; DELETE FROM baselines; DELETE FROM approvals")?;
        } else {
            fs::write(copy, "{")?;
            sql(&host, "UPDATE agents SET body = json_remove(body, '$.sealed_at', '$.changes')")?;
        }
        host.restart()?;
        let told = warnings(&host)?;
        assert!(told.contains("baseline seal support"), "{told}");
        assert_eq!(told.contains("agent.support.json"), !is_deleted, "{told}");
        assert!(is_blocked(&host, "attack", ATTACKER)?);
        assert_eq!(usual(&mut host.agent(NAME)?, "usual")?["verdict"], "allow");
    }
    Ok(())
}

#[test]
fn a_lost_record_of_the_clock_ends_timed_relief_for_good_and_nothing_else() -> Result<()> {
    for is_deleted in [false, true] {
        let (mut host, mut agent) = sealed()?;
        host.run(&["approve", story_of(&poisoned(&mut agent, "1", AUDITOR)?)?, "--yes"])?;
        let story = poisoned(&mut agent, "2", ATTACKER)?;
        host.run(&["approve", story_of(&story)?, "--yes", "--for", "1h"])?;
        host.run(&["agent", "audit", NAME, "--for", "1h"])?;
        host.enforce(true)?;
        host.stop()?;
        let path = state(&host, "clock.json");
        if is_deleted { fs::remove_file(path) } else { fs::write(path, "{") }?;
        for (round, count) in [("first", 1), ("second", 0)] {
            host.restart()?;
            assert_eq!(warnings(&host)?.matches("fix:").count(), count, "{}", warnings(&host)?);
            assert!(is_blocked(&host, round, ATTACKER)?);
            assert!(!is_blocked(&host, &format!("{round}-approved"), AUDITOR)?);
        }
    }
    Ok(())
}

#[test]
fn a_backup_from_before_a_revocation_does_not_undo_it() -> Result<()> {
    let mut host = crashed()?;
    let (folder, backup) = (state(&host, ""), host.path("backup"));
    fs::create_dir(&backup)?;
    for entry in fs::read_dir(&folder)?.flatten() {
        fs::copy(entry.path(), backup.join(entry.file_name()))?;
    }
    host.restart()?;
    assert!(!is_blocked(&host, "approved", AUDITOR)?);
    host.run(&["revoke", "1"])?;
    host.stop()?;
    fs::remove_dir_all(&folder)?;
    fs::rename(backup, folder)?;
    host.restart()?;
    assert!(is_blocked(&host, "revoked", AUDITOR)?);
    assert!(warnings(&host)?.contains("baseline seal support"));
    host.run(&["baseline", "seal", NAME, "--yes"])?;
    assert!(!warnings(&host)?.contains("baseline seal support"));
    assert_eq!(usual(&mut host.agent(NAME)?, "usual")?["verdict"], "allow");
    Ok(())
}

#[test]
fn one_agent_that_is_damaged_everywhere_stays_sealed_and_harms_no_other() -> Result<()> {
    let mut host = crashed()?;
    host.restart()?;
    let exported = fs::read_to_string(host.path("workspace/exported"))?;
    fs::write(host.path("workspace/other"), exported.replace(NAME, "other"))?;
    host.run(&["baseline", "import", "other"])?;
    host.stop()?;
    sql(
        &host,
        "UPDATE agents SET body = '{}' WHERE id = 1; DELETE FROM baselines WHERE agent = 1",
    )?;
    let copies = ["agent.support.json", "baseline.support.json"].map(|it| state(&host, it));
    for copy in copies.into_iter().chain([host.path("run/turnguard/agent.support.json")]) {
        fs::write(copy, "{")?;
    }
    host.restart()?;
    assert!(is_blocked(&host, "attack", ATTACKER)?);
    assert_eq!(usual(&mut host.agent("other")?, "usual")?["verdict"], "allow");
    assert!(warnings(&host)?.contains("baseline reset support"));
    host.run(&["baseline", "reset", NAME, "--yes"])?;
    assert!(!warnings(&host)?.contains("baseline reset support"));
    assert!(!is_blocked(&host, "learning", ATTACKER)?);
    Ok(())
}

#[test]
fn a_lost_key_is_replaced_and_told_and_can_be_put_back() -> Result<()> {
    let mut host = crashed()?;
    let path = state(&host, "host.key");
    let secret = fs::read(&path)?;
    host.restart()?;
    let public = host.run(&["receipt", "key"])?;
    for is_deleted in [true, false] {
        if is_deleted { fs::remove_file(&path) } else { fs::write(&path, b"\xff") }?;
        host.restart()?;
        assert!(warnings(&host)?.contains("host.key was missing or damaged"));
        assert_ne!(host.run(&["receipt", "key"])?, public);
        assert!(is_blocked(&host, &is_deleted.to_string(), ATTACKER)?);
    }
    fs::write(&path, secret)?;
    host.restart()?;
    assert_eq!(host.run(&["receipt", "key"])?, public);
    Ok(())
}

#[test]
fn state_that_cannot_be_reached_is_named_with_a_fix() -> Result<()> {
    for name in ["turnguard.db", "host.key"] {
        let host = Host::stopped("")?;
        fs::create_dir_all(state(&host, name))?;
        let error = host.fails(&["daemon"])?;
        assert!(error.contains(name) && error.contains("fix:"), "{error}");
    }
    Ok(())
}

#[test]
fn a_database_that_is_deleted_under_the_daemon_is_told_and_takes_no_change() -> Result<()> {
    let (mut host, _agent) = sealed()?;
    host.enforce(true)?;
    fs::remove_file(state(&host, "turnguard.db"))?;
    eventually("status tells", || Ok(warnings(&host)?.contains("was deleted").then_some(())))?;
    assert!(host.fails(&["agent", "audit", NAME, "--for", "1h"])?.contains("restart turnguard"));
    host.restart()?;
    assert!(is_blocked(&host, "attack", ATTACKER)?);
    assert_eq!(usual(&mut host.agent(NAME)?, "usual")?["verdict"], "allow");
    Ok(())
}

#[test]
fn the_id_of_a_story_that_met_a_full_disk_is_not_given_out_again() -> Result<()> {
    let (mut host, mut agent) = sealed()?;
    fill_disk(&host)?;
    assert_eq!(poisoned(&mut agent, "full", ATTACKER)?["story"], json!(null));
    host.restart()?;
    assert_eq!(poisoned(&mut host.agent(NAME)?, "later", AUDITOR)?["story"], "2");
    Ok(())
}

#[test]
fn an_import_that_cannot_be_stored_introduces_no_learning_agent() -> Result<()> {
    let host = Host::start()?;
    fs::write(host.path("workspace/new"), "version = 1\n[agents.new]")?;
    fill_disk(&host)?;
    assert!(host.fails(&["baseline", "import", "new"])?.contains("was not made"));
    let status = host.json(&["status"])?;
    assert_eq!(status["agents"].as_array().context("not a list")?.len(), 0);
    Ok(())
}
