//! Finds out from the kernel who sent a message on the agents' socket, and hands it to the engine.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::guard::{AgentInput, Answer, Caller, Input, Peer, ProcessRole, Proxy, Speaker};
use guard_engine::ids::{AgentId, ConnectionId, HolderId};
use guard_engine::protocol::{Channel, Enrolment, Message, SurveyRequest};
use guard_engine::settings::AgentName;
use jiff::Timestamp;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tokio::task::spawn_blocking;

use super::environments::note_secrets;
use super::executor::{Shared, ask};
use super::lines::Sender;
use crate::helper::{GatewayClient, HelperRequest, Relatives, WirePeer};
use crate::kernel::Coverage;
use crate::users;

#[derive(Default)]
pub struct Connection {
    pub id: ConnectionId,
    attachment: Option<Attachment>,
    /// The agents that it has spoken for.
    agents: BTreeSet<AgentId>,
    /// The process that it last spoke for, on a host without the probes.
    known: Cell<Option<(u32, Peer)>>,
}

/// A gateway's claim to speak for a runtime.
#[derive(Clone, Copy)]
struct Attachment {
    gateway: Sender,
    pid: u32,
    runtime: Peer,
    /// The gateway's own, if it is guarded.
    holder: Option<HolderId>,
}

/// Asks the name service, on another thread, which of the configured names mean this user.
pub async fn caller(shared: &Shared, uid: u32) -> Result<Caller> {
    let (config, privileged) = (Arc::clone(&shared.borrow().config), users::is_privileged(uid));
    let mut names = Vec::new();
    if !privileged && config.user_names().next().is_some() {
        let own =
            move || config.user_names().filter(|it| users::stands_for(it, uid)).cloned().collect();
        names = spawn_blocking(own).await?;
    }
    Ok(Caller { uid, privileged, names })
}

/// `None` for a process that is not guarded.
fn peer(shared: &Shared, pid: u32) -> Result<Option<Peer>> {
    shared.borrow_mut().tracker.identify(pid)?.map(Peer::as_speaker).transpose()
}

pub fn relatives(shared: &Shared, pid: u32) -> Relatives {
    shared.borrow().tracker.helper.ask(&HelperRequest::Relatives { pid }).unwrap_or_default()
}

fn is_running(pid: u32) -> bool {
    Pid::from_raw(pid.cast_signed()).is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
}

impl Connection {
    pub fn new(id: ConnectionId) -> Self {
        Self { id, ..Self::default() }
    }

    /// Without the probes, identity only tells honest peers apart, so the helper is asked once for a process. With them
    /// it is asked for each line, since a runtime can become a tool and keep its connection.
    fn peer(&self, shared: &Shared, pid: u32) -> Result<Option<Peer>> {
        if shared.borrow().config.kernel.probes {
            return peer(shared, pid);
        }
        if let Some((_, known)) = self.known.get().filter(|it| it.0 == pid && is_running(pid)) {
            return Ok(Some(known));
        }
        // A process also counts as a tool when its role could not be read in time, which must not last.
        let is_settled = |peer: &Peer| peer.role != ProcessRole::Tool;
        peer(shared, pid)
            .inspect(|found| self.known.set(found.filter(is_settled).map(|peer| (pid, peer))))
    }

    /// The guarded process that a line speaks for.
    pub fn speaker(&self, shared: &Shared, sender: Sender) -> Result<Peer> {
        let Some(Attachment { gateway, pid, runtime, .. }) = self.attachment else {
            let fix = "fix: start it with `turnguard run --agent NAME -- CMD`";
            return self
                .peer(shared, sender.pid)?
                .with_context(|| format!("the sender is not enrolled\n  {fix}"));
        };
        ensure!(gateway == sender, "another process attached this connection");
        self.peer(shared, pid)?
            .filter(|peer| peer.tree == runtime.tree)
            .context("the attached runtime is gone")
    }

    /// Names the attached process, alike on every connection.
    pub fn attached(&self) -> Option<String> {
        self.attachment.map(|it| format!("{:x}-{}", it.runtime.tree.0, it.pid))
    }

    pub async fn handle(
        &mut self,
        shared: &Shared,
        sender: Sender,
        message: Message,
    ) -> Result<Answer> {
        let (begun, connection) = (Instant::now(), self.id);
        let mut peer = match message {
            Message::Enrol(enrolment) => return self.enrol(shared, sender, enrolment).await,
            Message::Attach { client, server } => {
                return self.attach(shared, sender, client, server).await;
            }
            // Its own words are not taken, since anyone can say them.
            Message::Unjudged { .. } if self.speaker(shared, sender).is_err() => {
                let cause = format!("a channel of user {} ran outside `turnguard run`", sender.uid);
                shared.borrow_mut().unenrolled.add(&cause, Timestamp::now());
                return Ok(Answer::Done);
            }
            _ => self.speaker(shared, sender)?,
        };
        if let Some(channel) = message.channel() {
            let holder = if channel == Channel::Hook { peer.runtime } else { peer.holder };
            note_secrets(shared, self.attachment.map_or(sender.pid, |it| it.pid), peer, holder)
                .await?;
        }
        // The tool runs on the server, so its call neither owns the client's effects nor grants it any.
        if message.channel() == Some(Channel::Mcp) {
            peer.holder = self.attachment.and_then(|it| it.holder).unwrap_or(peer.holder);
        }
        self.agents.insert(peer.agent);
        if !shared.borrow().guard.knows_user(peer.tree)
            && let Some(uid) =
                self.attachment.map_or(Some(sender.uid), |it| users::of_process(it.pid))
        {
            shared.borrow_mut().feed(Input::RunsAs(peer.tree, uid));
        }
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
        enrolment: Enrolment,
    ) -> Result<Answer> {
        let (name, channel): (AgentName, _) = (enrolment.agent.parse()?, enrolment.channel);
        let peer = match peer(shared, sender.pid)? {
            Some(peer) => peer,
            None => match label(shared, sender, &name, enrolment).await? {
                Ok(peer) => peer,
                Err(survey) => return Ok(Answer::Survey(survey)),
            },
        };
        self.agents.insert(peer.agent);
        // The runtime that `run` becomes is read again, since a launcher may give it more.
        note_secrets(shared, sender.pid, peer, HolderId(!peer.holder.0)).await?;
        let (connection, uid) = (self.id, sender.uid);
        let proxy = channel.then(|| Proxy {
            connection,
            uid,
            parent: relatives(shared, sender.pid).parent,
        });
        ask(shared, |request| Input::Greet { request, peer, name: Some(name), proxy }).await
    }

    async fn attach(
        &mut self,
        shared: &Shared,
        gateway: Sender,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Result<Answer> {
        let helper = shared.borrow().tracker.helper.clone();
        let request = HelperRequest::FindClient { gateway: gateway.pid, client, server };
        let (found, _) = helper.ask_slowly::<Option<_>>(request).await?;
        let GatewayClient { pid, uid, runtime: WirePeer(runtime) } = found.context("the client is not the runtime of an enrolled agent\n  fix: start it with `turnguard run --agent NAME -- CMD`")?;
        let is_its_user = users::is_privileged(gateway.uid) || uid == gateway.uid;
        let own = peer(shared, gateway.pid)?;
        runtime.check_gateway(own, is_its_user)?;
        self.attachment =
            Some(Attachment { gateway, pid, runtime, holder: own.map(|it| it.holder) });
        ask(shared, |request| Input::Greet { request, peer: runtime, name: None, proxy: None })
            .await
    }
}

/// Makes the sender the root of a new tree, if it may run this agent, unless it should first survey its surroundings.
async fn label(
    shared: &Shared,
    sender: Sender,
    name: &AgentName,
    Enrolment { workspace, channel, profile, can_survey, surroundings, .. }: Enrolment,
) -> Result<Result<Peer, SurveyRequest>> {
    ensure!(workspace.is_absolute(), "the workspace must be a full path");
    let (caller, config) = (caller(shared, sender.uid).await?, Arc::clone(&shared.borrow().config));
    // A claim is judged by whether the kernel took the agent's policy, and the process must not start before it has.
    let policies = Rc::clone(&shared.borrow().policies);
    let known = shared.borrow().guard.agent_names().find(|it| it.0 == name.as_str()).map(|it| it.1);
    if known.is_some() {
        policies.settled(known).await;
    }
    let probes_fault = match shared.borrow().tracker.coverage() {
        Coverage::CallsOnly { cause } if config.kernel.probes => Some(cause),
        _ => None,
    };
    let claim =
        |request| Input::Claim { request, name: name.clone(), profile, caller, probes_fault };
    let Answer::Claimed(agent, profile) = ask(shared, claim).await? else {
        bail!("the engine named no agent")
    };
    let configured = config.agents.get(name).and_then(|it| it.workspace.clone());
    if let Some(survey) = profile.filter(|_| can_survey) {
        return Ok(Err(SurveyRequest { survey, workspace: configured }));
    }
    let (workspace, has_profile) = (configured.unwrap_or(workspace), profile.is_some());
    policies.settled(Some(agent)).await;
    let helper = shared.borrow().tracker.helper.clone();
    let request = HelperRequest::Enrol { pid: sender.pid, agent, channel, workspace, has_profile };
    let (WirePeer(peer), _) = helper.ask_slowly(request).await?;
    shared.borrow_mut().feed(Input::RunsAs(peer.tree, sender.uid));
    ask(shared, |request| Input::Enrolled { request, peer, surroundings }).await?;
    Ok(Ok(peer))
}
