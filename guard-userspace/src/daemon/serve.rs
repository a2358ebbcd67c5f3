//! One task for each connection: read a line, act on it, answer it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use guard_engine::protocol::{self, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::UnixStream;
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;

use super::lines::{Line, Lines, Sender};
use super::listen::{Client, Listener, MAX_CONNECTIONS, Party};
use super::messages::{Connection, Reply};
use super::{Shared, administer, loopback};
use crate::admin::{self, Envelope};
use crate::users;

/// How long an answer waits for the disk. Past that, it names no story.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
/// Root imports baselines. Anyone else only asks.
const LONGEST_IMPORT: usize = 256 << 20;
/// A parser's complaint may quote its input.
const LONGEST_COMPLAINT: usize = 300;

async fn accept(
    core: &Shared,
    listener: &mut Listener,
    refusal: fn(String) -> Vec<u8>,
) -> (UnixStream, Rc<Client>) {
    let identify = |pid| core.borrow_mut().host.tracker.identify(pid);
    loop {
        match listener.accept(identify).await {
            (stream, Some(client)) => return (stream, client),
            (stream, None) => {
                let line = refusal(format!(
                    "{MAX_CONNECTIONS} connections are open already\n  fix: close some"
                ));
                let _ = rustix::net::send(
                    &stream,
                    &[&line[..], b"\n"].concat(),
                    rustix::net::SendFlags::NOSIGNAL,
                );
            }
        }
    }
}

pub async fn agents(core: Shared, mut listener: Listener) {
    for id in 1.. {
        let (stream, client) = accept(&core, &mut listener, refusal).await;
        spawn_local(agent(Rc::clone(&core), stream, client, Connection::new(id)));
    }
}

fn refusal(error: String) -> Vec<u8> {
    json!({"ok": false, "error": error}).to_string().into()
}

async fn agent(core: Shared, stream: UnixStream, client: Rc<Client>, mut connection: Connection) {
    #[derive(Serialize)]
    struct Accepted {
        ok: bool,
        #[serde(flatten)]
        reply: Reply,
    }
    let mut lines = Lines::new(stream, protocol::MAX_LINE, &client.held_bytes);
    while let Some(line) =
        lines.next(|sender| core.borrow_mut().speaker(&connection, sender).map(drop)).await
    {
        let reply = answer(&core, &client, &mut connection, line).await;
        let line = reply.and_then(|reply| Ok(serde_json::to_vec(&Accepted { ok: true, reply })?));
        if lines.send(line.unwrap_or_else(|error| refusal(format!("{error:#}")))).await.is_err() {
            break;
        }
    }
    core.borrow_mut().disconnect(&connection);
}

async fn answer(
    core: &Shared,
    client: &Client,
    connection: &mut Connection,
    line: Result<Line>,
) -> Result<Reply> {
    let place = client.wait_in_line().await;
    let Line { bytes, sender } = line?;
    let (protocol::MessageEnvelope { v, message }, length) = (parse(&bytes)?, bytes.len());
    drop(bytes);
    check_version(v, protocol::VERSION)?;
    let failures = core.borrow().host.writer.failures();
    let mut reply = if let Message::Attach { client, server } = message {
        let likely = Vec::from(core.borrow().runtimes.clone());
        let clients =
            spawn_blocking(move || loopback::clients(sender.pid, client, server, &likely))
                .await??;
        core.borrow_mut().attach(connection, sender, &clients)?
    } else {
        core.borrow_mut().handle(connection, sender, message, length)?
    };
    drop(place);
    // A story is named, and an agent's id put to use, only once it would survive a crash.
    let greets = matches!(reply, Reply::Greeting(_));
    let story = reply.story().filter(|story| story.is_some());
    if greets || story.is_some() {
        let settled = core.borrow().host.writer.settled();
        let healthy = timeout(DISK_PATIENCE, settled).await.unwrap_or(false);
        // A later write that succeeded says nothing of the story's own.
        if !healthy || core.borrow().host.writer.failures() != failures {
            story.map(Option::take);
        }
    }
    Ok(reply)
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|error| {
        let complaint: String = error.to_string().chars().take(LONGEST_COMPLAINT).collect();
        anyhow!("this is not a valid message: {complaint}\n  fix: send one JSON object a line, as docs/socket.md describes")
    })
}

fn check_version(sent: u32, spoken: u32) -> Result<()> {
    ensure!(
        sent == spoken,
        "this daemon speaks version {spoken}, not {sent}\n  fix: send \"v\":{spoken}"
    );
    Ok(())
}

pub async fn administrators(core: Shared, mut listener: Listener) {
    loop {
        let (stream, client) = accept(&core, &mut listener, failure).await;
        spawn_local(administrator(Rc::clone(&core), stream, client));
    }
}

fn failure(error: String) -> Vec<u8> {
    json!({"Err": error}).to_string().into()
}

async fn administrator(core: Shared, stream: UnixStream, client: Rc<Client>) {
    let may_import = |sender: Sender| {
        check_unguarded(&core, &client, sender)?;
        ensure!(users::is_privileged(sender.uid), "only root sends this much\n  fix: use sudo");
        Ok(())
    };
    let mut lines = Lines::new(stream, LONGEST_IMPORT, &client.held_bytes);
    while let Some(line) = lines.next(may_import).await {
        let answer = async {
            drop(client.wait_in_line().await);
            let Line { bytes, sender } = line?;
            check_unguarded(&core, &client, sender)?;
            let Envelope { v, request } = parse(&bytes)?;
            check_version(v, admin::VERSION)?;
            administer::answer(&core, sender, request).await
        };
        let line = answer.await.unwrap_or_else(|error| failure(format!("{error:#}")));
        if lines.send(line).await.is_err() {
            break;
        }
    }
}

/// Root can name any process as a line's sender, but not as the one that connected. So both must be unguarded.
fn check_unguarded(core: &Shared, client: &Client, sender: Sender) -> Result<()> {
    let guarded = core.borrow_mut().host.tracker.identify(sender.pid)?.is_some();
    ensure!(
        !guarded && matches!(client.party, Party::User(_)),
        "an agent cannot administer turnguard\n  fix: run this outside any agent"
    );
    Ok(())
}
