//! Who is acting, under which calls, and how strictly that is judged just now.

use guard_common::event::ruling;
use guard_common::hash::chain;
use guard_common::key;
use guard_common::label::{Actor, Calls, Label, posting, role};
use guard_common::policy::{AgentEntry, state};

use super::kernel::{current_pid, current_task, current_value, opaque, secret, since_boot};
use super::maps::{AGENTS, OPEN_CALLS, POSTED, RULES, TASKS, entry, state};

#[inline(always)]
pub fn label_of(task: u64) -> Option<&'static mut Label> {
    entry(TASKS.get_ptr_mut(task))
}

/// The current task's label, with its calls up to date. This lookup is all that an unguarded process pays.
#[inline(always)]
pub fn current() -> Option<&'static mut Label> {
    let label = label_of(current_task())?;
    refresh(label);
    Some(label)
}

#[inline(never)]
pub fn refresh(label: &mut Label) {
    let holder = label.identity.holder;
    let actor = &mut label.identity.actor;
    // The kernel skipped the probe that gives a new program its role, so it keeps nothing of the old one's.
    if actor.flags & Actor::EXECUTING != 0 {
        (actor.role, actor.flags, actor.program) = (role::TOOL, 0, 0);
        (label.identity.marks.flags, label.identity.marks.grantee, label.next_program) = (0, 0, 0);
    }
    let inherited = actor.calls.flags & Calls::INHERITED != 0;
    if actor.pid == 0 {
        actor.pid = current_pid();
        if inherited && actor.branch == 0 {
            actor.branch = actor.pid;
        }
    }
    // A forked runtime may go on to open calls of its own. A proxy's calls are for the server below it.
    if (inherited && actor.role != role::RUNTIME) || actor.role == role::CHANNEL {
        return;
    }
    let (slot, word) = posting(holder, actor.calls.context);
    if POSTED.get(slot).is_some_and(|posted| current_value(posted) == word) {
        return;
    }
    match entry(OPEN_CALLS.get_ptr_mut(holder)) {
        Some(open) if open.context == actor.calls.context => {}
        Some(open) => {
            actor.calls = *open;
            actor.branch = 0;
            // The entry's memory may have gone to other calls in mid-copy.
            if actor.calls.holder != holder || current_value(&open.context) != actor.calls.context {
                leave_calls(actor);
            }
        }
        None if inherited => {}
        None => leave_calls(actor),
    }
}

#[inline(always)]
pub fn leave_calls(actor: &mut Actor) {
    actor.calls.context = 0;
    actor.calls.flags = 0;
    actor.calls.count = 0;
    actor.branch = 0;
}

/// Whether the process is doing a call's work and nothing else.
#[inline(always)]
pub fn only_serves_a_call(actor: &Actor) -> bool {
    actor.calls.context != 0 && actor.calls.flags & Calls::SHARED == 0
}

#[inline(always)]
pub fn holds_runtimes_grants(actor: &Actor) -> bool {
    matches!(actor.role, role::RUNTIME | role::LAUNCHER) && !only_serves_a_call(actor)
}

/// The policy, read once for one decision.
pub struct PolicySnapshot {
    pub generation: u64,
    /// Differs with each change to the rules.
    policy: u64,
    /// Differs whenever the same action could be judged or attributed differently.
    pub salt: u64,
    learning: u32,
    /// Zero in audit, one under enforce, and two in a trial there.
    enforcing: u32,
}

impl PolicySnapshot {
    #[inline(always)]
    pub fn of(actor: &Actor) -> Self {
        // Plain zeroes would be written by a `memset` that goes byte by byte.
        let zero = opaque(0);
        let (learning, enforcing) = (zero as u32, zero as u32);
        let mut policy = Self { generation: zero, policy: zero, salt: zero, learning, enforcing };
        policy.read(actor);
        policy
    }

    #[inline(never)]
    fn read(&mut self, actor: &Actor) {
        let Some(agent) = AGENTS.get(actor.agent) else { return };
        self.generation = current_value(&agent.generation);
        let (mut learning, mut auditing) = (agent.learn_until, agent.audit_until);
        if auditing != 0 || (learning != 0 && learning != AgentEntry::FOREVER) {
            let now = since_boot();
            learning = learning.saturating_sub(now);
            auditing = auditing.saturating_sub(now);
        }
        self.learning = is_nonzero(learning);
        self.enforcing = state(state::ENFORCE) as u32 & !is_nonzero(auditing)
            | is_nonzero(u64::from((actor.role | 1) ^ role::UNSEEN_CANARY)) ^ 1;
        if actor.calls.flags & Calls::TRIAL != 0 {
            let grant = key::rule(key::call_scope(secret(), actor.calls.context), 0, key::TRIAL);
            self.enforcing <<=
                is_nonzero(entry(RULES.get_ptr_mut(grant)).map_or(0, |it| it.access));
        }

        let by_branch =
            is_nonzero((actor.calls.flags & (Calls::SHARED | Calls::OVERLAPPING)).into());
        self.policy = chain(self.generation ^ actor.tree, state(state::EPOCH) | agent.epoch << 32);
        let manner = self.manner(actor) | u64::from(actor.branch * by_branch);
        self.salt = chain(chain(self.policy, actor.calls.context), manner);
    }

    /// In the upper half of a word: all else, besides its tools, that bears on how a process is judged.
    #[inline(always)]
    fn manner(&self, actor: &Actor) -> u64 {
        let mode = self.learning << 12 | self.enforcing << 13;
        u64::from(actor.role | actor.calls.flags << 4 | mode) << 32
    }

    /// The same for all calls that permit the same. A call with grants of its own is like no other.
    #[inline(never)]
    pub fn permission(&self, actor: &Actor) -> u64 {
        let calls = &actor.calls;
        let own = calls.context * u64::from(is_nonzero((calls.flags & Calls::HAS_GRANTS).into()));
        let open = self.manner(actor) | u64::from(calls.count << 1 | is_nonzero(calls.context));
        let add = |hash, &[first, second]: &[u32; 2]| {
            chain(hash, u64::from(first) << 32 | u64::from(second))
        };
        let (pairs, _) = calls.tools.as_chunks::<2>();
        let hash = add(chain(chain(self.policy, own), open), &pairs[0]);
        if calls.count <= 2 { hash } else { pairs[1..].iter().fold(hash, add) }
    }

    #[inline(always)]
    pub fn is_learning(&self) -> bool {
        self.learning != 0
    }

    #[inline(always)]
    pub fn is_enforcing(&self) -> bool {
        self.enforcing != 0
    }

    /// A trial passes what only lacks precedent.
    #[inline(always)]
    pub fn mildest_denied(&self) -> u8 {
        ruling::NO_PRECEDENT + (self.enforcing >> 1) as u8
    }
}

/// One or zero, without a branch: each branch here would multiply the verifier's work on all that follows.
#[inline(always)]
fn is_nonzero(value: u64) -> u32 {
    (opaque(value | value.wrapping_neg()) >> 63) as u32
}
