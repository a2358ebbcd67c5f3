//! Walks from a file up to the root: hashes and records each name, and gathers what the fixed rules say on the way.
//!
//! `bpf_d_path` would not do: Linux 6.1 refuses it in most hooks, and it fails on long paths.

use guard_common::event::{EventRecord, place};
use guard_common::hash::{Sip, chain, extension, stem};
use guard_common::key;
use guard_common::label::{Identity, PARTS, SLACK, Scratch, TEXT};
use guard_common::layout::Field;
use guard_common::marks::Marks;

use super::kernel::{
    at_most, copy, current_task, current_value, member, mount_link, mount_namespace, offset,
    repeat, secret,
};
use super::maps::{MARKS, NAMES, entry};

/// Past this many folders and mounts a path cannot be judged, so enforce denies it.
pub const MAX_STEPS: u32 = 4096;
/// How many of one filesystem's mounts are searched, oldest first.
const MAX_MOUNTS: u32 = 1024;
const NAME_MAX: usize = 255;
/// `MNT_NS_INTERNAL`: pipes, memory files, and the layers beneath an overlay.
const INTERNAL_NAMESPACE: u64 = -22_i64 as u64;

/// Bits of `Scratch::state`. The marks of the file's own inode stand above them.
pub mod state {
    /// The walk reached a root, so every fixed rule was checked.
    pub const FINISHED: u32 = 1;
    /// That root is the agent's, so the path is the one that the baseline's rules name.
    pub const ROOTED: u32 = 1 << 1;
    /// The file is not in the agent's view, so only the fixed rules judge it.
    pub const HIDDEN: u32 = 1 << 2;
    pub const FOLDER: u32 = 1 << 3;
    pub const IN_PROC: u32 = 1 << 4;
    /// Match the starts of folders' names too, as in `tmux-1000`, and their first eight bytes.
    pub const FOLDER_STEMS: u32 = 1 << 5;
    /// The verdict was a recorded allow that depends on nothing but the path and the policy.
    pub const CACHEABLE: u32 = 1 << 6;
    /// The verdict is known, so the walk looks for no marks.
    pub const NAMES_ONLY: u32 = 1 << 7;
    /// The file is, or is about to be, empty and read-only, and is only being made or removed.
    pub const MOUNT_POINT: u32 = 1 << 8;
    /// A sandbox opens such a file as it makes it.
    pub const NEW_MOUNT_POINT: u32 = 1 << 9;
    /// What the open does is only guessed, so nothing but a fixed rule denies or records it.
    pub const AT_THE_GATE: u32 = 1 << 10;
    pub const OWN_MARKS: u32 = 16;
}

/// The members of a dentry from `d_parent` on. The loader checks that they are adjacent.
pub struct Dentry {
    pub parent: u64,
    /// The name's length in the upper half, and the kernel's hash of it in the lower.
    pub length_and_hash: u64,
    pub name: u64,
    pub inode: u64,
}

impl Dentry {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        let [parent, length_and_hash, name, inode] = member(address, Field::DentryParent);
        Self { parent, length_and_hash, name, inode }
    }
}

/// Starts a walk at a dentry on a `vfsmount`, which is zero when the kernel itself acts beneath an overlay.
///
/// An agent can bind any folder to any name in a mount namespace of its own. So a mount that is not of the namespace it
/// was enrolled in is swapped for the filesystem's whole mount there, which shows the file under its real name.
#[inline(never)]
pub fn aim(scratch: &mut Scratch, identity: &Identity, vfsmount: u64, dentry: u64) {
    (scratch.dentry, scratch.mount) = (dentry, vfsmount);
    let vfsmount = current_value(&scratch.mount);
    let mount = if vfsmount == 0 { 0 } else { vfsmount - offset(Field::MountMnt) };
    let namespace = if mount == 0 { INTERNAL_NAMESPACE } else { member(mount, Field::MountNs) };
    let hidden = namespace == INTERNAL_NAMESPACE;
    scratch.state = if hidden { state::HIDDEN } else { 0 };
    if namespace != identity.namespace {
        scratch.mount = if hidden { 0 } else { mount };
        find_whole_mount(scratch, identity);
    } else {
        scratch.mount = mount;
    }
    scratch.mount_root = root_of(current_value(&scratch.mount));
}

/// Moves to a mount that shows the file's whole filesystem where the agent was enrolled or, for a hidden file, anywhere.
#[inline(always)]
fn find_whole_mount(scratch: &mut Scratch, identity: &Identity) {
    scratch.device = member(current_value(&scratch.dentry), Field::DentrySb);
    scratch.mount_root = member(scratch.device, Field::SbMounts);
    repeat(MAX_MOUNTS, |_| {
        let (filesystem, link) = (scratch.device, scratch.mount_root);
        if link == filesystem + offset(Field::SbMounts) {
            return false;
        }
        let mount = link.wrapping_sub(mount_link());
        if (scratch.state & state::HIDDEN != 0
            || member::<u64>(mount, Field::MountNs) == identity.namespace)
            && root_of(mount) == member(filesystem, Field::SbRoot)
        {
            scratch.mount = mount;
            return false;
        }
        scratch.mount_root = member(mount, Field::MountNextOfFilesystem);
        scratch.mount_root != 0
    });
}

#[inline(always)]
fn root_of(mount: u64) -> u64 {
    member(mount + offset(Field::MountMnt), Field::VfsmountRoot)
}

/// From a mount's root, steps onto its mount point. Returns false at the top.
#[inline(always)]
pub fn leave_mount(scratch: &mut Scratch, root: u64) -> bool {
    if scratch.mount == root {
        return false;
    }
    let parent = member(scratch.mount, Field::MountParent);
    if parent == scratch.mount {
        return false;
    }
    scratch.dentry = member(scratch.mount, Field::MountMountpoint);
    scratch.mount = parent;
    scratch.mount_root = root_of(parent);
    true
}

#[inline(always)]
pub fn device_of(dentry: u64) -> u64 {
    member::<u32>(member(dentry, Field::DentrySb), Field::SbDev).into()
}

/// The generation keeps a new file from inheriting the marks of a deleted one whose number it got.
#[inline(always)]
pub fn inode_key(device: u64, inode: u64) -> u64 {
    let generation: u32 = member(inode, Field::InodeGeneration);
    chain(
        chain(secret().0[1], device << 32 | u64::from(generation)),
        member(inode, Field::InodeIno),
    )
}

/// Walks at most `steps` from where [`aim`] pointed. Leaves the hash of the whole path in `record.name`.
#[inline(never)]
pub fn walk(scratch: &mut Scratch, identity: &Identity, steps: u32) {
    scratch.device = device_of(scratch.dentry);
    scratch.marks = Marks::default();
    (scratch.depth, scratch.leaf_length, scratch.proc_pid) = (0, 0, 0);
    (scratch.record.length, scratch.record.name) = (0, 0);
    (scratch.inode_marks, scratch.profile) = (0, 0);
    repeat(steps, |_| step(scratch, identity));

    if scratch.state & (state::FINISHED | state::NAMES_ONLY) == state::FINISHED {
        follow_patterns(scratch, key::place(secret(), place::FILESYSTEM), scratch.depth);
    }
    // A harmless name lifts the rule on its folder, but never a mark on the file itself.
    scratch.marks.flags =
        scratch.marks.flags & !exemptions(scratch.marks.flags) | scratch.state >> state::OWN_MARKS;
}

/// The marks that these flags exempt a file from.
#[inline(always)]
pub fn exemptions(flags: u32) -> u32 {
    flags / Marks::NOT_CREDENTIAL % 2 * (Marks::CREDENTIAL | Marks::CONFIGURED)
        + flags / Marks::NOT_AUTOSTART % 2 * Marks::AUTOSTART
        + flags / Marks::NOT_PROTECTED % 2
            * (Marks::PROTECTED | Marks::PROTECTED << Marks::LEADS_TO)
}

#[inline(always)]
fn step(scratch: &mut Scratch, identity: &Identity) -> bool {
    let dentry = Dentry::at(scratch.dentry);
    if current_value(&scratch.state) & state::NAMES_ONLY == 0 {
        take_inode(scratch, dentry.inode);
    }
    if scratch.dentry == scratch.mount_root {
        return cross_mount(scratch, identity);
    }
    if dentry.parent == scratch.dentry {
        scratch.state |= state::FINISHED;
        return false;
    }
    if scratch.state & state::IN_PROC != 0 && scratch.proc_pid == 0 {
        scratch.proc_pid =
            member(dentry.inode.wrapping_sub(offset(Field::ProcInodeVfs)), Field::ProcInodePid);
    }
    scratch.dentry = dentry.parent;
    take_name(scratch, dentry.name, dentry.length_and_hash >> 32);
    true
}

#[inline(always)]
fn take_inode(scratch: &mut Scratch, inode: u64) {
    let inode = if inode == 0 { 0 } else { inode_key(scratch.device, inode) };
    scratch.inodes[scratch.depth as usize % PARTS] = inode;
    if let Some(marks) = entry(MARKS.get_ptr_mut(inode)) {
        scratch.marks.add(marks);
        scratch.inode_marks |= marks.flags as u16;
        if scratch.depth == 0 {
            scratch.state |= marks.flags << state::OWN_MARKS;
        }
    }
}

#[inline(never)]
fn cross_mount(scratch: &mut Scratch, identity: &Identity) -> bool {
    if leave_mount(scratch, identity.root) {
        scratch.device = device_of(scratch.dentry);
        scratch.state &= !state::IN_PROC;
        return true;
    }
    scratch.state |= state::FINISHED;
    // The top of a detached tree is not the root, whatever its folders are called.
    let is_attached = || {
        let namespace: u64 = member(scratch.mount, Field::MountNs);
        namespace == identity.namespace || namespace == mount_namespace(current_task())
    };
    if scratch.mount == identity.root || is_attached() {
        scratch.state |= state::ROOTED;
    }
    false
}

#[inline(never)]
fn take_name(scratch: &mut Scratch, name: u64, length: u64) {
    let (start, length) =
        (at_most::<TEXT>(scratch.record.length.into()), at_most::<NAME_MAX>(length));
    copy(&mut scratch.text[start..start + length], name);
    let hash = hash_text(scratch, start as u64, length as u64);
    let depth = current_value(&scratch.depth);
    scratch.parts[depth as usize % PARTS] = hash;
    scratch.record.name = chain(scratch.record.name, hash);
    if depth == 0 {
        scratch.leaf_length = length as u32;
    }

    if current_value(&scratch.state) & state::NAMES_ONLY == 0 {
        follow_patterns(scratch, hash, depth);
        if depth == 0 || scratch.state & state::FOLDER_STEMS != 0 {
            let (first, last) =
                (word_at(scratch, start as u64), last_word(scratch, start as u64, length as u64));
            take_marks(scratch, key::stem(secret(), stem(first)), depth);
            take_marks(scratch, key::extension(secret(), extension(last)), depth);
            if current_value(&scratch.state) & state::FOLDER_STEMS != 0 {
                take_marks(scratch, key::stem(secret(), first), depth);
            }
        }
    }

    let end = at_most::<{ TEXT + NAME_MAX }>((start + length) as u64);
    scratch.text[end] = b'/';
    if end < TEXT && scratch.record.flags & EventRecord::CUT == 0 {
        scratch.record.length = end as u32 + 1;
    } else {
        scratch.record.flags |= EventRecord::CUT;
    }
    scratch.depth += 1;
}

#[inline(always)]
fn word_in(scratch: &mut Scratch, start: u64) -> *mut u64 {
    (&raw mut scratch.text[at_most::<{ TEXT + SLACK - 8 }>(start)]).cast()
}

#[inline(always)]
pub fn word_at(scratch: &mut Scratch, start: u64) -> u64 {
    // SAFETY: the word lies within the text, and the kernel lets programs load it unaligned.
    unsafe { word_in(scratch, start).read_volatile() }
}

/// The last eight bytes of the text at `start`, with zeroes before a shorter one.
#[inline(always)]
pub fn last_word(scratch: &mut Scratch, start: u64, length: u64) -> u64 {
    if length >= 8 {
        word_at(scratch, start + length - 8)
    } else {
        word_at(scratch, start).wrapping_shl(64 - 8 * length as u32)
    }
}

/// `Secret::name` of a piece of the text. It zeroes the word after that piece.
#[inline(never)]
pub fn hash_text(scratch: &mut Scratch, start: u64, length: u64) -> u64 {
    // SAFETY: as in `word_at`.
    unsafe { word_in(scratch, start + length).write_volatile(0) };
    scratch.sip = Sip::new(secret());
    repeat((length / 8) as u32, |index| {
        let word = word_at(scratch, start + 8 * index);
        scratch.sip.absorb(word);
        true
    });
    let last = word_at(scratch, start + length / 8 * 8) | length << 56;
    let mut sip = scratch.sip;
    sip.absorb(last);
    sip.finish()
}

/// Follows the patterns that start with this component, down toward the leaf.
#[inline(never)]
fn follow_patterns(scratch: &mut Scratch, first: u64, depth: u32) {
    if !take_marks(scratch, first, depth) {
        return;
    }
    scratch.pattern = first;
    repeat(depth.min(PARTS as u32 - 1), |index| {
        let depth = depth.wrapping_sub(1 + index as u32);
        scratch.pattern = chain(scratch.pattern, scratch.parts[depth as usize % PARTS]);
        take_marks(scratch, scratch.pattern, depth)
    });
}

/// Takes the marks of a pattern that ends `depth` above the leaf. Returns whether longer patterns start with it.
#[inline(never)]
fn take_marks(scratch: &mut Scratch, pattern: u64, depth: u32) -> bool {
    let Some(marks) = entry(NAMES.get_ptr_mut(pattern)) else { return false };
    let is_file = depth == 0 && scratch.state & state::FOLDER == 0;
    if is_file || marks.flags & Marks::FILE_ONLY == 0 {
        let kept = if depth == 0 { u32::MAX } else { (1 << Marks::LEADS_TO) - 1 };
        scratch.marks.add(&Marks { flags: marks.flags & kept, ..*marks });
    }
    marks.flags & Marks::CONTINUES != 0
}
