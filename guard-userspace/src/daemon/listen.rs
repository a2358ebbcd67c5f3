//! Accepts connections, and shares the daemon fairly between the clients that open them.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::AgentId;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, MutexGuard, Semaphore};

use crate::containers;
use crate::helper::{Helper, HelperRequest};

/// Of one client, on each socket.
pub const MAX_CONNECTIONS: usize = 1024;
const MAX_GREETINGS: usize = 4;

/// Who opened a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ClientKind {
    Agent(AgentId),
    /// An agent's tools are counted apart from its runtime, so that they cannot use up its connections.
    Tools(AgentId),
    /// One user's unguarded processes.
    User(u32),
    /// It was gone before the kernel could be asked.
    Unknown,
}

/// What the connections of one agent or user share.
pub struct Client {
    pub kind: ClientKind,
    pub held_bytes: Cell<usize>,
    /// A greeting may wait for a search, so it gives up its place in line and takes one of these.
    pub greetings: Semaphore,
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
    clients: HashMap<ClientKind, Weak<Client>>,
    /// Hears of each unguarded client, where those may enrol.
    enroller: Option<Helper>,
}

impl Listener {
    /// Anyone may connect: each line is authorised by its sender.
    pub fn bind(path: &Path, enroller: Option<Helper>) -> Result<Self> {
        let bind = || {
            let draft = path.with_extension("new");
            let _ = fs::remove_file(&draft);
            let socket = UnixListener::bind(&draft)?;
            rustix::net::sockopt::set_socket_passcred(&socket, true)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
            fs::rename(draft, path)?;
            anyhow::Ok(Self { socket, clients: HashMap::new(), enroller })
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// The client is absent when it has too many connections already.
    pub async fn accept(
        &mut self,
        identify: impl Fn(u32) -> Result<Option<Peer>>,
    ) -> (UnixStream, Option<Rc<Client>>) {
        loop {
            let accepted = self.socket.accept().await;
            let Ok((peer, stream)) = accepted.and_then(|(s, _)| Ok((s.peer_cred()?, s))) else {
                // The descriptors have run out, so trying again at once would only spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let kind = match peer.pid().map(|pid| identify(pid.unsigned_abs())) {
                Some(Ok(Some(guarded))) if guarded.role == ProcessRole::Tool => {
                    ClientKind::Tools(guarded.agent)
                }
                Some(Ok(Some(guarded))) => ClientKind::Agent(guarded.agent),
                Some(Ok(None)) if peer.pid().is_some_and(containers::is_in_pod) => {
                    ClientKind::Unknown
                }
                Some(Ok(None)) => ClientKind::User(peer.uid()),
                Some(Err(_)) | None => ClientKind::Unknown,
            };
            if let (ClientKind::User(_), Some(helper)) = (kind, &self.enroller) {
                // If this fails, an enrolment says so.
                let _ = helper.exchange::<()>(&HelperRequest::Introduce, &[stream.as_fd()]);
            }
            let known = self.clients.entry(kind).or_default();
            let client = known.upgrade().unwrap_or_else(|| {
                let (held_bytes, queue) = Default::default();
                Rc::new(Client {
                    kind,
                    held_bytes,
                    greetings: Semaphore::new(MAX_GREETINGS),
                    queue,
                })
            });
            *known = Rc::downgrade(&client);
            return (stream, (known.strong_count() <= MAX_CONNECTIONS).then_some(client));
        }
    }
}
