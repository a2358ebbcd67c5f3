//! What waits for an operator: calls and effects that learning has held back, and what trials did.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Baseline;
use crate::effects::{Effect, Footprint};
use crate::ids::StoryId;
use crate::judgement::Deviation;
use crate::values;

/// Learning holds no more, and what it leaves out stays new. Trials are not limited.
const MOST_PENDING: usize = 1000;
/// Stands in a pending entry's tool for the runtime.
const RUNTIME: &str = "(runtime)";
const ID_LENGTH: usize = 12;

/// One tool's values and effects. None of it is precedent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingCall {
    pub id: String,
    pub tool: String,
    pub deviations: Vec<Deviation>,
    pub effects: Footprint,
    pub calls: u64,
    /// Absent when the deviations say why it is pending.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The story whose call this was a trial of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trial_of: Option<StoryId>,
}

impl PendingCall {
    /// `key` tells it from the others.
    pub(crate) fn new(key: &str, tool: &str) -> Self {
        let (id, tool) = (values::fingerprint(key)[..ID_LENGTH].to_owned(), tool.to_owned());
        let (deviations, effects, cause, trial_of) = Default::default();
        Self { id, tool, deviations, effects, calls: 1, cause, trial_of }
    }
}

impl fmt::Display for PendingCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (calls: {}, effects: {})", self.id, self.calls, self.effects.len())?;
        self.cause.iter().try_for_each(|cause| write!(f, "\n    {cause}"))?;
        for deviation in &self.deviations {
            write!(f, "\n    {deviation}")?;
            deviation
                .origin
                .source()
                .iter()
                .try_for_each(|source| write!(f, "\n      {:?}", source.quote))?;
        }
        self.effects
            .rules()
            .try_for_each(|rule| write!(f, "\n    {} may {rule}", self.tool.escape_debug()))
    }
}

impl Baseline {
    pub fn pending(&self) -> impl Iterator<Item = &PendingCall> {
        self.pending.values()
    }

    /// Makes a pending call's values and effects precedent. Returns whether the id was pending.
    pub fn approve_pending(&mut self, id: &str) -> bool {
        let Some(pending) = self.pending.remove(id) else { return false };
        pending.deviations.iter().for_each(|deviation| self.approve(deviation));
        if !pending.effects.is_empty() {
            self.footprint_mut(
                Some(&*pending.tool).filter(|&it| it != RUNTIME || !pending.deviations.is_empty()),
            )
            .extend(pending.effects.rules());
        }
        true
    }

    pub fn refuse_pending(&mut self, id: &str) {
        self.pending.remove(id);
    }

    /// The entry with this one's id, which is added if there is none and there is room.
    pub(crate) fn pending_entry(&mut self, new: &PendingCall) -> Option<&mut PendingCall> {
        if !self.pending.contains_key(&new.id)
            && (self.pending.len() < MOST_PENDING || new.trial_of.is_some())
        {
            self.pending.insert(new.id.clone(), new.clone());
        }
        self.pending.get_mut(&new.id)
    }

    /// Returns the id under which the deviations are pending.
    pub(crate) fn hold(&mut self, tool: &str, deviations: Vec<Deviation>) -> String {
        let keys: String = deviations.iter().map(Deviation::fold_key).collect();
        let new = PendingCall { deviations, calls: 0, ..PendingCall::new(&keys, tool) };
        self.pending_entry(&new).into_iter().for_each(|it| it.calls += 1);
        new.id
    }

    /// Keeps an effect pending, with the others of this cause, unless its tool or else the runtime has precedent for it.
    pub(crate) fn hold_effect(&mut self, tool: Option<&str>, effect: &Effect, cause: &str) {
        if tool
            .map_or(Some(self.runtime()), |it| self.footprint(it))
            .is_some_and(|it| it.permits(effect))
        {
            return;
        }
        let tool = tool.unwrap_or(RUNTIME);
        let new = PendingCall {
            cause: Some(cause.to_owned()),
            ..PendingCall::new(&format!("{tool} {cause}"), tool)
        };
        self.pending_entry(&new).into_iter().for_each(|it| _ = it.effects.learn(effect, &[]));
    }
}
