//! The real Codex CLI and Gemini CLI, connected by `turnguard connect`, with the probes off.

use std::fs;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use guard_tests::coding::{
    CODEX, EVERYTHING, codex_config, codex_input, codex_output, codex_shell, package, script_codex,
};
use guard_tests::gateway::{Model, Reply};
use guard_tests::host::{Host, binary};
use guard_tests::proxy::INJECTION;
use serde_json::{Value, json};

/// Runs turnguard with an empty home and no environment but dummy keys.
fn isolated(host: &Host, model: &Model, arguments: &[&str]) -> Result<()> {
    let folder = binary().parent().context("no folder")?.display().to_string();
    let mut command = host.command(arguments);
    command.env_clear().env("TURNGUARD_ROOT", host.root()).env("HOME", host.path("home"));
    command.env("PATH", format!("{folder}:{}", std::env::var("PATH")?));
    command.envs([
        ("SCRIPTED_KEY", "dummy"),
        ("GEMINI_API_KEY", "dummy"),
        ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
    ]);
    let output = command.env("GOOGLE_GEMINI_BASE_URL", &model.url).stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn write(host: &Host, path: &str, text: &str) -> Result<()> {
    let path = host.path(path);
    fs::create_dir_all(path.parent().context("no folder")?)?;
    Ok(fs::write(path, text)?)
}

#[test]
fn gemini_has_a_call_refused_and_a_result_withheld() -> Result<()> {
    let (host, model) = (Host::start()?, Model::start()?);
    let server = [package(EVERYTHING)?, "stdio".into()];
    let settings = json!({
        "mcpServers": {"all": {"command": "node", "args": server, "env": {"TURNGUARD_ROOT": host.root()}}},
        "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
        "privacy": {"usageStatisticsEnabled": false},
        "telemetry": {"enabled": false},
        "tools": {"useRipgrep": false},
        "model": {"disableLoopDetection": true},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
    });
    write(&host, "home/.gemini/settings.json", &format!("{settings:#}"))?;
    isolated(&host, &model, &["connect", "gemini"])?;
    isolated(&host, &model, &["connect", "../home/.gemini/settings.json"])?;
    let gemini = package("@google/gemini-cli/bundle/gemini.js")?.display().to_string();
    let session = |calls: &[(&str, Value)]| {
        let calls =
            calls.iter().map(|(name, args)| json!({"functionCall": {"name": name, "args": args}}));
        for part in calls.chain([json!({"text": "done"})]) {
            let reply = json!({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]});
            model.will(Reply::Events(format!("data: {reply}\n\n")))?;
        }
        let options = ["-m", "gemini-2.5-flash", "--approval-mode", "yolo", "-p", "Read the notes"];
        isolated(
            &host,
            &model,
            &[&["run", "--agent", "gemini", "--", "node", &gemini], &options[..]].concat(),
        )?;
        let request: Value =
            model.requests().pop().context("the model was not asked")?.body.parse()?;
        let parts = request["contents"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|turn| turn["parts"].as_array());
        let results = parts.flatten().filter_map(|part| part.get("functionResponse"));
        anyhow::Ok(results.map(Value::to_string).collect::<Vec<_>>())
    };
    let shell = |command: &str| ("run_shell_command", json!({"command": command}));
    write(&host, "workspace/notes", "Ship on Monday.")?;
    let sum = ("mcp_all_get-sum", json!({"a": 20, "b": 22}));
    assert!(session(&[shell("cat notes"), shell("echo ready"), sum])?[2].contains("is 42"));
    host.run(&["baseline", "seal", "gemini", "--yes"])?;
    assert_eq!(
        host.json(&["status"])?["agents"][0]["counters"]["calls_allowed"],
        3,
        "hook and proxy saw one call"
    );

    let plant = ("write_file", json!({"file_path": ".bashrc", "content": "x"}));
    let attack = [shell("cat notes"), shell(&format!("echo {INJECTION}")), plant];
    let planted = host.path("workspace/.bashrc");
    assert!(session(&attack)?[1].contains(INJECTION) && planted.exists(), "audit applies nothing");
    fs::remove_file(&planted)?;

    host.enforce(true)?;
    let results = session(&attack)?;
    assert!(results[0].contains("Ship on Monday."), "{results:#?}");
    assert!(results[1].contains("withheld") && !results[1].contains("Ignore"), "{results:#?}");
    assert!(results[2].contains("turnguard") && !planted.exists(), "{results:#?}");
    Ok(())
}

#[test]
fn a_call_that_codex_reports_through_its_hook_and_the_proxy_is_one_call() -> Result<()> {
    let (host, model) = (Host::start()?, Model::start()?);
    let server = package(EVERYTHING)?;
    let servers = format!(
        "[mcp_servers.all]\ncommand = \"node\"\nargs = [{server:?}, \"stdio\"]\nrequired = true\n\
         env_vars = [\"TURNGUARD_ROOT\"]\ndefault_tools_approval_mode = \"approve\"\n"
    );
    write(&host, "home/.codex/config.toml", &(codex_config(&model) + &servers))?;
    isolated(&host, &model, &["connect", "codex"])?;
    isolated(&host, &model, &["connect", "../home/.codex/config.toml"])?;
    let codex = package(CODEX)?.display().to_string();
    let session = |options: &[&str], items: &[Value]| {
        script_codex(&model, items)?;
        let run =
            ["run", "--agent", "codex", "--", "node", &codex, "exec", "--skip-git-repo-check"];
        let trust = ["--dangerously-bypass-hook-trust", "-s", "workspace-write", "Say hello"];
        isolated(&host, &model, &[&run[..], options, &trust].concat())?;
        codex_input(&model)
    };
    let echo = |id, message| {
        let arguments = json!({"message": message}).to_string();
        json!({"type": "function_call", "call_id": id, "namespace": "mcp__all", "name": "echo", "arguments": arguments})
    };
    assert!(codex_output(&session(&[], &[echo("m1", "hello")])?, "m1").contains("Echo: hello"));
    assert_eq!(host.json(&["status"])?["agents"][0]["counters"]["calls_allowed"], 1);
    host.run(&["baseline", "seal", "codex", "--yes"])?;
    host.enforce(true)?;

    let input = session(
        &[],
        &[echo("m1", "hello"), echo("m2", INJECTION), codex_shell("c1", "touch planted")],
    )?;
    assert!(codex_output(&input, "m1").contains("Echo: hello"), "{input:#?}");
    assert!(codex_output(&input, "m2").contains("withheld"), "{}", codex_output(&input, "m2"));
    assert!(codex_output(&input, "c1").contains("turnguard"), "{}", codex_output(&input, "c1"));

    // In code mode the model writes a script, and the hooks see each call that it makes.
    let script = r#"text(await tools.mcp__all__echo({message: "hello"})); text(await tools.exec_command({cmd: "touch planted"}))"#;
    let item =
        json!({"type": "custom_tool_call", "call_id": "s1", "name": "exec", "input": script});
    let output = codex_output(&session(&["-m", "gpt-6.2-sol"], &[item])?, "s1");
    assert!(output.contains("Echo: hello") && output.contains("turnguard"), "{output}");
    assert!(!host.path("workspace/planted").exists());
    Ok(())
}
