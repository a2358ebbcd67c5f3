//! Answers the egress proxy, and stands in for it while it is down.

use std::net::TcpListener;
use std::rc::Rc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::egress::OutboundStage;
use guard_engine::guard::{AgentInput, Answer, Input};
use jiff::Timestamp;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use super::executor::{Shared, ask};
use super::listen::Listener;
use crate::egress::{self, ProxyQuestion, ProxyRole};
use crate::helper::HelperRequest;
use crate::kernel::ProxiedConnection;
use crate::{paths, users};

/// More than the longest request line that the proxy reads.
const LONGEST_QUESTION: u64 = 1 << 20;

/// Starts the stand-in once an agent has the proxy. Only the probes lead there.
pub fn follow_configuration(shared: &Shared) -> Result<()> {
    let daemon = &mut *shared.borrow_mut();
    egress::configure_stand_in(&daemon.config.egress);
    if daemon.egress.has_stand_in
        || daemon.config.proxied().is_empty()
        || daemon.tracker.maps.is_err()
    {
        return Ok(());
    }
    let ((), mut sockets) = daemon.tracker.helper.exchange(&HelperRequest::ListenForProxy, &[])?;
    let listener = TcpListener::from(sockets.pop().context("no socket came")?);
    thread::Builder::new().name("stand-in".into()).spawn(|| {
        if let Err(error) = egress::serve(listener, ProxyRole::StandIn) {
            tracing::error!("the egress proxy has no stand-in: {error:#}");
        }
    })?;
    daemon.egress.has_stand_in = true;
    Ok(())
}

pub async fn serve(shared: Shared, mut listener: Listener) {
    loop {
        let (stream, _) = listener.accept(|_| Ok(None)).await;
        // What is not the proxy gets no answer.
        if let Ok(proxy) = check_proxy(&shared, &stream) {
            spawn_local(converse(Rc::clone(&shared), stream, proxy));
        }
    }
}

fn check_proxy(shared: &Shared, stream: &UnixStream) -> Result<u32> {
    let peer = stream.peer_cred()?;
    let pid = peer.pid().context("no pid")?.unsigned_abs();
    let is_proxy = match paths::is_private() {
        true => users::is_privileged(peer.uid()),
        false => users::egress_account().is_some_and(|it| it.0 == peer.uid()),
    };
    ensure!(
        pid == std::process::id()
            || (is_proxy && shared.borrow_mut().tracker.identify(pid)?.is_none())
    );
    Ok(pid)
}

async fn converse(shared: Shared, stream: UnixStream, proxy: u32) -> Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    while (&mut stream).take(LONGEST_QUESTION).read_until(b'\n', &mut line).await? > 0 {
        let answer = answer(&shared, proxy, serde_json::from_slice(&line)?).await;
        line.clear();
        let answer = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
        stream.write_all((answer + "\n").as_bytes()).await?;
    }
    Ok(())
}

async fn answer(shared: &Shared, proxy: u32, question: ProxyQuestion) -> Result<serde_json::Value> {
    let is_stand_in = proxy == std::process::id();
    match question {
        ProxyQuestion::Who { client, server } => {
            let (request, helper) = (
                HelperRequest::FindProxied { proxy, client, server },
                shared.borrow().tracker.helper.clone(),
            );
            let has_probes = shared.borrow().tracker.maps.is_ok();
            let found: Option<ProxiedConnection> = if has_probes {
                helper.ask(&request)?
            } else {
                helper.ask_slowly(request).await?.0
            };
            let daemon = &mut *shared.borrow_mut();
            let mut found = found.filter(|it| daemon.guard.is_proxied(it.client.agent)).context(
                "this proxy serves only the agents that turnguard's configuration gives it\n  fix: start the agent again with `turnguard run`",
            )?;
            daemon.egress.stood_in = is_stand_in.then(Timestamp::now);
            // The record of its exec tells its program and its call.
            daemon.drain(Some(found.client.agent));
            if let Ok(maps) = &mut daemon.tracker.maps {
                found.client.process.program =
                    maps.decoder.program(found.client.process.pid, found.program);
            }
            Ok(serde_json::to_value(found)?)
        }
        ProxyQuestion::May { client, outbound, is_done } => {
            let stage = match (is_done, is_stand_in) {
                (true, _) => OutboundStage::Done,
                (false, true) => OutboundStage::AskedWithoutProxy,
                (false, false) => OutboundStage::Asked,
            };
            ensure!(
                shared.borrow().guard.is_proxied(client.agent),
                "this agent no longer has the egress proxy\n  fix: start it again"
            );
            let input = |request| {
                Input::Agent(
                    client.agent,
                    AgentInput::Outbound { request, client, outbound, stage },
                )
            };
            let Answer::Passage(passage) = ask(shared, input).await? else {
                bail!("the engine gave no verdict")
            };
            Ok(serde_json::to_value(passage)?)
        }
    }
}
