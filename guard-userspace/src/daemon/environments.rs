//! Tells the engine of the secrets in an agent's environment, before its first message and again after a restart.

use anyhow::{Context, Result};
use guard_engine::guard::{AgentInput, Input, Peer};
use guard_engine::ids::HolderId;

use super::executor::Shared;
use crate::helper::HelperRequest;

/// Past this many, all are read again.
const MOST_READ: usize = 4096;

/// `holder` stands for the process: each hook is a new one, with its runtime's environment.
pub async fn note_secrets(shared: &Shared, pid: u32, peer: Peer, holder: HolderId) -> Result<()> {
    let key = (peer.tree, holder);
    if !shared.borrow().guard.notes_secrets(peer.agent)
        || shared.borrow().environments.contains(&key)
    {
        return Ok(());
    }
    let helper = shared.borrow().tracker.helper.clone();
    let (secrets, _) = helper
        .ask_slowly(HelperRequest::Secrets { pid })
        .await
        .context("cannot read the agent's environment")?;
    let daemon = &mut *shared.borrow_mut();
    daemon.feed(Input::Agent(peer.agent, AgentInput::Secrets(secrets)));
    if daemon.environments.len() >= MOST_READ {
        daemon.environments.clear();
    }
    daemon.environments.insert(key);
    Ok(())
}
