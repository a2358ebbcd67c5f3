//! Whether an actor has precedent for a target.

use guard_common::event::ruling;
use guard_common::key;
use guard_common::label::{Actor, Calls, MAX_TOOLS};

use super::kernel::{at_most, repeat, secret};
use super::maps::{RULES, entry, unknown_zero};
use super::profile;
use super::subject::PolicySnapshot;

/// The union of the actor's `Permit::access` for the target. `program` is zero unless the access is per program.
#[inline(never)]
pub fn permits(actor: &Actor, policy: &PolicySnapshot, program: u64, target: u64) -> u64 {
    let of_program = |scope, program| {
        entry(RULES.get_ptr_mut(key::rule(scope, program, target)))
            .map_or(0, |permit| permit.access)
    };
    let lookup =
        |scope| of_program(scope, 0) | if program == 0 { 0 } else { of_program(scope, program) };
    let calls = &actor.calls;
    let mut access = unknown_zero();
    // A holder goes on with its own work during a call, so it keeps the runtime's rules. A child started for the call does not.
    if calls.flags & (Calls::INHERITED | Calls::SHARED) != Calls::INHERITED {
        access |= lookup(key::tool_scope(policy.generation, key::RUNTIME));
    }
    if calls.flags & Calls::HAS_GRANTS != 0 {
        access |= lookup(key::call_scope(secret(), calls.context));
    }
    repeat(calls.count, |index| {
        access |= lookup(key::tool_scope(
            policy.generation,
            calls.tools[at_most::<{ MAX_TOOLS - 1 }>(index)],
        ));
        true
    });
    access
}

/// For a target that is no path, with what the profile permits.
#[inline(always)]
pub fn permits_target(actor: &Actor, policy: &PolicySnapshot, program: u64, target: u64) -> u32 {
    (permits(actor, policy, program, target) | profile::permits(actor, target)) as u32
}

#[inline(always)]
pub fn ruling(policy: &PolicySnapshot, permitted: bool) -> u8 {
    match (policy.is_learning(), permitted) {
        (true, _) => ruling::LEARNING,
        (false, true) => ruling::PRECEDENT,
        (false, false) => ruling::NO_PRECEDENT,
    }
}
