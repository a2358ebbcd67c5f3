//! Keeps every deadline as far away as it was, when the wall clock is set.

use jiff::{SignedDuration, Timestamp};

use super::agents::Agents;
use super::calls::CallState;
use super::host::HostState;
use crate::stored::shifted;

/// The kernel and the store keep deadlines on clocks that are never set, so neither is told.
pub fn moved(agents: &mut Agents, host: &mut HostState, by: SignedDuration) {
    let shift = |time: &mut Timestamp| *time = shifted(*time, by);
    host.stories.times().for_each(shift);
    for agent in agents.0.values_mut() {
        let (record, layers, unsaved) = (&mut agent.record, &mut agent.layers, &mut agent.unsaved);
        record.exemption.iter_mut().for_each(|it| shift(&mut it.until));
        record.channels.iter_mut().for_each(|it| shift(&mut it.last_seen));
        layers.approvals.iter_mut().filter_map(|(it, _)| it.until.as_mut()).for_each(shift);
        [&mut unsaved.record_due, &mut unsaved.baseline_due].into_iter().for_each(shift);
        let optional =
            [&mut layers.expiry, &mut agent.in_doubt_until, &mut agent.last_uncalled_effect];
        optional.into_iter().flatten().for_each(shift);
        agent.sessions.iter_mut().for_each(|(_, session)| shift(&mut session.last_used));
        for tree in agent.trees.values_mut() {
            tree.draft.last_incident.iter_mut().chain([&mut tree.last_used]).for_each(shift);
        }
        for number in Vec::from_iter(agent.calls.recent().map(|call| call.number)) {
            let Some(call) = agent.calls.get_mut(number) else { continue };
            call.evidence.iter_mut().for_each(|it| shift(&mut it.last_used));
            if let CallState::Open(open) = &mut call.state {
                shift(&mut open.since);
            }
        }
    }
}
