//! What many hosts need: OpenTelemetry, signed baselines, and the chart with its alerts and dashboard.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, eventually};
use guard_tests::otlp::Receiver;
use serde_json::{Value, json};

use crate::export::{free_address, get};
use crate::incident::{ATTACKER, assert_inert, attack, sealed_agent};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/helm/turnguard");

fn printed(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).current_dir(CHART).output();
    let output =
        output.with_context(|| format!("cannot start {program}\n  fix: run `cargo xtask test`"))?;
    let all = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{all}");
    Ok(all)
}

#[test]
fn a_collector_decodes_the_story_and_the_session_with_its_turns_and_calls() -> Result<()> {
    let mut receiver = Receiver::start()?;
    let mut host =
        Host::with_config(&format!("[export]\notlp = 'http://127.0.0.1:{}/'", receiver.port))?;
    let mut agent = sealed_agent(&host)?;
    host.enforce(true)?;
    attack(&mut agent)?;
    let story = host.json(&["story", "1"])?;
    host.stop()?;

    let is_denied = |it: &Value| it["turnguard.story.id"] == "1";
    eventually("all has arrived", || {
        let arrived = receiver.update()?;
        Ok(arrived.path_to(is_denied).filter(|_| arrived.logs.len() == 2).map(drop))
    })?;
    let (path, log) = (receiver.path_to(is_denied).context("no span")?, &receiver.logs[0]);
    assert_eq!(
        Vec::from_iter(path.iter().map(|it| &it["name"])),
        ["invoke_agent support", "turn", "execute_tool send_mail"]
    );
    let call = ["gen_ai.operation.name", "gen_ai.tool.call.id", "error.type", "service.name"]
        .map(|it| &path[2][it]);
    assert_eq!(call, ["execute_tool", "c2", "blocked", "turnguard"]);
    assert_eq!(
        [&log["body"]["stringValue"], &log["traceId"]],
        [&story["summary"], &path[0]["traceId"]]
    );
    let sent: Value =
        serde_json::from_str(log["turnguard.story.json"].as_str().context("no story")?)?;
    assert_eq!(sent["timeline"], story["timeline"]);

    assert_eq!(
        receiver.spans.iter().filter(|it| it["traceId"] == log["traceId"]).count(),
        1 + 2 + 3
    );
    assert!(!json!(receiver.spans).to_string().contains(ATTACKER));
    receiver.spans.iter().filter_map(|it| it["name"].as_str()).for_each(assert_inert);
    Ok(())
}

#[test]
fn a_silent_collector_delays_no_decision_and_what_it_misses_is_counted() -> Result<()> {
    let (silent, metrics) = (TcpListener::bind("127.0.0.1:0")?, free_address()?);
    let host = Host::with_config(&format!(
        "[export]\notlp = 'http://{}'\nmetrics = '{metrics}'",
        silent.local_addr()?
    ))?;
    let mut agent = sealed_agent(&host)?;
    host.enforce(true)?;
    for number in 0..20 {
        ensure!(
            agent.call(
                "usual-0",
                &format!("n{number}"),
                &format!("drop_tool{number}"),
                json!({})
            )?["blocked"]
                == true
        );
    }
    drop(silent);
    eventually("the losses are counted", || {
        let page = get(metrics, "/metrics").context("no metrics")?;
        Ok((page.contains("{exporter=\"otlp_logs\"} 20\n")
            && !page.contains("{exporter=\"otlp_traces\"} 0\n"))
        .then_some(()))
    })?;
    assert!(host.run(&["status"])?.contains("the otlp_logs exporter lost 20 stories"));
    Ok(())
}

#[test]
fn a_host_with_keys_imports_only_what_one_of_them_signed() -> Result<()> {
    let mut host = Host::stopped("")?;
    let key = host.run(&["author", "key", "--out", "own.key"])?;
    host.run(&["author", "key", "--out", "other.key"])?;
    host.configure(&format!("[daemon]\nbaseline_keys = ['{}']", key.trim()))?;
    host.restart()?;
    let (file, import) = (host.path("workspace/a.toml"), ["baseline", "import", "a.toml"]);
    fs::write(&file, "version = 1\n[agents.a.tools.read]\n")?;
    assert!(host.fails(&import)?.contains("has no signature"));
    host.run(&["baseline", "sign", "a.toml", "--key", "other.key"])?;
    assert!(host.fails(&import)?.contains("is not trusted"));
    assert_eq!(host.json(&["status"])?["agents"], json!([]));

    host.run(&["baseline", "sign", "a.toml", "--key", "own.key"])?;
    host.run(&import)?;
    host.run(&[&import[..], &["--as", "b"]].concat())?;
    fs::write(&file, "version = 1\n[agents.a.tools.wipe]\n")?;
    assert!(host.fails(&import)?.contains("has changed"));
    let exported = host.run(&["baseline", "export"])?;
    assert!(exported.contains("agents.b.tools.read") && !exported.contains("wipe"), "{exported}");
    Ok(())
}

#[test]
fn the_chart_renders_with_every_option_and_refuses_a_wrong_value() -> Result<()> {
    let all = "mode=enforce,podMonitor=true,prometheusRule=true,dashboard=true,serviceAccountGrants={team.bot}";
    printed("helm", &["lint", "--strict", ".", "--kube-version=1.34.0", "--set", all])?;
    let render = |values| {
        printed("helm", &["template", "guard", ".", "--kube-version=1.34.0", "--set", values])
    };
    let (usual, full) = (render("mode=audit")?, render(all)?);
    for part in [
        "- --enforce",
        "kind: PodMonitor",
        "alert: TurnguardStory",
        "grafana_dashboard",
        "team.bot",
    ] {
        assert!(full.contains(part) && !usual.contains(part), "{part}");
    }
    assert!(
        usual.contains(concat!("turnguard:", env!("CARGO_PKG_VERSION")))
            && !full.contains("privileged")
    );
    assert!(
        ["mode=on", "mod=enforce", "config.secrets=1"].into_iter().all(|it| render(it).is_err())
    );
    Ok(())
}

#[test]
fn the_alerts_fire_and_they_and_the_dashboard_ask_only_for_metrics_that_exist() -> Result<()> {
    let metrics = free_address()?;
    let host = Host::with_config(&format!("[export]\nmetrics = '{metrics}'"))?;
    printed("promtool", &["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/alerts.yaml")])?;

    let [alerts, dashboard] = ["alerts.yaml", "dashboard.json"]
        .map(|it| fs::read_to_string(format!("{CHART}/files/{it}")));
    let (alerts, dashboard) = (alerts?, dashboard?);
    let panels = serde_json::from_str::<Value>(&dashboard)?["panels"].take();
    let rules = panels.as_array().context("no panels")?.iter().map(
        |it| json!({"record": format!("panel{}", it["id"]), "expr": it["targets"][0]["expr"]}),
    );
    let file = host.path("panels.json");
    fs::write(
        &file,
        json!({"groups": [{"name": "panels", "rules": Vec::from_iter(rules)}]}).to_string(),
    )?;
    printed("promtool", &["check", "rules", "files/alerts.yaml", &file.to_string_lossy()])?;

    let names = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        BTreeSet::from_iter(words.filter(|it| it.starts_with("turnguard_")).map(str::to_owned))
    };
    let (asked, served) =
        (names(&(alerts + &dashboard)), names(&get(metrics, "/metrics").context("no metrics")?));
    assert!(asked.len() > 10 && asked.is_subset(&served), "{:?}", asked.difference(&served));
    Ok(())
}
