//! The hook's process, and `connect`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result};
use guard_tests::host::{Host, binary};
use guard_tests::proxy::{COSTLY_MIB, costly_json};
use rustix::process::Signal;
use serde_json::{Value, json};

const CALL: &str = r#"{"session_id":"s","hook_event_name":"PreToolUse","tool_name":"Bash","tool_input":{"command":"ls"},"tool_use_id":"c"}"#;

fn feed(host: &Host, arguments: &[&str], input: &str) -> Result<Output> {
    let mut command = host.command(arguments);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no stdin")?.write_all(input.as_bytes())?;
    Ok(child.wait_with_output()?)
}

fn denial(host: &Host, event: &str) -> Result<String> {
    let output = feed(host, &["hook", "claude-code"], event)?;
    let answer = &serde_json::from_slice::<Value>(&output.stdout)?["hookSpecificOutput"];
    assert!(output.status.success() && answer["permissionDecision"] == "deny", "{output:?}");
    Ok(answer["permissionDecisionReason"].to_string())
}

#[test]
fn recorded_sessions_are_learned_and_then_enforced_in_silence() -> Result<()> {
    // A runtime that starts the hook once for each line.
    let runtime = r#"while (<STDIN>) { open(my $hook, "|-", @ARGV) or die; print $hook $_; close $hook or die }"#;
    let host = Host::start()?;
    let turnguard = binary().display().to_string();
    let recordings = [
        ("codex", include_str!("../../fixtures/hooks/codex-codemode.jsonl")),
        ("gemini", include_str!("../../fixtures/hooks/gemini.jsonl")),
    ];
    for enforce in [false, true] {
        for (client, events) in recordings {
            let run =
                ["run", "--agent", client, "--", "perl", "-e", runtime, &turnguard, "hook", client];
            let events =
                events.replace(r#""session_id": ""#, &format!(r#""session_id": "{enforce}"#));
            let output = feed(&host, &run, &events)?;
            assert!(
                output.status.success() && output.stdout.is_empty() && output.stderr.is_empty(),
                "{output:?}"
            );
            if !enforce {
                host.run(&["baseline", "seal", client, "--yes"])?;
            }
        }
        host.enforce(true)?;
    }
    assert!(host.run(&["baseline", "show", "gemini"])?.contains("run_shell_command"));
    assert_eq!(host.json(&["stories"])?, json!([]));
    Ok(())
}

#[test]
fn a_hook_that_cannot_judge_never_fails_open_under_enforce() -> Result<()> {
    let mut host = Host::start()?;
    host.enforce(true)?;
    assert!(denial(&host, CALL)?.contains("turnguard run"), "an agent that is not enrolled");
    assert!(denial(&host, &CALL.replace("\"ls\"", "NaN"))?.contains("not valid JSON"));
    assert!(denial(&host, &CALL.replace("ls", &"x".repeat(100 << 20)))?.contains("MiB"));
    let unknown = feed(&host, &["hook", "codex"], "")?;
    assert!(unknown.status.code() == Some(2) && !unknown.stderr.is_empty());
    host.signal(Signal::STOP)?;
    assert!(denial(&host, CALL)?.contains("no answer in 5s"));
    host.kill();
    assert!(denial(&host, CALL)?.contains("cannot reach the turnguard daemon"));

    host.enforce(false)?;
    for event in [CALL, ""] {
        let output = feed(&host, &["hook", "codex"], event)?;
        let answer: Value = serde_json::from_slice(&output.stdout)?;
        let is_warning = answer.as_object().is_some_and(|it| it.keys().eq(["systemMessage"]));
        assert!(output.status.success() && is_warning, "{output:?}");
    }
    host.restart()?;
    feed(&host, &["hook", "codex"], CALL)?;
    assert!(host.json(&["status"])?["warnings"].to_string().contains("outside `turnguard run`"));
    Ok(())
}

#[test]
fn an_event_of_any_shape_takes_at_most_ten_times_its_size() -> Result<()> {
    let host = Host::stopped("")?;
    let peak = |input: &str| {
        let measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)";
        fs::write(host.path("event"), CALL.replace("\"ls\"", input))?;
        let mut python = Command::new("python3");
        python.args(["-c", measure]).arg(binary()).args(["hook", "codex"]);
        python.env("TURNGUARD_ROOT", host.root()).stdin(fs::File::open(host.path("event"))?);
        let printed = String::from_utf8(python.output()?.stdout)?;
        anyhow::Ok(printed.lines().last().unwrap_or_default().parse::<u64>()?)
    };
    let before = peak("0")?;
    for value in costly_json() {
        let growth = peak(&value)?.saturating_sub(before);
        assert!(growth <= COSTLY_MIB, "the peak grew by {growth} MiB");
    }
    Ok(())
}

#[test]
fn connect_shows_its_change_is_safe_to_repeat_and_can_be_undone() -> Result<()> {
    let host = Host::stopped("")?;
    let connect = |arguments: &[&str]| {
        let mut command = host.command([&["connect"], arguments].concat());
        let output = command.env_clear().env("HOME", host.path("workspace")).output()?;
        assert!(output.status.success(), "{output:?}");
        anyhow::Ok(String::from_utf8(output.stdout)?)
    };
    let original = "\u{feff}{\r\n  \"mcpServers\": {\r\n    \"git\": {\r\n      \"command\": \"mcp-server-git\"\r\n    }\r\n  }\r\n}\r\n";
    for (target, file, added) in [
        ("claude-code", ".claude/settings.json", "turnguard hook claude-code"),
        ("codex", ".codex/hooks.json", "turnguard hook codex"),
        ("gemini", ".gemini/settings.json", "turnguard hook gemini"),
        (".mcp.json", ".mcp.json", r#""workspace""#),
    ] {
        let (link, kept) = (host.path("workspace").join(file), host.path("dotfile"));
        fs::create_dir_all(link.parent().unwrap())?;
        fs::write(&kept, original)?;
        fs::set_permissions(&kept, fs::Permissions::from_mode(0o600))?;
        symlink(&kept, &link)?;

        let shown = connect(&[target, "--dry-run"])?;
        assert!(shown.contains(added) && fs::read_to_string(&kept)? == original, "{shown}");
        assert_eq!(connect(&[target])?, shown);
        assert!(fs::read_to_string(&kept)?.contains(added));
        assert_eq!(connect(&[target])?, "");
        connect(&[target, "--undo"])?;
        assert_eq!(fs::read_to_string(&link)?, original);
        assert_eq!(fs::metadata(&kept)?.permissions().mode() & 0o777, 0o600);
    }
    fs::write(host.path("workspace/broken.json"), "{\n\"mcpServers\": {")?;
    assert!(host.fails(&["connect", "broken.json"])?.contains("line 2"));
    Ok(())
}

#[test]
fn connect_says_when_the_client_will_not_run_the_hook() -> Result<()> {
    let host = Host::stopped("")?;
    let complaints = || {
        let mut command = host.command(["connect", "claude-code"]);
        let folder = binary().parent().context("no folder")?.to_owned();
        command.env_clear().env("HOME", host.path("workspace")).env("PATH", folder);
        anyhow::Ok(String::from_utf8(command.output()?.stderr)?)
    };
    assert!(!complaints()?.contains("warning"));
    fs::write(
        host.path("workspace/.claude/remote-settings.json"),
        r#"{"allowManagedHooksOnly": true}"#,
    )?;
    let said = complaints()?;
    assert!(said.contains("not in force") && said.contains("remote-settings.json"), "{said}");
    Ok(())
}
