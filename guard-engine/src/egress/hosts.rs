//! Hosts, ports and addresses, as the egress proxy tells them apart.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::baseline::Baseline;
use crate::effects::{Pattern, address_name};

const USUAL_WEB_PORTS: [u16; 4] = [80, 443, 8080, 8443];
const LONGEST_HOST: usize = 253;

/// A host as a rule spells it. An address has many spellings, such as `0x7f.1`, and gets one.
pub fn host_of(text: &str) -> Option<String> {
    match url::Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()? {
        url::Host::Ipv4(address) => Some(address_name(address.into())),
        url::Host::Ipv6(address) => Some(address_name(address.into())),
        url::Host::Domain(name) => {
            let is_plain = |it: &str| {
                !it.is_empty()
                    && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            };
            (name.len() <= LONGEST_HOST && name.split('.').all(is_plain)).then_some(name)
        }
    }
}

/// One of a secret's `hosts`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SecretHost {
    host: String,
    /// Absent, any.
    port: Option<u16>,
}

impl SecretHost {
    pub fn matches(&self, host: &str, port: u16) -> bool {
        self.host == host && self.port.is_none_or(|own| own == port)
    }
}

impl TryFrom<String> for SecretHost {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let fault = "a host is a name or name:port, such as \"api.example.org\", with no scheme, path or wildcard";
        let (host, port) = match text.trim().rsplit_once(':').filter(|it| !it.1.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok().context(fault)?)),
            None => (text.trim(), None),
        };
        Ok(Self { host: host_of(host).context(fault)?, port })
    }
}

impl From<SecretHost> for String {
    fn from(SecretHost { host, port }: SecretHost) -> Self {
        port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
    }
}

/// The ports that an agent reaches only through the proxy, each with whether that holds on localhost too. It does only
/// for a secret or a request rule, since a local service may need to see its client.
pub fn web_ports<'a>(
    baseline: &Baseline,
    secrets: impl Iterator<Item = &'a SecretHost>,
) -> BTreeMap<u16, bool> {
    let footprints = baseline.footprints().map(|it| it.1).chain([baseline.runtime()]);
    let ruled =
        footprints.flat_map(|it| it.rules_beyond_files()).filter_map(|rule| match &rule.pattern {
            Pattern::Request(request) => Some(request.port),
            _ => None,
        });
    let opened = secrets.map(|it| it.port.unwrap_or(443)).chain(ruled).map(|port| (port, true));
    USUAL_WEB_PORTS.into_iter().map(|port| (port, false)).chain(opened).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Public,
    Private,
    Loopback,
    /// A cloud's metadata service, or what else answers on a link-local address.
    Metadata,
}

impl Zone {
    /// `credentials` are the addresses of the fixed rule.
    pub fn of(address: IpAddr, credentials: &[IpAddr]) -> Self {
        match address.to_canonical() {
            it if credentials.contains(&it) => Self::Metadata,
            it if it.is_loopback() || it.is_unspecified() => Self::Loopback,
            IpAddr::V4(it) => match it.octets() {
                [169, 254, ..] | [100, 100, 100, 200] => Self::Metadata,
                [0 | 224.., ..] | [100, 64..128, ..] | [198, 18 | 19, ..] => Self::Private,
                _ if it.is_private() => Self::Private,
                _ => Self::Public,
            },
            IpAddr::V6(it) => match it.segments() {
                // NAT64 leads to the IPv4 address at the end.
                [0x64, 0xff9b, ..] => {
                    Self::of(Ipv4Addr::from(it.to_bits() as u32).into(), credentials)
                }
                [0x2000..0x4000, ..] => Self::Public,
                _ => Self::Private,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_spelling_and_no_character_that_a_rule_would_misread() {
        let spelled =
            ["API.Example.org.", "0x7f.1", "[::ffff:10.0.0.1]", "[2001:DB8::1]"].map(host_of);
        assert_eq!(
            spelled.map(Option::unwrap),
            ["api.example.org", "localhost", "10.0.0.1", "[2001:db8::1]"]
        );
        for text in ["", "a..b", "a b", "*.b", "{a}", "$a", "a@b", &"a".repeat(254)] {
            assert_eq!(host_of(text), None, "{text}");
        }
    }

    #[test]
    fn a_secret_is_for_its_name_on_its_port_or_on_any() {
        let host = |text: &str| SecretHost::try_from(text.to_owned());
        let (any, one) = (host("API.test").unwrap(), host("api.test:8443").unwrap());
        assert!(any.matches("api.test", 444) && one.matches("api.test", 8443));
        assert!(!any.matches("a.api.test", 443) && !one.matches("api.test", 443));
        assert!(
            ["https://api.test", "api.test/a", "*.api.test"].iter().all(|it| host(it).is_err())
        );
    }

    #[test]
    fn an_address_is_in_one_zone_however_it_is_wrapped() {
        let credential = "fd00:ec2::254".parse().unwrap();
        for (zone, addresses) in [
            (
                Zone::Metadata,
                "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fd00:ec2::254",
            ),
            (Zone::Loopback, "127.3.0.1 ::1 0.0.0.0 ::"),
            (Zone::Private, "10.0.0.1 172.31.0.1 100.64.0.1 fd00::1 fe80::1"),
            (Zone::Public, "192.0.2.1 172.32.0.1 2001:db8::1"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(Zone::of(address.parse().unwrap(), &[credential]), zone, "{address}");
            }
        }
    }
}
