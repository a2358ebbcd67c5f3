//! Judges one operation on one path.

use guard_common::event::{EventRecord, operation, place, ruling, target};
use guard_common::hash::{Sip, chain, stem};
use guard_common::key;
use guard_common::label::{Label, PARTS, Scratch};
use guard_common::layout::Field;
use guard_common::marks::Marks;
use guard_common::policy::{Permit, access};

use super::kernel::{
    at_most, current_value, file_type, is_temporary_folder, member, offset, repeat, secret,
};
use super::maps::{OWNED, entry};
use super::subject::PolicySnapshot;
use super::walk::{self, MAX_STEPS, state};
use super::{ProbeVerdict, baseline, client, dns, fixed, profile, report};

const PROC_MAGIC: u64 = 0x9fa0;
/// How many components stand before the part that `$SELF` and `$PROCESS` rules name: `proc` and the pid.
const PROCESS_DEPTH: u64 = 2;

/// Points the label's scratch space at a file, for [`judge`]. `kind` is the type that it has or is about to have.
#[inline(always)]
pub fn aim(label: &mut Label, operation: u8, vfsmount: u64, dentry: u64, kind: u16) {
    report::begin(&mut label.scratch.record, operation, target::PATH);
    label.scratch.file_type = kind;
    walk::aim(&mut label.scratch, &label.identity, vfsmount, dentry);
}

/// Walks the path that [`aim`] pointed at, and leaves its marks in the scratch space.
#[inline(always)]
pub fn gather_marks(label: &mut Label, steps: u32) {
    let scratch = &mut label.scratch;
    if scratch.file_type == file_type::FOLDER {
        scratch.state |= state::FOLDER;
    }
    if scratch.file_type == file_type::SOCKET {
        scratch.state |= state::FOLDER_STEMS;
    }
    if member::<u64>(member(scratch.dentry, Field::DentrySb), Field::SbMagic) == PROC_MAGIC {
        scratch.state |= state::IN_PROC;
    }
    walk::walk(scratch, &label.identity, steps);
}

/// Judges and records. Afterwards `Scratch::state` says whether the verdict may be cached.
#[inline(never)]
pub fn judge(label: &mut Label, policy: &PolicySnapshot) -> ProbeVerdict {
    gather_marks(label, MAX_STEPS);
    let whole_path = label.scratch.record.name;
    label.scratch.missing = 0;
    if !is_out_of_view(&label.scratch) {
        locate(label, policy);
    }
    if current_value(&label.scratch.profile) != 0 {
        profile::apply(label);
        profile::recognise_own(label, whole_path);
    }
    client::excuse(label);
    label.scratch.record.ruling = rule(label, policy);
    if (client::only_needs_the_file(label) && policy.is_enforcing())
        || dns::would_hide_lookups(label)
    {
        return ProbeVerdict::TurnAway;
    }
    if label.scratch.state & state::AT_THE_GATE != 0
        && label.scratch.record.ruling <= ruling::NO_PRECEDENT
    {
        return ProbeVerdict::Allow;
    }

    let scratch = &mut label.scratch;
    let is_routine = scratch.record.ruling < ruling::NO_PRECEDENT;
    if is_routine && (is_out_of_view(scratch) || scratch.marks.flags & Marks::AGENT_SOCKET != 0) {
        scratch.state |= state::CACHEABLE;
        return ProbeVerdict::Allow;
    }
    if report::record(label, policy, whole_path) && is_routine && label.scratch.proc_pid == 0 {
        label.scratch.state |= state::CACHEABLE;
    }
    let verdict = report::apply(policy, current_value(&label.scratch.record.ruling));
    if verdict == ProbeVerdict::Allow {
        claim_new_entry(label, whole_path);
    }
    verdict
}

/// Records an operation that is known to have precedent. Returns whether the daemon will know all that it should.
#[inline(never)]
pub fn record_allowed(label: &mut Label, policy: &PolicySnapshot) -> bool {
    if is_out_of_view(&label.scratch) {
        return true;
    }
    label.scratch.state |= state::NAMES_ONLY;
    walk::walk(&mut label.scratch, &label.identity, MAX_STEPS);
    label.scratch.record.ruling = ruling::PRECEDENT;
    report::record(label, policy, label.scratch.record.name)
}

/// Only the fixed rules judge a pipe, a memory file or an overlay's layer, unless it is executed.
#[inline(always)]
fn is_out_of_view(scratch: &Scratch) -> bool {
    scratch.state & state::HIDDEN != 0 && scratch.record.operation != operation::EXEC
}

#[inline(never)]
fn rule(label: &mut Label, policy: &PolicySnapshot) -> u8 {
    let scratch = &mut label.scratch;
    let (operation, kind) = (scratch.record.operation, scratch.file_type);
    if scratch.marks.flags & Marks::AGENT_SOCKET != 0 && operation == operation::CONNECT {
        return ruling::PRECEDENT;
    }
    scratch.marks.flags &= !Marks::AGENT_SOCKET;
    let mut hit = scratch.marks.flags & fixed::forbidding(operation, kind);
    hit |= client::removed_start_up_file(scratch);
    if kind == file_type::BLOCK_DEVICE {
        hit |= Marks::PROTECTED;
    }
    if scratch.record.place == place::OTHER_PROCESS && fixed::is_process_memory(scratch) {
        hit |= Marks::CREDENTIAL;
    }
    if let Some(ruling) = fixed::ruling(&label.identity, hit, scratch.marks.granted) {
        return ruling;
    }
    if scratch.state & state::FINISHED == 0 {
        return ruling::NO_PRECEDENT;
    }
    baseline::ruling(policy, scratch.missing == 0)
}

#[inline(always)]
fn needed(operation: u8) -> u32 {
    match operation {
        operation::READ => access::READ,
        operation::READ_WRITE | operation::LINK_FROM => access::READ | access::WRITE,
        operation::UNLINK | operation::RENAME_FROM => access::DELETE,
        operation::EXEC => access::EXEC,
        operation::CONNECT | operation::SEND => access::CONNECT,
        _ => access::WRITE,
    }
}

#[inline(always)]
fn makes_an_entry(operation: u8) -> bool {
    matches!(
        operation,
        operation::CREATE | operation::MKDIR | operation::RENAME_TO | operation::LINK_TO
    )
}

/// Goes down the path from the root: finds its place, and whether rules on the way permit the operation.
/// Leaves the path's hash as a program in `record.name`, and in `missing` the access that they do not give.
#[inline(never)]
fn locate(label: &mut Label, policy: &PolicySnapshot) {
    let scratch = &mut label.scratch;
    (scratch.literal, scratch.relative) = (key::place(secret(), place::FILESYSTEM), 0);
    let is_free = policy.is_learning() && scratch.marks.flags & Marks::NAME_SERVICE == 0;
    scratch.missing = if is_free { 0 } else { needed(scratch.record.operation) };
    if scratch.state & state::HIDDEN != 0 {
        (scratch.literal, scratch.depth) = (0, 0);
        enter(label, place::MEMORY, 0);
    } else if scratch.state & state::ROOTED == 0 {
        scratch.record.flags |= EventRecord::CUT;
        return;
    }

    profile::begin(label);
    repeat(current_value(&label.scratch.depth).min(PARTS as u32) + 1, |level| {
        if level > 0 {
            descend(label, level);
        }
        if current_value(&label.scratch.missing) | label.scratch.profile == 0 {
            return true;
        }
        let below = u64::from(label.scratch.depth).wrapping_sub(level);
        // `EXACT` for the file itself, `CHILDREN` for its folder, and `TREE` above that.
        let reach = Permit::CHILDREN * at_most::<2>(below) as u32;
        (label.scratch.targets[0], label.scratch.targets[1]) =
            (label.scratch.literal, label.scratch.relative);
        profile::gather(label, reach);
        consult(label, policy, reach);
        true
    });
    let has_leaf = label.scratch.missing != 0 && (1..=PARTS as u32).contains(&label.scratch.depth);
    if has_leaf {
        label.scratch.pattern = numbered_leaf(label);
    }
    // The leaf is tried by its shape, and then by its start.
    repeat(2 * u32::from(has_leaf), |_| {
        let name = current_value(&label.scratch.pattern);
        label.scratch.pattern = stem(walk::word_at(&mut label.scratch, 0));
        label.scratch.targets =
            label.scratch.folder.map(|folder| key::numbered(secret(), folder, name));
        profile::gather(label, Permit::EXACT);
        consult(label, policy, Permit::EXACT);
        true
    });

    let scratch = &mut label.scratch;
    scratch.record.name = match scratch.record.place {
        place::FILESYSTEM => scratch.literal,
        place::HOME => scratch.relative,
        other => key::place(secret(), other),
    };
}

/// Strikes from `missing` what the rules on the two `targets` permit at this reach.
#[inline(never)]
fn consult(label: &mut Label, policy: &PolicySnapshot, reach: u32) {
    repeat(2, |index| {
        let (actor, scratch) = (&label.identity.actor, &mut label.scratch);
        // The rules of a place are the likelier ones, so they go first.
        let target = scratch.targets[1 - at_most::<1>(index)];
        if scratch.missing != 0 && target != 0 {
            let program = actor.program * u64::from(scratch.missing / access::CONNECT % 2);
            let access = baseline::permits(actor, policy, program, target);
            scratch.missing &= !((access >> (reach % 32) | access >> Permit::TREE) as u32);
        }
        true
    });
}

#[inline(always)]
fn enter(label: &mut Label, place: u8, level: u64) {
    label.scratch.relative = key::place(secret(), place);
    (label.scratch.record.place, label.scratch.record.place_depth) = (place, level as u8);
}

/// Extends the hashes by the component at `level`, and notes a place that starts there.
#[inline(never)]
fn descend(label: &mut Label, level: u64) {
    let (scratch, identity) = (&mut label.scratch, &label.identity);
    let index = u64::from(scratch.depth).wrapping_sub(level) as usize % PARTS;
    scratch.folder = [scratch.literal, scratch.relative];
    scratch.literal = chain(scratch.literal, scratch.parts[index]);
    if scratch.relative != 0 {
        scratch.relative = chain(scratch.relative, scratch.parts[index]);
    }

    if scratch.proc_pid != 0 {
        if level == PROCESS_DEPTH {
            let task = member::<u64>(scratch.proc_pid, Field::PidTasks)
                .wrapping_sub(offset(Field::TaskPidLinks));
            let is_own = member::<u32>(task, Field::TaskTgid) == identity.actor.pid;
            enter(label, if is_own { place::OWN_PROCESS } else { place::OTHER_PROCESS }, level);
        }
    } else if scratch.literal == identity.workspace {
        enter(label, place::WORKSPACE, level);
    } else if scratch.literal == identity.home {
        enter(label, place::HOME, level);
    } else if is_temporary_folder(scratch.folder[0]) && owns_temporary(label, level) {
        enter(label, place::TEMPORARY, level);
    }
}

#[inline(always)]
fn temporary_key(label: &Label) -> u64 {
    chain(label.scratch.literal, label.identity.actor.agent.into())
}

/// Whether the agent created this entry of a temporary folder, or is creating it. A claim is made before the entry exists,
/// and is bound to the first inode seen there: someone else's later file of the same name is not the agent's.
#[inline(never)]
fn owns_temporary(label: &Label, level: u64) -> bool {
    let scratch = &label.scratch;
    let below = u64::from(scratch.depth).wrapping_sub(level);
    let inode = scratch.inodes[below as usize % PARTS];
    let operation = scratch.record.operation;
    if below == 0 && (operation == operation::CREATE || (inode == 0 && makes_an_entry(operation))) {
        return true;
    }
    let Some(owned) = entry(OWNED.get_ptr_mut(temporary_key(label))) else { return false };
    if *owned == 0 {
        *owned = inode;
    }
    *owned == inode
}

#[inline(never)]
fn claim_new_entry(label: &Label, path: u64) {
    let record = &label.scratch.record;
    if matches!(record.operation, operation::CREATE | operation::MKDIR) {
        profile::claim(label, path);
    }
    if record.place == place::TEMPORARY
        && u32::from(record.place_depth) == label.scratch.depth
        && makes_an_entry(record.operation)
    {
        let _ = OWNED.insert(temporary_key(label), 0, 0);
    }
}

/// `Secret::numbered` of the leaf, which is the start of the text.
#[inline(never)]
fn numbered_leaf(label: &mut Label) -> u64 {
    let scratch = &mut label.scratch;
    (scratch.sip, scratch.pattern) = (Sip::new(secret()), 0);
    repeat(scratch.leaf_length, |index| {
        let byte = scratch.text[at_most::<255>(index)];
        scratch.pattern = scratch.sip.absorb_numbered(byte, scratch.pattern != 0).into();
        true
    });
    scratch.sip.finish()
}
