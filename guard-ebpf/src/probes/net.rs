//! The hooks on sockets.

use guard_common::event::{EventRecord, operation, ruling, target};
use guard_common::hash::{chain, ipv4_mapped, is_localhost, word};
use guard_common::key;
use guard_common::label::{Label, PARTS};
use guard_common::layout::Field;
use guard_common::marks::Marks;
use guard_common::policy::{KnownAddress, NAMES_PER_ADDRESS, access};

use super::kernel::{
    ProbeArgs, at_most, clear, copy, current_value, file_type, member, offset, read, repeat,
    secret, since_boot, ticks, typed_member, typed_read,
};
use super::maps::{ANSWERS, COUNTERS, HOSTS, OWNED, SocketInfo, count_loss, entry, socket_note};
use super::subject::{self, PolicySnapshot};
use super::{
    ProbeVerdict, baseline, client, dns, fixed, path, protect, report, route, walk, watched,
    web_ports,
};

const AF_UNSPEC: u16 = 0;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_NETLINK: u16 = 16;
const AF_PACKET: u16 = 17;
const AF_ALG: u16 = 38;
const SOCK_STREAM: u16 = 1;
const SOCK_DGRAM: u16 = 2;
/// Lower ports are services' own: an agent must not gain one by listening there while the service is down.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// An address that a tree has not used for this long may have gone to someone else.
const ANSWER_LIFETIME: u64 = 24 * 3600 * 1_000_000_000;
const MAX_ABSTRACT_NAME: usize = 107;

/// An IPv4 or IPv6 socket.
#[derive(Clone, Copy)]
pub struct InternetSocket {
    /// As a pointer whose type the verifier knows.
    pub typed: u64,
    /// As one that can be read at any offset.
    pub address: u64,
    pub family: u16,
}

#[inline(always)]
pub fn create(args: ProbeArgs) -> ProbeVerdict {
    if args.get(3) as u32 != 0 {
        return ProbeVerdict::Allow;
    }
    create_of_kind(args.get(0) as u16, args.get(1) as u16, args.get(2) as u32)
}

#[inline(always)]
pub fn create_of_kind(family: u16, kind: u16, protocol: u32) -> ProbeVerdict {
    let name = match (family, kind, protocol) {
        (AF_UNIX | AF_NETLINK | AF_ALG, ..) => return ProbeVerdict::Allow,
        // TCP and multipath TCP, then UDP and the two kinds of ping.
        (AF_INET | AF_INET6, SOCK_STREAM, 0 | 6 | 262)
        | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | 17 | 1 | 58) => return ProbeVerdict::Allow,
        (AF_INET | AF_INET6, ..) => word(b"raw"),
        (AF_PACKET, ..) => word(b"packet"),
        _ => word(b"other"),
    };
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    protect::judge_kind(label, operation::SOCKET, access::SOCKET, name)
}

/// A development server has a usual port of its own.
#[inline(always)]
fn first_own_port(label: &Label) -> u16 {
    if label.identity.actor.has_profile() { FIRST_UNPRIVILEGED_PORT } else { FIRST_EPHEMERAL_PORT }
}

#[inline(always)]
fn own_port_key(label: &Label, network: u64, port: u16) -> u64 {
    let owner = u64::from(label.identity.actor.agent) << 16 | u64::from(port);
    chain(key::own_port(secret()) ^ network, owner)
}

#[inline(always)]
pub fn listen(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let socket: u64 = member(args.get(0), Field::SocketSk);
    let port: u16 = member(socket, Field::SockNum);
    let address: [u64; 2] = match member(socket, Field::SockFamily) {
        AF_INET => ipv4_mapped(member(socket, Field::SockSaddr)),
        AF_INET6 => member(socket, Field::SockSaddr6),
        _ => return ProbeVerdict::Allow,
    };
    // Bound to any other address, it would leave this port of localhost to someone else.
    let is_any = address[0] == 0 && (address[1] == 0 || address[1] == ipv4_mapped(0)[1]);
    if port >= first_own_port(label) && (is_any || is_localhost(address)) {
        let _ = OWNED.insert(own_port_key(label, member(socket, Field::SockNet), port), socket, 0);
    }
    ProbeVerdict::Allow
}

/// Whether the socket that the agent set listening on this port still does.
#[inline(always)]
fn is_own_port(label: &Label, port: u16) -> bool {
    const TCP_LISTEN: u8 = 10;
    let key = own_port_key(label, label.scratch.network, port);
    let Some(&mut socket) = entry(OWNED.get_ptr_mut(key)) else { return false };
    member::<u8>(socket, Field::SockState) == TCP_LISTEN
        && member::<u16>(socket, Field::SockNum) == port
}

#[inline(always)]
pub fn connect(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let (socket, address) = (args.get(0), args.get(1));
    let Some(sock) = internet_socket(label, socket) else { return ProbeVerdict::Allow };
    // The verifier allows no load across two members.
    let head = u64::from(typed_read::<u16>(address))
        | u64::from(typed_read::<u16>(address + 2)) << 16
        | u64::from(typed_read::<u32>(address + 4)) << 32;
    connect_to(label, sock, typed_member(socket, Field::SocketType), address, head)
}

/// `head` is the start of the address: the family, the port and, for IPv4, the host. The scratch space has the network.
#[inline(always)]
pub fn connect_to(
    label: &mut Label,
    sock: InternetSocket,
    kind: u16,
    address: u64,
    head: u64,
) -> ProbeVerdict {
    if head as u16 == AF_UNSPEC {
        return ProbeVerdict::Allow;
    }
    let is_datagram = kind == SOCK_DGRAM;
    let policy = PolicySnapshot::of(&label.identity.actor);
    let operation = if is_datagram { operation::SEND } else { operation::CONNECT };
    let cached = repeat_key(label, &policy, operation, head);
    if report::was_seen(cached) {
        return ProbeVerdict::Allow;
    }
    let target = reach(label, &policy, operation, sock, address);
    if web_ports::is_led(label, sock.address) {
        return ProbeVerdict::Allow;
    }
    let is_stray = is_datagram && label.scratch.record.ruling >= ruling::NO_PRECEDENT;
    // A datagram socket is denied only when it sends, if that will be seen: the C library connects some just to sort addresses.
    let is_judged_later =
        is_datagram && (!is_stray || watched::has_socket(&mut label.scratch, sock.address));
    let record = &mut label.scratch.record;

    if is_stray {
        let Some(note) = note_on(label, sock) else { return without_note(label, &policy) };
        note.record = label.scratch.record;
        note.stray = if note.stray == 0 || note.stray == target { target } else { u64::MAX };
    } else if !is_datagram && record.ruling == ruling::LEARNING {
        let confirmation = report::key(&policy, record, target);
        if !report::was_seen(confirmation) {
            let Some(note) = note_on(label, sock) else { return without_note(label, &policy) };
            (note.record, note.unconfirmed) = (label.scratch.record, confirmation);
            label.scratch.record.flags |= EventRecord::ATTEMPT;
        }
    }
    if watch_for_dns(label, &policy, sock) == ProbeVerdict::Deny {
        return ProbeVerdict::Deny;
    }
    if is_judged_later {
        return ProbeVerdict::Allow;
    }
    if report::record(label, &policy, target) && head as u16 == AF_INET && is_repeatable(label) {
        report::remember(cached);
    }
    report::apply(&policy, current_value(&label.scratch.record.ruling))
}

/// Under this key a connect is known to be allowed and recorded. It covers all that [`is_repeatable`] leaves a ruling to
/// depend on, and changes within minutes, so that an address in use stays fresh.
#[inline(never)]
fn repeat_key(label: &Label, policy: &PolicySnapshot, operation: u8, head: u64) -> u64 {
    let actor = &label.identity.actor;
    let answers = COUNTERS.get(actor.agent).map_or(0, |counters| current_value(&counters.answers));
    let moment = answers << 32 ^ ticks() >> 15;
    let process = u64::from(actor.pid) << 8 | u64::from(operation);
    let who = chain(policy.salt ^ process, actor.program ^ label.scratch.network);
    chain(chain(who, moment), head)
}

/// Whether a verdict may be cached. That on a name server may not, since its socket needs a note, nor that on a port
/// whose listener can go, or on an address that takes a grant.
#[inline(always)]
fn is_repeatable(label: &Label) -> bool {
    let record = &label.scratch.record;
    record.ruling == ruling::PRECEDENT
        && record.target == target::HOST
        && record.port != dns::PORT
        && label.scratch.state & KnownAddress::CREDENTIAL == 0
}

/// Without BPF LSM this program may not touch a socket's note, which the cgroup's hooks then keep.
#[inline(always)]
pub fn send<const KEEPS_NOTES: bool>(args: ProbeArgs) -> ProbeVerdict {
    let (socket, message) = (args.get(0), args.get(1));
    let address: u64 = typed_member(message, Field::MsgName);
    // A stream names an address only to connect and send at once.
    if address == 0 && typed_member::<u16>(socket, Field::SocketType) == SOCK_STREAM {
        return ProbeVerdict::Allow;
    }
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let Some(sock) = internet_socket(label, socket) else { return ProbeVerdict::Allow };
    if typed_member::<u64>(message, Field::MsgControlLength) != 0
        && route::is_routed(label, message)
        && route::judge(label) == ProbeVerdict::Deny
    {
        return ProbeVerdict::Deny;
    }
    send_to::<KEEPS_NOTES>(label, sock, address)
}

#[inline(always)]
pub fn send_to<const KEEPS_NOTES: bool>(
    label: &mut Label,
    sock: InternetSocket,
    address: u64,
) -> ProbeVerdict {
    let policy = PolicySnapshot::of(&label.identity.actor);
    let target = reach(label, &policy, operation::SEND, sock, address);
    let verdict = report::conclude(label, &policy, target);
    if verdict == ProbeVerdict::Deny || !KEEPS_NOTES {
        return verdict;
    }
    if let Some(note) = socket_note(sock.typed, false).filter(|note| note.stray == target) {
        note.stray = 0;
    }
    watch_for_dns(label, &policy, sock)
}

/// Also leaves its network in the scratch space.
#[inline(always)]
fn internet_socket(label: &mut Label, socket: u64) -> Option<InternetSocket> {
    let sock: u64 = typed_member(socket, Field::SocketSk);
    if sock == 0 {
        return None;
    }
    let family = typed_member(sock, Field::SockFamily);
    label.scratch.network = typed_member(sock, Field::SockNet);
    matches!(family, AF_INET | AF_INET6).then_some(InternetSocket {
        typed: sock,
        address: sock,
        family,
    })
}

/// Fills the label's record with the destination and the ruling on it, and returns what tells that effect from others.
/// `address` is a `sockaddr` in kernel memory, or zero for the socket's own peer. The scratch space has the network.
#[inline(always)]
pub fn reach(
    label: &mut Label,
    policy: &PolicySnapshot,
    operation: u8,
    sock: InternetSocket,
    address: u64,
) -> u64 {
    report::begin(&mut label.scratch.record, operation, target::HOST);
    read_destination(&mut label.scratch.record, sock.family, sock.address, address);
    let target = rule_on_destination(label, policy);
    require_watch(label, sock.address);
    target
}

/// Only the hooks on packets judge a query, so a socket out of their sight may not reach a name server. Nor would they see
/// what a learning agent's socket teaches.
#[inline(never)]
fn require_watch(label: &mut Label, socket: u64) {
    let EventRecord { port, ruling, .. } = label.scratch.record;
    if (port != dns::PORT && ruling != ruling::LEARNING)
        || watched::has_socket(&mut label.scratch, socket)
    {
        return;
    }
    match ruling {
        ruling::LEARNING => count_loss(label.identity.actor.agent),
        ruling::PRECEDENT | ruling::NO_PRECEDENT => {
            label.scratch.record.ruling = ruling::SELF_PROTECTION
        }
        _ => {}
    }
}

#[inline(always)]
fn note_on(label: &Label, sock: InternetSocket) -> Option<&'static mut SocketInfo> {
    let note = socket_note(sock.typed, true)?;
    note.actor = label.identity.actor;
    Some(note)
}

/// A socket that the hooks on packets cannot be told of must not be used.
#[inline(always)]
fn without_note(label: &Label, policy: &PolicySnapshot) -> ProbeVerdict {
    count_loss(label.identity.actor.agent);
    report::apply(policy, ruling::NO_PRECEDENT)
}

/// Has the hooks on packets read this socket's DNS, if it is about to reach a name server.
#[inline(always)]
fn watch_for_dns(label: &Label, policy: &PolicySnapshot, sock: InternetSocket) -> ProbeVerdict {
    let record = &label.scratch.record;
    if record.port == dns::PORT && report::apply(policy, record.ruling) == ProbeVerdict::Allow {
        let Some(note) = note_on(label, sock) else { return without_note(label, policy) };
        let scratch = &label.scratch;
        (note.is_dns, note.resolver, note.network) = (1, scratch.record.address, scratch.network);
    }
    ProbeVerdict::Allow
}

#[inline(never)]
fn read_destination(record: &mut EventRecord, family: u16, sock: u64, address: u64) {
    let [given, port]: [u16; 2] = read(address);
    // An IPv4 socket ignores the family that it is given. An IPv6 one takes "unspecified" for its peer.
    let (port, address) = match (family, given) {
        (AF_INET, _) if address == 0 => {
            (member(sock, Field::SockDport), ipv4_mapped(member(sock, Field::SockDaddr)))
        }
        (AF_INET, _) | (_, AF_INET) => (port, ipv4_mapped(read(address + 4))),
        (_, AF_UNSPEC) => (member(sock, Field::SockDport), member(sock, Field::SockDaddr6)),
        _ => (port, read(address + 8)),
    };
    (record.port, record.address) = (u16::from_be(port), address);
}

/// Sets the record's ruling, and the name that the address goes by. Returns a hash of the destination and the program.
#[inline(never)]
fn rule_on_destination(label: &mut Label, policy: &PolicySnapshot) -> u64 {
    let address = secret().address(label.scratch.record.address);
    let granted = gather_names(label, address);
    let port = label.scratch.record.port;
    label.scratch.targets[0] = 0;
    if label.scratch.state & KnownAddress::RESOLVER != 0 && port == dns::PORT {
        (label.scratch.record.target, label.scratch.targets[0]) =
            (target::RESOLVER, key::resolver(secret()));
    } else if port >= first_own_port(label)
        && label.scratch.record.operation == operation::CONNECT
        && is_localhost(label.scratch.record.address)
        && is_own_port(label, port)
    {
        (label.scratch.record.target, label.scratch.targets[0]) =
            (target::OWN_PORT, key::own_port(secret()));
    }

    let (actor, scratch) = (&label.identity.actor, &mut label.scratch);
    scratch.parts[ADDRESS_SLOT] = address;
    scratch.missing = access::CONNECT;
    repeat(if policy.is_learning() { 0 } else { ADDRESS_SLOT as u32 + 2 }, |index| {
        let host = scratch.parts[index as usize % PARTS];
        let target = match index as usize {
            0..=ADDRESS_SLOT if host != 0 => key::endpoint(host, scratch.record.port),
            0..=ADDRESS_SLOT => return true,
            _ => scratch.targets[0],
        };
        scratch.missing &= !baseline::permits_target(actor, policy, actor.program, target);
        if scratch.missing == 0 && index < ADDRESS_SLOT as u64 {
            scratch.record.name = host;
        }
        scratch.missing != 0
    });

    let hit = scratch.state / KnownAddress::CREDENTIAL % 2 * Marks::CREDENTIAL;
    scratch.record.ruling = fixed::ruling(&label.identity, hit, granted)
        .unwrap_or_else(|| baseline::ruling(policy, scratch.missing == 0));
    let target =
        chain(key::endpoint(address ^ scratch.record.name, scratch.record.port), actor.program);
    if hit == 0 && scratch.record.target == target::HOST && web_ports::is_for_proxy(label, policy) {
        label.scratch.record.ruling = ruling::PAST_PROXY;
    }
    target
}

/// Follows the names from DNS and those from the hosts file, among the scratch space's parts.
const ADDRESS_SLOT: usize = 2 * NAMES_PER_ADDRESS;

/// Lists the address's names in `parts`, and puts its flags in `state`. Returns the number that grants know it by.
#[inline(never)]
fn gather_names(label: &mut Label, address: u64) -> u32 {
    let (actor, scratch) = (&label.identity.actor, &mut label.scratch);
    let (from_dns, from_hosts) = scratch.parts[..ADDRESS_SLOT].split_at_mut(NAMES_PER_ADDRESS);
    let mut granted = 0;
    scratch.state = 0;
    clear(from_dns);
    clear(from_hosts);
    if let Some(known) = entry(HOSTS.get_ptr_mut(address)) {
        from_hosts.copy_from_slice(&known.names);
        (scratch.state, granted, scratch.record.name) =
            (known.flags, known.asked_by, known.names[0]);
    }
    if let Some(known) = entry(ANSWERS.get_ptr_mut(chain(actor.tree ^ scratch.network, address))) {
        let now = since_boot();
        if now.saturating_sub(known.used) < ANSWER_LIFETIME {
            known.used = now;
            from_dns.copy_from_slice(&known.names);
            // Every local service shares loopback, so a name that led there counts only for the process that looked it up.
            if known.asked_by == actor.pid || !is_localhost(scratch.record.address) {
                scratch.record.name = known.names[0];
            }
        }
    }
    granted
}

#[inline(always)]
pub fn connect_unix(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    if client::reaches_itself(&label.identity, args.get(1)) {
        return ProbeVerdict::Allow;
    }
    reach_unix(label, operation::CONNECT, args.get(1))
}

#[inline(always)]
pub fn send_unix(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    reach_unix(label, operation::SEND, member(args.get(1), Field::SocketSk))
}

/// Judges the name that the listener was bound to, whatever link or mount the sender came by.
#[inline(always)]
fn reach_unix(label: &mut Label, operation: u8, listener: u64) -> ProbeVerdict {
    let policy = PolicySnapshot::of(&label.identity.actor);
    let bound = listener + offset(Field::UnixPath);
    let dentry: u64 = member(bound, Field::PathDentry);
    if dentry != 0 {
        path::aim(label, operation, member(bound, Field::PathMnt), dentry, file_type::SOCKET);
        // The listener may be in another mount namespace than the agent, as the daemon is.
        label.scratch.state |= walk::state::ROOTED;
        return path::judge(label, &policy);
    }
    match member(listener, Field::UnixAddr) {
        0 => ProbeVerdict::Allow,
        address => reach_abstract(label, &policy, operation, address),
    }
}

#[inline(never)]
fn reach_abstract(
    label: &mut Label,
    policy: &PolicySnapshot,
    operation: u8,
    address: u64,
) -> ProbeVerdict {
    /// The family, and the NUL that makes a name abstract.
    const HEADER: u64 = 3;
    let (actor, scratch) = (&label.identity.actor, &mut label.scratch);
    report::begin(&mut scratch.record, operation, target::ABSTRACT);
    let length = at_most::<MAX_ABSTRACT_NAME>(
        u64::from(member::<u32>(address, Field::UnixAddressLen)).saturating_sub(HEADER),
    );
    copy(&mut scratch.text[..length], address + offset(Field::UnixAddressName) + HEADER);
    scratch.record.length = length as u32;
    let name = walk::hash_text(scratch, 0, length as u64);
    let permitted =
        baseline::permits_target(actor, policy, actor.program, name) & access::CONNECT != 0;
    scratch.record.ruling = baseline::ruling(policy, permitted);
    let target = name ^ current_value(&actor.program);
    report::conclude(label, policy, target)
}
