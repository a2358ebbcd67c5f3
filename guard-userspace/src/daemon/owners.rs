//! Holds an owner's requests on the administration socket to that user's own agents.

use anyhow::{Result, anyhow, ensure};
use guard_engine::ids::ApprovalId;
use guard_engine::story::Approval;

/// Whose records a request may touch.
#[derive(Clone)]
pub enum Reach {
    EveryAgent,
    /// These, of the user with this id.
    Owned(Vec<String>, u32),
}

impl Reach {
    pub fn has(&self, agent: &str) -> bool {
        match self {
            Self::EveryAgent => true,
            Self::Owned(names, _) => names.iter().any(|it| it == agent),
        }
    }

    /// The agents that a filter stands for, where `None` is every agent. A user's name for an agent may lack its `@`.
    pub fn select(&self, agent: Option<String>) -> Vec<Option<String>> {
        let Self::Owned(names, uid) = self else { return vec![agent] };
        let is_meant = |name: &&String| {
            agent.as_ref().is_none_or(|it| *name == it || **name == format!("{it}@{uid}"))
        };
        names.iter().filter(is_meant).cloned().map(Some).collect()
    }

    /// Another user's story looks like one that does not exist.
    pub fn check_story(&self, agent: &str, id: &str) -> Result<()> {
        ensure!(self.has(agent), "there is no story {id:?}\n  fix: `turnguard stories` lists them");
        Ok(())
    }

    pub fn check_approval(&self, all: &[Approval], id: ApprovalId) -> Result<()> {
        let is_own = matches!(self, Self::EveryAgent)
            || all.iter().any(|it| it.id == id && self.has(&it.agent));
        ensure!(is_own, "there is no approval {id}\n  fix: `turnguard approvals` lists them");
        Ok(())
    }

    /// The first answer that any of the selected agents gives.
    pub fn first<T>(
        &self,
        agent: Option<String>,
        read: impl Fn(Option<&str>) -> Result<T>,
    ) -> Result<T> {
        let mut outcome =
            Err(anyhow!("this user has no such agent\n  fix: `turnguard status` lists them"));
        for agent in self.select(agent) {
            outcome = outcome.or_else(|_| read(agent.as_deref()));
        }
        outcome
    }
}
