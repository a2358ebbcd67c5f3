//! What the egress proxy asks about an agent's traffic, and what it is told.

mod headers;
mod hosts;

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub use self::headers::{effective_method, fill_in};
pub use self::hosts::{SecretHost, Zone, host_of, web_ports};
use crate::effects::{HttpRequest, Process};
use crate::ids::{AgentId, ContextId, HolderId, TreeId};

/// The process that made a connection, as the kernel saw it then.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProxyClient {
    pub agent: AgentId,
    pub tree: TreeId,
    pub process: Process,
    pub is_runtime: bool,
    /// A connection can outlast a call, so the calls that are open on this holder count, while there are any.
    pub holder: Option<HolderId>,
    /// The context that the process was started in.
    pub inherited: Option<ContextId>,
    pub branch: u32,
}

/// Hosts are spelled by [`host_of`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outbound {
    /// The client asks for a host, which has not been looked up.
    Host {
        host: String,
        port: u16,
    },
    Request(HttpRequest),
    /// The host's name has led to this address.
    Address {
        host: String,
        port: u16,
        address: IpAddr,
    },
    /// Inside a connection to one host, the client has named another, or none.
    Fronting {
        host: String,
        port: u16,
        named: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutboundStage {
    Asked,
    /// The host has answered. Only that teaches.
    Done,
    /// The daemon's stand-in asks, since the proxy is down.
    AskedWithoutProxy,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Passage {
    /// Why it must not go out.
    pub refusal: Option<String>,
    /// The proxy should say when it is done.
    pub teaches: bool,
    /// For a host whose requests are judged: the configuration's name for the agent, whose certificate it takes.
    pub opened_as: Option<String>,
    pub gets_secrets: bool,
    /// Nothing but TLS and HTTP may go to this port.
    pub is_web: bool,
}
