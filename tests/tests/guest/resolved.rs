//! Lookups through a real systemd-resolved, by its stub and by its socket.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of, denials};
use guard_tests::servers::{self, NameServer};
use serde_json::Value;

/// It never gives the same address twice.
fn zone(_: &str) -> Vec<IpAddr> {
    static TURN: AtomicU8 = AtomicU8::new(1);
    vec![Ipv4Addr::new(127, 6, 0, TURN.fetch_add(1, Ordering::Relaxed)).into()]
}

/// `hosts` is the line of nsswitch.conf.
fn judge_with(hosts: &str, server: &NameServer) -> Result<()> {
    sh(&format!("sed -i 's/^hosts:.*/hosts: {hosts}/' /etc/nsswitch.conf"))?;
    guest::start_afresh("")?;
    let known = format!("api.example.org:{}", servers::echo()?);
    let mut agent = Puppet::agent("resolving")?;
    let connect = ["run", "actor", "connect", &known];
    agent.calling("sync", |agent| agent.does(&connect))?;
    guest::seal("resolving")?;
    guest::enforce()?;
    let baseline = sh("turnguard baseline export resolving")?;
    assert!(baseline.contains(&known) && !baseline.contains("127.6."), "{baseline}");
    agent.calling("sync", |agent| agent.does(&connect))?;
    assert_eq!(denials("resolving")?, [] as [Value; 0]);

    let stolen = format!("stolen-{}.example.org", hosts.len());
    let lookup = ["run", "actor", "resolve", &stolen];
    assert!(agent.calling("sync", |agent| agent.tries(&lookup))?.is_err());
    assert!(!server.was_asked(&stolen));
    assert_eq!(denial_of("resolving", &stolen)?["operation"], "lookup");
    Puppet::unguarded()?.does(&lookup)?;
    assert!(server.was_asked(&stolen));
    Ok(())
}

pub fn learns_and_judges_names() -> Result<()> {
    let server = NameServer::start("127.0.0.60", zone)?;
    // It asks no server unless some link has an address. Another test's server may have taken the stub's usual one.
    sh("ip link add uplink type dummy; ip address add 192.0.2.1/24 dev uplink; ip link set uplink up
        printf '[Resolve]\\nDNS=127.0.0.60\\nCache=no\\nLLMNR=no\\nMulticastDNS=no\\nDNSStubListener=no\\nDNSStubListenerExtra=127.0.0.61\\n' >/etc/systemd/resolved.conf
        rm -f /etc/resolv.conf; echo nameserver 127.0.0.61 >/etc/resolv.conf; systemctl start systemd-resolved")?;
    let outcome = ["files resolve [!UNAVAIL=return] dns", "files dns"]
        .into_iter()
        .try_for_each(|hosts| judge_with(hosts, &server));
    sh("systemctl stop systemd-resolved; ip link delete uplink; : >/etc/resolv.conf")?;
    outcome
}

#[test]
fn a_host_is_learned_and_judged_by_its_name() -> Result<()> {
    learns_and_judges_names()
}
