//! Names one file at one path without reading the path, as the key of a cached verdict.
//!
//! It is taken from the live chain of dentries and mounts on every open. So a rename, a link or a mount, by anyone,
//! changes it, and no hook has to notice them.

use guard_common::hash::chain;
use guard_common::label::Label;
use guard_common::layout::Field;

use super::kernel::{distance, offset, repeat, typed_member, typed_read};
use super::walk::{self, Dentry, MAX_STEPS};

const QUICK_DEPTH: usize = 12;

/// `start` must be secret. Zero if the walk did not end.
#[inline(never)]
pub fn of_file(label: &mut Label, file: u64, start: u64) -> u64 {
    let inode: u64 = typed_member(file, Field::FileInode);
    let generation: u32 = typed_member(inode, Field::InodeGeneration);
    let mut print = chain(start ^ u64::from(generation), typed_member(inode, Field::InodeIno));
    let vfsmount: u64 = typed_member(file, Field::FileMnt);
    let leaf: u64 = typed_member(file, Field::FileDentry);

    // Most files are on the root mount, where typed loads make the walk several times cheaper.
    if vfsmount == label.identity.root + offset(Field::MountMnt) {
        let root: u64 = typed_member(vfsmount, Field::VfsmountRoot);
        let mut dentry = leaf;
        let (at_hash, at_renames, at_parent) =
            (offset(Field::DentryHash), offset(Field::DentrySeq), offset(Field::DentryParent));
        for _ in 0..QUICK_DEPTH {
            if dentry == root {
                return print;
            }
            let (hash, renames): (u32, u32) =
                (typed_read(dentry + at_hash), typed_read(dentry + at_renames));
            print = chain(
                print,
                distance(dentry, inode) ^ (u64::from(hash) << 32 | u64::from(renames)),
            );
            dentry = typed_read(dentry + at_parent);
        }
    }
    label.scratch.literal = print;
    across_mounts(label, vfsmount, leaf)
}

#[inline(never)]
fn across_mounts(label: &mut Label, vfsmount: u64, leaf: u64) -> u64 {
    let (scratch, identity) = (&mut label.scratch, &label.identity);
    walk::aim(scratch, identity, vfsmount, leaf);
    scratch.literal = chain(scratch.literal, scratch.state.into());
    repeat(MAX_STEPS, |_| {
        let goes_on = if scratch.dentry == scratch.mount_root {
            scratch.literal = chain(scratch.literal, scratch.mount);
            walk::leave_mount(scratch, identity.root)
        } else {
            let (address, dentry) = (scratch.dentry, Dentry::at(scratch.dentry));
            scratch.literal = chain(chain(scratch.literal, address), dentry.length_and_hash);
            scratch.dentry = dentry.parent;
            dentry.parent != address
        };
        if !goes_on {
            scratch.state |= walk::state::FINISHED;
        }
        goes_on
    });
    if scratch.state & walk::state::FINISHED == 0 { 0 } else { scratch.literal }
}
