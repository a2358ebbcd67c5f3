//! The installed package, inside a guest. Tests run one at a time, as root.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host::eventually;

pub const CONFIG: &str = "/etc/turnguard/turnguard.toml";
pub const PACKAGE: &str = "/mnt/turnguard.deb";
pub const SOCKET: &str = "/run/turnguard/agent.sock";

/// `script` under `bash -eu -o pipefail`. These tests change the whole machine, so outside a guest
/// this is an error.
pub fn shell(script: &str) -> Result<Command> {
    ensure!(
        Path::new("/etc/turnguard-guest").exists(),
        "this is not a guest\n  fix: run these tests with `cargo xtask guest`"
    );
    let mut command = Command::new("bash");
    command.args(["-eu", "-o", "pipefail", "-c", script]);
    Ok(command)
}

/// Runs a script, whatever its exit code.
pub fn output(script: &str) -> Result<Output> {
    Ok(shell(script)?.output()?)
}

/// The standard output of a script that must succeed.
pub fn sh(script: &str) -> Result<String> {
    let output = output(script)?;
    let (printed, errors) = (text(&output.stdout), text(&output.stderr));
    ensure!(output.status.success(), "`{script}` ended with {}:\n{printed}{errors}", output.status);
    Ok(printed)
}

/// The standard error of a script that must fail.
pub fn fails(script: &str) -> Result<String> {
    let output = output(script)?;
    ensure!(!output.status.success(), "`{script}` succeeded:\n{}", text(&output.stdout));
    Ok(text(&output.stderr))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// What `turnguard ARGUMENTS --json` prints.
pub fn json(arguments: &str) -> Result<Value> {
    Ok(serde_json::from_str(&sh(&format!("turnguard {arguments} --json"))?)?)
}

/// A fresh daemon in audit mode, with no agents and no stories. The probes stay, with their marks and counters.
pub fn start_afresh(config: &str) -> Result<()> {
    sh("systemctl stop turnguard-enforce turnguard; rm -rf /var/lib/turnguard")?;
    fs::write(CONFIG, config)?;
    systemctl("start turnguard")
}

/// Like [`start_afresh`] but with new probes, which takes far longer.
pub fn reset(config: &str) -> Result<()> {
    sh(
        "systemctl stop turnguard-enforce turnguard; turnguard probes unload; rm -rf /run/turnguard",
    )?;
    start_afresh(config)
}

/// Puts the package back after a test has removed it.
pub fn install() -> Result<()> {
    sh(&format!("dpkg --force-confold --install {PACKAGE}")).map(drop)
}

/// The kernel frees programs and maps a moment after their last holder lets go.
pub fn wait_until_nothing_is_loaded() -> Result<()> {
    // systemd has programs of its own, on cgroups, and one LSM program.
    let ours = r#"ls /sys/fs/bpf
        bpftool --json prog | jq '.[] | select(.type | test("cgroup_(skb|device)") | not)
            | select(.name != "restrict_filesystems") | .name'
        bpftool --json map | jq '.[] | select(.type == "ringbuf") | .name'"#;
    let mut left = String::new();
    let emptied = eventually("nothing is loaded", || {
        left = sh(ours)?;
        Ok(left.is_empty().then_some(()))
    });
    emptied.context(left)
}

/// Runs `systemctl ARGUMENTS`. Its error has the units' last words.
pub fn systemctl(arguments: &str) -> Result<()> {
    sh(&format!("systemctl {arguments}")).map(drop).with_context(journal)
}

/// The pid of the service's daemon, or zero while there is none.
pub fn daemon() -> Result<u32> {
    Ok(sh("systemctl show --value --property=MainPID turnguard")?.trim().parse()?)
}

pub fn journal() -> String {
    let lines = sh("journalctl --lines=60 --output=cat --unit=turnguard --unit=turnguard-enforce");
    lines.unwrap_or_else(|error| error.to_string())
}

pub fn enforce() -> Result<()> {
    systemctl("start turnguard-enforce")
}

pub fn audit() -> Result<()> {
    systemctl("stop turnguard-enforce")
}

pub fn seal(agent: &str) -> Result<()> {
    sh(&format!("turnguard baseline seal {agent} --yes")).map(drop)
}

/// Every story of an agent in full, newest first.
pub fn stories(agent: &str) -> Result<Vec<Value>> {
    let list = json("stories")?;
    let own = list.as_array().context("not a list")?.iter().filter(|story| story["agent"] == agent);
    own.map(|story| json(&format!("story {}", story["id"]))).collect()
}

/// The entries of one kind on a story's timeline.
pub fn entries<'a>(story: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    story["timeline"].as_array().into_iter().flatten().filter(move |entry| entry["kind"] == kind)
}
