//! One task for each connection: read a line, act on it, answer it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use guard_engine::guard::{AgentInput, Answer, Input, LONGEST_AT_ONCE};
use guard_engine::ids::ConnectionId;
use guard_engine::protocol::{self, Greeting, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::executor::Shared;
use super::lines::{Line, Lines, Sender};
use super::listen::{Client, ClientKind, Listener, MAX_CONNECTIONS};
use super::messages::Connection;
use super::{administer, work};
use crate::admin::{self, Envelope};
use crate::egress_settings::environment;
use crate::users;

/// How long an answer waits for the disk. Past that, it names no story.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits for its session alone. Past that, only a crash can lose the write.
const SESSION_PATIENCE: Duration = Duration::from_millis(100);
/// Root imports baselines. Anyone else only asks.
const LONGEST_IMPORT: usize = 256 << 20;
/// A parser's complaint may quote its input.
const LONGEST_COMPLAINT: usize = 300;

/// A long line takes up to ten times its size until it is answered, so only a few are parsed at a time.
static LONG_LINES: Semaphore = Semaphore::const_new(work::MOST_TASKS);

async fn accept(
    shared: &Shared,
    listener: &mut Listener,
    refusal: fn(String) -> Vec<u8>,
) -> (UnixStream, Rc<Client>) {
    let identify = |pid| shared.borrow_mut().tracker.identify(pid);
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

pub async fn agents(shared: Shared, mut listener: Listener) {
    for id in 1.. {
        let (stream, client) = accept(&shared, &mut listener, refusal).await;
        spawn_local(agent(Rc::clone(&shared), stream, client, Connection::new(ConnectionId(id))));
    }
}

fn refusal(error: String) -> Vec<u8> {
    json!({"ok": false, "error": error}).to_string().into()
}

async fn agent(shared: Shared, stream: UnixStream, client: Rc<Client>, mut connection: Connection) {
    let mut lines = Lines::new(stream, protocol::MAX_LINE, &client.held_bytes);
    while let Some(line) = lines.next(|sender| connection.speaker(&shared, sender).map(drop)).await
    {
        let line = answer(&shared, &client, &mut connection, line).await;
        if lines.send(line.unwrap_or_else(|error| refusal(format!("{error:#}")))).await.is_err() {
            break;
        }
    }
    connection.close(&shared);
}

async fn answer(
    shared: &Shared,
    client: &Client,
    connection: &mut Connection,
    line: Result<Line>,
) -> Result<Vec<u8>> {
    let mut place = Some(client.wait_in_line().await);
    let unreadable = |_: &anyhow::Error| {
        if let ClientKind::Agent(agent) = client.kind {
            shared.borrow_mut().feed(Input::Agent(agent, AgentInput::Unreadable(connection.id)));
        }
    };
    let Line { bytes, sender } = line.inspect_err(unreadable)?;
    let is_long = bytes.len() > LONGEST_AT_ONCE;
    let _room = if is_long { Some(LONG_LINES.acquire().await?) } else { None };
    let read = move || {
        let holds = |word: &&str| memchr::memmem::find(&bytes, word.as_bytes()).is_some();
        let may_be_read = || [r#""result""#, r#""prompt""#].iter().any(holds);
        protocol::parse_line(&bytes).map_err(|error| (error, may_be_read()))
    };
    let message = if is_long { work::run(read).await } else { read() };
    let message = message.map_err(|(error, may_be_read)| {
        may_be_read.then(|| unreadable(&error));
        error
    })?;
    let mut permit = None;
    if matches!(message, Message::Enrol(_) | Message::Attach { .. }) {
        place = None;
        permit = Some(client.greetings.acquire().await?);
    }
    let unstored_stories = || shared.borrow().writer.storage().unstored_stories;
    let before = unstored_stories();
    let mut answer = connection.handle(shared, sender, message).await?;
    drop((place, permit));
    let session_stored = shared.borrow_mut().requests.awaiting_writes.remove(&connection.id);
    let stored = |patience| timeout(patience, shared.borrow().writer.settled());
    let has_story =
        async || matches!(stored(DISK_PATIENCE).await, Ok(Ok(()))) && unstored_stories() == before;
    // A story is named, and an agent's id put to use, only once it would survive a crash.
    match &mut answer {
        Answer::Call(reply, _) if reply.story.is_some() && !has_story().await => {
            reply.forget_story()
        }
        Answer::Result(reply, _) if reply.story.is_some() => {
            reply.story = if has_story().await { reply.story.take() } else { None };
            reply.notice.take_if(|_| reply.story.is_none());
        }
        Answer::Greeting { .. } => _ = stored(DISK_PATIENCE).await,
        _ => {}
    }
    if let Some(session_stored) = session_stored {
        _ = timeout(SESSION_PATIENCE, session_stored).await;
    }
    match answer {
        Answer::Call(reply, _) => accepted(reply),
        Answer::Result(reply, _) if is_long && reply.content.is_some() => {
            work::run(|| accepted(reply)).await
        }
        Answer::Result(reply, _) => accepted(reply),
        Answer::Greeting { agent, enforcing } => {
            let daemon = shared.borrow();
            let proxied_as = daemon.guard.settings().proxied_as(&agent);
            let environment = proxied_as
                .map(|it| environment(it, daemon.config.secrets.iter()))
                .unwrap_or_default();
            let mut reply =
                json!(Greeting { agent, enforcing, instance: std::process::id(), environment });
            if let Some(process) = connection.attached() {
                reply["process"] = process.into();
            }
            accepted(reply)
        }
        Answer::Survey(reply) => accepted(reply),
        Answer::Answered(reply) => accepted(reply),
        _ => accepted(json!({})),
    }
}

fn accepted<T: Serialize>(reply: T) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Accepted<T> {
        ok: bool,
        #[serde(flatten)]
        reply: T,
    }
    Ok(serde_json::to_vec(&Accepted { ok: true, reply })?)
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

pub async fn administrators(shared: Shared, mut listener: Listener) {
    loop {
        let (stream, client) = accept(&shared, &mut listener, failure).await;
        spawn_local(administrator(Rc::clone(&shared), stream, client));
    }
}

fn failure(error: String) -> Vec<u8> {
    json!({"Err": error}).to_string().into()
}

async fn administrator(shared: Shared, stream: UnixStream, client: Rc<Client>) {
    let may_import = |sender: Sender| {
        check_unguarded(&shared, &client, sender)?;
        ensure!(users::is_privileged(sender.uid), "only root sends this much\n  fix: use sudo");
        Ok(())
    };
    let mut lines = Lines::new(stream, LONGEST_IMPORT, &client.held_bytes);
    while let Some(line) = lines.next(may_import).await {
        let answer = async {
            drop(client.wait_in_line().await);
            let Line { bytes, sender } = line?;
            check_unguarded(&shared, &client, sender)?;
            let Envelope { v, request } = match bytes.len() > LONGEST_AT_ONCE {
                true => work::run(move || parse(&bytes)).await?,
                false => parse(&bytes)?,
            };
            check_version(v, admin::VERSION)?;
            // Health checks ask for the status again and again.
            let is_rare = !matches!(request, admin::Request::Status);
            let answer = administer::answer(&shared, sender, request).await;
            shared.borrow_mut().has_served_operator |= is_rare;
            answer
        };
        let line = answer.await.unwrap_or_else(|error| failure(format!("{error:#}")));
        if lines.send(line).await.is_err() {
            break;
        }
    }
}

/// Root can name any process as a line's sender, but not as the one that connected. So both must be unguarded.
fn check_unguarded(shared: &Shared, client: &Client, sender: Sender) -> Result<()> {
    let guarded = shared.borrow_mut().tracker.identify(sender.pid)?.is_some();
    ensure!(
        !guarded && matches!(client.kind, ClientKind::User(_)),
        "an agent cannot administer turnguard\n  fix: run this outside any agent"
    );
    Ok(())
}
