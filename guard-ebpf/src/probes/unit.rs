//! Enrols a process by its cgroup, when it executes a program there.

use guard_common::event::{operation, place};
use guard_common::hash::{chain, extension, word};
use guard_common::key;
use guard_common::label::{Label, PARTS};
use guard_common::layout::Field;
use guard_common::marks::Marks;

use super::kernel::{
    MAX_NESTING, cgroup_of, copy_string, current_task, file_type, is_root_owned, member,
    mount_namespace, repeat, secret,
};
use super::maps::{TASKS, UNITS, count_loss, entry};
use super::subject::PolicySnapshot;
use super::walk::{self, MAX_STEPS};
use super::{ProbeVerdict, path, task};

const SLICE: u64 = word(b"ecils.");

/// Labels the current task from `blank`, if its cgroup is an agent's. Denies only when there is no room for the label.
#[inline(never)]
pub fn enrol(blank: &mut Label, file: u64) -> ProbeVerdict {
    let task = current_task();
    let node: u64 = member(cgroup_of(task), Field::CgroupKn);
    read_cgroup(blank, node);
    find_agent(blank);
    if blank.identity.actor.agent == 0 {
        return ProbeVerdict::Allow;
    }
    task::describe(blank, task);
    path::aim(
        blank,
        operation::EXEC,
        member(file, Field::FileMnt),
        member(file, Field::FileDentry),
        file_type::REGULAR,
    );
    path::gather_marks(blank, MAX_STEPS);
    // In a container's own mounts, root owns whatever its image has.
    let is_outside =
        || mount_namespace(task) == mount_namespace(member(task, Field::TaskRealParent));
    if blank.scratch.marks.flags & Marks::STARTER != 0 && is_root_owned(file) && is_outside() {
        return ProbeVerdict::Allow;
    }

    let identity = &mut blank.identity;
    // A pod's container has its tree already, by which the daemon knows it.
    if identity.actor.tree == 0 {
        identity.actor.tree = member(node, Field::KernfsId);
    }
    identity.holder = task::new_holder();
    identity.runtime = identity.holder;
    if TASKS.insert(task, &*blank, 0).is_ok() {
        return ProbeVerdict::Allow;
    }
    count_loss(blank.identity.actor.agent);
    if PolicySnapshot::of(&blank.identity.actor).is_enforcing() {
        ProbeVerdict::Deny
    } else {
        ProbeVerdict::Allow
    }
}

/// Fills the ring of parts with the hash of each cgroup's name, and the ring beside it with that name's extension.
#[inline(never)]
fn read_cgroup(blank: &mut Label, node: u64) {
    let scratch = &mut blank.scratch;
    scratch.dentry = node;
    repeat(MAX_NESTING, |_| {
        let parent: u64 = member(scratch.dentry, Field::KernfsParent);
        if parent == 0 {
            return false;
        }
        let length =
            copy_string(&mut scratch.text[..256], member(scratch.dentry, Field::KernfsName))
                .saturating_sub(1);
        let hash = walk::hash_text(scratch, 0, length);
        let ending = extension(walk::last_word(scratch, 0, length));
        let index = scratch.depth as usize % PARTS;
        (scratch.parts[index], scratch.inodes[index]) = (hash, ending);
        (scratch.dentry, scratch.depth) = (parent, scratch.depth + 1);
        true
    });
}

/// Takes the identity of the deepest enrolled cgroup. A unit's name counts only below slices, since anyone can give
/// that name to a cgroup in a subtree that was delegated to them.
#[inline(never)]
fn find_agent(blank: &mut Label) {
    (blank.scratch.literal, blank.scratch.pattern) =
        (key::place(secret(), place::FILESYSTEM), SLICE);
    repeat(blank.scratch.depth.min(PARTS as u32), |level| {
        let scratch = &mut blank.scratch;
        let index = scratch.depth.wrapping_sub(1 + level as u32) as usize % PARTS;
        scratch.literal = chain(scratch.literal, scratch.parts[index]);
        let mut found = UNITS.get_ptr_mut(scratch.literal);
        if scratch.pattern == SLICE {
            found = found.or_else(|| UNITS.get_ptr_mut(key::unit(secret(), scratch.parts[index])));
            scratch.pattern = scratch.inodes[index];
        }
        if let Some(identity) = entry(found) {
            blank.identity = *identity;
        }
        true
    });
}
