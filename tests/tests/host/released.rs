//! What each release stored, and how it answered, must hold in this one. `fixtures/released` has a folder for each.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use guard_tests::host::Host;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
struct Answer {
    command: String,
    output: Value,
}

fn releases() -> Result<Vec<PathBuf>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/released");
    let releases: Vec<_> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).collect();
    assert!(!releases.is_empty());
    Ok(releases)
}

/// An object may gain members, and nothing else may change.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn a_released_database_opens_whole_and_gives_the_same_answers() -> Result<()> {
    for release in releases()? {
        let mut host = Host::stopped("[retention]\nstory_days = 100000\nhistory_days = 100000")?;
        fs::create_dir_all(host.path("var/lib/turnguard"))?;
        io::copy(
            &mut GzDecoder::new(File::open(release.join("turnguard.db.gz"))?),
            &mut File::create(host.path("var/lib/turnguard/turnguard.db"))?,
        )?;
        host.restart()?;
        assert!(!host.log().contains("clock.json"), "{}", host.log());
        for line in fs::read_to_string(release.join("answers.jsonl"))?.lines() {
            let Answer { command, output } = serde_json::from_str(line)?;
            let now: Value = host.run(&command.split(' ').collect::<Vec<_>>())?.parse()?;
            assert!(keeps(&now, &output), "`{command}` gave\n{output}\nand now gives\n{now}");
        }
        let (stories, approvals) = (host.json(&["stories"])?, host.json(&["approvals"])?);
        let holds = |it: &&Value| it["revoked"].is_null() && it["until"].is_null();
        let approved = Vec::from_iter(
            approvals.as_array().context("no list")?.iter().filter(holds).map(|it| &it["story"]),
        );
        assert!(!approved.is_empty());
        for story in stories.as_array().context("no list")? {
            assert_eq!(
                story["state"],
                if approved.contains(&&story["id"]) { "approved" } else { "open" }
            );
            assert!(story["rule"] != "new_destination" || story["severity"] == "high", "{story}");
        }
        let exported = release.join("baseline.toml");
        let changes = host.json(&["baseline", "diff", exported.to_str().context("no text")?])?;
        assert_eq!(changes, Value::Array(Vec::new()));

        let receipt: Value = host.run(&["receipt", "show", "echoed"])?.parse()?;
        let digest = receipt["manifest_digest"].as_str().context("no digest")?;
        assert_eq!(host.run(&["receipt", "show", &digest[..12]])?.parse::<Value>()?, receipt);
        let stored =
            host.run(&["replay", "--history", "--baseline", &exported.display().to_string()])?;
        assert!(stored.contains("Denied ") && !stored.contains(" of 0 calls"), "{stored}");
        // A session that had results then is not fresh now.
        let verdict = |session| {
            let call = host.agent("support")?.call(session, "new", "wipe", Value::Null)?;
            anyhow::Ok(call["verdict"].clone())
        };
        assert_eq!([verdict("ticket-101-384")?, verdict("fresh")?], ["deny", "note"]);
    }
    Ok(())
}

#[test]
fn released_configuration_baselines_and_receipts_are_accepted() -> Result<()> {
    for release in releases()? {
        let host = Host::start()?;
        let file = |name: &str| release.join(name).display().to_string();
        assert!(host.run(&["config", "check", &file("turnguard.toml")])?.contains("is valid"));
        host.run(&["baseline", "import", &file("baseline.toml"), "--yes"])?;
        assert_eq!(host.json(&["status"])?["agents"][0]["phase"], "sealed");
        let verified =
            host.run(&["receipt", "verify", &file("receipt.json"), "--key", &file("key")])?;
        assert!(verified.starts_with("valid"), "{verified}");
    }
    Ok(())
}

/// A line of a socket transcript: a message with its answer, or a command that an operator ran in between.
#[derive(Deserialize)]
#[serde(untagged)]
enum TranscriptLine {
    Exchange { send: Value, answer: Value },
    Command { command: String },
}

#[test]
fn released_socket_messages_get_the_same_answers() -> Result<()> {
    for release in releases()? {
        let host = Host::start()?;
        let mut agent = host.agent("support")?;
        for line in fs::read_to_string(release.join("socket.jsonl"))?.lines() {
            match serde_json::from_str(line)? {
                TranscriptLine::Command { command } => {
                    host.run(&command.split(' ').collect::<Vec<_>>())?;
                }
                TranscriptLine::Exchange { send, mut answer } => {
                    let now = agent.send_line(send.to_string().as_bytes())?;
                    // One differs with each start of the daemon, and the other's wording is for people.
                    for free in ["instance", "error"] {
                        if let Some(then) = answer.get_mut(free) {
                            *then = now.get(free).with_context(|| format!("{now}"))?.clone();
                        }
                    }
                    assert!(keeps(&now, &answer), "{send} got\n{answer}\nand now gets\n{now}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_released_marker_counts_under_its_released_attestation() -> Result<()> {
    for release in releases()? {
        let host = Host::stopped("")?;
        let inspect = |more: &[&Path]| {
            let mut command = host.command(["inspect", "--require-markers", "--json"]);
            command.args(more).stdin(File::open(release.join("marker.json"))?);
            anyhow::Ok(serde_json::from_slice::<Value>(&command.output()?.stdout)?)
        };
        let attested = inspect(&[Path::new("--config"), &release.join("attestation.toml")])?;
        assert_eq!(attested["attestation"]["standing"], "valid");
        assert_eq!(attested["verdict"], "MARKED_REFLECTION_SAFE");
        assert_eq!(inspect(&[])?["verdict"], "UNMARKED_REFLECTION_QUARANTINE");
    }
    Ok(())
}
