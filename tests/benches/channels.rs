//! What the MCP proxy adds to a call, and how long a hook takes, for a sealed agent under enforce.
//!
//! The benchmark is also its own MCP server and its own coding agent.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, binary};
use guard_tests::proxy::{HttpProxy, Running, call, result};
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde_json::{Value, json};

const CALLS: u32 = 5000;
const HOOKS: u32 = 500;
const LEARNING: u32 = 20;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match &arguments[..] {
        [role] if role == "server" => serve(),
        [role, calls] if role == "agent" => run_hooks(calls.parse()?),
        _ => {
            println!("On every processor:");
            measure()?;
            // All that the daemon and its store do then falls between the calls, and no sleeping processor is woken.
            println!("On one processor:");
            let mut one = CpuSet::new();
            one.set(sched_getcpu());
            sched_setaffinity(None, &one)?;
            measure()
        }
    }
}

/// About 1 KiB, and different each time.
fn ticket(number: u32) -> String {
    let body =
        format!("My order {number} has not arrived, though it was sent last week. ").repeat(15);
    json!({"from": "ana@customer.example", "subject": "Late order", "body": body}).to_string()
}

fn answer(request: &str) -> Result<String> {
    let id = serde_json::from_value(request.parse::<Value>()?["id"].take())?;
    Ok(format!("{}\n", result(id, &ticket(id))))
}

fn serve() -> Result<()> {
    io::stdin().lines().try_for_each(|line| Ok(io::stdout().write_all(answer(&line?)?.as_bytes())?))
}

/// Answers one connection at a time, and keeps it alive.
fn serve_http(listener: TcpListener) -> Result<()> {
    for connection in listener.incoming() {
        let connection = connection?;
        let mut reader = BufReader::new(&connection);
        while let Ok(request) = read_http(&mut reader) {
            write_http(&connection, "HTTP/1.1 200 OK", &answer(&request)?)?;
        }
    }
    Ok(())
}

fn read_http(reader: &mut impl BufRead) -> Result<String> {
    let head = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
    Ok(io::read_to_string(reader.take(length.context("no message")?))?)
}

fn write_http(mut stream: &TcpStream, start: &str, body: &str) -> io::Result<()> {
    let head = format!("{start}\r\ncontent-length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes())
}

fn time_calls(calls: u32, mut exchange: impl FnMut(&str) -> Result<String>) -> Result<[f64; 2]> {
    let times = (0..calls).map(|id| {
        let request = format!("{}\n", call(id, "read_ticket", json!({"id": id})));
        let start = Instant::now();
        let answer = exchange(&request)?;
        let time = start.elapsed();
        ensure!(answer.contains("Late order"), "{answer}");
        Ok(time)
    });
    Ok(milliseconds(times.collect::<Result<_>>()?))
}

fn time_stdio(mut server: Command, calls: u32) -> Result<[f64; 2]> {
    let mut server = Running(server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut input = server.0.stdin.take().context("no stdin")?;
    let mut output = BufReader::new(server.0.stdout.take().context("no stdout")?).lines();
    time_calls(calls, |request| {
        input.write_all(request.as_bytes())?;
        Ok(output.next().context("no answer")??)
    })
}

fn time_http(address: &str) -> Result<[f64; 2]> {
    let stream = TcpStream::connect(address)?;
    let mut reader = BufReader::new(&stream);
    time_calls(CALLS, |request| {
        write_http(&stream, "POST /mcp HTTP/1.1\r\nhost: localhost", request)?;
        read_http(&mut reader)
    })
}

fn report(relay: &str, [direct, _]: [f64; 2], proxied: [f64; 2]) {
    let [median, p99] = proxied.map(|time| time - direct);
    println!(
        "{relay}, added to a direct call of {direct:.3} ms: median {median:.2} ms, p99 {p99:.2} ms"
    );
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
    time_stdio(proxy(), LEARNING)?;
    agent(LEARNING)?;
    for name in ["desk", "coder"] {
        host.run(&["baseline", "seal", name, "--yes"])?;
    }
    host.enforce(true)?;

    let mut server = Command::new(&this);
    server.arg("server");
    let direct = time_stdio(server, CALLS)?;
    // The machine's own part: this wakes a process as often as a call through the proxy and the daemon does.
    let mut cats = Command::new("sh");
    cats.args(["-c", r#"cat | cat | cat | "$0" server | cat | cat | cat"#, &this]);
    report("a chain of `cat`", direct, time_stdio(cats, CALLS)?);
    report("stdio proxy", direct, time_stdio(proxy(), CALLS)?);

    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    thread::spawn(move || serve_http(listener));
    let http_proxy = HttpProxy::start(&host, &format!("http://{address}"))?;
    report("HTTP proxy", time_http(&address)?, time_http(&http_proxy.address)?);
    print!("{}", agent(HOOKS)?);
    Ok(())
}
