//! Writes policies into the kernel's maps on other threads: each agent's in their order, and several agents' at once.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use guard_engine::guard::AgentPolicy;
use guard_engine::ids::{AgentId, RequestId};
use tokio::sync::{RwLock, watch};
use tokio::task::{spawn_blocking, spawn_local};

use crate::helper::{Helper, HelperRequest};
use crate::kernel::decode::RuleNames;
use crate::kernel::{PolicyMaps, code_pages, heap};

/// A reload sends every agent's policy, which must not take up the whole pool of threads.
const SEALED_AT_ONCE: u32 = 4;

pub struct PolicyOutcome {
    pub agent: AgentId,
    pub request: Option<RequestId>,
    pub written: Result<()>,
    pub names: RuleNames,
    /// A later policy of this agent is waiting.
    pub superseded: bool,
}

pub struct PolicyQueue {
    /// An agent has an entry until its last policy is written and reported.
    waiting: watch::Sender<HashMap<AgentId, VecDeque<AgentPolicy>>>,
    /// Shared by those who write rules. A sweep holds it alone, or it would take their rules for leftovers.
    rules: RwLock<()>,
    report: Box<dyn Fn(PolicyOutcome)>,
}

impl PolicyQueue {
    pub fn new(report: impl Fn(PolicyOutcome) + 'static) -> Rc<Self> {
        let rules = RwLock::with_max_readers((), SEALED_AT_ONCE);
        Rc::new(Self { waiting: watch::Sender::default(), rules, report: Box::new(report) })
    }

    pub fn push(self: &Rc<Self>, maps: &Arc<PolicyMaps>, policy: AgentPolicy) {
        let agent = policy.agent;
        if !self.waiting.borrow().contains_key(&agent) {
            spawn_local(Rc::clone(self).write_all(Arc::clone(maps), agent));
        }
        self.waiting.send_modify(|waiting| waiting.entry(agent).or_default().push_back(policy));
    }

    /// Returns once the kernel has the policy of this agent, or else of all, or has refused it.
    pub async fn settled(&self, only: Option<AgentId>) {
        let mut waiting = self.waiting.subscribe();
        let _ = waiting.wait_for(|it| only.map_or(it.is_empty(), |id| !it.contains_key(&id))).await;
    }

    /// Removes the rules that no policy or call owns any more.
    pub async fn sweep(self: Rc<Self>, maps: Arc<PolicyMaps>, helper: Helper) {
        let _alone = self.rules.write().await;
        let sweep = move || {
            let has_removed = maps.sweep_if_due();
            // A sweep follows each new policy, once its texts and trees are dropped.
            heap::give_back();
            code_pages::give_back();
            if has_removed? { helper.ask(&HelperRequest::AdvanceEpoch) } else { Ok(()) }
        };
        if let Ok(Err(error)) = spawn_blocking(sweep).await {
            tracing::warn!("{error:#}");
        }
    }

    async fn write_all(self: Rc<Self>, maps: Arc<PolicyMaps>, agent: AgentId) {
        while let Some(policy) = self.next(agent) {
            // An agent that is not sealed has no rules, so a new one waits for nobody.
            let _sharing = if policy.sealed { Some(self.rules.read().await) } else { None };
            let (request, maps) = (policy.request, Arc::clone(&maps));
            let done =
                spawn_blocking(move || (maps.set_policy(&policy), maps.names(&policy))).await;
            let (written, names) = done.unwrap_or_else(|it| (Err(it.into()), RuleNames::default()));
            let superseded = self.waiting.borrow().get(&agent).is_some_and(|it| !it.is_empty());
            (self.report)(PolicyOutcome { agent, request, written, names, superseded });
        }
    }

    fn next(&self, agent: AgentId) -> Option<AgentPolicy> {
        let mut next = None;
        self.waiting.send_modify(|waiting| {
            next = waiting.get_mut(&agent).and_then(VecDeque::pop_front);
            if next.is_none() {
                waiting.remove(&agent);
            }
        });
        next
    }
}

/// Removes the rules of the trees that have ended.
pub async fn sweep_trees(maps: Arc<PolicyMaps>, helper: Helper) {
    let sweep = async {
        let (running, _) = helper.ask_slowly(HelperRequest::ProfileTrees).await?;
        spawn_blocking(move || maps.sweep_trees(&running)).await?
    };
    if let Err(error) = sweep.await {
        tracing::warn!("{error:#}");
    }
}
