//! Who may speak for an agent, and who may administer the host.

use anyhow::{Result, ensure};

use crate::ids::{AgentId, HolderId, TreeId};
use crate::settings::{Settings, User};

/// A guarded process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub agent: AgentId,
    pub tree: TreeId,
    pub role: ProcessRole,
    /// Calls opened on this holder cover the process and, for a proxy, the server below it.
    pub holder: HolderId,
    /// The holder of the runtime that started the process, on which a hook opens its calls.
    pub runtime: HolderId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProcessRole {
    #[default]
    Runtime,
    /// One of turnguard's own channels, started by the runtime.
    Channel,
    Tool,
}

impl Peer {
    /// A tool is what an injection controls, so nothing that it says counts.
    pub fn as_speaker(self) -> Result<Self> {
        ensure!(
            self.role != ProcessRole::Tool,
            "a tool cannot speak to turnguard: only an agent's runtime can, and the channels that it starts\n  \
             fix: start the runtime directly under `turnguard run`, or list what starts it in `launchers` under [kernel]"
        );
        Ok(self)
    }

    /// Whether a gateway may speak for this runtime. `is_its_user` says that it runs as root or as the runtime's user.
    pub fn check_gateway(self, gateway: Option<Self>, is_its_user: bool) -> Result<()> {
        ensure!(
            gateway.map_or(is_its_user, |gateway| gateway.agent == self.agent),
            "this gateway cannot speak for that agent\n  fix: run it outside any other agent, as root or as the agent's user"
        );
        Ok(())
    }
}

/// What a request on the administration socket needs.
#[derive(Clone, Copy)]
pub enum Right {
    Read,
    Change,
}

/// The user of a process that is not guarded.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub uid: u32,
    /// Root, or the user who runs a private instance.
    pub privileged: bool,
    /// Those of the configuration's user names that mean this user.
    pub names: Vec<String>,
}

impl Caller {
    pub fn check(&self, right: Right, settings: &Settings) -> Result<()> {
        match right {
            Right::Read => ensure!(
                self.privileged || self.is_among(&settings.readers),
                "only root and the configured readers see what agents did\n  fix: use sudo, or list this user in `readers` under [daemon]"
            ),
            Right::Change => {
                ensure!(self.privileged, "only root changes what an agent may do\n  fix: use sudo")
            }
        }
        Ok(())
    }

    pub fn is_among(&self, users: &[User]) -> bool {
        users.iter().any(|user| match user {
            User::Id(uid) => *uid == self.uid,
            User::Name(name) => self.names.contains(name),
        })
    }
}
