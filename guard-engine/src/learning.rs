//! Decides which calls become precedent while an agent learns, and which stay pending.

use crate::baseline::{Baseline, Standing};
use crate::judgement::{CallRule, Deviation, ValueRole};
use crate::observation::{Observation, TracedValue};
use crate::provenance::{Fit, SeenIn};
use crate::{Verdict, policy};

/// For each pending call.
const MOST_HELD: usize = 64;

/// Makes a call precedent, or else returns the id under which it stays pending. `vouched` is an operator's word that
/// the session holds no attack.
pub fn learn(baseline: &mut Baseline, call: &Observation, vouched: bool) -> Option<String> {
    let changes_state = baseline.probably_changes_state(&call.tool);
    let held = if vouched { Vec::new() } else { held(baseline, call, changes_state) };
    // A call that a rule would deny is no precedent for its tool either.
    if held.iter().all(|deviation| deviation.rule == CallRule::NewValue) {
        baseline.learn_order(call);
    }
    if !held.is_empty() {
        let id = baseline.hold(&call.tool, held);
        // A flow is only proposed, so what is pending counts for it, each value once.
        if baseline.pending().any(|it| it.id == id && it.calls == 1) {
            baseline.count_flows(call);
        }
        return Some(id);
    }
    baseline.count_flows(call);
    baseline.learn_values(call, changes_state);
    None
}

/// The new values of a call that only free text supplied.
fn held(baseline: &Baseline, call: &Observation, changes_state: bool) -> Vec<Deviation> {
    let unread = || Deviation::of_tool(CallRule::CouldNotLook, Verdict::Note, &call.tool, "");
    let mut held = Vec::from_iter((call.is_partial && call.exposed).then(unread));
    for (value, objection) in policy::objections(call, baseline, changes_state) {
        if objection == Some(CallRule::CouldNotLook) && held.len() < MOST_HELD {
            held.push(baseline.deviation(CallRule::CouldNotLook, Verdict::Note, &call.tool, value));
            continue;
        }
        let Some((Standing::Text | Standing::AskingText, sighting)) =
            baseline.best(&call.tool, value)
        else {
            continue;
        };
        // A sender's address often stands in its own field and again in the message's text.
        if value.role != ValueRole::Plain && is_structured(baseline, value) {
            continue;
        }
        // A call that hands on a whole field took no single value out of free text.
        let picked = sighting.fit != Fit::Whole
            && matches!(value.role, ValueRole::Plain | ValueRole::Name | ValueRole::Command)
            && !baseline.has_flow(&call.tool, value);
        let listed = held.iter().any(|other| other.key == value.key);
        if (picked || objection.is_some()) && !listed && held.len() < MOST_HELD {
            let rule = objection.unwrap_or(CallRule::NewValue);
            held.push(baseline.deviation(rule, Verdict::Note, &call.tool, value));
        }
    }
    held
}

/// Whether a field that sealing may come to trust holds the value.
fn is_structured(baseline: &Baseline, value: &TracedValue) -> bool {
    value.sightings.iter().any(|it| {
        matches!(&it.place, SeenIn::Result(source) if !it.prose && it.fit != Fit::Loose
            && !baseline.field_label(&source.tool, &source.field).is_free_text())
    })
}
