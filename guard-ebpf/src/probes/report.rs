//! Sends each distinct effect to the daemon once.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use guard_common::event::{EventRecord, ruling};
use guard_common::hash::chain;
use guard_common::label::{Actor, Label, Scratch, TEXT, role};

use super::ProbeVerdict;
use super::kernel::{at_most, clear, current_value, ring_size, since_boot};
use super::maps::{COUNTERS, EVENTS, SEEN, count_loss, entry};
use super::subject::{PolicySnapshot, holds_runtimes_grants};

#[inline(always)]
pub fn was_seen(key: u64) -> bool {
    SEEN.get((key >> 48) as u32)
        .is_some_and(|set| current_value(&set[0]) == key || current_value(&set[1]) == key)
}

#[inline(always)]
pub fn remember(key: u64) {
    if let Some(set) = entry(SEEN.get_ptr_mut((key >> 48) as u32)) {
        set[1] = set[0];
        set[0] = key;
    }
}

/// The verdict for a ruling in the present mode.
#[inline(always)]
pub fn apply(policy: &PolicySnapshot, ruling: u8) -> ProbeVerdict {
    if ruling >= policy.mildest_denied() && policy.is_enforcing() {
        ProbeVerdict::Deny
    } else {
        ProbeVerdict::Allow
    }
}

/// The key under which an effect counts as recorded. `target` tells it from the others of its operation.
#[inline(always)]
pub fn key(policy: &PolicySnapshot, record: &EventRecord, target: u64) -> u64 {
    let kind =
        u64::from(record.operation) | u64::from(record.ruling) << 8 | u64::from(record.flags) << 16;
    chain(chain(policy.salt, target), kind)
}

/// Fills in who acted, and when.
#[inline(always)]
pub fn sign(record: &mut EventRecord, actor: &Actor, verdict: ProbeVerdict) {
    record.flags |= EventRecord::BLOCKED * verdict as u8;
    record.agent = actor.agent;
    record.pid = actor.pid;
    record.parent = actor.parent;
    record.branch = actor.branch;
    record.tree = actor.tree;
    record.context = actor.calls.context;
    record.program = actor.program;
    record.time = since_boot();
}

/// Records the effect in the label's scratch space, unless it is a repeat. Returns whether the daemon will know of it.
#[inline(never)]
pub fn record(label: &mut Label, policy: &PolicySnapshot, target: u64) -> bool {
    let (actor, record) = (&label.identity.actor, &mut label.scratch.record);
    let key = key(policy, record, target);
    if was_seen(key) || actor.role >= role::CANARY {
        return true;
    }
    sign(record, actor, apply(policy, record.ruling));
    if record.ruling > ruling::NO_PRECEDENT && holds_runtimes_grants(actor) {
        record.flags |= EventRecord::BY_RUNTIME;
    }
    let size = size_of::<EventRecord>() + at_most::<TEXT>(record.length.into());
    let start = (&raw const label.scratch)
        .cast::<u8>()
        .wrapping_add(core::mem::offset_of!(Scratch, record));
    // SAFETY: the text follows the record in the scratch space, and `size` ends within it.
    send(&label.scratch.record, unsafe { core::slice::from_raw_parts(start, size) }, key)
}

/// Records the effect, and gives the verdict on it.
#[inline(always)]
pub fn conclude(label: &mut Label, policy: &PolicySnapshot, target: u64) -> ProbeVerdict {
    record(label, policy, target);
    apply(policy, current_value(&label.scratch.record.ruling))
}

/// Starts a record afresh.
#[inline(always)]
pub fn begin(record: &mut EventRecord, operation: u8, target: u8) {
    // SAFETY: a record is whole words of integers, aligned as a word.
    clear(unsafe { &mut *(&raw mut *record).cast::<[u64; size_of::<EventRecord>() / 8]>() });
    (record.operation, record.target) = (operation, target);
}

/// Sends a record that has no text.
#[inline(always)]
pub fn send_bare(record: &EventRecord, key: u64) {
    // SAFETY: a record is integers with no padding between them.
    send(
        record,
        unsafe {
            core::slice::from_raw_parts((&raw const *record).cast(), size_of::<EventRecord>())
        },
        key,
    );
}

#[inline(always)]
fn send(record: &EventRecord, bytes: &[u8], key: u64) -> bool {
    let flags = admit(record.agent, record.ruling, bytes.len() as u64);
    let ring = (&raw const EVENTS).cast_mut().cast();
    let output = |flags| {
        // SAFETY: the helper only reads the slice.
        unsafe {
            aya_ebpf::helpers::generated::bpf_ringbuf_output(
                ring,
                bytes.as_ptr().cast_mut().cast(),
                bytes.len() as u64,
                flags,
            )
        }
    };
    let sent = flags != 0 && output(flags) == 0;
    if sent {
        remember(key);
    } else {
        count_loss(record.agent);
    }
    sent
}

/// Writes a record straight into the ring buffer, where no task's scratch space is at hand or large enough.
#[inline(always)]
pub fn in_place<const N: usize>(
    actor: &Actor,
    ruling: u8,
    fill: impl FnOnce(&mut EventRecord, &mut [u8; N]),
) -> bool {
    #[repr(C)]
    struct WithText<const N: usize>(EventRecord, [u8; N]);

    let flags = admit(actor.agent, ruling, size_of::<WithText<N>>() as u64);
    let Some(mut reserved) = (flags != 0).then(|| EVENTS.reserve::<WithText<N>>(0)).flatten()
    else {
        count_loss(actor.agent);
        return false;
    };
    // SAFETY: the ring buffer's memory is initialised, and any bytes are a record.
    let WithText(record, text) = unsafe { reserved.assume_init_mut() };
    fill(record, text);
    reserved.submit(flags);
    true
}

/// The flags to send a record with, or zero to drop it. Past half, the buffer is rationed by agent and by severity, so
/// that a flood hides neither another agent's events nor its own denials.
#[inline(never)]
fn admit(agent: u32, ruling: u8, size: u64) -> u64 {
    let Some(counters) = entry(COUNTERS.get_ptr_mut(agent)) else { return 0 };
    let (used, capacity) = (EVENTS.query(BPF_RB_AVAIL_DATA.into()), ring_size());
    let gravity = at_most::<2>(ruling.saturating_sub(ruling::PRECEDENT).into());
    if used < capacity / 2 {
        clear(&mut counters.sent_under_pressure);
    } else {
        let sent = &mut counters.sent_under_pressure[gravity];
        if *sent > capacity / 32 || (gravity == 0 && used > capacity / 4 * 3) {
            return 0;
        }
        *sent += size;
    }
    if gravity > 0 || used > capacity / 8 {
        BPF_RB_FORCE_WAKEUP.into()
    } else {
        BPF_RB_NO_WAKEUP.into()
    }
}
