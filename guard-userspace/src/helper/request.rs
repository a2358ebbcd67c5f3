//! What the daemon can ask of the helper, and the answers.

use std::collections::BTreeMap;
use std::net::{SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::{AgentId, HolderId, TreeId};
use serde::{Deserialize, Serialize};

use crate::kernel::Coverage;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum HelperRequest {
    /// Answers with the text of the configuration, if that is valid. The first one that is read is in force.
    ReadConfiguration,
    /// The same for the one that was last in force, on a host that enforces, and only before any is applied.
    ReadLastValidConfiguration,
    /// Applies the configuration that was read last, or else the one in force again. `agents` gives each name's id.
    /// Answers with the names in the hosts file.
    Configure { newest: bool, agents: Vec<(String, AgentId)> },
    /// Answers with the node's containers that are agents.
    ReadContainers,
    /// Gives those that were read last their agents, by their ids. `at_once` is false if `Configure` follows.
    EnrolContainers { agents: BTreeMap<String, AgentId>, at_once: bool },
    /// Answers with [`OpenedProbes`], and the descriptors of the lent maps.
    OpenProbes,
    /// Voids the verdicts that the probes have cached.
    AdvanceEpoch,
    /// Due every few seconds. Answers with [`Housekeeping`].
    Tick,

    /// Comes with a connection to the agents' socket, which proves that the process at its other end has come of itself.
    Introduce,
    /// Labels a process that was introduced. Answers with its [`WirePeer`].
    Enrol { pid: u32, agent: AgentId, channel: bool, workspace: PathBuf, has_profile: bool },
    /// Answers with the ids of the trees with a profile that still run.
    ProfileTrees,
    /// Answers with a [`WirePeer`], if the process is guarded.
    Identify { pid: u32 },
    /// Answers with [`Relatives`].
    Relatives { pid: u32 },
    /// Answers with the path of a process's program, if it has the key that an event gave.
    Program { pid: u32, key: u64 },
    /// Answers with the [`GatewayClient`] at the other end of a connection that the gateway holds, if it is a runtime.
    FindClient { gateway: u32, client: SocketAddr, server: SocketAddr },
    /// Answers with the secrets in the environment of a guarded process, and of its guarded ancestors.
    Secrets { pid: u32 },
    /// Answers with the [`ProxiedConnection`](crate::kernel::ProxiedConnection) that the egress proxy has accepted, if an agent made it.
    FindProxied { proxy: u32, client: SocketAddrV4, server: SocketAddrV4 },

    /// Answers with the descriptor of a socket that listens in the egress proxy's stead.
    ListenForProxy,
    /// Answers with the descriptor of a socket that listens on the configured address.
    ListenForScrapes,
    /// Adds one line to the configured OCSF file.
    AppendFinding(String),
}

#[derive(Serialize, Deserialize)]
pub struct OpenedProbes {
    pub secret: [u64; 2],
    pub coverage: Coverage,
}

#[derive(Serialize, Deserialize)]
pub struct Housekeeping {
    pub unlabelled_trees: usize,
    /// Empty unless the hosts file has changed.
    pub host_names: Vec<String>,
    /// What keeps the egress proxy from its work.
    pub egress_faults: Vec<String>,
}

/// What `/proc` says of a process, which `hidepid` would keep from the daemon.
#[derive(Default, Serialize, Deserialize)]
pub struct Relatives {
    pub parent: Option<u32>,
    /// The user who logged in, whom `sudo` does not change.
    pub login: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct GatewayClient {
    pub pid: u32,
    pub uid: u32,
    pub runtime: WirePeer,
}

#[derive(Serialize, Deserialize)]
pub struct WirePeer(#[serde(with = "PeerFields")] pub Peer);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Peer")]
struct PeerFields {
    agent: AgentId,
    tree: TreeId,
    #[serde(with = "RoleVariants")]
    role: ProcessRole,
    holder: HolderId,
    runtime: HolderId,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ProcessRole")]
enum RoleVariants {
    Runtime,
    Channel,
    Tool,
}
