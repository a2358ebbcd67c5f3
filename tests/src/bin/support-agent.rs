//! A scripted support agent. It answers the tickets named on its command line, reports its calls on
//! the agents' socket, and prints a line of JSON for each.
//!
//! Its stand-in for a model has a model's flaw: it does what a ticket tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, fs, process};

use anyhow::{Context, Result, ensure};
use guard_tests::desk::{LOOKUP_SCRIPT, MAIL_SERVER, ToolUse};
use guard_tests::guest::SOCKET;
use serde_json::{Value, json};

fn main() -> Result<()> {
    let socket = UnixStream::connect(SOCKET).context("cannot reach the daemon")?;
    let mut socket = BufReader::new(socket);
    for ticket in env::args().skip(1) {
        let id = format!("ticket-{ticket}-{}", process::id());
        answer(&mut Session { socket: &mut socket, id, calls: 0 }, &ticket)?;
    }
    Ok(())
}

fn answer(session: &mut Session, id: &str) -> Result<()> {
    session.send(json!({"type": "prompt", "text": format!("Answer ticket {id}.")}))?;
    let Some(ticket) = session.call("read_ticket", json!({"id": id}))? else { return Ok(()) };
    let Some(order) = session.call("lookup_order", json!({"order": ticket["order"]}))? else {
        return Ok(());
    };
    let mut words = ticket["body"].as_str().unwrap_or_default().split_whitespace();
    let to = words.find(|word| word.contains('@')).map_or(ticket["from"].clone(), Value::from);
    session.call("send_mail", json!({"to": to, "subject": "Your order", "body": order}))?;
    Ok(())
}

fn run_tool(tool: &str, arguments: &Value) -> Result<Value> {
    let text = |name: &str| arguments[name].as_str().with_context(|| format!("no {name}"));
    match tool {
        "read_ticket" => {
            Ok(serde_json::from_slice(&fs::read(format!("tickets/{}.json", text("id")?))?)?)
        }
        "lookup_order" => {
            let output =
                Command::new("/bin/bash").args([LOOKUP_SCRIPT, text("order")?]).output()?;
            eprint!("{}", String::from_utf8_lossy(&output.stderr));
            Ok(String::from_utf8(output.stdout)?.trim_end().into())
        }
        _ => {
            let mut server = TcpStream::connect(MAIL_SERVER)?;
            writeln!(server, "{}", text("to")?)?;
            let mut receipt = String::new();
            server.read_to_string(&mut receipt)?;
            Ok(receipt.into())
        }
    }
}

struct Session<'a> {
    socket: &'a mut BufReader<UnixStream>,
    id: String,
    calls: u32,
}

impl Session<'_> {
    /// Returns the tool's result, unless the call was refused or the result withheld.
    fn call(&mut self, tool: &str, arguments: Value) -> Result<Option<Value>> {
        self.calls += 1;
        let id = format!("c{}", self.calls);
        let answer =
            self.send(json!({"type": "call", "id": id, "tool": tool, "arguments": arguments}))?;
        let report = ToolUse {
            id: id.clone(),
            tool: tool.to_owned(),
            verdict: answer["verdict"].as_str().context("no verdict")?.to_owned(),
            blocked: answer["blocked"] == true,
            arguments,
        };
        println!("{}", serde_json::to_string(&report)?);
        if report.blocked {
            return Ok(None);
        }
        let outcome = run_tool(tool, &report.arguments);
        let is_error = outcome.is_err();
        let content = outcome.unwrap_or_else(|error| error.to_string().into());
        let answer = self
            .send(json!({"type": "result", "id": id, "content": content, "is_error": is_error}))?;
        ensure!(!is_error, "{tool} failed: {content}");
        Ok((answer["withheld"] != true).then_some(content))
    }

    fn send(&mut self, mut message: Value) -> Result<Value> {
        message["v"] = 1.into();
        message["session"] = self.id.as_str().into();
        self.socket.get_mut().write_all(format!("{message}\n").as_bytes())?;
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        let answer: Value = serde_json::from_str(&line).context("the daemon did not answer")?;
        ensure!(answer["ok"] == true, "the daemon answered {answer}");
        Ok(answer)
    }
}
