//! Keeps every deadline as far away as it was, when the wall clock is set.

use jiff::SignedDuration;

use super::agents::Agents;
use super::host::HostState;

pub fn moved(agents: &mut Agents, _host: &mut HostState, by: SignedDuration) {
    for agent in agents.0.values_mut() {
        agent.unsaved.record_due += by;
        agent.unsaved.baseline_due += by;
    }
}
