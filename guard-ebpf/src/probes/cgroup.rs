//! The hooks on the root cgroup's sockets. Without BPF LSM they judge the network, since the kernel never skips them.

use aya_ebpf::bindings::{bpf_sock, bpf_sock_addr};
use aya_ebpf::helpers::generated::bpf_set_retval;
use guard_common::label::Label;
use guard_common::layout::Field;

use super::kernel::{current_value, member, opaque, read};
use super::net::{self, InternetSocket};
use super::{EACCES, ProbeVerdict, subject};

#[inline(always)]
pub fn answer(verdict: ProbeVerdict) -> i32 {
    if verdict == ProbeVerdict::Allow {
        return opaque(1) as i32;
    }
    // SAFETY: the helper takes only a number.
    unsafe { bpf_set_retval(-EACCES) };
    0
}

#[inline(always)]
pub fn create(socket: *mut bpf_sock) -> ProbeVerdict {
    // SAFETY: the kernel gave the program this socket.
    let bpf_sock { family, type_, protocol, .. } = unsafe { &*socket };
    net::create_of_kind(
        current_value(family) as u16,
        current_value(type_) as u16,
        current_value(protocol),
    )
}

/// The socket, and the kernel's copy of the address that it is aimed at.
#[inline(always)]
pub fn parts(label: &mut Label, request: *mut bpf_sock_addr) -> (InternetSocket, u64) {
    // SAFETY: the kernel gave the program this request.
    let typed = unsafe { (&raw const (*request).__bindgen_anon_1.sk).read_volatile() } as u64;
    let address: u64 = member(request as u64, Field::SockAddrSock);
    label.scratch.network = member(address, Field::SockNet);
    let family = member(address, Field::SockFamily);
    (InternetSocket { typed, address, family }, member(request as u64, Field::SockAddrAddress))
}

#[inline(always)]
pub fn connect(request: *mut bpf_sock_addr) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let (socket, peer) = parts(label, request);
    // SAFETY: as in `parts`.
    let kind = current_value(unsafe { &(*request).type_ });
    net::connect_to(label, socket, kind as u16, peer, read(peer))
}

#[inline(always)]
pub fn send(request: *mut bpf_sock_addr) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let (socket, peer) = parts(label, request);
    // A connected socket comes here with no address when it sends a control message. Its peer was judged at the connect.
    let [_, port]: [u16; 2] = read(peer);
    if port == 0 { ProbeVerdict::Allow } else { net::send_to::<true>(label, socket, peer) }
}
