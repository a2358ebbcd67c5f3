//! One agent's precedent: layers that are stored apart, so that each can be taken back, and combined when read.

use std::sync::Arc;

use jiff::Timestamp;

use crate::approvable::Approvable;
use crate::baseline::Baseline;
use crate::profile::Profile;
use crate::story::Approval;

/// An approval, with what it accepts.
pub type Approved = (Approval, Vec<Approvable>);

#[derive(Clone, Default)]
pub struct Layers {
    /// As of the last [`combine`](Self::combine).
    pub profile: Option<Profile>,
    /// What was learned or imported.
    learned: Arc<Baseline>,
    pub approvals: Vec<Approved>,
    /// Absent when there is no profile, and no approval holds.
    combined: Option<Arc<Baseline>>,
    /// When the next approval runs out.
    pub expiry: Option<Timestamp>,
}

impl Layers {
    pub fn new(learned: Baseline, approvals: Vec<Approved>) -> Self {
        Self { learned: Arc::new(learned), approvals, ..Self::default() }
    }

    pub fn learned(&self) -> &Baseline {
        &self.learned
    }

    pub fn learned_mut(&mut self) -> &mut Baseline {
        Arc::make_mut(&mut self.learned)
    }

    /// What a sealed agent is judged by, as of the last [`combine`](Self::combine).
    pub fn in_force(&self) -> &Arc<Baseline> {
        self.combined.as_ref().unwrap_or(&self.learned)
    }

    /// `trust_prompts` is the configuration's layer.
    pub fn combine(
        &mut self,
        profile: Option<Profile>,
        trust_prompts: Option<bool>,
        now: Timestamp,
    ) {
        self.profile = profile;
        self.learned_mut().configured_trust = trust_prompts;
        let holding = || self.approvals.iter().filter(|(approval, _)| approval.holds(now));
        self.expiry = holding().filter_map(|(approval, _)| approval.until).min();
        self.combined = (profile.is_some() || holding().next().is_some()).then(|| {
            let mut baseline = self.with(holding());
            profile.into_iter().for_each(|it| baseline.add_profile(it.baseline()));
            Arc::new(baseline)
        });
    }

    /// With the approvals that were given for good, as it is exported.
    pub fn lasting(&self) -> Baseline {
        self.with(
            self.approvals.iter().filter(|(it, _)| it.revoked.is_none() && it.until.is_none()),
        )
    }

    fn with<'a>(&self, approvals: impl Iterator<Item = &'a Approved>) -> Baseline {
        let mut baseline = self.learned().clone();
        approvals.flat_map(|(_, accepted)| accepted).for_each(|it| it.apply(&mut baseline));
        baseline
    }
}
