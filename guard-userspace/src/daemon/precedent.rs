//! One agent's baseline, with the approvals that lie over it.

use guard_engine::approvable::Approvable;
use guard_engine::baseline::Baseline;
use guard_engine::story::Approval;
use jiff::Timestamp;

/// Approvals are kept apart from what was learned, so that each can end.
#[derive(Default)]
pub struct Precedent {
    pub learned: Baseline,
    pub approvals: Vec<(Approval, Vec<Approvable>)>,
    /// The configuration's word, which overrides the baseline's.
    pub trust_prompts: Option<bool>,
    /// Absent when it would equal `learned`.
    overlaid: Option<Baseline>,
    /// When the next approval runs out.
    pub expiry: Option<Timestamp>,
}

impl Precedent {
    pub fn new(learned: Baseline) -> Self {
        Self { learned, ..Self::default() }
    }

    /// What a sealed agent is judged by, as of the last [`refresh`](Self::refresh).
    pub fn current(&self) -> &Baseline {
        self.overlaid.as_ref().unwrap_or(&self.learned)
    }

    pub fn refresh(&mut self, now: Timestamp) {
        if let Some(trust) = self.trust_prompts {
            self.learned.set_trust_prompts(trust);
        }
        let holding = || self.approvals.iter().filter(|(approval, _)| approval.holds(now));
        self.expiry = holding().filter_map(|(approval, _)| approval.until).min();
        self.overlaid = holding().next().map(|_| self.with(|approval| approval.holds(now)));
    }

    /// With the approvals that were given for good, as it is exported.
    pub fn lasting(&self) -> Baseline {
        self.with(|approval| approval.revoked.is_none() && approval.until.is_none())
    }

    fn with(&self, applies: impl Fn(&Approval) -> bool) -> Baseline {
        let mut baseline = self.learned.clone();
        for (_, remedies) in self.approvals.iter().filter(|(approval, _)| applies(approval)) {
            remedies.iter().for_each(|remedy| remedy.apply(&mut baseline));
        }
        baseline
    }
}
