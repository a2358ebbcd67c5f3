//! Judges an open that waits at the gate, for the helper to answer. The gate is a fanotify group, and is used only without
//! BPF LSM, where the kernel can skip the hook on opens.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use guard_common::event::operation;
use guard_common::label::{Label, role};
use guard_common::layout::Field;

use super::kernel::{ProbeArgs, add_atomically, current_value, file_type, member};
use super::maps::{REFUSED, entry};
use super::subject::{self, PolicySnapshot};
use super::walk::state;
use super::{ProbeVerdict, file, path};

const FAN_OPEN_PERM: u32 = 0x1_0000;

/// Runs in the opener, before any listener can read its event.
#[inline(always)]
pub fn open_waits(args: ProbeArgs) -> ProbeVerdict {
    let event = args.get(1);
    if member::<u32>(event, Field::FanotifyMask) & FAN_OPEN_PERM == 0 {
        return ProbeVerdict::Allow;
    }
    let verdict = subject::current().map_or(ProbeVerdict::Allow, |label| judge(label, event));
    let thread = bpf_get_current_pid_tgid() as u32;
    if let Some(word) = entry(REFUSED.get_ptr_mut(thread / u64::BITS)) {
        // Only a thread itself changes its bit, so adding the difference touches no other.
        let bit = 1 << (thread % u64::BITS);
        let wanted = if verdict == ProbeVerdict::Allow { 0 } else { bit };
        add_atomically(word, u64::wrapping_sub(wanted, current_value(word) & bit));
    }
    ProbeVerdict::Allow
}

#[inline(always)]
fn judge(label: &mut Label, event: u64) -> ProbeVerdict {
    let dentry: u64 = member(event, Field::FanotifyDentry);
    let operation = most_it_may_do(member(dentry, Field::DentryInode));
    path::aim(label, operation, member(event, Field::FanotifyMnt), dentry, file_type::REGULAR);
    if label.identity.actor.role == role::MARKER {
        file::mark_for_daemon(label);
        return ProbeVerdict::Allow;
    }
    label.scratch.state |= state::AT_THE_GATE;
    path::judge(label, &PolicySnapshot::of(&label.identity.actor))
}

/// The event does not say how the file is opened. But a writer has been counted by now, and an empty file has nothing to read.
#[inline(never)]
fn most_it_may_do(inode: u64) -> u8 {
    if member::<u32>(inode, Field::InodeWriters).cast_signed() <= 0 {
        operation::READ
    } else if member::<u64>(inode, Field::InodeSize) == 0 {
        operation::WRITE
    } else {
        operation::READ_WRITE
    }
}
