//! One connection to the proxy: whose it is, and the daemon's verdicts on what it asks for.

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;

use guard_common::egress::{PROXY_PORT, STAND_IN_PORT};
use guard_engine::egress::{Outbound, Passage, ProxyClient};
use hyper::StatusCode;

use super::EgressProxy;
use super::answers::ProxyRefusal;
use super::daemon::{ProxyQuestion, is_enforcing};
use super::keys::LoadedKeys;
use crate::kernel::ProxiedConnection;
use crate::locks::locked;

/// Of one agent, and of all other processes together. A further one is closed.
const MOST_PROXY_CONNECTIONS: usize = 4096;

#[derive(Clone)]
pub struct ClientConnection {
    proxy: Arc<EgressProxy>,
    pub keys: Arc<LoadedKeys>,
    /// `Err(None)` if the daemon could not be asked.
    client: Arc<Result<ProxyClient, Option<String>>>,
    /// Present if the kernel has led it here, and it takes the proxy for this host.
    pub destination: Option<SocketAddr>,
    #[expect(
        clippy::redundant_allocation,
        reason = "the inner count is that of connections, and the outer that of clones"
    )]
    _share: Arc<Arc<()>>,
}

impl ClientConnection {
    pub async fn identify(
        proxy: Arc<EgressProxy>,
        client: SocketAddrV4,
        server: SocketAddrV4,
    ) -> Option<Self> {
        let (client, destination) =
            match proxy.daemon.ask(&ProxyQuestion::Who { client, server }).await {
                Ok(Ok(ProxiedConnection { client, destination, .. })) => {
                    (Ok(client), Some(destination))
                }
                Ok(Err(refusal)) => (Err(Some(refusal)), None),
                Err(_) => (Err(None), None),
            };
        let own_ports = [server.port(), PROXY_PORT, STAND_IN_PORT];
        let destination =
            destination.filter(|it| !(it.ip().is_loopback() && own_ports.contains(&it.port())));
        let mut all = locked(&proxy.connections);
        let known = all.entry(client.as_ref().ok().map(|it| it.agent)).or_default();
        let share = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&share);
        drop(all);
        (Arc::strong_count(&share) <= MOST_PROXY_CONNECTIONS).then(|| Self {
            keys: proxy.keys.current(),
            proxy,
            client: Arc::new(client),
            destination,
            _share: Arc::new(share),
        })
    }

    /// The keys as they are now, since a secret can change during a connection.
    pub fn current_keys(&self) -> Arc<LoadedKeys> {
        self.proxy.keys.current()
    }

    /// Without the daemon, it passes in audit and is refused under enforce.
    pub async fn ask(&self, outbound: Outbound) -> Result<Passage, ProxyRefusal> {
        match self.send(outbound, false).await {
            Some(Ok(Passage { refusal: Some(why), .. }) | Err(why)) => {
                Err(ProxyRefusal::new(StatusCode::FORBIDDEN, why))
            }
            Some(Ok(passage)) => Ok(passage),
            None if is_enforcing() => Err(ProxyRefusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "turnguard could not judge this, because its daemon does not answer. An operator should see `systemctl status turnguard`.",
            )),
            None => Ok(Passage::default()),
        }
    }

    /// Has a learning agent learn it.
    pub async fn done(&self, outbound: Outbound, passage: &Passage) {
        if passage.teaches {
            self.send(outbound, true).await;
        }
    }

    async fn send(&self, outbound: Outbound, is_done: bool) -> Option<Result<Passage, String>> {
        match &*self.client {
            Ok(client) => self
                .proxy
                .daemon
                .ask(&ProxyQuestion::May { client: Box::new(client.clone()), outbound, is_done })
                .await
                .ok(),
            Err(refusal) => refusal.clone().map(Err),
        }
    }
}
