//! Leads a proxied agent's web connections to the egress proxy, and notes who made each.

use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, bpf_sock_addr, bpf_sock_tuple};
use aya_ebpf::helpers::generated::{bpf_get_socket_cookie, bpf_sk_lookup_tcp, bpf_sk_release};
use guard_common::egress::{PROXY_PORT, ProxiedSocket, STAND_IN_PORT};
use guard_common::event::operation;
use guard_common::label::Label;

use super::kernel::{current_task, current_value};
use super::maps::{AGENTS, PROXIED};
use super::subject::{self, PolicySnapshot};
use super::web_ports::{is_led, web_port};
use super::{ProbeVerdict, cgroup, net, report};

const LOOPBACK: u32 = u32::from_ne_bytes([127, 0, 0, 1]);

#[inline(never)]
fn listens(request: *mut bpf_sock_addr, port: u16) -> bool {
    // The source and the destination address, and then both ports.
    let mut tuple = [LOOPBACK, LOOPBACK, u32::from(port.to_be()) << 16];
    let (tuple, size) = ((&raw mut tuple).cast::<bpf_sock_tuple>(), size_of_val(&tuple) as u32);
    // SAFETY: the helper reads `size` bytes of the tuple, and the socket that it finds is released.
    unsafe {
        let found = bpf_sk_lookup_tcp(request.cast(), tuple, size, BPF_F_CURRENT_NETNS as u64, 0);
        if found.is_null() {
            return false;
        }
        bpf_sk_release(found.cast());
    }
    true
}

#[inline(never)]
fn note(request: *mut bpf_sock_addr, label: &Label) {
    let (identity, record) = (&label.identity, &label.scratch.record);
    let socket = ProxiedSocket {
        actor: identity.actor,
        holder: identity.holder,
        address: record.address,
        port: record.port.into(),
    };
    // SAFETY: the kernel gave the program this request.
    let cookie = unsafe { bpf_get_socket_cookie(request.cast()) };
    // The proxy refuses a connection of which it finds no note.
    let _ = PROXIED.insert(cookie, socket, 0);
}

#[inline(always)]
pub fn lead<const IS_IPV6: bool>(request: *mut bpf_sock_addr) -> ProbeVerdict {
    let Some(label) = subject::label_of(current_task()) else { return ProbeVerdict::Allow };
    let generation =
        AGENTS.get(label.identity.actor.agent).map_or(0, |it| current_value(&it.generation));
    // SAFETY: the kernel gave the program this request.
    let port = current_value(unsafe { &(*request).user_port });
    if web_port(generation, u16::from_be(port as u16)) == 0 {
        return ProbeVerdict::Allow;
    }
    subject::refresh(label);
    let (socket, peer) = cgroup::parts(label, request);
    let policy = PolicySnapshot::of(&label.identity.actor);
    let target = net::reach(label, &policy, operation::CONNECT, socket, peer);
    if !is_led(label, socket.address) {
        return ProbeVerdict::Allow;
    }
    let (has_proxy, has_daemon) = (listens(request, PROXY_PORT), listens(request, STAND_IN_PORT));
    // Without the daemon, the proxy cannot learn where a connection was going. So in audit that goes there itself.
    if !(has_daemon || (has_proxy && policy.is_enforcing())) {
        return if has_proxy {
            ProbeVerdict::Allow
        } else {
            report::conclude(label, &policy, target)
        };
    }
    note(request, label);
    let port = if has_proxy { PROXY_PORT } else { STAND_IN_PORT };
    // SAFETY: the kernel gave the program this request, and lets it write these members one word at a time.
    unsafe {
        (&raw mut (*request).user_port).write_volatile(port.to_be().into());
        if IS_IPV6 {
            let words = (&raw mut (*request).user_ip6).cast::<u32>();
            words.write_volatile(0);
            words.add(1).write_volatile(0);
            words.add(2).write_volatile(u32::from_ne_bytes([0, 0, 0xff, 0xff]));
            words.add(3).write_volatile(LOOPBACK);
        } else {
            (&raw mut (*request).user_ip4).write_volatile(LOOPBACK);
        }
    }
    ProbeVerdict::Allow
}
