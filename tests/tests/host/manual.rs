//! The pages of the manual whose commands need no probes. Guest tests run the others.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, binary};
use guard_tests::manual;

use crate::support::{ATTACKER, NAME, poisoned, sealed};

/// Whoever runs a private daemon has root's rights over it.
const PRELUDE: &str = r#"sudo() { "$@"; }
    turnguard() { "$TURNGUARD_BIN" "$@"; }
    export GIT_CONFIG_GLOBAL=/dev/null GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@localhost}"#;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn page(name: &str) -> Result<String> {
    Ok(fs::read_to_string(in_repository(&format!("docs/{name}.md")))?)
}

/// Runs `preparation` and then the page's commands, and returns what they printed.
fn follow(host: &Host, preparation: &str, name: &str) -> Result<String> {
    let script = format!("{PRELUDE}\n{preparation}\n{}", manual::script(&page(name)?));
    let mut bash = Command::new("bash");
    bash.args(["-euc", &script]).current_dir(host.path("workspace"));
    bash.env("TURNGUARD_BIN", binary()).env("TURNGUARD_ROOT", host.root());
    let output = bash.env("EXAMPLES", in_repository("examples")).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn assert_shows(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "{part} is not in:\n{printed}");
    }
}

#[test]
fn the_page_on_the_socket_runs_as_written() -> Result<()> {
    let host = Host::start()?;
    let printed = follow(&host, r#"cp "$EXAMPLES"/ticket-agent/*.* ."#, "socket")?;
    assert_shows(&printed, &["To ana@customer.example", "recorded  new_destination"]);

    let mut agent = host.agent("own")?;
    for line in manual::blocks(&page("socket")?, "json")[0].lines() {
        assert_eq!(agent.send_line(line.as_bytes())?["ok"], true, "{line}");
    }
    Ok(())
}

#[test]
fn the_page_on_stories_runs_as_written() -> Result<()> {
    let (host, mut agent) = sealed()?;
    host.enforce(true)?;
    poisoned(&mut agent, "attack", ATTACKER)?;
    let printed = follow(&host, "", "stories")?;
    assert_shows(&printed, &["BLOCKED", "Session attack", "because: The auditor", "revoked by"]);
    assert!(fs::read_to_string(host.path("workspace/story.html"))?.contains("<mark>"));
    Ok(())
}

#[test]
fn the_page_on_fleets_runs_as_written() -> Result<()> {
    let (host, _agent) = sealed()?;
    let preparation = "git init --quiet --initial-branch=main; touch turnguard.toml";
    let printed = follow(&host, preparation, "fleet")?;
    assert_shows(&printed, &["No changes.", "Denied 0 of 6", "Imported and sealed support"]);
    let merged = fs::read_to_string(host.path("workspace/support.toml"))?;
    assert_eq!(merged, host.run(&["baseline", "export", NAME])?);
    Ok(())
}

#[test]
fn the_page_on_baselines_runs_as_written() -> Result<()> {
    let (host, page) = (Host::start()?, page("baselines")?);
    fs::write(host.path("workspace/others.jsonl"), manual::blocks(&page, "json")[0])?;
    let printed = follow(&host, "gzip <others.jsonl >good.jsonl.gz", "baselines")?;
    assert_shows(&printed, &["Denied 0 of 1 calls"]);

    fs::write(host.path("workspace/example"), manual::blocks(&page, "toml")[0])?;
    host.run(&["baseline", "import", "example"])?;
    assert_shows(&host.run(&["inventory"])?, &["only reads, table is closed", "from", "body"]);
    Ok(())
}

#[test]
fn the_example_configurations_are_valid() -> Result<()> {
    let host = Host::stopped("")?;
    for name in ["configuration", "monitoring"] {
        fs::write(host.path("workspace/example"), manual::blocks(&page(name)?, "toml")[0])?;
        host.run(&["config", "check", "example"])?;
    }
    Ok(())
}

/// Every command below `parent` that has none below it, as its help lists them.
fn commands(host: &Host, parent: &[&str]) -> Result<BTreeSet<String>> {
    let help = host.run(&[parent, &["--help"]].concat())?;
    let Some((_, list)) = help.split_once("\nCommands:\n") else {
        return Ok([parent.join(" ")].into());
    };
    let rows = list.lines().take_while(|line| !line.is_empty());
    let names = rows.filter_map(|row| row.strip_prefix("  ")?.split(' ').next());
    let mut all = BTreeSet::new();
    for name in names.filter(|name| !matches!(*name, "" | "help")) {
        all.extend(commands(host, &[parent, &[name]].concat())?);
    }
    Ok(all)
}

#[test]
fn the_page_on_commands_lists_every_command_and_only_real_options() -> Result<()> {
    let (host, page) = (Host::stopped("")?, page("commands")?);
    let rows = page.lines().filter_map(|row| row.strip_prefix("| ")?.split(" |").next());
    let usages =
        rows.flat_map(|cell| cell.split('`')).filter_map(|it| it.strip_prefix("turnguard "));
    let mut listed = BTreeSet::new();
    for usage in usages {
        let words = || usage.split([' ', '[', ']']);
        let is_name = |word: &&str| word.starts_with(|c: char| c.is_ascii_lowercase());
        let command: Vec<_> = words().take_while(is_name).collect();
        let help = host.run(&[&command[..], &["--help"]].concat()).context(usage.to_owned())?;
        assert_shows(&help, &words().filter(|word| word.starts_with("--")).collect::<Vec<_>>());
        listed.insert(command.join(" "));
    }
    assert_eq!(listed, commands(&host, &[])?);
    Ok(())
}
