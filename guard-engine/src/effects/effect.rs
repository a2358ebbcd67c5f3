//! One file, process or network action, as the kernel saw it.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Access, HttpRequest, Place};
use crate::redact;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effect {
    pub operation: Operation,
    pub target: Target,
    pub process: Process,
    pub ruling: Ruling,
    /// The kernel made the action fail.
    pub blocked: bool,
    /// The action had yet to succeed when it was recorded, so it teaches nothing.
    pub attempt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Read,
    Write,
    ReadWrite,
    Create,
    Mkdir,
    Truncate,
    /// A change of mode or owner.
    Chmod,
    Unlink,
    RenameFrom,
    RenameTo,
    LinkFrom,
    LinkTo,
    Exec,
    Connect,
    Send,
    Lookup,
    /// Creating a socket whose traffic the probes cannot judge, such as a raw one.
    Socket,
    Mount,
    Signal,
    Trace,
    Bpf,
    LoadModule,
    /// An HTTP request that the egress proxy has read.
    Request,
    /// The egress proxy follows a name to loopback or to a private address.
    Reach,
}

impl Operation {
    /// The precedent that the operation needs. Those with none fall under a fixed rule.
    pub fn needs(self) -> &'static [Access] {
        match self {
            Self::Read => &[Access::Read],
            Self::Write | Self::Create | Self::Mkdir | Self::Truncate | Self::Chmod => {
                &[Access::Write]
            }
            Self::RenameTo | Self::LinkTo => &[Access::Write],
            // A second name lets the file be read and written under that name's rules.
            Self::ReadWrite | Self::LinkFrom => &[Access::Write, Access::Read],
            Self::Unlink | Self::RenameFrom => &[Access::Delete],
            Self::Exec => &[Access::Exec],
            Self::Connect | Self::Send => &[Access::Connect],
            Self::Lookup => &[Access::Lookup],
            Self::Socket => &[Access::Socket],
            Self::Mount => &[Access::Mount],
            Self::Request => &[Access::Request],
            Self::Reach => &[Access::Reach],
            Self::Signal | Self::Trace | Self::Bpf | Self::LoadModule => &[],
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Paths and names are spelled by [`escape`](super::escape).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// `path[below..]` is the part below `place`.
    Path {
        path: String,
        place: Place,
        below: usize,
    },
    /// The end of a path that was too long to record whole.
    LongPath(String),
    /// `name` is the one whose lookup gave the address.
    Host {
        name: Option<String>,
        address: IpAddr,
        port: u16,
    },
    /// One of the host's configured name servers.
    Resolver(IpAddr),
    /// A loopback port on which the agent itself listens.
    OwnPort(u16),
    /// A host name, an abstract socket, a kind of socket or a process.
    Name(String),
    /// A host as the egress proxy was asked for it: a name, or an address as a rule spells it.
    Proxied {
        host: String,
        port: u16,
    },
    Request(Box<HttpRequest>),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let socket = std::net::SocketAddr::new;
        match self {
            Self::Path { path: text, .. } | Self::Name(text) => f.write_str(text),
            Self::LongPath(end) => write!(f, "…{end}"),
            Self::Host { name: Some(name), port, .. } | Self::Proxied { host: name, port } => {
                write!(f, "{name}:{port}")
            }
            Self::Request(request) => request.fmt(f),
            Self::Host { name: None, address, port } => socket(*address, *port).fmt(f),
            Self::Resolver(address) => socket(*address, 53).fmt(f),
            Self::OwnPort(port) => write!(f, "localhost:{port}"),
        }
    }
}

/// The path of a read that has precedent. A call repeats most of the last one's, so each path is redacted once and shared.
#[derive(Debug)]
pub struct ReadPath {
    pub(crate) path: Box<str>,
    redacted: Option<Box<str>>,
}

impl ReadPath {
    pub fn new(path: String) -> Self {
        let redacted = match redact::name(&path) {
            Cow::Owned(redacted) => Some(redacted.into()),
            Cow::Borrowed(_) => None,
        };
        Self { path: path.into(), redacted }
    }

    pub fn redacted(&self) -> &str {
        self.redacted.as_deref().unwrap_or(&self.path)
    }
}

/// Process ids are the host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// The executable as a rule names it: its path, or a place such as `$WORKSPACE`.
    pub program: Option<std::sync::Arc<str>>,
    /// A grant to the runtime would hold for it. Known only where a fixed rule denies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_runtime: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    /// The agent is learning, so the baseline was not consulted.
    Learning,
    Precedent,
    NoPrecedent,
    Fixed(FixedRule),
}

impl Ruling {
    /// Enforce denies it, and it makes a story in either mode.
    pub fn denies(self) -> bool {
        matches!(self, Self::NoPrecedent | Self::Fixed(_))
    }

    /// The name of the rule, as stories print it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Learning => "learning",
            Self::Precedent => "precedent",
            Self::NoPrecedent => "new_effect",
            Self::Fixed(FixedRule::Credential) => "credential",
            Self::Fixed(FixedRule::Delegation) => "no_delegation",
            Self::Fixed(FixedRule::SelfProtection) => "self_protection",
            Self::Fixed(FixedRule::PastProxy) => "past_proxy",
            Self::Fixed(FixedRule::ProxyDown) => "proxy_down",
            Self::Fixed(FixedRule::Fronting) => "fronting",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FixedRule {
    Credential,
    Delegation,
    SelfProtection,
    /// Web traffic that cannot be led through the egress proxy.
    PastProxy,
    ProxyDown,
    /// A connection to one host names another inside.
    Fronting,
}
