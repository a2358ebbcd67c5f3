//! Whether the hooks on packets are attached where an agent is. They sit only on agents' cgroups, to spare the rest of the host.

use guard_common::label::Scratch;
use guard_common::layout::Field;

use super::kernel::{MAX_NESTING, cgroup_of, current_task, current_value, member, repeat};
use super::maps::{UNWATCHED, WATCHED};

/// Equals no node's address.
const FOUND: u64 = 1;

/// A socket stays in the cgroup in which it was made. If that is not watched, the helper is told.
#[inline(always)]
pub fn has_socket(scratch: &mut Scratch, socket: u64) -> bool {
    has_cgroup(scratch, member(socket, Field::SockCgroup))
}

/// A process that moves usually starts a program next, so the helper hears of it before the first lookup.
#[inline(always)]
pub fn expect_sockets(scratch: &mut Scratch) {
    has_cgroup(scratch, cgroup_of(current_task()));
}

#[inline(never)]
fn has_cgroup(scratch: &mut Scratch, cgroup: u64) -> bool {
    scratch.dentry = member(cgroup, Field::CgroupKn);
    repeat(MAX_NESTING, |_| {
        let node = current_value(&scratch.dentry);
        scratch.dentry = match WATCHED.get_ptr_mut(member::<u64>(node, Field::KernfsId)) {
            Some(_) => FOUND,
            None => member(node, Field::KernfsParent),
        };
        current_value(&scratch.dentry) > FOUND
    });
    if current_value(&scratch.dentry) == FOUND {
        return true;
    }
    if let Some(mut notice) = UNWATCHED.reserve::<u64>(0) {
        notice.write(0);
        notice.submit(0);
    }
    false
}
