//! Accepts connections, and shares the daemon fairly between the clients that open them.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, MutexGuard};

use crate::kernel::AgentId;

/// Of one agent, or of one user's other processes, on each socket.
pub const MAX_CONNECTIONS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Party {
    Agent(AgentId),
    User(u32),
}

/// What the connections of one party share.
#[derive(Default)]
pub struct Client {
    pub held_bytes: Cell<usize>,
    queue: Mutex<()>,
}

impl Client {
    /// Lets every other client be served first, however many connections this one has.
    pub async fn wait_in_line(&self) -> MutexGuard<'_, ()> {
        let place = self.queue.lock().await;
        tokio::task::yield_now().await;
        place
    }
}

pub struct Listener {
    socket: UnixListener,
    clients: HashMap<Party, Weak<Client>>,
}

impl Listener {
    /// Anyone may connect: each line is authorised by its sender.
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            let draft = path.with_extension("new");
            let _ = fs::remove_file(&draft);
            let socket = UnixListener::bind(&draft)?;
            rustix::net::sockopt::set_socket_passcred(&socket, true)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
            fs::rename(draft, path)?;
            anyhow::Ok(Self { socket, clients: HashMap::new() })
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// The client is absent when it has too many connections already.
    pub async fn accept(
        &mut self,
        agent_of: impl Fn(u32) -> Option<AgentId>,
    ) -> (UnixStream, Option<Rc<Client>>) {
        loop {
            let accepted = self.socket.accept().await;
            let Ok((peer, stream)) = accepted.and_then(|(s, _)| Ok((s.peer_cred()?, s))) else {
                // Out of descriptors, until a connection closes.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let agent = peer.pid().and_then(|pid| agent_of(pid.unsigned_abs()));
            let party = agent.map_or(Party::User(peer.uid()), Party::Agent);
            let known = self.clients.entry(party).or_default();
            let client = known.upgrade().unwrap_or_default();
            *known = Rc::downgrade(&client);
            return (stream, (known.strong_count() <= MAX_CONNECTIONS).then_some(client));
        }
    }
}
