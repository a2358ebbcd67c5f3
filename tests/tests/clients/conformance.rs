//! The official MCP conformance suite, run directly and through the proxy under enforce.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use guard_tests::coding::{EVERYTHING, clients, package};
use guard_tests::host::Host;
use guard_tests::proxy::{HttpProxy, serve};
use serde_json::Value;

/// server-everything listens on every interface, unless this is loaded first.
const ON_LOOPBACK: &str = "data:text/javascript,import {Server} from 'node:net';\
    const listen = Server.prototype.listen;\
    Server.prototype.listen = function () {\
    return listen.call(this, 0, '127.0.0.1', () => console.error('at http://127.0.0.1:' + this.address().port)) }";

/// The suite needs Node.js 22, which Debian 12 lacks.
fn modern_node() -> Result<PathBuf> {
    let modern = |node: &Path| {
        let check = Command::new(node)
            .args(["-e", "process.exit(parseInt(process.versions.node) < 22 ? 1 : 0)"])
            .status();
        check.is_ok_and(|status| status.success())
    };
    let prefix = clients()?.join("node22");
    let candidates = ["node".into(), prefix.join("bin/node")];
    if !candidates.iter().any(|node| modern(node)) {
        let create =
            ["create", "--yes", "--quiet", "--channel=conda-forge", "nodejs=22.22.3", "--prefix"];
        let made = Command::new("micromamba").args(create).arg(&prefix).status();
        ensure!(
            made.is_ok_and(|status| status.success()),
            "no Node.js 22\n  fix: install it, or micromamba"
        );
    }
    candidates.into_iter().find(|node| modern(node)).context("Node.js 22 does not start")
}

fn bare(program: impl AsRef<Path>) -> Result<Command> {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", std::env::var("PATH")?);
    Ok(command)
}

/// Each check as `SCENARIO CHECK STATUS`.
fn outcomes(node: &Path, address: &str, revision: &str) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let mut suite = bare(node)?;
    suite.arg(package("@modelcontextprotocol/conformance/dist/index.js")?);
    suite.args([
        "server",
        "--suite=all",
        "--spec-version",
        revision,
        "--url",
        &format!("http://{address}/mcp"),
    ]);
    suite.arg("--output-dir").arg(folder.path()).output()?;
    let mut outcomes = Vec::new();
    for scenario in fs::read_dir(folder.path())? {
        let scenario = scenario?;
        let name = scenario.file_name().display().to_string();
        let (name, _time) = name.split_at(name.len() - "-2026-07-28T00-00-00-000Z".len());
        let checks: Vec<Value> =
            serde_json::from_slice(&fs::read(scenario.path().join("checks.json"))?)?;
        let judged = checks.iter().filter(|check| check["status"] != "INFO");
        outcomes.extend(judged.map(|check| format!("{name} {} {}", check["id"], check["status"])));
    }
    outcomes.sort();
    Ok(outcomes)
}

#[test]
fn the_suite_gives_the_same_outcomes_through_the_proxy_as_directly() -> Result<()> {
    let (host, node) = (Host::start()?, modern_node()?);
    host.enforce(true)?;
    let mut everything = bare(&node)?;
    everything.args(["--import", ON_LOOPBACK]).arg(package(EVERYTHING)?);
    // One of its tools fetches from the internet otherwise.
    everything.arg("streamableHttp").env("GZIP_ALLOWED_DOMAINS", "localhost");
    let mut python = bare("python3")?;
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/conformance_server.py"));
    python.env("PYTHONPATH", clients()?.join("python"));

    for (name, server, revisions) in [
        ("server-everything", everything, &["2025-11-25"][..]),
        ("the Python server", python, &["2025-06-18", "2025-11-25", "2026-07-28"]),
    ] {
        let (_server, address) = serve(server, &host.path("server.log"), "http://")?;
        let proxy = HttpProxy::start(&host, &format!("http://{address}/mcp"))?;
        for revision in revisions {
            let direct = outcomes(&node, &address, revision)?;
            let proxied = outcomes(&node, &proxy.address, revision)?;
            let passed = direct.iter().filter(|outcome| outcome.contains("SUCCESS")).count();
            println!("{name}, {revision}: {passed} of {} checks pass directly", direct.len());
            assert!(passed >= 10, "the suite did not run: {direct:#?}");
            let changed: Vec<_> =
                proxied.iter().filter(|outcome| !direct.contains(outcome)).collect();
            assert!(proxied == direct, "{name}, {revision}, through the proxy: {changed:#?}");
        }
    }
    Ok(())
}
