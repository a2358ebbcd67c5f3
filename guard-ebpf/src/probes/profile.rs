//! What a profile permits one tree, and the names that the fixed rules do not hold against it.

use guard_common::event::operation;
use guard_common::hash::chain;
use guard_common::key;
use guard_common::label::{Actor, Calls, Label, PARTS, role};
use guard_common::marks::Marks;
use guard_common::policy::{Permit, access, exception};

use super::kernel::{at_most, current_value, file_type, repeat, secret};
use super::maps::{OWNED, RULES, entry, unknown_zero};

/// Bits of `Scratch::profile`, above the access and the exceptions.
const WANTED: u32 = 1 << 16;
/// The file is named like a credential, and would be the agent's own if it made it.
const CLAIMABLE: u32 = 1 << 17;
const ANY_MARK: u32 = Marks::LASTING | Marks::LASTING << Marks::LEADS_TO;

/// The union of the profile's `Permit::access` for the target, whichever program acts.
#[inline(never)]
pub fn permits(actor: &Actor, target: u64) -> u64 {
    let lookup = |of_runtime| {
        let scope = key::tree_scope(secret(), actor.tree, of_runtime);
        entry(RULES.get_ptr_mut(key::rule(scope, 0, target))).map_or(0, |permit| permit.access)
    };
    let mut access = unknown_zero();
    if actor.has_profile() {
        access |= lookup(false);
        if matches!(actor.role, role::RUNTIME | role::LAUNCHER) {
            access |= lookup(true);
        }
    }
    access
}

/// Starts on a path whose marks and missing access are known.
#[inline(always)]
pub fn begin(label: &mut Label) {
    let is_open = label.scratch.missing | label.scratch.marks.flags & ANY_MARK != 0;
    label.scratch.profile = WANTED * u32::from(label.identity.actor.has_profile() && is_open);
}

/// Adds what the profile says of the two `targets` at this reach.
#[inline(never)]
pub fn gather(label: &mut Label, reach: u32) {
    repeat(2 * (current_value(&label.scratch.profile) / WANTED % 2), |index| {
        let scratch = &mut label.scratch;
        let found = permits(&label.identity.actor, scratch.targets[at_most::<1>(index)]);
        let found = found >> (reach % 32) | found >> Permit::TREE;
        scratch.profile |= found as u32 & 0xff | (found >> Permit::EXCEPTIONS << 8) as u32 & 0xff00;
        // No exception takes reading or running from a file without marks, so the rest of the path is not looked at.
        let left = scratch.missing & !(scratch.profile & (access::READ | access::EXEC));
        if left | scratch.marks.flags & ANY_MARK == 0 {
            (scratch.missing, scratch.profile) = (0, 0);
        }
        scratch.profile != 0
    });
}

/// Strikes from `missing` what the profile permits, and from the marks those that it lifts.
#[inline(never)]
pub fn apply(label: &mut Label) {
    let (calls, scratch) = (&label.identity.actor.calls, &mut label.scratch);
    let (mut permitted, mut found) = (scratch.profile & 0xff, scratch.profile >> 8);
    let operation = scratch.record.operation;
    if calls.flags & Calls::RUNS_GIT != 0 {
        found &= !(exception::CLOSED_BUT_TO_GIT | exception::CLOSED_IN_CALLS);
    } else if calls.context == 0 {
        found &= !exception::CLOSED_IN_CALLS;
    }
    let moves = matches!(operation, operation::RENAME_FROM | operation::RENAME_TO);
    if !moves && scratch.file_type != file_type::SYMLINK {
        found &= !exception::PINNED;
    }
    let closed = exception::CLOSED
        | exception::CLOSED_BUT_TO_GIT
        | exception::CLOSED_IN_CALLS
        | exception::PINNED;
    if found & closed != 0 {
        permitted &= !(access::WRITE | access::DELETE);
        found &= !exception::OWN;
    }
    permitted &= !(found / exception::UNREAD % 2 * (access::READ | access::EXEC));
    permitted |=
        found / exception::MAKEABLE % 2 * u32::from(operation == operation::MKDIR) * access::WRITE;
    scratch.missing &= !permitted;

    let by_name = (Marks::AUTOSTART | Marks::PROTECTED) & !u32::from(scratch.inode_marks);
    let mut lifted = found / exception::OWN % 2 * (by_name | Marks::LASTING << Marks::LEADS_TO);
    if scratch.marks.flags & (Marks::CREDENTIAL | Marks::CONFIGURED) == Marks::CREDENTIAL {
        lifted |= found / exception::PUBLIC % 2 * Marks::CREDENTIAL;
        scratch.profile |= found / exception::OWN % 2 * CLAIMABLE;
    }
    scratch.marks.flags &= !lifted;
}

#[inline(always)]
fn own_key(label: &Label, file: u64) -> u64 {
    chain(!file, label.identity.actor.agent.into())
}

/// Lifts the rule on a credential's name from a file that the agent made. A claim is made on the path before the file
/// exists, and passes to the first inode seen there.
#[inline(never)]
pub fn recognise_own(label: &mut Label, path: u64) {
    let scratch = &label.scratch;
    let inode = scratch.inodes[0];
    if scratch.profile & CLAIMABLE == 0 || inode == 0 || scratch.depth >= PARTS as u32 {
        return;
    }
    if OWNED.remove(own_key(label, path)).is_ok() {
        claim(label, inode);
    }
    if OWNED.get_ptr_mut(own_key(label, inode)).is_some() {
        label.scratch.marks.flags &= !Marks::CREDENTIAL;
    }
}

/// `file` is the hash of a path that is being created, or the key of an inode that the agent could read.
#[inline(always)]
pub fn claim(label: &Label, file: u64) {
    if current_value(&label.scratch.profile) & CLAIMABLE != 0 {
        let _ = OWNED.insert(own_key(label, file), 0, 0);
    }
}
