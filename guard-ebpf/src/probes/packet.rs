//! The hooks on packets, which see what no hook on a system call can: a DNS message, a peer's acceptance, and a datagram that
//! got past `sendmsg`.

use aya_ebpf::bindings::{__sk_buff, BPF_TCP_ESTABLISHED};
use aya_ebpf::helpers::generated::bpf_sk_fullsock;

use super::kernel::current_value;
use super::maps::{SocketInfo, socket_note};
use super::subject::PolicySnapshot;
use super::{ProbeVerdict, dns, report};

/// The packet's first bytes, if they lie in one piece.
#[inline(always)]
fn start<const N: usize>(packet: *mut __sk_buff) -> Option<&'static [u8; N]> {
    // SAFETY: the kernel gave the program this packet, and the verifier checks the bound.
    unsafe {
        let (data, end) = (current_value(&(*packet).data), current_value(&(*packet).data_end));
        (data as usize + N <= end as usize).then(|| &*(data as usize as *const [u8; N]))
    }
}

/// Asks `test` of the protocol, the start of its header and the length from there on. Every packet of a watched cgroup comes here,
/// so it calls no helper. False for a packet that is too short or has IPv4 options.
#[inline(always)]
fn transport(packet: *mut __sk_buff, test: impl Fn(u8, &[u8], u32) -> bool) -> bool {
    const THROUGH_FLAGS: usize = 14;
    // SAFETY: as in `start`.
    let length = unsafe { (*packet).len };
    match start::<{ 20 + THROUGH_FLAGS }>(packet) {
        Some(bytes) if bytes[0] == 0x45 => test(bytes[9], &bytes[20..], length - 20),
        _ => start::<{ 40 + THROUGH_FLAGS }>(packet)
            .is_some_and(|bytes| bytes[0] >> 4 == 6 && test(bytes[6], &bytes[40..], length - 40)),
    }
}

#[inline(always)]
fn note_of(packet: *mut __sk_buff) -> Option<&'static mut SocketInfo> {
    // SAFETY: the kernel gave the program this packet, and the verifier checks the load.
    let socket = unsafe { (*packet).__bindgen_anon_2.sk };
    if socket.is_null() {
        return None;
    }
    // SAFETY: the helper accepts any socket of a packet, and gives null for one that is not yet whole.
    let socket = unsafe { bpf_sk_fullsock(socket) };
    if socket.is_null() { None } else { socket_note(socket as u64, false) }
}

#[inline(always)]
pub fn leaving(packet: *mut __sk_buff) -> ProbeVerdict {
    let is_empty = |protocol, header: &[u8], length| {
        protocol == dns::TCP && u32::from(header[12] >> 4) * 4 == length
    };
    if transport(packet, is_empty) { ProbeVerdict::Allow } else { judge(packet) }
}

#[inline(never)]
fn judge(packet: *mut __sk_buff) -> ProbeVerdict {
    let Some(note) = note_of(packet) else { return ProbeVerdict::Allow };
    if note.stray != 0 && judge_stray(note) == ProbeVerdict::Deny {
        return ProbeVerdict::Deny;
    }
    if note.is_dns == 0 { ProbeVerdict::Allow } else { dns::query(packet, note) }
}

#[inline(always)]
pub fn arriving(packet: *mut __sk_buff) {
    let is_routine = |protocol, header: &[u8], _| {
        u16::from_be_bytes([header[0], header[1]]) != dns::PORT && !accepts(protocol, header)
    };
    if !transport(packet, is_routine) {
        learn_from(packet);
    }
}

#[inline(always)]
fn accepts(protocol: u8, header: &[u8]) -> bool {
    const SYN_ACK: u8 = 0x12;
    const RST: u8 = 0x04;
    header[13] & (SYN_ACK | RST) == SYN_ACK && protocol == dns::TCP
}

#[inline(never)]
fn learn_from(packet: *mut __sk_buff) {
    let Some(note) = note_of(packet) else { return };
    // A connect made while learning is precedent only once the peer accepts it.
    if note.unconfirmed != 0
        && (transport(packet, |protocol, header, _| accepts(protocol, header))
            || is_established(packet))
    {
        report::sign(&mut note.record, &note.actor, ProbeVerdict::Allow);
        report::send_bare(&note.record, core::mem::take(&mut note.unconfirmed));
    }
    if note.is_dns != 0 {
        dns::answer(packet, note);
    }
}

#[inline(always)]
fn is_established(packet: *mut __sk_buff) -> bool {
    // SAFETY: as in `note_of`.
    unsafe { (*packet).__bindgen_anon_2.sk.as_ref() }
        .is_some_and(|socket| socket.state == BPF_TCP_ESTABLISHED)
}

/// Linux 6.1 splices into a socket without asking any hook, and another thread can connect it anew after the hook has
/// looked. Either way the socket was first aimed at a peer without precedent, which left this note.
#[inline(never)]
fn judge_stray(note: &mut SocketInfo) -> ProbeVerdict {
    let policy = PolicySnapshot::of(&note.actor);
    let verdict = report::apply(&policy, note.record.ruling);
    note.record.flags = 0;
    let key = report::key(&policy, &note.record, note.stray);
    if !report::was_seen(key) {
        report::sign(&mut note.record, &note.actor, verdict);
        report::send_bare(&note.record, key);
    }
    verdict
}
