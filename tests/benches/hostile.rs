//! What the worst messages that the limits admit cost the daemon, and another agent that makes calls meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use guard_tests::host::{Agent, Host, status_field};
use serde_json::json;

/// Just below the longest line.
const LARGE: usize = (16 << 20) - 4096;
const PAUSE: Duration = Duration::from_millis(10);

/// Makes JSON of at most so many bytes.
type MakeJson = fn(usize) -> String;

const SHAPES: [(&str, MakeJson); 17] = [
    ("prose", |size| text(size, |_| "the quick brown fox jumps. ".into())),
    ("one letter", |size| text(size, |_| "a ".into())),
    ("one word", |size| text(size, |_| "aaaaaaaa".into())),
    ("distinct words", |size| text(size, |it| format!("w{it} "))),
    ("escapes", |size| text(size, |_| r"%41\\n&amp;é".into())),
    ("secrets", |size| text(size, |_| "eyJaaaaaaAKIAAAAAAAAAAAAAAAAA token=abcd ".into())),
    ("addresses", |size| text(size, |it| format!("u{it}@outside.example "))),
    ("links", |size| text(size, |it| format!(r"see h{it}.example.com\n"))),
    ("YAML", |size| text(size, |it| format!(r"- a: {it}\n"))),
    ("a script", |size| text(size, |_| "ls -l a | grep b; ".into())),
    ("nested commands", |size| text(size, |_| "eval ${x:-$(".into())),
    ("digits", |size| repeated(size, "[", |_| "0,1,".into(), "0]")),
    ("numbers", |size| repeated(size, "[", |it| format!("{it},"), "0]")),
    ("tiny objects", |size| repeated(size, "[", |_| r#"{"":0},"#.into(), "0]")),
    ("keys", |size| repeated(size, "{", |it| format!(r#""k{it}":1,"#), r#""k":1}"#)),
    ("JSON in a string", |size| repeated(size, "\"[", |_| r#"{\"\":0},"#.into(), "0]\"")),
    ("nested arrays", |size| "[".repeat(size / 2) + &"]".repeat(size / 2)),
];

/// The rest of a message, with `@` for the shape.
const CARRIERS: [(&str, &str); 4] = [
    ("result", r#""type":"result","id":"big","tool":"read_ticket","content":@"#),
    ("recipient", r#""type":"call","id":"big","tool":"send_mail","arguments":{"to":@}"#),
    ("body", r#""type":"call","id":"big","tool":"send_mail","arguments":{"body":@}"#),
    ("command", r#""type":"call","id":"big","tool":"bash","arguments":{"command":@}"#),
];

fn repeated(size: usize, start: &str, piece: fn(usize) -> String, end: &str) -> String {
    let mut all = start.to_owned();
    for next in (1_000_000..).map(piece) {
        if all.len() + next.len() + end.len() > size {
            break;
        }
        all += &next;
    }
    all + end
}

fn text(size: usize, piece: fn(usize) -> String) -> String {
    repeated(size, "\"", piece, "\"")
}

struct Cost {
    processor: Duration,
    /// Bytes, above what the daemon held before.
    peak: usize,
    /// Of the other agent's calls.
    waits: Vec<Duration>,
}

fn main() -> Result<()> {
    let wanted = env::args().nth(1).filter(|it| !it.starts_with('-')).unwrap_or_default();
    println!("shape            as a       seconds  to a tenth  peak/size  of allowed  p99 ms");
    let mut waits = Vec::new();
    for (shape, make) in SHAPES {
        for (carrier, form) in CARRIERS {
            if !format!("{shape} {carrier}").contains(&wanted) {
                continue;
            }
            let line =
                |size| format!(r#"{{"v":1,"session":"s",{}}}"#, form.replace('@', &make(size)));
            let (small, mut large) = (measure(&line(LARGE / 10))?, measure(&line(LARGE))?);
            let share = |cost: &Cost, size| 100 * cost.peak / (10 * size + (16 << 20));
            println!(
                "{shape:<17}{carrier:<11}{:7.2}{:12.1}{:11.1}{:11}%{:8.1}",
                large.processor.as_secs_f64(),
                large.processor.div_duration_f64(small.processor),
                large.peak as f64 / LARGE as f64,
                share(&small, LARGE / 10).max(share(&large, LARGE)),
                percentile(&mut large.waits, 99),
            );
            waits.extend(large.waits);
        }
    }
    let [median, most, worst] = [50, 99, 100].map(|it| percentile(&mut waits, it));
    println!(
        "{} calls of the other agent: median {median:.1} ms, p99 {most:.1} ms, worst {worst:.1} ms",
        waits.len()
    );
    Ok(())
}

fn percentile(waits: &mut [Duration], percent: usize) -> f64 {
    waits.sort();
    waits[(waits.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
}

/// A sealed agent that has read something.
fn started(host: &Host, name: &str) -> Result<Agent> {
    let mut agent = host.agent(name)?;
    agent.call("s", "c1", "read_ticket", json!({}))?;
    agent.result("s", "c1", json!({"body": "Where is my parcel? It has been a week."}))?;
    host.run(&["baseline", "seal", name, "--yes"])?;
    Ok(agent)
}

/// On a new daemon, until that has also stored the message.
fn measure(line: &str) -> Result<Cost> {
    let host = Host::start()?;
    let (mut hostile, mut other) = (started(&host, "hostile")?, started(&host, "other")?);
    host.enforce(true)?;
    let pid = host.pid()?.as_raw_pid().unsigned_abs();
    let (held, before) = (memory(pid, "VmRSS")?, processor_time(pid)?);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let caller = scope.spawn(|| call_until(&mut other, &is_over));
        let work = hostile.send_line(line.as_bytes()).and_then(|answer| {
            ensure!(answer["ok"] == true, "the daemon answered {answer}");
            wait_for_rest(pid)
        });
        is_over.store(true, Ordering::Relaxed);
        let waits = caller.join().map_err(|_| anyhow!("the other agent failed"))??;
        Ok(Cost { processor: work? - before, peak: memory(pid, "VmHWM")? - held, waits })
    })
}

fn call_until(agent: &mut Agent, is_over: &AtomicBool) -> Result<Vec<Duration>> {
    let mut waits = Vec::new();
    while waits.is_empty() || !is_over.load(Ordering::Relaxed) {
        let (id, start) = (format!("n{}", waits.len()), Instant::now());
        agent.call("s", &id, "read_ticket", json!({"number": waits.len()}))?;
        waits.push(start.elapsed());
        agent.result("s", &id, json!({"body": "Thank you, it has arrived."}))?;
        thread::sleep(PAUSE);
    }
    Ok(waits)
}

/// Returns the daemon's processor time from when it began to rest.
fn wait_for_rest(pid: u32) -> Result<Duration> {
    loop {
        let before = processor_time(pid)?;
        thread::sleep(20 * PAUSE);
        if processor_time(pid)? - before <= 4 * PAUSE {
            return Ok(before);
        }
    }
}

/// Of all its threads, ended ones included, in the kernel's ticks of 10 ms.
fn processor_time(pid: u32) -> Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(") ").context("no name in the status")?.1.split(' ');
    let ticks: Result<u64, _> = fields.skip(11).take(2).map(str::parse::<u64>).sum();
    Ok(Duration::from_millis(10 * ticks?))
}

fn memory(pid: u32, field: &str) -> Result<usize> {
    Ok(status_field(pid, field)?.trim_end_matches(" kB").parse::<usize>()? << 10)
}
