//! Bad input to the installed daemon.

use std::fs;

use anyhow::Result;
use guard_tests::guest::{self, CONFIG, SOCKET, sh};
use guard_tests::host::{Agent, RELAY};
use serde_json::json;

fn connect() -> Result<Agent> {
    let mut command =
        guest::shell(r#"cd /tmp; exec turnguard run --agent relay -- perl -e "$0" "$1""#)?;
    command.args([RELAY, SOCKET]);
    Agent::spawn(command)
}

#[test]
fn a_bad_line_gets_an_error_and_harms_no_other_connection() -> Result<()> {
    guest::start_afresh("")?;
    let daemon = sh("systemctl show --value --property=MainPID turnguard")?;
    let mut bystander = connect()?;
    bystander.call("s", "open", "search", json!({}))?;

    let oversized = format!(r#"{{"v":1,"type":"prompt","text":"{}"}}"#, "a".repeat(17 << 20));
    let nested = "[".repeat(100_000);
    let lines: [&[u8]; 6] = [
        b"not json",
        b"\xff\xfe\0",
        br#"{"v":1,"type":"call"}"#,
        br#"{"v":99,"type":"prompt","session":"s","text":""}"#,
        nested.as_bytes(),
        oversized.as_bytes(),
    ];
    for (line, number) in lines.into_iter().zip(1..) {
        let answer = connect()?.send_line(line)?;
        assert!(answer["ok"] == false && answer["error"].is_string(), "line {number}: {answer}");
    }

    bystander.result("s", "open", json!("still served"))?;
    assert_eq!(sh("systemctl show --value --property=MainPID turnguard")?, daemon);
    Ok(())
}

#[test]
fn a_wrong_configuration_key_is_refused_with_its_line() -> Result<()> {
    guest::start_afresh("")?;
    fs::write(CONFIG, "# A comment.\n[kernel]\nprobs = true\n")?;
    let refusal = guest::fails("turnguard config check")?;
    assert!(refusal.contains("probs") && refusal.contains("line 3"), "{refusal}");

    guest::fails("systemctl reload turnguard")?;
    assert_eq!(guest::json("status")?["mode"], "audit", "a refused reload leaves the daemon up");
    guest::fails("systemctl restart turnguard")?;
    assert!(guest::journal().contains("line 3"));
    guest::start_afresh("")
}
