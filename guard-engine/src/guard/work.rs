//! Work that is too long for the thread that all agents share.

use super::input::Input;
use crate::ids::AgentId;
use crate::stored::Loaded;

/// It needs nothing of the guard, so any thread can run it.
pub struct Task {
    pub(super) agent: AgentId,
    pub(super) loaded: Loaded,
}

pub struct Finished {
    pub(super) agent: AgentId,
    pub(super) loaded: Loaded,
}

impl Task {
    pub fn run(self) -> Input {
        Input::Worked(Box::new(Finished { agent: self.agent, loaded: self.loaded }))
    }
}
