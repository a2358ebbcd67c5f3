//! The hooks on files.
//!
//! A change to a folder is judged in its `inode_*` hook, which runs once ordinary permissions have allowed it, so that a
//! failed attempt is not learned. That hook is not told the mount, so the `path_*` hook before it leaves a note.

use guard_common::event::{EventRecord, operation, ruling};
use guard_common::hash::chain;
use guard_common::label::{Label, role};
use guard_common::layout::Field;
use guard_common::marks::Marks;

use super::kernel::{
    ProbeArgs, current_task, current_value, file_type, member, offset, opaque, secret, type_of,
    typed_member,
};
use super::maps::with_blank_label;
use super::subject::{self, PolicySnapshot};
use super::walk::{MAX_STEPS, device_of, exemptions, inode_key, state};
use super::{ProbeVerdict, client, fingerprint, fixed, path, profile, repeats, report};

const FMODE_READ: u32 = 1;
const FMODE_WRITE: u32 = 2;
const FMODE_EXEC: u32 = 0x20;
const FMODE_CREATED: u32 = 0x10_0000;
const O_TRUNC: u32 = 0o1000;
const O_TMPFILE: u32 = 0o20_000_000;
/// A rename within one folder can free a file only from a pattern as short as `.local/share/opencode/auth.json`.
const SAME_FOLDER_STEPS: u32 = 8;

#[inline(always)]
pub fn open(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let file = args.get(0);
    let identity = &label.identity;
    let policy = PolicySnapshot::of(&identity.actor);
    let (mode, flags): (u32, u32) =
        (typed_member(file, Field::FileMode), typed_member(file, Field::FileFlags));
    let manner = mode & (FMODE_READ | FMODE_WRITE)
        | flags & (FMODE_EXEC | O_TRUNC | O_TMPFILE)
        | identity.actor.flags << 24;
    let start = chain(secret().0[1], u64::from(manner) << 32 | u64::from(identity.marks.grantee));
    let print = fingerprint::of_file(label, file, start);
    // Under this key the open is known to be allowed and recorded. Both are hashes already, and the first is secret.
    let recorded = print ^ policy.salt;
    if print != 0 && report::was_seen(recorded) {
        return ProbeVerdict::Allow;
    }
    // Under this one it is known to be allowed, in any call that permits the same.
    let allowed = chain(print, policy.permission(&label.identity.actor));
    let is_allowed = print != 0 && report::was_seen(allowed);
    if is_allowed && repeats::load(label, allowed) {
        if report::record(label, &policy, label.scratch.record.name) {
            report::remember(recorded);
        }
        return ProbeVerdict::Allow;
    }

    aim_at_file(label, file, manner);
    if label.identity.actor.role == role::MARKER {
        mark_for_daemon(label);
        return ProbeVerdict::Allow;
    }
    if label.identity.actor.role == role::UNSEEN_CANARY {
        return ProbeVerdict::Allow;
    }
    if is_allowed {
        if path::record_allowed(label, &policy) {
            report::remember(recorded);
        }
        // A rename during the walk would make the record one of another path.
        if label.scratch.record.ruling == ruling::PRECEDENT
            && fingerprint::of_file(label, file, start) == print
        {
            repeats::keep(label, allowed);
        }
        return ProbeVerdict::Allow;
    }
    let verdict = path::judge(label, &policy);
    // A rename during the walk would make the verdict one on another path.
    if label.scratch.state & state::CACHEABLE != 0
        && fingerprint::of_file(label, file, start) == print
    {
        report::remember(recorded);
        // Learning needs the path's place, which only judging finds.
        if !policy.is_learning() {
            report::remember(allowed);
        }
    }
    verdict
}

#[inline(never)]
fn aim_at_file(label: &mut Label, file: u64, manner: u32) {
    // Opening for truncation, or for `ioctl` alone, counts as writing.
    let operation = match (manner & FMODE_READ != 0, manner & (FMODE_WRITE | O_TRUNC) != 0) {
        _ if manner & O_TMPFILE != 0 => operation::CREATE,
        (true, false) => operation::READ,
        (true, true) => operation::READ_WRITE,
        (false, _) => operation::WRITE,
    };
    let inode: u64 = typed_member(file, Field::FileInode);
    let kind = typed_member::<u16>(inode, Field::InodeMode) & file_type::MASK;
    let (mut vfsmount, mut dentry): (u64, u64) =
        (typed_member(file, Field::FileMnt), typed_member(file, Field::FileDentry));
    // Before Linux 6.5, an overlay opens the file beneath it under its own path.
    if typed_member::<u64>(dentry, Field::DentryInode) != inode {
        (vfsmount, dentry) =
            (0, member::<u64>(inode, Field::InodeDentry).wrapping_sub(offset(Field::DentryAlias)));
    }
    path::aim(label, operation, vfsmount, dentry, kind);
    // The exec hook judges a program against the baseline. Here it and its loader meet only the fixed rules.
    if manner & FMODE_EXEC != 0 {
        label.scratch.state |= state::HIDDEN;
    }
    if typed_member::<u32>(file, Field::FileMode) & FMODE_CREATED != 0
        && client::is_mount_point(inode)
        && client::is_in_sandbox(&label.identity)
    {
        label.scratch.state |= state::NEW_MOUNT_POINT;
    }
}

/// Gives the file the marks of its path, and those of the rule by which the daemon found it, perhaps through a symlink.
#[inline(never)]
pub fn mark_for_daemon(label: &mut Label) {
    let dentry = current_value(&label.scratch.dentry);
    path::gather_marks(label, MAX_STEPS);
    let (marks, asked) = (&mut label.scratch.marks, &label.identity.marks);
    let exempt = exemptions(marks.flags);
    marks.add(&Marks { flags: asked.flags & !exempt, ..*asked });
    fixed::mark(dentry, marks);
}

#[inline(always)]
fn judge_existing(operation: u8, vfsmount: u64, dentry: u64) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let inode: u64 = member(dentry, Field::DentryInode);
    path::aim(label, operation, vfsmount, dentry, type_of(inode));
    // These hooks come before the check that only the owner or root may change a file's mode.
    let uid = aya_ebpf::helpers::bpf_get_current_uid_gid() as u32;
    if operation == operation::CHMOD && uid != 0 && uid != member::<u32>(inode, Field::InodeUid) {
        label.scratch.record.flags |= EventRecord::ATTEMPT;
    }
    path::judge(label, &PolicySnapshot::of(&label.identity.actor))
}

#[inline(always)]
fn judge_path(operation: u8, path: u64) -> ProbeVerdict {
    judge_existing(
        operation,
        typed_member(path, Field::PathMnt),
        typed_member(path, Field::PathDentry),
    )
}

#[inline(always)]
pub fn truncate(args: ProbeArgs) -> ProbeVerdict {
    judge_path(operation::TRUNCATE, args.get(0))
}

#[inline(always)]
pub fn truncate_open(args: ProbeArgs) -> ProbeVerdict {
    let file = args.get(0);
    judge_existing(
        operation::TRUNCATE,
        typed_member(file, Field::FileMnt),
        typed_member(file, Field::FileDentry),
    )
}

#[inline(always)]
pub fn change_mode(args: ProbeArgs) -> ProbeVerdict {
    judge_path(operation::CHMOD, args.get(0))
}

#[inline(always)]
fn note(folder: u64, first: u64, second: u64) -> ProbeVerdict {
    if let Some(label) = subject::label_of(current_task()) {
        label.pending_mount = typed_member(folder, Field::PathMnt);
        label.pending_dentries = [first, second];
    }
    ProbeVerdict::Allow
}

#[inline(always)]
pub fn note_entry(args: ProbeArgs) -> ProbeVerdict {
    note(args.get(0), args.get(1), 0)
}

#[inline(always)]
pub fn note_link(args: ProbeArgs) -> ProbeVerdict {
    note(args.get(1), args.get(0), args.get(2))
}

#[inline(always)]
pub fn note_rename(args: ProbeArgs) -> ProbeVerdict {
    note(args.get(0), args.get(1), args.get(3))
}

/// Without a note on this dentry, the kernel itself is acting, as an overlay does on its upper layer.
#[inline(never)]
fn aim_at_entry(label: &mut Label, operation: u8, dentry: u64, kind: u16) {
    let is_noted = label.pending_dentries[0] == dentry || label.pending_dentries[1] == dentry;
    path::aim(label, operation, if is_noted { label.pending_mount } else { 0 }, dentry, kind);
}

/// `describe` gives the file's type, and whether it is a mount point.
#[inline(always)]
fn judge_entry(operation: u8, dentry: u64, describe: impl FnOnce() -> (u16, bool)) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let (kind, is_mount_point) = describe();
    let bit = opaque(u64::from(is_mount_point)) as u32 * state::MOUNT_POINT;
    aim_at_entry(label, operation, dentry, kind);
    label.scratch.state |= bit;
    path::judge(label, &PolicySnapshot::of(&label.identity.actor))
}

#[inline(always)]
pub fn create(args: ProbeArgs) -> ProbeVerdict {
    judge_entry(operation::CREATE, args.get(1), || {
        let is_in_sandbox =
            subject::label_of(current_task()).is_some_and(|it| client::is_in_sandbox(&it.identity));
        (file_type::REGULAR, is_in_sandbox && client::is_mount_point_mode(args.get(2) as u16))
    })
}

#[inline(always)]
pub fn make_folder(args: ProbeArgs) -> ProbeVerdict {
    judge_entry(operation::MKDIR, args.get(1), || (file_type::FOLDER, false))
}

#[inline(always)]
pub fn make_symlink(args: ProbeArgs) -> ProbeVerdict {
    judge_entry(operation::CREATE, args.get(1), || (file_type::SYMLINK, false))
}

#[inline(always)]
pub fn remove(args: ProbeArgs) -> ProbeVerdict {
    judge_entry(operation::UNLINK, args.get(1), || {
        let inode = member(args.get(1), Field::DentryInode);
        (type_of(inode), client::is_mount_point(inode))
    })
}

#[inline(always)]
pub fn link(args: ProbeArgs) -> ProbeVerdict {
    give_new_name(operation::LINK_FROM, args.get(0), args.get(2))
}

#[inline(always)]
pub fn rename(args: ProbeArgs) -> ProbeVerdict {
    give_new_name(operation::RENAME_FROM, args.get(1), args.get(3))
}

#[inline(always)]
pub fn rename_back(args: ProbeArgs) -> ProbeVerdict {
    const RENAME_EXCHANGE: u64 = 2;
    if args.get(4) & RENAME_EXCHANGE == 0 {
        return ProbeVerdict::Allow;
    }
    give_new_name(operation::RENAME_FROM, args.get(3), args.get(1))
}

/// `from` is `LINK_FROM` or `RENAME_FROM`, and the operation after it is its other half.
#[inline(always)]
fn give_new_name(from: u8, old: u64, new: u64) -> ProbeVerdict {
    let Some(label) = subject::current() else {
        with_blank_label(|label| keep_marks(label, from, old, new));
        return ProbeVerdict::Allow;
    };
    let policy = PolicySnapshot::of(&label.identity.actor);
    let kind = type_of(member(old, Field::DentryInode));
    aim_at_entry(label, from, old, kind);
    if path::judge(label, &policy) == ProbeVerdict::Deny {
        return ProbeVerdict::Deny;
    }
    label.old_marks = label.scratch.marks;
    aim_at_entry(label, from + 1, new, kind);
    if path::judge(label, &policy) == ProbeVerdict::Deny {
        return ProbeVerdict::Deny;
    }
    claim_moved(label, old);
    carry_marks(label, from, old);
    ProbeVerdict::Allow
}

/// A file that the agent could read does not become a secret by the name that the agent gives it.
#[inline(never)]
fn claim_moved(label: &Label, old: u64) {
    if label.old_marks.flags & fixed::UNREADABLE == 0 {
        profile::claim(label, inode_key(device_of(old), member(old, Field::DentryInode)));
    }
}

/// A credential stays one under any name that anyone gives it. This is the one hook in which unguarded processes do more
/// than look for a label.
#[inline(never)]
fn keep_marks(label: &mut Label, from: u8, old: u64, new: u64) {
    let kind = type_of(member(old, Field::DentryInode));
    let same_folder =
        member::<u64>(old, Field::DentryParent) == member::<u64>(new, Field::DentryParent);
    path::aim(label, from, 0, old, kind);
    path::gather_marks(
        label,
        if from == operation::RENAME_FROM && same_folder { SAME_FOLDER_STEPS } else { MAX_STEPS },
    );
    label.old_marks = label.scratch.marks;
    if label.old_marks.flags & Marks::LASTING != 0 {
        path::aim(label, from, 0, new, kind);
        path::gather_marks(label, SAME_FOLDER_STEPS);
        carry_marks(label, from, old);
    }
}

/// Marks a file with its old name's marks. The scratch space holds those of its new name.
#[inline(never)]
fn carry_marks(label: &mut Label, from: u8, old: u64) {
    // Only some marks follow a file: one that moves away no longer starts anything, and `ssh` renames a temporary file to `known_hosts`.
    if from == operation::RENAME_FROM {
        label.old_marks.flags &=
            (fixed::UNREADABLE | Marks::CONFIGURED) & !exemptions(label.scratch.marks.flags);
    }
    fixed::mark(old, &label.old_marks);
}
