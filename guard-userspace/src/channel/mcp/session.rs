//! The daemon's session that one client's calls are judged in.

use guard_engine::guard::Proxy;
use guard_engine::protocol::Channel;

use crate::channel::client::{DaemonClient, DaemonError};
use crate::channel::unique_id;

#[derive(Default)]
pub struct ClientSession {
    /// Without one, it is the session of the process tree, which other channels and proxies share.
    pub name: Option<String>,
    /// The kernel does not know the client as the agent's runtime.
    pub is_stranger: bool,
    /// The client may have read something that this session lacks.
    pub has_past: bool,
    /// The client has made a call, or has been sent text for its model.
    pub is_used: bool,
    /// The session in which the daemon was last told of that past.
    told: Option<Option<String>>,
}

impl ClientSession {
    /// Gives it a name of its own. What it has read stays behind.
    pub fn separate(&mut self) -> &str {
        self.has_past |= self.name.is_none() && self.is_used;
        let start = if self.is_stranger { "mcp-stranger-" } else { Proxy::CLIENT_SESSION };
        self.name.get_or_insert_with(|| format!("{start}{}", unique_id()))
    }

    /// Due before each call, with the session that it names.
    pub fn enter(
        &mut self,
        daemon: &mut DaemonClient,
        session: &Option<String>,
    ) -> Result<(), DaemonError> {
        self.is_used = true;
        if self.has_past && self.told.as_ref() != Some(session) {
            daemon.untrusted(session.clone(), Channel::Mcp, "")?;
            self.told = Some(session.clone());
        }
        Ok(())
    }
}
