//! The egress proxy. It holds the secrets and moves the bytes, and asks the daemon about every host and request.

#![forbid(unsafe_code)]

mod answers;
mod authority;
mod client;
mod daemon;
mod exchange;
mod keys;
mod tunnel;
mod upstream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use guard_engine::ids::AgentId;
use sd_notify::NotifyState;
use tokio::net::{TcpListener, TcpStream};

pub use self::authority::Authority;
use self::client::ClientConnection;
use self::daemon::DaemonLines;
pub use self::daemon::ProxyQuestion;
use self::keys::KeyCache;
pub use self::keys::{AgentKeys, HeldSecret, KeyFile, configure_stand_in, host_roots};

const SIGN_OF_LIFE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProxyRole {
    Proxy,
    /// A thread of the daemon, with no secret. It passes traffic on in audit, and says why it does not under enforce.
    StandIn,
}

/// What all connections share.
struct EgressProxy {
    daemon: DaemonLines,
    keys: KeyCache,
    /// Each of an agent's connections holds its entry.
    connections: Mutex<HashMap<Option<AgentId>, Weak<()>>>,
}

pub fn serve(listener: std::net::TcpListener, role: ProxyRole) -> Result<()> {
    let proxy = Arc::new(EgressProxy {
        daemon: DaemonLines::default(),
        keys: KeyCache::new(role),
        connections: Mutex::default(),
    });
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (listener, mut ticks) = (TcpListener::from_std(listener)?, tokio::time::interval(SIGN_OF_LIFE));
        loop {
            tokio::select! {
                _ = ticks.tick(), if role == ProxyRole::Proxy => drop(sd_notify::notify(false, &[NotifyState::Watchdog])),
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => _ = tokio::spawn(serve_client(Arc::clone(&proxy), stream)),
                    // The descriptors have run out, so trying again at once would only spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                },
            }
        }
    })
}

async fn serve_client(proxy: Arc<EgressProxy>, stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let (SocketAddr::V4(client), SocketAddr::V4(server)) =
        (stream.peer_addr()?, stream.local_addr()?)
    else {
        return Ok(());
    };
    match ClientConnection::identify(proxy, client, server).await {
        Some(connection) if connection.destination.is_some() => {
            tunnel::serve_led(connection, stream).await
        }
        Some(connection) => tunnel::serve_direct(connection, stream).await,
        None => Ok(()),
    }
}
