//! The proxy between a client on our standard streams and a server that we start. A thread carries each direction.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::signal::unix::{SignalKind, signal};

use super::relay::Relay;
use super::wire::{self, Code, Inbound, Outgoing};
use super::{MAX_MESSAGE, too_large};
use crate::channel::json::{self, JsonText, Outline};
use crate::channel::lock;

/// A stdio proxy has one client.
const SCOPE: &str = "";
/// How long a server that closed its output has to exit.
const EXIT_GRACE: Duration = Duration::from_secs(5);
/// The capacity of a pipe.
const BUFFER: usize = 64 << 10;

/// Relays until the server is gone.
pub async fn serve(relay: Relay, mut command: Command) -> Result<ExitStatus> {
    let mut signals = Vec::new();
    for passed_on in
        [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2]
    {
        signals.push((passed_on, signal(SignalKind::from_raw(passed_on.as_raw()))?));
    }
    let program = command.get_program().to_owned();
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut server = started.map_err(|cause| {
        anyhow!(
            "cannot start the MCP server {program:?}: {cause}\n  fix: check the command after `--`"
        )
    })?;
    let process = Arc::new(pidfd_open(Pid::from_child(&server), PidfdFlags::empty())?);
    for (passed_on, mut arrivals) in signals {
        let process = process.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                _ = pidfd_send_signal(&process, passed_on);
            }
        });
    }

    let (input, output) = server.stdin.take().zip(server.stdout.take()).context("no pipes")?;
    let relay = Arc::new(Mutex::new(relay));
    // Never joined: it may be waiting for a client that keeps our input open.
    thread::spawn({
        let (relay, process) = (relay.clone(), process.clone());
        move || {
            _ = carry_requests(&relay, input);
            end_after_client(&process)
        }
    });
    let answers = tokio::task::spawn_blocking(move || {
        // A failure here means that the client has gone, and the server then sees its output close.
        _ = carry_answers(&relay, ServerOutput { pipe: output, process: &process });
        if !exits_in_time(&process)? {
            server.kill()?;
        }
        let status = server.wait()?;
        let text = format!("the MCP server {program:?} ended before it answered ({status})");
        let unanswered = lock(&relay).fail_all(SCOPE, &text);
        if !unanswered.is_empty() || status.code().is_some_and(|code| code != 0) {
            eprintln!("error: the MCP server {program:?} ended ({status})");
        }
        _ = unanswered.iter().try_for_each(answer);
        Ok(status)
    });
    answers.await?
}

fn exits_in_time(server: &OwnedFd) -> Result<bool> {
    let grace = Timespec::try_from(EXIT_GRACE)?;
    let exited = || poll(&mut [PollFd::new(server, PollFlags::IN)], Some(&grace));
    Ok(retry_on_intr(exited)? > 0)
}

/// A server that watches its parent would never learn that the client has gone.
fn end_after_client(server: &OwnedFd) -> Result<()> {
    // With no event asked for, this returns when nobody is left to read.
    retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None))?;
    for signal in [Signal::TERM, Signal::KILL] {
        if !exits_in_time(server)? {
            pidfd_send_signal(server, signal)?;
        }
    }
    Ok(())
}

/// Returning closes the server's input, which asks it to exit.
fn carry_requests(relay: &Mutex<Relay>, mut server: ChildStdin) -> io::Result<()> {
    let mut client = BufReader::with_capacity(BUFFER, io::stdin());
    while let Some(line) = read_line(&mut client)? {
        let bytes = match line {
            InputLine::Whole(bytes) => bytes,
            InputLine::TooLarge(outline) => {
                answer(&wire::unrelayed_request(&outline, Code::Invalid, &too_large()))?;
                continue;
            }
        };
        let outbound = match bytes.trim_ascii() {
            [] => Outgoing::Forward(Vec::new()),
            message => lock(relay).client_sent(SCOPE, message),
        };
        let (ids, bytes) = match outbound {
            Outgoing::Forward(ids) => (ids, bytes),
            Outgoing::Resume(_, Ok((id, request))) => {
                (vec![id], format!("{request}\n").into_bytes())
            }
            Outgoing::Substitute(own) => (Vec::new(), format!("{own}\n").into_bytes()),
            Outgoing::Answer(own) | Outgoing::Ask(_, own) | Outgoing::Resume(_, Err(own)) => {
                answer(&own)?;
                continue;
            }
            Outgoing::Drop => continue,
        };
        if let Err(cause) = server.write_all(&bytes) {
            let text = format!("the MCP server no longer reads its input: {cause}");
            let unanswered = lock(relay).fail(SCOPE, &ids, &text);
            unanswered.iter().try_for_each(answer)?;
        }
    }
    Ok(())
}

fn carry_answers(relay: &Mutex<Relay>, server: ServerOutput) -> io::Result<()> {
    let mut server = BufReader::with_capacity(BUFFER, server);
    while let Some(line) = read_line(&mut server)? {
        let mut bytes = match line {
            InputLine::Whole(bytes) => bytes,
            InputLine::TooLarge(outline) => {
                eprintln!("warning: turnguard dropped a message of the server: {}", too_large());
                let failure = lock(relay).unrelayed_response(SCOPE, &outline, &too_large());
                failure.iter().try_for_each(answer)?;
                continue;
            }
        };
        if !bytes.ends_with(b"\n") {
            // Half a message is no answer: its request fails with the others once the server has ended.
            if json::read(&bytes).is_err() {
                break;
            }
            bytes.push(b'\n');
        }
        let inbound = match bytes.trim_ascii() {
            [] => Inbound::Forward,
            message => lock(relay).server_sent(SCOPE, message),
        };
        match inbound {
            Inbound::Forward => io::stdout().write_all(&bytes)?,
            Inbound::Replace(message) => answer(&message)?,
            Inbound::Drop => {}
        }
        let lost = lock(relay).lost.take();
        let failures = lost.map(|text| lock(relay).fail_all(SCOPE, &text));
        failures.iter().flatten().try_for_each(answer)?;
    }
    Ok(())
}

fn answer(message: &impl Display) -> io::Result<()> {
    io::stdout().write_all(format!("{message}\n").as_bytes())
}

enum InputLine {
    Whole(Vec<u8>),
    /// Read to its end but not kept.
    TooLarge(JsonText),
}

fn read_line(reader: &mut impl BufRead) -> io::Result<Option<InputLine>> {
    let mut bytes = Vec::new();
    reader.take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut bytes)?;
    if bytes.len() <= MAX_MESSAGE {
        // To JSON a carriage return is white space. Python's reader ends a line there, and would find another message.
        let inside = bytes.trim_ascii_end().len();
        if bytes[..inside].contains(&b'\r') && json::read(&bytes).is_ok() {
            bytes[..inside].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b' ');
        }
        return Ok((!bytes.is_empty()).then_some(InputLine::Whole(bytes)));
    }
    let mut outline = Outline::default();
    while !bytes.is_empty() {
        outline.push(&bytes);
        if bytes.ends_with(b"\n") {
            break;
        }
        bytes.clear();
        reader.take(BUFFER as u64).read_until(b'\n', &mut bytes)?;
    }
    Ok(Some(InputLine::TooLarge(outline.finish())))
}

/// Ends when the server has exited and the pipe is empty, even if a process that it left behind holds the pipe open.
struct ServerOutput<'a> {
    pipe: ChildStdout,
    process: &'a OwnedFd,
}

impl Read for ServerOutput<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // `poll` looks in order, so what the server wrote before it exited is seen with its exit.
        let mut watched =
            [PollFd::new(self.process, PollFlags::IN), PollFd::new(&self.pipe, PollFlags::IN)];
        poll(&mut watched, None)?;
        if watched[1].revents().is_empty() { Ok(0) } else { self.pipe.read(buffer) }
    }
}
