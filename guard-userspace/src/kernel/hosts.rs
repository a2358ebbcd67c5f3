//! What the host's own files say of addresses: their names, and which are its name servers.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::time::SystemTime;

use guard_common::hash::{Secret, is_localhost};
use guard_common::policy::KnownAddress;
use guard_engine::effects::unescape;

const FILES: [&str; 3] = ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"];
/// A hosts file that is a block list can be far longer. Addresses past this many are learned by number.
const MAX_ADDRESSES: usize = 16_000;

fn words(address: IpAddr) -> [u64; 2] {
    let mapped = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let bytes = u128::from_le_bytes(mapped.octets());
    [bytes as u64, (bytes >> 64) as u64]
}

pub fn address_from([first, second]: [u64; 2]) -> IpAddr {
    Ipv6Addr::from((u128::from(second) << 64 | u128::from(first)).to_le_bytes()).to_canonical()
}

pub fn address_key(secret: Secret, address: IpAddr) -> u64 {
    secret.address(words(address))
}

/// `name` is spelled as in rules, where a dot inside a label is `\x2e`.
pub fn name_key(secret: Secret, name: &str) -> u64 {
    let labels: Vec<Vec<u8>> =
        name.split('.').filter(|label| !label.is_empty()).map(unescape).collect();
    secret.host(labels.iter().map(Vec::as_slice))
}

/// Changes when one of the files does.
pub fn version() -> [Option<SystemTime>; 3] {
    FILES.map(|file| fs::metadata(file).and_then(|found| found.modified()).ok())
}

pub struct KnownHosts {
    pub addresses: HashMap<u64, KnownAddress>,
    pub names: Vec<String>,
}

fn texts() -> [String; 3] {
    FILES.map(|file| {
        String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).to_ascii_lowercase()
    })
}

pub fn read(secret: Secret, credentials: &[(IpAddr, u32)]) -> KnownHosts {
    let [hosts, resolvers, _] = texts();
    parse(secret, &hosts, &resolvers, credentials)
}

/// How the C library reaches systemd-resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResolvedSocket {
    Unused,
    /// Where it cannot connect, it asks a name server.
    WithFallback,
    Alone,
}

impl ResolvedSocket {
    pub fn of_host() -> Self {
        let [_, resolvers, switch] = texts();
        Self::of(&resolvers, &switch)
    }

    fn of(resolvers: &str, switch: &str) -> Self {
        let line = switch.lines().find_map(|line| line.trim_start().strip_prefix("hosts:"));
        let sources = line.and_then(|it| it.split('#').next()).unwrap_or_default();
        let mut after = sources.split([' ', '\t', '[', ']']).skip_while(|it| *it != "resolve");
        if after.next().is_none() {
            return Self::Unused;
        }
        let next = after.find(|it| ["dns", "unavail=return"].contains(it));
        let has_server = name_servers(resolvers).next().is_some();
        if next == Some("dns") && has_server { Self::WithFallback } else { Self::Alone }
    }
}

fn name_servers(resolvers: &str) -> impl Iterator<Item = IpAddr> {
    resolvers.lines().filter_map(|line| {
        line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok()
    })
}

fn parse(
    secret: Secret,
    hosts: &str,
    resolvers: &str,
    credentials: &[(IpAddr, u32)],
) -> KnownHosts {
    let mut known = KnownHosts { addresses: HashMap::new(), names: Vec::new() };
    for (address, number) in credentials {
        let entry = known.addresses.entry(address_key(secret, *address)).or_default();
        (entry.flags, entry.asked_by) = (KnownAddress::CREDENTIAL, *number);
    }
    for address in name_servers(resolvers) {
        known.addresses.entry(address_key(secret, address)).or_default().flags |=
            KnownAddress::RESOLVER;
    }
    for line in hosts.lines() {
        let mut fields = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(Ok(address)) = fields.next().map(str::parse) else { continue };
        // Rules call loopback `localhost`, whatever other names it has.
        if is_localhost(words(address)) || known.addresses.len() >= MAX_ADDRESSES {
            continue;
        }
        let entry = known.addresses.entry(address_key(secret, address)).or_default();
        for (slot, name) in entry.names.iter_mut().filter(|slot| **slot == 0).zip(fields) {
            *slot = name_key(secret, name);
            known.names.push(name.to_owned());
        }
    }
    known
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_servers_are_read_past_comments_and_line_endings() {
        let secret = Secret([1, 2]);
        let known = parse(
            secret,
            "127.0.0.1 localhost\r\n\n192.0.2.1 db db.test # old\n",
            "# x\nnameserver 192.0.2.1\r\n",
            &[],
        );
        let entry = known.addresses[&address_key(secret, "192.0.2.1".parse().unwrap())];
        assert_eq!(known.names, ["db", "db.test"]);
        assert_eq!(entry.names[..3], [name_key(secret, "db"), name_key(secret, "db.test."), 0]);
        assert_eq!(entry.flags, KnownAddress::RESOLVER);
    }

    #[test]
    fn a_lookup_falls_back_only_to_a_dns_source_with_a_server() {
        let (stub, usual) =
            ("nameserver 127.0.0.53\n", "hosts: files resolve [!unavail=return] dns\r\n");
        for (resolvers, switch, expected) in [
            (stub, usual, ResolvedSocket::WithFallback),
            ("", usual, ResolvedSocket::Alone),
            (stub, "hosts: dns resolve # dns", ResolvedSocket::Alone),
            (stub, "hosts: resolve [unavail=return] dns", ResolvedSocket::Alone),
            (stub, "# hosts: resolve\nhosts: files dns", ResolvedSocket::Unused),
        ] {
            assert_eq!(ResolvedSocket::of(resolvers, switch), expected, "{switch}");
        }
    }

    #[test]
    fn an_address_survives_the_probes_spelling() {
        for address in ["192.0.2.7", "2001:db8::1"].map(|text| text.parse::<IpAddr>().unwrap()) {
            assert_eq!(address_from(words(address)), address);
        }
    }
}
