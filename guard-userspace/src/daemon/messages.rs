//! Finds out from the kernel who sent a message on the agents' socket, and hands it to the engine.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::guard::{AgentInput, Answer, Caller, Input, Peer, ProcessRole, Proxy, Speaker};
use guard_engine::ids::{AgentId, ConnectionId};
use guard_engine::protocol::Message;
use guard_engine::settings::AgentName;
use tokio::task::spawn_blocking;

use super::executor::{Shared, ask};
use super::lines::Sender;
use super::loopback;
use crate::kernel::{self, Coverage};
use crate::users;

const REMEMBERED_RUNTIMES: usize = 32;

#[derive(Default)]
pub struct Connection {
    pub id: ConnectionId,
    attachment: Option<Attachment>,
    /// The agents that it has spoken for.
    agents: BTreeSet<AgentId>,
}

/// A gateway's claim to speak for a runtime.
#[derive(Clone, Copy)]
struct Attachment {
    gateway: Sender,
    pid: u32,
    runtime: Peer,
}

/// Asks the name service, on another thread, which of the configured names mean this user.
pub async fn caller(shared: &Shared, uid: u32) -> Result<Caller> {
    let (config, privileged) = (Arc::clone(&shared.borrow().config), users::is_privileged(uid));
    let mut names = Vec::new();
    if !privileged && config.user_names().next().is_some() {
        let own =
            move || config.user_names().filter(|it| users::id(it) == Some(uid)).cloned().collect();
        names = spawn_blocking(own).await?;
    }
    Ok(Caller { uid, privileged, names })
}

/// `None` for a process that is not guarded.
fn peer(shared: &Shared, pid: u32) -> Result<Option<Peer>> {
    shared.borrow_mut().tracker.identify(pid)?.map(Peer::as_speaker).transpose()
}

impl Connection {
    pub fn new(id: ConnectionId) -> Self {
        Self { id, ..Self::default() }
    }

    /// The guarded process that a line speaks for.
    pub fn speaker(&self, shared: &Shared, sender: Sender) -> Result<Peer> {
        let Some(Attachment { gateway, pid, runtime }) = self.attachment else {
            let fix = "fix: start it with `turnguard run --agent NAME -- CMD`";
            return peer(shared, sender.pid)?
                .with_context(|| format!("the sender is not enrolled\n  {fix}"));
        };
        ensure!(gateway == sender, "another process attached this connection");
        peer(shared, pid)?
            .filter(|peer| peer.tree == runtime.tree)
            .context("the attached runtime is gone")
    }

    pub async fn handle(
        &mut self,
        shared: &Shared,
        sender: Sender,
        message: Message,
    ) -> Result<Answer> {
        let (begun, connection) = (Instant::now(), self.id);
        let peer = match message {
            Message::Enrol { agent, workspace, channel } => {
                return self.enrol(shared, sender, agent.try_into()?, workspace, channel).await;
            }
            Message::Attach { client, server } => {
                return self.attach(shared, sender, client, server).await;
            }
            _ => self.speaker(shared, sender)?,
        };
        self.agents.insert(peer.agent);
        shared.borrow_mut().drain(Some(peer.agent));
        let message = |request| AgentInput::Message(Speaker { request, peer, connection }, message);
        let answer = ask(shared, |request| Input::Agent(peer.agent, message(request))).await?;
        if matches!(answer, Answer::Call(..) | Answer::Result(..)) {
            shared
                .borrow_mut()
                .feed(Input::Agent(peer.agent, AgentInput::TimeSpent(begun.elapsed())));
        }
        Ok(answer)
    }

    pub fn close(self, shared: &Shared) {
        for agent in self.agents {
            shared.borrow_mut().drain(Some(agent));
            shared.borrow_mut().feed(Input::Agent(agent, AgentInput::Disconnected(self.id)));
        }
    }

    async fn enrol(
        &mut self,
        shared: &Shared,
        sender: Sender,
        name: AgentName,
        workspace: PathBuf,
        channel: bool,
    ) -> Result<Answer> {
        let role = if channel { ProcessRole::Channel } else { ProcessRole::Runtime };
        let peer = match peer(shared, sender.pid)? {
            Some(peer) => peer,
            None => label(shared, sender, &name, workspace, role).await?,
        };
        self.agents.insert(peer.agent);
        let (connection, uid) = (self.id, sender.uid);
        let proxy =
            channel.then(|| Proxy { connection, uid, parent: kernel::parent_of(sender.pid) });
        ask(shared, |request| Input::Greet { request, peer, name: Some(name), proxy }).await
    }

    async fn attach(
        &mut self,
        shared: &Shared,
        gateway: Sender,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<Answer> {
        let likely = Vec::from(shared.borrow().runtimes.clone());
        let clients =
            spawn_blocking(move || loopback::clients(gateway.pid, client, server, &likely))
                .await??;
        let runtime = clients.iter().find_map(|&pid| {
            Some((pid, peer(shared, pid).ok()?.filter(|peer| peer.role == ProcessRole::Runtime)?))
        });
        let (pid, runtime) = runtime.context("the client is not the runtime of an enrolled agent\n  fix: start it with `turnguard run --agent NAME -- CMD`")?;
        let is_its_user = users::is_privileged(gateway.uid)
            || fs::metadata(format!("/proc/{pid}"))?.uid() == gateway.uid;
        runtime.check_gateway(peer(shared, gateway.pid)?, is_its_user)?;
        self.attachment = Some(Attachment { gateway, pid, runtime });
        remember_runtime(shared, pid);
        ask(shared, |request| Input::Greet { request, peer: runtime, name: None, proxy: None })
            .await
    }
}

/// Makes the sender the root of a new tree, if it may run this agent.
async fn label(
    shared: &Shared,
    sender: Sender,
    name: &AgentName,
    workspace: PathBuf,
    role: ProcessRole,
) -> Result<Peer> {
    ensure!(workspace.is_absolute(), "the workspace must be a full path");
    let (caller, config) = (caller(shared, sender.uid).await?, Arc::clone(&shared.borrow().config));
    let probes_fault = match shared.borrow().tracker.coverage() {
        Coverage::CallsOnly { cause } if config.kernel.probes => Some(cause),
        _ => None,
    };
    let claim = |request| Input::Claim { request, name: name.clone(), caller, probes_fault };
    let Answer::Claimed(agent) = ask(shared, claim).await? else {
        bail!("the engine named no agent")
    };
    let workspace =
        config.agents.get(name).and_then(|it| it.workspace.clone()).unwrap_or(workspace);
    let search = shared
        .borrow()
        .tracker
        .probes
        .as_ref()
        .ok()
        .map(|it| it.search(sender.pid, sender.uid, workspace));
    let folders = if let Some(search) = search { Some(search.await?) } else { None };
    let peer = shared.borrow_mut().tracker.enrol(sender.pid, agent, role, folders)?;
    remember_runtime(shared, sender.pid);
    Ok(peer)
}

fn remember_runtime(shared: &Shared, pid: u32) {
    let runtimes = &mut shared.borrow_mut().runtimes;
    runtimes.retain(|&known| known != pid);
    runtimes.push_front(pid);
    runtimes.truncate(REMEMBERED_RUNTIMES);
}
