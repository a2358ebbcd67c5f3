//! An agent's precedent as it was before a change, to take that change back or to tell what a learning window taught.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BaselineLoss;
use crate::baseline::{Baseline, Difference, PendingCall, diff};
use crate::ids::{AgentId, ApprovalId};

#[derive(Clone, Serialize, Deserialize)]
pub struct UndoPoint {
    pub agent: AgentId,
    /// The agent's count of changes, with this one.
    pub number: u64,
    /// As the log words it.
    pub change: String,
    pub time: Timestamp,
    pub sealed_at: Option<Timestamp>,
    pub loss: Option<BaselineLoss>,
    /// When the learning window that was open then would have ended.
    pub window_end: Option<Timestamp>,
    /// Absent for a change to the approvals alone.
    pub baseline: Option<Baseline>,
    pub unrevoked: Vec<ApprovalId>,
}

pub struct LearningWindow {
    pub agent: AgentId,
    pub name: String,
    /// The number of its undo point.
    pub start: u64,
    /// As it is now.
    pub learned: Baseline,
}

#[derive(Serialize, Deserialize)]
pub struct WindowReport {
    pub agent: String,
    pub added: Vec<Difference>,
    pub held: Vec<PendingCall>,
}

impl LearningWindow {
    pub fn report(self, start: UndoPoint) -> WindowReport {
        let before = start.baseline.unwrap_or_default();
        let held = self
            .learned
            .pending()
            .filter(|new| before.pending().all(|it| it != *new))
            .cloned()
            .collect();
        let [before, after] = [before, self.learned].map(|it| [(self.name.clone(), it)].into());
        let mut added = diff(&before, &after);
        added.retain(|it| it.new.is_some());
        WindowReport { agent: self.name, added, held }
    }
}

impl fmt::Display for WindowReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { agent, added, held } = self;
        writeln!(
            f,
            "The learning window of {agent} added {}, and held {} pending.",
            added.len(),
            held.len()
        )?;
        held.iter().try_for_each(|it| writeln!(f, "  held {it}"))?;
        added.iter().try_for_each(|it| writeln!(f, "  {it}"))?;
        if !held.is_empty() {
            writeln!(f, "To accept or refuse what it held: turnguard baseline pending {agent}")?;
        }
        Ok(())
    }
}
