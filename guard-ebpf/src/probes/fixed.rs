//! The rules that hold whatever the baseline says, and the grants that lift them.

use guard_common::event::{operation, ruling};
use guard_common::hash::word;
use guard_common::key;
use guard_common::label::{Actor, Identity, Scratch};
use guard_common::layout::Field;
use guard_common::marks::{GRANT_TO_ANY_OWNER, Marks};

use super::ProbeVerdict;
use super::kernel::{OVERLAYFS_MAGIC, ProbeArgs, file_type, member, repeat, typed_member};
use super::maps::{GRANTS, MARKS, advance_epoch, count_loss, entry, unknown_zero};
use super::subject::holds_runtimes_grants;
use super::walk::{device_of, inode_key};

pub const UNREADABLE: u32 = Marks::CREDENTIAL | Marks::PRIVATE;
const UNWRITABLE: u32 = Marks::AUTOSTART | Marks::PROTECTED;
const UNREACHABLE: u32 = Marks::DELEGATING_SOCKET | Marks::CREDENTIAL_SOCKET;

/// The marks that forbid an operation on a file of this type.
#[inline(always)]
pub fn forbidding(operation: u8, kind: u16) -> u32 {
    // A folder or a symlink brings a whole tree to its new name, or takes one from its old.
    let with_tree = |marks: u32| {
        if matches!(kind, file_type::FOLDER | file_type::SYMLINK) {
            marks | marks << Marks::LEADS_TO
        } else {
            marks
        }
    };
    match operation {
        operation::READ if kind == file_type::FOLDER => 0,
        operation::READ | operation::EXEC => UNREADABLE,
        operation::READ_WRITE | operation::LINK_FROM => UNREADABLE | UNWRITABLE,
        operation::MKDIR | operation::UNLINK => Marks::PROTECTED,
        operation::CHMOD if kind == file_type::FOLDER => Marks::PROTECTED,
        operation::RENAME_FROM if kind == file_type::SOCKET => {
            UNREADABLE | Marks::PROTECTED | UNREACHABLE
        }
        operation::RENAME_FROM => with_tree(UNREADABLE | Marks::PROTECTED),
        operation::CREATE | operation::RENAME_TO | operation::LINK_TO => with_tree(UNWRITABLE),
        operation::CONNECT | operation::SEND => UNREACHABLE | Marks::PROTECTED,
        _ => UNWRITABLE,
    }
}

/// The ruling on marks that an operation ran into, or `None` if grants lift them all.
#[inline(always)]
pub fn ruling(identity: &Identity, hit: u32, granted: u32) -> Option<u8> {
    if hit == 0 {
        return None;
    }
    let standing = (hit | hit >> Marks::LEADS_TO) & Marks::LASTING & !lifted(identity, granted);
    match standing {
        0 => None,
        _ if standing & (Marks::PRIVATE | Marks::PROTECTED) != 0 => Some(ruling::SELF_PROTECTION),
        _ if standing & (Marks::CREDENTIAL | Marks::CREDENTIAL_SOCKET) != 0 => {
            Some(ruling::CREDENTIAL)
        }
        _ => Some(ruling::DELEGATION),
    }
}

#[inline(never)]
fn lifted(identity: &Identity, granted: u32) -> u32 {
    let actor = &identity.actor;
    let mut lifted = unknown_zero() as u32;
    // Four keys are tried: for this agent and for every agent, each to the runtime and to the program.
    repeat(4, |index| {
        let agent = actor.agent * (index & 1) as u32;
        let (grantee, holds) = if index < 2 {
            (0, holds_runtimes_grants(actor))
        } else {
            (identity.marks.grantee, actor.flags & Actor::UNTAMPERED != 0)
        };
        if holds
            && let Some(&mut grant) = entry(GRANTS.get_ptr_mut(key::grant(agent, granted, grantee)))
            && (index < 2
                || actor.flags & Actor::ROOT_OWNED != 0
                || grant & GRANT_TO_ANY_OWNER != 0)
        {
            lifted |= grant;
        }
        true
    });
    lifted
}

/// Whether the leaf of a path in a process's `/proc` folder gives away that process's secrets.
#[inline(always)]
pub fn is_process_memory(scratch: &mut Scratch) -> bool {
    let name = super::walk::word_at(scratch, 0);
    name == word(b"environ/") || name as u32 == word(b"mem/") as u32
}

/// Makes marks stay with an inode. An overlay's own inodes have no lasting identity, so the one beneath is marked instead,
/// when the overlay passes the operation on.
#[inline(never)]
pub fn mark(dentry: u64, marks: &Marks) {
    let inode: u64 = member(dentry, Field::DentryInode);
    if inode == 0
        || member::<u64>(member(dentry, Field::DentrySb), Field::SbMagic) == OVERLAYFS_MAGIC
    {
        return;
    }
    let key = inode_key(device_of(dentry), inode);
    let marks =
        Marks { flags: marks.flags & Marks::LASTING, granted: marks.granted, ..Marks::default() };
    if marks.flags == 0
        || entry(MARKS.get_ptr_mut(key))
            .is_some_and(|old| old.flags == marks.flags && old.granted == marks.granted)
    {
        return;
    }
    match MARKS.insert(key, marks, 0) {
        Ok(()) => advance_epoch(),
        Err(_) => count_loss(0),
    }
}

/// Drops a deleted file's marks, or credentials that are replaced every hour would fill the map.
#[inline(always)]
pub fn forget(args: ProbeArgs) -> ProbeVerdict {
    let inode = args.get(0);
    if typed_member::<u32>(inode, Field::InodeNlink) == 0 {
        let device: u32 = typed_member(typed_member(inode, Field::InodeSb), Field::SbDev);
        let key = inode_key(device.into(), inode);
        if MARKS.get_ptr_mut(key).is_some() {
            let _ = MARKS.remove(key);
        }
    }
    ProbeVerdict::Allow
}
