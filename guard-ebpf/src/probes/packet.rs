//! The hooks on packets, which see what no hook on a system call can: a DNS message, and a datagram that got past `sendmsg`.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated::bpf_sk_fullsock;

use super::maps::{SocketNote, socket_note};
use super::subject::Stance;
use super::{Verdict, dns, report};

/// Most packets leave here, having cost one look at their socket.
#[inline(always)]
fn note_of(packet: *mut __sk_buff) -> Option<&'static mut SocketNote> {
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
pub fn leaving(packet: *mut __sk_buff) -> Verdict {
    let Some(note) = note_of(packet) else { return Verdict::Allow };
    if note.stray != 0 && judge_stray(note) == Verdict::Deny {
        return Verdict::Deny;
    }
    if note.is_dns == 0 { Verdict::Allow } else { dns::query(packet, note) }
}

#[inline(always)]
pub fn arriving(packet: *mut __sk_buff) {
    if let Some(note) = note_of(packet).filter(|note| note.is_dns != 0) {
        dns::answer(packet, note);
    }
}

/// Linux 6.1 splices into a socket without asking any hook, and another thread can connect it anew after the hook has
/// looked. Either way the socket was first aimed at a peer without precedent, which left this note.
#[inline(never)]
fn judge_stray(note: &mut SocketNote) -> Verdict {
    let stance = Stance::of(&note.actor);
    let verdict = report::apply(&stance, note.record.ruling);
    note.record.flags = 0;
    let key = report::key(&stance, &note.record, note.stray);
    if !report::was_seen(key) {
        report::sign(&mut note.record, &note.actor, verdict);
        report::send_bare(&note.record, key);
    }
    verdict
}
