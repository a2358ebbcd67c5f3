//! An OpenTelemetry collector that shares no code with the daemon.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, thread};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Receiver {
    process: Child,
    lines: mpsc::Receiver<String>,
    pub port: u16,
    /// Each with its own and its resource's attributes as plain members.
    pub logs: Vec<Value>,
    pub spans: Vec<Value>,
    /// Of the requests with logs, and of those with spans.
    pub bytes: [u64; 2],
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Receiver {
    pub fn start() -> Result<Self> {
        let mut python = Command::new(env::var_os("TURNGUARD_PYTHON").unwrap_or("python3".into()));
        let mut process = python
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/otlp_receiver.py"))
            .stdout(Stdio::piped())
            .spawn()?;
        let (output, (sender, lines)) =
            (BufReader::new(process.stdout.take().context("no output")?), mpsc::channel());
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        let port = lines
            .recv()
            .context("the receiver did not start\n  fix: run `cargo xtask test`")?
            .parse()?;
        Ok(Self { process, lines, port, logs: Vec::new(), spans: Vec::new(), bytes: [0; 2] })
    }

    /// Takes in what has arrived.
    pub fn update(&mut self) -> Result<&Self> {
        for line in self.lines.try_iter() {
            let request: Value = serde_json::from_str(&line)?;
            let is_trace = request["resourceSpans"].is_array();
            let ([resources, scopes, records], all) = match is_trace {
                true => (["resourceSpans", "scopeSpans", "spans"], &mut self.spans),
                false => (["resourceLogs", "scopeLogs", "logRecords"], &mut self.logs),
            };
            self.bytes[usize::from(is_trace)] += request["bytes"].as_u64().unwrap_or(0);
            for resource in items(&request[resources]) {
                for record in items(&resource[scopes]).flat_map(|it| items(&it[records])) {
                    let mut flat = record.clone();
                    for pair in items(&record["attributes"])
                        .chain(items(&resource["resource"]["attributes"]))
                    {
                        let value = pair["value"].as_object().and_then(|it| it.values().next());
                        flat[pair["key"].as_str().context("no key")?] =
                            value.cloned().unwrap_or_default();
                    }
                    all.push(flat);
                }
            }
        }
        Ok(self)
    }

    /// The spans from the root down to that of this call, once all of them have arrived.
    pub fn path_to(&self, call: impl Fn(&Value) -> bool) -> Option<Vec<&Value>> {
        let mut path = vec![self.spans.iter().find(|it| call(it))?];
        while let Some(parent) = path[0].get("parentSpanId") {
            path.insert(
                0,
                self.spans
                    .iter()
                    .find(|it| it["spanId"] == *parent && it["traceId"] == path[0]["traceId"])?,
            );
        }
        Some(path)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
