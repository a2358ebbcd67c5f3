//! The HTML pages, as headless Chromium sees them. Their screenshots are left in target/tmp.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use guard_tests::host::Host;

use crate::incident::{ATTACKER, add_effects, assert_inert, attack, sealed_agent};

fn chromium(page: &Path, arguments: &[&str]) -> Result<String> {
    let profile = tempfile::tempdir()?;
    let mut chromium = Command::new("chromium");
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1000,900"])
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let output = chromium.args(arguments).arg(page).output();
    let output = output.context("cannot start chromium\n  fix: run `cargo xtask test`")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// Checks what holds for every page, and returns the document that the browser built.
fn open(name: &str, html: &str) -> Result<String> {
    assert_inert(html);
    let page = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.html"));
    fs::write(&page, html)?;
    let view = |scheme: &str, setting: u8| {
        let picture = page.with_extension(format!("{scheme}.png"));
        let shoot = format!("--screenshot={}", picture.display());
        let prefer = format!("--blink-settings=preferredColorScheme={setting}");
        anyhow::Ok((chromium(&page, &["--dump-dom", &shoot, &prefer])?, fs::read(picture)?))
    };
    let ((document, light), (_, dark)) = (view("light", 1)?, view("dark", 0)?);
    assert!(light != dark, "the page ignores the colour scheme");

    // The browser writes text with `<` escaped, so each `<` here opens a real element.
    for element in ["<script", "<img", "<link", "<a ", "<b>", "<i>", "@import", "url("] {
        assert!(!document.contains(element), "{element} in {document}");
    }
    assert!(document.contains("&lt;script&gt;alert(1)"), "the attacker's text is not shown");
    Ok(document)
}

#[test]
fn a_story_page_highlights_the_guilty_span_and_keeps_hostile_text_inert() -> Result<()> {
    let host = Host::start()?;
    attack(&mut sealed_agent(&host)?)?;
    let document = open("story", &host.run(&["story", "1", "--html"])?)?;
    let marked = format!("<mark>{ATTACKER}</mark>");
    let (result, call) = document.split_once(r#"class="arguments""#).context("no call")?;
    assert!(result.matches("<mark>").count() == 1 && result.contains(&marked), "{result}");
    assert!(call.contains(&marked), "{call}");
    for part in ["Nearest precedents:", "ana@customer.example", "turnguard approve 1"] {
        assert!(document.contains(part), "{part} is not in {document}");
    }
    open("story-of-a-new-tool", &host.run(&["story", "2", "--html"])?).map(drop)
}

#[test]
fn a_story_shows_its_process_tree_and_keeps_hostile_file_names_inert() -> Result<()> {
    let host = Host::start()?;
    attack(&mut sealed_agent(&host)?)?;
    add_effects(&host)?;
    let document = open("story-with-effects", &host.run(&["story", "1", "--html"])?)?;
    for part in ["--depth:1", "recorded: credential", "/.ssh/&lt;/title&gt;", "1 ordinary"] {
        assert!(document.contains(part), "{part} is not in {document}");
    }
    for command in [&["story", "1"][..], &["story", "1", "--json"]] {
        let printed = host.run(command)?;
        assert!(printed.contains("/.ssh/</title>"), "{printed}");
        assert_inert(&printed);
    }
    let approval = host.output(&["approve", "1", "--yes"])?;
    let warning = String::from_utf8(approval.stderr)?;
    assert!(warning.contains("Stays denied, by the fixed rule credential"), "{warning}");
    assert_inert(&warning);
    Ok(())
}

#[test]
fn the_report_has_a_chart_the_inventory_and_the_stories() -> Result<()> {
    let host = Host::start()?;
    assert!(host.run(&["report"])?.contains("No agent is enrolled"));
    attack(&mut sealed_agent(&host)?)?;
    let document = open("report", &host.run(&["report"])?)?;
    for part in ["Effects are not judged", "<circle", "not settled", "read_ticket: ", ATTACKER] {
        assert!(document.contains(part), "{part} is not in {document}");
    }
    Ok(())
}
