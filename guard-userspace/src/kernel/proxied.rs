//! Finds what the probes noted of a connection that they led to the egress proxy.

use std::net::{SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use bytes::BufMut;
use guard_common::egress::ProxiedSocket;
use guard_common::label::{Calls, role};
use guard_engine::effects::Process;
use guard_engine::egress::ProxyClient;
use guard_engine::ids::{AgentId, ContextId, HolderId, TreeId};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use serde::{Deserialize, Serialize};

use super::{hosts, pins};

const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Serialize, Deserialize)]
pub struct ProxiedConnection {
    pub client: ProxyClient,
    /// The key of its program, if the probes gave no path.
    pub program: u64,
    /// Where it was going.
    pub destination: SocketAddr,
}

pub struct ProxiedSockets(HashMap<MapData, u64, ProxiedSocket>);

impl ProxiedSockets {
    pub fn open() -> Result<Self> {
        pins::open("PROXIED").map(Self)
    }

    pub fn take(
        &mut self,
        client: SocketAddrV4,
        server: SocketAddrV4,
    ) -> Result<Option<ProxiedConnection>> {
        let cookie = cookie(client, server)?;
        let Ok(ProxiedSocket { actor, holder, address, port }) = self.0.get(&cookie, 0) else {
            return Ok(None);
        };
        let _ = self.0.remove(&cookie);
        let is_inherited = actor.calls.flags & Calls::INHERITED != 0;
        // As the probes' `refresh` has it.
        let keeps_its_calls =
            (is_inherited && actor.role != role::RUNTIME) || actor.role == role::CHANNEL;
        let client = ProxyClient {
            agent: AgentId(actor.agent),
            tree: TreeId(actor.tree),
            process: Process { pid: actor.pid, parent: actor.parent, ..Process::default() },
            is_runtime: matches!(actor.role, role::RUNTIME | role::LAUNCHER),
            holder: (!keeps_its_calls).then_some(HolderId(holder)),
            inherited: Some(ContextId(actor.calls.context)).filter(|it| is_inherited && it.0 != 0),
            branch: actor.branch,
        };
        let destination = SocketAddr::new(hosts::address_from(address), port as u16);
        Ok(Some(ProxiedConnection { client, program: actor.program, destination }))
    }
}

/// The number that the kernel gives the client's socket and no other, by sock_diag(7).
fn cookie(client: SocketAddrV4, server: SocketAddrV4) -> Result<u64> {
    const LENGTH: u32 = 72;
    let mut request = Vec::new();
    request.put_u32_ne(LENGTH);
    request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
    request.put_u16_ne(libc::NLM_F_REQUEST as u16);
    request.put_u64(0);
    request.extend([libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.put_u32(u32::MAX);
    request.put_u16(client.port());
    request.put_u16(server.port());
    for end in [client, server] {
        request.extend(end.ip().octets());
        request.put_bytes(0, 12);
    }
    // Any interface, and no cookie to match.
    request.put_u32(0);
    request.put_u64(u64::MAX);

    let protocol = Some(netlink::SOCK_DIAG);
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        protocol,
    )?;
    net::send(&socket, &request, SendFlags::empty())?;
    let mut answer = [0; 512];
    let (length, _) = net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
    // The answer repeats the request's ends, and the cookie follows them.
    let is_found = length >= 68 && answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
    let found = answer[60..].first_chunk().filter(|_| is_found);
    found
        .map(|&it| u64::from_le_bytes(it))
        .context("the kernel's tcp_diag does not know this connection")
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connection_gives_the_cookie_of_its_clients_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [SocketAddr::V4(own), SocketAddr::V4(peer)] =
            [client.local_addr(), client.peer_addr()].map(Result::unwrap)
        else {
            panic!()
        };
        assert_eq!(cookie(own, peer).unwrap(), net::sockopt::socket_cookie(&client).unwrap());
        assert!(cookie(own, SocketAddrV4::new(*peer.ip(), 1)).is_err());
    }
}
