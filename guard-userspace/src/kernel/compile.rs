//! Turns effect rules into entries of the probes' map.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use guard_common::egress::{ELSEWHERE, ON_LOCALHOST, PROXY_PORT, STAND_IN_PORT};
use guard_common::event::place;
use guard_common::hash::{Secret, word};
use guard_common::key;
use guard_common::policy::{Permit, access, exception};
use guard_engine::effects::{ANY_PROGRAM, Access, EffectRule, Leaf, Pattern, Place, unescape};
use guard_engine::profile::Exception;

use super::hosts;

pub const PLACES: [(Place, u8); 7] = [
    (Place::Filesystem, place::FILESYSTEM),
    (Place::Workspace, place::WORKSPACE),
    (Place::Home, place::HOME),
    (Place::Temporary, place::TEMPORARY),
    (Place::OwnProcess, place::OWN_PROCESS),
    (Place::OtherProcess, place::OTHER_PROCESS),
    (Place::Memory, place::MEMORY),
];

/// The access on each pair of a program, or zero, and a target.
pub type Permits = BTreeMap<(u64, u64), u64>;

pub fn path_key(secret: Secret, place: Place, below: &[u8]) -> u64 {
    let code = PLACES
        .iter()
        .find(|(known, _)| *known == place)
        .map_or(place::FILESYSTEM, |(_, code)| *code);
    secret.path(key::place(secret, code), below)
}

/// The key of a path from the root.
pub fn file_key(secret: Secret, path: &Path) -> u64 {
    path_key(secret, Place::Filesystem, path.as_os_str().as_bytes())
}

pub fn program_key(secret: Secret, program: &str) -> u64 {
    let (place, below) = Place::split(program).unwrap_or((Place::Filesystem, program));
    path_key(secret, place, &unescape(below))
}

fn access_bit(access: Access) -> u32 {
    match access {
        Access::Read => access::READ,
        Access::Write => access::WRITE,
        Access::Delete => access::DELETE,
        Access::Exec => access::EXEC,
        Access::Connect => access::CONNECT,
        Access::Lookup => access::LOOKUP,
        Access::Socket => access::SOCKET,
        Access::Mount => access::MOUNT,
        // The egress proxy judges these.
        Access::Request | Access::Reach => 0,
    }
}

pub fn compile(secret: Secret, rules: impl IntoIterator<Item: Borrow<EffectRule>>) -> Permits {
    let mut permits = Permits::new();
    for rule in rules {
        let rule = rule.borrow();
        let program = rule.program.as_deref().filter(|&it| it != ANY_PROGRAM);
        let program = program.map_or(0, |program| program_key(secret, program));
        let (target, reach) = match &rule.pattern {
            Pattern::Path { place, folder, leaf } => {
                path_target(secret, path_key(secret, *place, &unescape(folder)), leaf)
            }
            Pattern::Host(host, port) => {
                let address = if host == "localhost" {
                    Ok(IpAddr::V4(Ipv4Addr::LOCALHOST))
                } else {
                    host.trim_matches(['[', ']']).parse()
                };
                let host = address.map_or_else(
                    |_| hosts::name_key(secret, host),
                    |address| hosts::address_key(secret, address),
                );
                // A program looks a host up before it connects, so the rule permits the lookup too.
                *permits.entry((0, key::lookup(secret, host))).or_default() |=
                    u64::from(access::LOOKUP);
                (key::endpoint(host, *port), Permit::EXACT)
            }
            Pattern::Request(request) => {
                let lookup = key::lookup(secret, hosts::name_key(secret, &request.host));
                *permits.entry((0, lookup)).or_default() |= u64::from(access::LOOKUP);
                continue;
            }
            Pattern::Resolver => (key::resolver(secret), Permit::EXACT),
            Pattern::OwnPort => (key::own_port(secret), Permit::EXACT),
            Pattern::Name(name) => (name_target(secret, rule.access, name), Permit::EXACT),
            Pattern::Argument(_) => continue,
        };
        *permits.entry((program, target)).or_default() |=
            u64::from(access_bit(rule.access)) << reach;
    }
    permits
}

pub fn add_web_ports(secret: Secret, ports: &BTreeMap<u16, bool>, permits: &mut Permits) {
    let everywhere = ELSEWHERE | ON_LOCALHOST;
    let ports = ports
        .iter()
        .map(|(&port, &is_local)| (port, if is_local { everywhere } else { ELSEWHERE }));
    for (port, bits) in ports.chain([(PROXY_PORT, ON_LOCALHOST), (STAND_IN_PORT, ON_LOCALHOST)]) {
        *permits.entry((0, key::web_port(secret, port))).or_default() |= bits;
    }
}

pub fn add_exceptions(secret: Secret, exceptions: &[(Pattern, Exception)], permits: &mut Permits) {
    for (pattern, kind) in exceptions {
        let Pattern::Path { place, folder, leaf } = pattern else { continue };
        let (target, reach) =
            path_target(secret, path_key(secret, *place, &unescape(folder)), leaf);
        let bit = match kind {
            Exception::Own => exception::OWN,
            Exception::Public => exception::PUBLIC,
            Exception::Unread => exception::UNREAD,
            Exception::Closed => exception::CLOSED,
            Exception::ClosedButToGit => exception::CLOSED_BUT_TO_GIT,
            Exception::ClosedInCalls => exception::CLOSED_IN_CALLS,
            Exception::Makeable => exception::MAKEABLE,
            Exception::Pinned => exception::PINNED,
        };
        *permits.entry((0, target)).or_default() |= u64::from(bit) << Permit::EXCEPTIONS << reach;
    }
}

fn path_target(secret: Secret, folder: u64, leaf: &Leaf) -> (u64, u32) {
    match leaf {
        Leaf::Tree => (folder, Permit::TREE),
        Leaf::Children => (folder, Permit::CHILDREN),
        Leaf::Numbered(shape) => (
            key::numbered(secret, folder, secret.numbered(&unescape(&shape.replace('#', "0")))),
            Permit::EXACT,
        ),
        Leaf::Start(start) => (
            key::numbered(secret, folder, word(start.trim_end_matches('*').as_bytes())),
            Permit::EXACT,
        ),
        Leaf::Name(name) => (secret.path(folder, &unescape(name)), Permit::EXACT),
    }
}

fn name_target(secret: Secret, access: Access, name: &str) -> u64 {
    match access {
        Access::Lookup => key::lookup(secret, hosts::name_key(secret, name)),
        Access::Connect => secret.name(&unescape(name.strip_prefix('@').unwrap_or(name))),
        _ => key::kind(secret, word(name.as_bytes())),
    }
}
