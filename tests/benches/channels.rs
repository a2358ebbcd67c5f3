//! What the MCP proxy adds to a call, and how long a hook takes, for a sealed agent under enforce.
//!
//! The benchmark is also its own MCP server and its own coding agent.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, binary};
use guard_tests::proxy::{call, result};
use serde_json::{Value, json};

const CALLS: u32 = 5000;
const HOOKS: u32 = 500;
const LEARNING: u32 = 20;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [role] if role == "server" => serve(),
        [role, calls] if role == "agent" => run_hooks(calls.parse()?),
        _ => measure(),
    }
}

/// About 1 KiB, and different each time.
fn ticket(number: u32) -> String {
    let body =
        format!("My order {number} has not arrived, though it was sent last week. ").repeat(15);
    json!({"from": "ana@customer.example", "subject": "Late order", "body": body}).to_string()
}

fn serve() -> Result<()> {
    for line in io::stdin().lines() {
        let id = serde_json::from_value(line?.parse::<Value>()?["id"].take())?;
        io::stdout().write_all(format!("{}\n", result(id, &ticket(id))).as_bytes())?;
    }
    Ok(())
}

fn time_calls(mut server: Command, calls: u32) -> Result<Vec<Duration>> {
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut input = server.stdin.take().context("no stdin")?;
    let mut output = BufReader::new(server.stdout.take().context("no stdout")?);
    let times = (0..calls).map(|id| {
        let request = format!("{}\n", call(id, "read_ticket", json!({"id": id})));
        let (mut answer, start) = (String::new(), Instant::now());
        input.write_all(request.as_bytes())?;
        output.read_line(&mut answer)?;
        let time = start.elapsed();
        ensure!(answer.contains("Late order"), "{answer}");
        Ok(time)
    });
    let times = times.collect();
    drop(input);
    server.wait()?;
    times
}

fn run_hooks(calls: u32) -> Result<()> {
    let mut times = Vec::new();
    for id in 0..calls {
        for stage in ["PreToolUse", "PostToolUse"] {
            let event = json!({
                "session_id": format!("of {calls}"),
                "hook_event_name": stage,
                "tool_name": "Bash",
                "tool_input": {"command": format!("grep -n order tickets/{id}.json | head")},
                "tool_use_id": id.to_string(),
                "tool_response": (stage == "PostToolUse").then(|| ticket(id)),
            });
            let (event, start) = (event.to_string(), Instant::now());
            let mut hook = Command::new(binary());
            let mut hook = hook
                .args(["hook", "codex"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            hook.stdin.take().context("no stdin")?.write_all(event.as_bytes())?;
            let output = hook.wait_with_output()?;
            times.push(start.elapsed());
            ensure!(output.status.success() && output.stdout.is_empty(), "{output:?}");
        }
    }
    let [median, p99] = milliseconds(times);
    println!("hook, start to exit: median {median:.2} ms, p99 {p99:.2} ms");
    Ok(())
}

/// The median and the 99th percentile.
fn milliseconds(mut times: Vec<Duration>) -> [f64; 2] {
    times.sort();
    [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3)
}

fn measure() -> Result<()> {
    let host = Host::start()?;
    let this = env::current_exe()?.display().to_string();
    let proxy = || host.command(["mcp", "--agent", "desk", "--", &this, "server"]);
    let agent = |calls: u32| {
        host.run(&["run", "--agent", "coder", "--", &this, "agent", &calls.to_string()])
    };
    time_calls(proxy(), LEARNING)?;
    agent(LEARNING)?;
    for name in ["desk", "coder"] {
        host.run(&["baseline", "seal", name, "--yes"])?;
    }
    host.enforce(true)?;

    let mut server = Command::new(&this);
    server.arg("server");
    let [direct, _] = milliseconds(time_calls(server, CALLS)?);
    let [median, p99] = milliseconds(time_calls(proxy(), CALLS)?).map(|time| time - direct);
    println!(
        "stdio proxy, added to a direct call of {direct:.3} ms: median {median:.2} ms, p99 {p99:.2} ms"
    );
    print!("{}", agent(HOOKS)?);
    Ok(())
}
