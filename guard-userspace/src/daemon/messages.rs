//! What each message on the agents' socket does, and who may send it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, time};

use anyhow::{Context, Result, bail, ensure};
use guard_engine::protocol::{CallReply, Greeting, Message, ResultReply};
use jiff::Timestamp;
use serde::Serialize;

use super::calls::Speaker;
use super::core::Core;
use super::ledger::ConnectionId;
use super::lines::Sender;
use crate::config::AgentName;
use crate::kernel::{AgentId, Coverage, Enrolment, Peer, ProcessRole};
use crate::store::WriteKind;
use crate::users;

/// The longest session, id or tool name, in bytes.
const LONGEST_NAME: usize = 1024;
const NAMES_PER_USER: usize = 256;
const REMEMBERED_RUNTIMES: usize = 32;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Reply {
    Done {},
    Greeting(Greeting),
    Call(CallReply),
    Result(ResultReply),
}

impl Reply {
    pub fn story(&mut self) -> Option<&mut Option<String>> {
        match self {
            Self::Call(CallReply { story, .. }) | Self::Result(ResultReply { story, .. }) => {
                Some(story)
            }
            Self::Done {} | Self::Greeting(_) => None,
        }
    }
}

pub struct Connection {
    pub id: ConnectionId,
    attachment: Option<Attachment>,
    /// The agents that it has opened calls for.
    agents: Vec<AgentId>,
}

/// A gateway's claim to speak for a runtime.
#[derive(Clone, Copy)]
struct Attachment {
    gateway: Sender,
    pid: u32,
    tree: u64,
}

/// A proxy that enrolled itself. Those that one client starts share a session, while any of them is connected.
pub struct Sibling {
    connection: ConnectionId,
    family: (AgentId, u32, Option<u32>),
    session: Arc<str>,
}

impl Connection {
    pub fn new(id: ConnectionId) -> Self {
        Self { id, attachment: None, agents: Vec::new() }
    }
}

impl Core {
    /// `None` for a process that is not guarded.
    fn peer(&mut self, pid: u32) -> Result<Option<Peer>> {
        let peer = self.host.tracker.identify(pid)?;
        ensure!(
            peer.is_none_or(|peer| peer.role != ProcessRole::Tool),
            "a tool cannot speak to turnguard: only an agent's runtime can, and the channels that it starts\n  \
             fix: start the runtime directly under `turnguard run`, or list what starts it in `launchers` under [kernel]"
        );
        Ok(peer)
    }

    /// The guarded process that a line speaks for.
    pub fn speaker(&mut self, connection: &Connection, sender: Sender) -> Result<Peer> {
        let Some(Attachment { gateway, pid, tree }) = connection.attachment else {
            let fix = "fix: start it with `turnguard run --agent NAME -- CMD`";
            return self
                .peer(sender.pid)?
                .with_context(|| format!("the sender is not enrolled\n  {fix}"));
        };
        ensure!(gateway == sender, "another process attached this connection");
        self.peer(pid)?.filter(|peer| peer.tree == tree).context("the attached runtime is gone")
    }

    /// Any message but `attach`, of about `bytes`.
    pub fn handle(
        &mut self,
        connection: &mut Connection,
        sender: Sender,
        message: Message,
        bytes: usize,
    ) -> Result<Reply> {
        let begun = time::Instant::now();
        if let Message::Enrol { agent, workspace, channel } = message {
            return self.enrol(connection, sender, &agent.try_into()?, &workspace, channel);
        }
        let peer = self.speaker(connection, sender)?;
        check_names(&message)?;
        if !connection.agents.contains(&peer.agent) {
            connection.agents.push(peer.agent);
        }
        self.drain();
        let now = Timestamp::now();
        let speaker = Speaker { peer, connection: connection.id, now };
        let (agent, host) = self.agent(peer.agent)?;
        agent.expire(host, now);
        // Whatever the message adds to a session counts towards the next check of the sessions' size.
        agent.unsaved.history += bytes / 8;
        let reply = match message {
            Message::Call(call) => Reply::Call(agent.call(host, speaker, call)?),
            Message::Result(result) => Reply::Result(agent.result(host, speaker, result)?),
            Message::Prompt(prompt) => {
                agent.heard(prompt.channel, now);
                let name = agent.enter_session(host, peer.tree, prompt.session.as_deref(), now);
                agent.session(host, &name, now).0.prompt(&prompt.text, prompt.subagent);
                Reply::Done {}
            }
            Message::Cancel { session, id } => {
                agent.cancel(host, speaker, session.as_deref(), id.as_deref());
                Reply::Done {}
            }
            Message::Tools { session, tools } => {
                agent.tools(host, speaker, session.as_deref(), &tools);
                Reply::Done {}
            }
            Message::Enrol { .. } | Message::Attach { .. } => bail!("this message is a greeting"),
        };
        if matches!(reply, Reply::Call(_) | Reply::Result(_)) {
            agent.row.counters.decision_micros += begun.elapsed().as_micros() as u64;
        }
        self.store_large_batches(now);
        Ok(reply)
    }

    fn enrol(
        &mut self,
        connection: &Connection,
        sender: Sender,
        name: &AgentName,
        workspace: &Path,
        channel: bool,
    ) -> Result<Reply> {
        let now = Timestamp::now();
        let peer = match self.peer(sender.pid)? {
            Some(peer) => {
                let own = &self.agent(peer.agent)?.0.row.name;
                ensure!(
                    own == name.as_str(),
                    "this process belongs to the agent {own}, and cannot become {name}\n  fix: pass --agent {own}"
                );
                peer
            }
            None => {
                ensure!(workspace.is_absolute(), "the workspace must be a full path");
                let agent = self.claim(name, sender.uid, now)?;
                let configured =
                    self.host.config.agents.get(name).and_then(|it| it.workspace.as_deref());
                let role = if channel { ProcessRole::Channel } else { ProcessRole::Runtime };
                let enrolment = Enrolment {
                    agent,
                    role,
                    uid: sender.uid,
                    workspace: configured.unwrap_or(workspace),
                };
                let peer = self.host.tracker.enrol(sender.pid, &enrolment)?;
                self.remember_runtime(sender.pid);
                peer
            }
        };
        if channel {
            self.join_siblings(connection, sender, peer, now)?;
        }
        self.greet(peer, now)
    }

    /// The agent of this name, if the user may run it.
    fn claim(&mut self, name: &AgentName, uid: u32, now: Timestamp) -> Result<AgentId> {
        let enforcing = self.host.enforcing();
        if self.id_of(name.as_str()).is_none() && !users::is_privileged(uid) {
            let fix = format!("fix: add [agents.{name}] to the configuration, and reload it");
            ensure!(
                !enforcing,
                "under enforce, only root or the configuration introduces an agent\n  {fix}"
            );
            let owned = self.agents.values().filter(|agent| agent.row.owner == Some(uid)).count();
            ensure!(
                owned < NAMES_PER_USER,
                "this user has introduced {NAMES_PER_USER} agents\n  {fix}"
            );
        }
        let id = self.introduce(name, now)?;
        ensure!(
            self.may_run(id, uid),
            "the agent {name} belongs to another user\n  fix: choose another name, or list this user in `users` under [agents.{name}]"
        );
        let (agent, host) = self.agent(id)?;
        let unloaded = match host.tracker.coverage() {
            Coverage::CallsOnly { cause } if host.config.kernel.probes => Some(cause),
            _ => agent.policy_error.clone(),
        };
        if let Some(cause) = unloaded.filter(|_| enforcing) {
            bail!(
                "the host enforces, but the policy of {name} is not in the kernel: {cause}\n  fix: see `turnguard doctor`"
            );
        }
        if agent.row.owner.is_none() {
            agent.row.owner = Some(uid);
            let row = agent.row.clone();
            host.writer.write(WriteKind::State, 256, move |store| store.save_agent(&row));
        }
        Ok(id)
    }

    fn may_run(&self, id: AgentId, uid: u32) -> bool {
        let Some(row) = self.agents.get(&id).map(|agent| &agent.row) else { return false };
        let settings = self.host.config.agents.get(row.name.as_str());
        users::is_privileged(uid)
            || match settings.and_then(|settings| settings.users.as_ref()) {
                Some(listed) => listed.iter().any(|user| user.id() == Some(uid)),
                // Nobody enrols a unit, so nobody is the first to.
                None if settings.is_some_and(|settings| settings.enrolled_cgroup().is_some()) => {
                    false
                }
                None => row.owner.is_none_or(|owner| owner == uid),
            }
    }

    fn join_siblings(
        &mut self,
        connection: &Connection,
        sender: Sender,
        peer: Peer,
        now: Timestamp,
    ) -> Result<()> {
        let family = (peer.agent, sender.uid, crate::kernel::parent_of(sender.pid));
        self.siblings.retain(|sibling| sibling.connection != connection.id);
        let elder = self.siblings.iter().find(|sibling| sibling.family == family);
        let shared = elder.map(|sibling| Arc::clone(&sibling.session));
        let (agent, host) = self.agent(peer.agent)?;
        let shared = shared.filter(|_| !agent.trees.contains_key(&peer.tree));
        let session = agent.enter_session(host, peer.tree, shared.as_deref(), now);
        self.siblings.push(Sibling { connection: connection.id, family, session });
        Ok(())
    }

    /// `clients` hold the other end of a connection that the sender accepted.
    pub fn attach(
        &mut self,
        connection: &mut Connection,
        gateway: Sender,
        clients: &[u32],
    ) -> Result<Reply> {
        let runtime = clients.iter().find_map(|&pid| {
            let peer = self.host.tracker.identify(pid).ok()??;
            (peer.role == ProcessRole::Runtime).then_some((pid, peer))
        });
        let (pid, peer) = runtime.context("the client is not the runtime of an enrolled agent\n  fix: start it with `turnguard run --agent NAME -- CMD`")?;
        let trusted = match self.peer(gateway.pid)? {
            Some(own) => own.agent == peer.agent,
            None => {
                users::is_privileged(gateway.uid)
                    || fs::metadata(format!("/proc/{pid}"))?.uid() == gateway.uid
            }
        };
        ensure!(
            trusted,
            "this gateway cannot speak for that agent\n  fix: run it outside any other agent, as root or as the agent's user"
        );
        connection.attachment = Some(Attachment { gateway, pid, tree: peer.tree });
        self.remember_runtime(pid);
        self.greet(peer, Timestamp::now())
    }

    fn remember_runtime(&mut self, pid: u32) {
        self.runtimes.retain(|&known| known != pid);
        self.runtimes.push_front(pid);
        self.runtimes.truncate(REMEMBERED_RUNTIMES);
    }

    fn greet(&mut self, peer: Peer, now: Timestamp) -> Result<Reply> {
        let (agent, host) = self.agent(peer.agent)?;
        Ok(Reply::Greeting(Greeting {
            agent: agent.row.name.clone(),
            enforcing: agent.is_enforced(host, now),
            instance: std::process::id(),
        }))
    }

    pub fn disconnect(&mut self, connection: &Connection) {
        self.siblings.retain(|sibling| sibling.connection != connection.id);
        for &id in &connection.agents {
            self.drain();
            if let Ok((agent, host)) = self.agent(id) {
                agent.cancel_calls(host, Timestamp::now(), |_, open| {
                    open.seats
                        .iter()
                        .any(|seat| seat.connection == connection.id && !seat.channel.is_shared())
                });
            }
        }
    }
}

fn check_names(message: &Message) -> Result<()> {
    let (session, id, tool) = match message {
        Message::Prompt(prompt) => (&prompt.session, None, None),
        Message::Call(call) => (&call.session, Some(&call.id), Some(&call.tool)),
        Message::Result(result) => (&result.session, Some(&result.id), result.tool.as_ref()),
        Message::Cancel { session, id } => (session, id.as_ref(), None),
        Message::Tools { session, .. } => (session, None, None),
        Message::Enrol { .. } | Message::Attach { .. } => return Ok(()),
    };
    for (field, name) in [("session", session.as_ref()), ("id", id), ("tool", tool)] {
        let valid = name
            .is_none_or(|name| (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('\0'));
        ensure!(valid, "`{field}` must have 1 to {LONGEST_NAME} bytes, and no NUL");
    }
    Ok(())
}
