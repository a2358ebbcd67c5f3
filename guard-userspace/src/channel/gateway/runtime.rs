//! Who is at the other end of a connection, as the daemon finds out from the kernel.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use guard_engine::protocol::{Greeting, Message};

use super::fault::Fault;
use crate::channel::client::{self, DaemonClient};
use crate::channel::lock;

/// The process at the other end of one TCP connection.
pub struct TcpPeer {
    client: SocketAddr,
    server: SocketAddr,
    pub daemon: DaemonClient,
    agent: Option<String>,
}

impl TcpPeer {
    pub fn new(client: SocketAddr, server: SocketAddr) -> Self {
        Self { client, server, daemon: DaemonClient::default(), agent: None }
    }

    fn attach(&mut self) -> Result<Greeting, client::DaemonError> {
        let attach = || Message::Attach { client: self.client, server: self.server };
        if self.agent.is_none() {
            self.daemon.greet(attach())?;
        }
        self.daemon.request(attach())
    }
}

/// A peer that is an enrolled agent's runtime, or that audit serves unidentified.
pub struct Runtime {
    pub peer: Arc<Mutex<TcpPeer>>,
    pub agent: String,
    pub enforcing: bool,
    pub daemon_instance: Option<u32>,
}

impl Runtime {
    /// With the daemon down, audit serves a process that it cannot identify, unless the gateway would add its API key.
    pub fn identify(peer: Arc<Mutex<TcpPeer>>, holds_key: bool) -> Result<Self, Fault> {
        let mut known = lock(&peer);
        let (enforcing, daemon_instance) = match known.attach() {
            Ok(Greeting { agent, enforcing, instance, .. }) => {
                known.agent = Some(agent);
                (enforcing, Some(instance))
            }
            Err(client::DaemonError::Refused(cause)) => return Err(Fault::NotEnrolled(cause)),
            Err(cause) if holds_key && known.agent.is_none() => return Err(Fault::Daemon(cause)),
            Err(cause) if known.daemon.tolerates(&cause) => (false, None),
            Err(cause) => return Err(Fault::Daemon(cause)),
        };
        let agent = known.agent.clone().unwrap_or_default();
        drop(known);
        Ok(Self { peer, agent, enforcing, daemon_instance })
    }

    /// What cannot be judged passes in audit, and shows in `status`.
    pub fn tolerate(&self, fault: Fault) -> Result<(), Fault> {
        if self.enforcing {
            return Err(fault);
        }
        lock(&self.peer).daemon.passes_unjudged(&fault);
        Ok(())
    }
}
