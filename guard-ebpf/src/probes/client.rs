//! What coding clients do in the course of honest work that looks like a breach of the fixed rules.

use guard_common::event::{operation, place, ruling};
use guard_common::label::{Calls, Identity, Label, Scratch, role};
use guard_common::layout::Field;
use guard_common::marks::Marks;

use super::kernel::{current_task, file_type, member, mount_namespace, offset};
use super::subject::{self, only_serves_a_call};
use super::walk::state;

/// The bits that let anyone write or run a file.
const WRITE_OR_RUN: u16 = 0o333;

/// A sandbox covers a path that does not exist with an empty file of this mode.
#[inline(always)]
pub fn is_mount_point_mode(mode: u16) -> bool {
    mode & (file_type::MASK | WRITE_OR_RUN) == file_type::REGULAR
}

#[inline(always)]
pub fn is_mount_point(inode: u64) -> bool {
    is_mount_point_mode(member(inode, Field::InodeMode))
        && member::<u64>(inode, Field::InodeSize) == 0
}

#[inline(always)]
pub fn is_in_sandbox(identity: &Identity) -> bool {
    mount_namespace(current_task()) != identity.namespace
}

/// In the workspace, lifts the rules that do not hold against a mount point, against the runtime's own settings, and
/// against a start-up file that only counts in a home.
#[inline(never)]
pub fn excuse(label: &mut Label) {
    let (identity, scratch) = (&label.identity, &mut label.scratch);
    let (actor, flags) = (&identity.actor, scratch.marks.flags);
    if scratch.record.place != place::WORKSPACE || identity.workspace == identity.home {
        return;
    }
    let by_name = Marks::AUTOSTART & !u32::from(scratch.inode_marks);
    let mut lifted = flags / Marks::ONLY_IN_HOMES % 2 * by_name;
    let keeps_settings = flags & Marks::SAVED_BY_RUNTIME != 0
        // Only the client that has such a file has this mark.
        && identity.marks.flags & Marks::RESTARTS_ITSELF != 0
        && actor.role == role::RUNTIME
        && actor.calls.flags & Calls::EDITS == 0
        && !only_serves_a_call(actor);
    if keeps_settings || scratch.state & state::MOUNT_POINT != 0 {
        (lifted, scratch.missing) = (Marks::AUTOSTART | Marks::PROTECTED, 0);
    }
    scratch.marks.flags = flags & !lifted;
}

/// Gives its mark if a home links to this start-up file. Once it is removed, a new one in the workspace would have none.
#[inline(always)]
pub fn removed_start_up_file(scratch: &Scratch) -> u32 {
    let is_removed = matches!(scratch.record.operation, operation::UNLINK | operation::RENAME_FROM)
        && scratch.record.place == place::WORKSPACE;
    let counts = u32::from(is_removed) & (scratch.marks.flags / Marks::ONLY_IN_HOMES);
    u32::from(scratch.inode_marks) & (counts * Marks::AUTOSTART)
}

/// Whether a sandbox opens a mount point that it has just made, and may not write there. It needs only the file, and
/// takes `EEXIST` for success. So under enforce the open fails that way, and makes no story.
#[inline(always)]
pub fn only_needs_the_file(label: &Label) -> bool {
    let scratch = &label.scratch;
    scratch.state & state::NEW_MOUNT_POINT != 0
        && scratch.record.place == place::WORKSPACE
        && scratch.record.ruling >= ruling::NO_PRECEDENT
}

/// Whether a runtime that restarts itself connects to another of its agent's runtimes, in the same workspace.
#[inline(never)]
pub fn reaches_itself(identity: &Identity, listener: u64) -> bool {
    if identity.marks.flags & Marks::RESTARTS_ITSELF == 0 || identity.actor.role != role::RUNTIME {
        return false;
    }
    let process: u64 = member(listener, Field::SockPeerPid);
    let task = member::<u64>(process, Field::PidTasks).wrapping_sub(offset(Field::TaskPidLinks));
    subject::label_of(task).is_some_and(|Label { identity: other, .. }| {
        (other.actor.agent, other.actor.role, other.workspace)
            == (identity.actor.agent, role::RUNTIME, identity.workspace)
    })
}
