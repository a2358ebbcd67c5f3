//! Every map. The loader pins each by its name, and sets the sizes that the configuration can change.

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_SK_STORAGE_GET_F_CREATE};
use aya_ebpf::btf_maps::SkStorage;
use aya_ebpf::helpers::generated::bpf_sk_storage_get;
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, RingBuf};
use guard_common::egress::ProxiedSocket;
use guard_common::event::{EventCounters, EventRecord};
use guard_common::label::{Actor, Calls, Identity, Label, LabelRequest, POSTED_CONTEXTS};
use guard_common::marks::Marks;
use guard_common::policy::{AgentEntry, KnownAddress, MAX_AGENTS, MOST_WATCHED, Permit, state};

use super::kernel::{add_atomically, current_task, current_value};

/// By the task's address: on Linux 6.1, task storage can miss under preemption.
#[map]
pub static TASKS: HashMap<u64, Label> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// Working space that a task without a label borrows during one hook.
#[map]
static BORROWED: HashMap<u64, Label> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);
#[map]
static BLANK: Array<Label> = Array::with_max_entries(1, 0);
/// By the id of the thread that asks.
#[map]
pub static REQUESTS: HashMap<u32, LabelRequest> = HashMap::with_max_entries(64, 0);
/// By holder.
#[map]
pub static OPEN_CALLS: HashMap<u64, Calls> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// Spares a process whose calls are up to date the lookup above. Holders share the slots, and the last writer has one.
#[map]
pub static POSTED: Array<u64> = Array::with_max_entries(POSTED_CONTEXTS, 0);
#[map]
pub static UNITS: HashMap<u64, Identity> = HashMap::with_max_entries(MAX_AGENTS, BPF_F_NO_PREALLOC);

#[map]
static STATE: Array<u64> = Array::with_max_entries(state::COUNT, 0);
#[map]
pub static AGENTS: Array<AgentEntry> = Array::with_max_entries(MAX_AGENTS, 0);
#[map]
pub static RULES: HashMap<u64, Permit> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
pub static NAMES: HashMap<u64, Marks> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);
/// By device, inode number and generation. Inode storage would lose a mark when its inode is evicted.
#[map]
pub static MARKS: HashMap<u64, Marks> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
pub static GRANTS: HashMap<u64, u32> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);
/// What the host's files say of an address.
#[map]
pub static HOSTS: HashMap<u64, KnownAddress> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);
/// What DNS answers told one tree of an address, in one network namespace: in its own, an agent can play the name server.
#[map]
pub static ANSWERS: LruHashMap<u64, KnownAddress> = LruHashMap::with_max_entries(1, 0);
/// An agent's temporary files, with their inode keys once known, and its listening ports.
#[map]
pub static OWNED: LruHashMap<u64, u64> = LruHashMap::with_max_entries(16_384, 0);

/// By the socket's cookie.
#[map]
pub static PROXIED: LruHashMap<u64, ProxiedSocket> = LruHashMap::with_max_entries(4096, 0);

/// A bit for each thread: whether the open that it last brought to the gate is denied. No flood can fill this map.
#[map]
pub static REFUSED: Array<u64> = Array::with_max_entries(1, 0);

/// Effects that were allowed or recorded already. An entry is one word, so two CPUs cannot tear it.
#[map]
pub static SEEN: Array<[u64; 2]> = Array::with_max_entries(1 << 16, 0);
/// By the key under which an open is known to be allowed.
#[map]
pub static RECORDED: LruHashMap<u64, RecordedOpen> = LruHashMap::with_max_entries(8192, 0);
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 12, 0);
#[map]
pub static COUNTERS: Array<EventCounters> = Array::with_max_entries(MAX_AGENTS, 0);

/// The ids of the cgroups that have the hooks on packets.
#[map]
pub static WATCHED: HashMap<u64, u8> = HashMap::with_max_entries(MOST_WATCHED, 0);
/// Wakes the helper when an agent is met in any other.
#[map]
pub static UNWATCHED: RingBuf = RingBuf::with_byte_size(1 << 16, 0);

pub const TEXT_WORDS: usize = 16;

/// What the record of an open says, but for who made it and when.
#[repr(C)]
pub struct RecordedOpen {
    pub key: u64,
    pub name: u64,
    pub operation: u32,
    pub length: u32,
    pub text: [u64; TEXT_WORDS],
}

/// What hooks that run outside a process's context need to know of its socket.
#[repr(C)]
pub struct SocketInfo {
    pub actor: Actor,
    /// The connect that is `unconfirmed` or `stray`.
    pub record: EventRecord,
    /// The key under which to record that the connection succeeded, or zero.
    pub unconfirmed: u64,
    /// Once a socket has been aimed at port 53, all that it sends must be DNS.
    pub is_dns: u64,
    /// The name server that it was last allowed to ask, and the network namespace in which that address holds.
    pub resolver: [u64; 2],
    pub network: u64,
    /// Names the peer without precedent that a datagram socket was connected to. All ones for several, zero for none.
    pub stray: u64,
}

#[btf_map]
static SOCKETS: SkStorage<SocketInfo> = SkStorage::new();

#[inline(always)]
pub fn socket_note(socket: u64, create: bool) -> Option<&'static mut SocketInfo> {
    let flags = if create { BPF_SK_STORAGE_GET_F_CREATE.into() } else { 0 };
    let map = (&raw const SOCKETS).cast_mut().cast();
    // SAFETY: the verifier checks that `socket` is one, and the note lives as long as it does.
    unsafe {
        bpf_sk_storage_get(map, socket as *mut _, core::ptr::null_mut(), flags)
            .cast::<SocketInfo>()
            .as_mut()
    }
}

/// A map's value. It stays valid memory until the program returns, though others may write to it meanwhile.
#[inline(always)]
pub fn entry<V>(pointer: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: a lookup gives a valid, aligned pointer, and every value is made of integers.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

#[inline(always)]
pub fn state(index: u32) -> u64 {
    STATE.get(index).map_or(0, current_value)
}

#[inline(always)]
pub fn unknown_zero() -> u64 {
    state(state::ZERO)
}

/// Voids every cached verdict.
#[inline(always)]
pub fn advance_epoch() {
    if let Some(epoch) = entry(STATE.get_ptr_mut(state::EPOCH)) {
        add_atomically(epoch, 1);
    }
}

#[inline(always)]
pub fn count_loss(agent: u32) {
    if let Some(counters) = entry(COUNTERS.get_ptr_mut(agent)) {
        add_atomically(&mut counters.lost, 1);
    }
}

/// Lends a blank label to the current task.
#[inline(always)]
pub fn with_blank_label<T>(work: impl FnOnce(&mut Label) -> T) -> Option<T> {
    let task = current_task();
    let inserted = BORROWED.insert(task, BLANK.get(0)?, 0);
    let Some(label) = entry(inserted.ok().and_then(|()| BORROWED.get_ptr_mut(task))) else {
        count_loss(0);
        return None;
    };
    let result = work(label);
    let _ = BORROWED.remove(task);
    Some(result)
}
