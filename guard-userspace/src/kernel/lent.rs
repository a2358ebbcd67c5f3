//! The maps that the helper lends to the daemon, which needs no capability to use a map that is open already.
//!
//! They are those that every call and effect passes through. The mode, the fixed rules and the labels are not among them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use aya::maps::{Array, MapData, RingBuf};
use guard_common::event::EventCounters;
use guard_common::hash::Secret;
use guard_engine::guard::KernelEvent;
use guard_engine::ids::AgentId;

use super::calls::CallMaps;
use super::decode::EventDecoder;
use super::pins;
use super::policy::PolicyMaps;

const LENT: [&str; 6] = ["EVENTS", "COUNTERS", "AGENTS", "RULES", "OPEN_CALLS", "POSTED"];
/// A flood must not keep the daemon from its sockets. This is more than the ring buffer holds by default.
const MAX_EVENTS_AT_ONCE: usize = 1 << 16;

pub struct LentMaps {
    pub policies: Arc<PolicyMaps>,
    pub calls: CallMaps,
    pub decoder: EventDecoder,
    events: RingBuf<MapData>,
    counters: Array<MapData, EventCounters>,
}

impl LentMaps {
    /// Only root can open them.
    pub fn descriptors() -> Result<Vec<OwnedFd>> {
        LENT.into_iter().map(pins::descriptor).collect()
    }

    pub fn adopt(secret: Secret, descriptors: Vec<OwnedFd>) -> Result<Self> {
        let [events, counters, agents, rules, open_calls, posted] =
            descriptors.try_into().map_err(|_| anyhow!("some of the probes' maps are missing"))?;
        let policies = Arc::new(PolicyMaps::adopt(secret, agents, rules)?);
        Ok(Self {
            calls: CallMaps::adopt(Arc::clone(&policies), open_calls, posted)?,
            policies,
            decoder: EventDecoder::new(secret),
            events: pins::adopt(events)?,
            counters: pins::adopt(counters)?,
        })
    }

    /// Every event recorded so far, oldest first.
    pub fn drain(&mut self) -> Vec<KernelEvent> {
        let mut events = Vec::new();
        for _ in 0..MAX_EVENTS_AT_ONCE {
            let Some(bytes) = self.events.next() else { break };
            self.decoder.decode(&bytes, &mut events);
        }
        events
    }

    /// Becomes readable for a deviation or a filling buffer. Other events wait for the next [`drain`](Self::drain).
    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// How many of the agent's events were lost, and actions refused for a full map, since the probes were loaded.
    pub fn lost(&self, agent: AgentId) -> u64 {
        self.counters.get(&agent.0, 0).map_or(0, |counters| counters.lost)
    }
}
