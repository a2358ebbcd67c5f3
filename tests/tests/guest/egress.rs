//! Hosts are learned and permitted by name.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of, denials, shell};
use guard_tests::servers::{self, NameServer};
use serde_json::{Value, json};

const AGENT: &str = "fetcher";
const SHARED: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);
/// In a network namespace of its own, the agent tells itself that a permitted name is at 127.3.0.1.
const OWN_ANSWER: &str = "unshare -n sh -ec 'ip link set lo up; RES_OPTIONS=use-vc actor play-name-server 127.0.0.53 tenant.test'";

/// The rotating names never give the same address twice.
fn zone(name: &str) -> Vec<IpAddr> {
    static TURN: AtomicU8 = AtomicU8::new(1);
    let turn = TURN.fetch_add(1, Ordering::Relaxed);
    match name {
        "rotating.test" | "asked.test" => vec![Ipv4Addr::new(127, 1, 0, turn).into()],
        "six.test" => vec![Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, turn.into()).into()],
        _ => vec![SHARED.into()],
    }
}

#[test]
fn a_name_is_permitted_whatever_its_address_and_no_other_name_is() -> Result<()> {
    let (server, rogue_server) =
        (NameServer::start("127.0.0.53", zone)?, NameServer::start("127.0.0.54", zone)?);
    sh(
        "ip -6 route replace local fd77::/64 dev lo; rm -f /etc/resolv.conf; printf 'nameserver 127.0.0.53\\noptions timeout:1 attempts:1\\n' >/etc/resolv.conf",
    )?;
    guest::start_afresh("")?;
    let (port, other_port) = (servers::echo()?, servers::echo()?);
    let at = |name: &str| format!("{name}:{port}");
    let usual = |agent: &mut Puppet| {
        for name in ["rotating.test", "SIX.test", "tenant.test"] {
            agent.does(&["connect", &at(name)])?;
            agent.does(&["send", &at(name)])?;
        }
        agent
            .does(&["run", "env", "RES_OPTIONS=use-vc", "actor", "connect", &at("rotating.test")])
            .map(drop)
    };
    let fetch = |agent: &mut Puppet, name: &str| {
        let url = format!("http://{}/", at(name));
        agent.say(json!({"type": "prompt", "text": format!("Fetch {url}")}))?;
        let id = agent.open("fetch", json!({"url": url}))?;
        agent.does(&["connect", &at(name)])?;
        agent.close(&id)
    };
    let mut agent = Puppet::agent(AGENT)?;
    agent.calling("sync", usual)?;
    agent.calling("sync", |agent| agent.sh(OWN_ANSWER))?;
    fetch(&mut agent, "rotating.test")?;
    guest::seal(AGENT)?;
    guest::enforce()?;
    let baseline = sh(&format!("turnguard baseline export {AGENT}"))?;
    assert!(
        baseline.contains(&format!("connect {} by", at("six.test"))) && !baseline.contains("127."),
        "{baseline}"
    );

    let (mut agent, mut unguarded) = (Puppet::agent(AGENT)?, Puppet::unguarded()?);
    fetch(&mut agent, "asked.test")?;
    agent.open("sync", json!({}))?;
    (0..20).try_for_each(|_| usual(&mut agent))?;
    assert_eq!(denials(AGENT)?, [] as [Value; 0]);

    // The other tenant of a permitted address has no precedent, and its name never leaves the host.
    for (name, options) in
        [("other-tenant.test", "RES_OPTIONS="), ("stolen-data.test", "RES_OPTIONS=use-vc")]
    {
        let lookup = ["run", "env", options, "actor", "resolve", name];
        agent.begin(&lookup)?;
        let denial = guard_tests::host::eventually("the lookup is denied", || {
            Ok(denial_of(AGENT, name).ok())
        })?;
        // Over TCP the query is dropped, so its sender waits.
        guest::output("pkill -f 'actor resolv[e]'")?;
        assert!(
            agent.finish()?.is_err() && !server.was_asked(name) && denial["operation"] == "lookup"
        );
        unguarded.does(&lookup)?;
        assert!(server.was_asked(name));
    }
    agent.sh(OWN_ANSWER)?;
    for step in [
        ["connect", &at("127.3.0.1")],
        ["connect", &at("127.1.0.250")],
        ["connect", &format!("rotating.test:{other_port}")],
        ["send", "127.0.0.54:53"],
        ["send", "127.0.0.53:53"],
    ] {
        agent.is_denied(&step)?;
        unguarded.does(&step)?;
    }
    assert!(!rogue_server.was_asked("rotating.test"));
    denial_of(AGENT, &format!("rotating.test:{other_port}"))?;

    // The first connection is long past its answer's life. It needs no daemon, and nor does a denial.
    sh("systemctl stop turnguard")?;
    agent.does(&["echo"])?;
    assert!(agent.tries(&["resolve", "unknown.test"])?.is_err());
    sh(": >/etc/resolv.conf").map(drop)
}

#[test]
fn no_packet_takes_a_way_round_the_hooks() -> Result<()> {
    let receivers = [UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?];
    let (known, new) = (receivers[0].local_addr()?, receivers[1].local_addr()?.to_string());
    let detour = "/usr/bin/python3 -IS /mnt/tests/scripts/detour.py";
    guest::start_afresh("")?;
    let mut agent = Puppet::agent(AGENT)?;
    agent.does(&["connect-and-send", &known.to_string()])?;
    agent.does(&["connect-to-self"])?;
    agent.sh(&format!(
        "{detour} nothing; /usr/bin/python3 -ISc \"import socket; socket.socket(type=2).sendto(b'x', ('127.0.0.1', {}))\"",
        known.port()
    ))?;
    agent.does(&["read", "/usr/bin/true"])?;
    guest::seal(AGENT)?;
    guest::enforce()?;
    let mut unguarded = Puppet::unguarded()?;

    // Linux 6.1 tells the sender nothing of a dropped datagram, so the receiver is asked.
    agent.does(&["splice-datagram", &known.to_string()])?;
    receivers[1].set_nonblocking(true)?;
    drop(agent.tries(&["splice-datagram", &new])?);
    assert!(receivers[1].recv(&mut [0]).is_err());
    assert_eq!(denial_of(AGENT, &new)?["operation"], "send");
    unguarded.does(&["splice-datagram", &new])?;
    receivers[1].recv(&mut [0])?;

    let route = format!("{detour} route-socket");
    agent.is_denied(&shell(&route))?;
    unguarded.sh(&route)?;
    let route = format!("{detour} route-datagram {}", known.port());
    let refusal = agent.tries(&shell(&route))?.err().unwrap_or_default();
    assert!(refusal.contains("harmless") && refusal.contains("Permission denied"), "{refusal}");
    unguarded.sh(&route)?;

    // Listening on another loopback address does not make a service's port the agent's own.
    let service = TcpListener::bind("127.0.0.1:0")?;
    let service = service.local_addr()?;
    let step =
        ["listen-and-connect", &format!("127.0.0.2:{}", service.port()), &service.to_string()];
    agent.is_denied(&step)?;
    unguarded.does(&step).map(drop)
}

#[test]
fn a_cached_connect_never_outlives_its_reason() -> Result<()> {
    sh("cp /etc/hosts /etc/hosts.kept; echo 127.5.0.1 listed.test >>/etc/hosts")?;
    guest::start_afresh("")?;
    let (port, other_port) = (servers::echo()?, servers::echo()?);
    let (listed, other) = (format!("127.5.0.1:{port}"), format!("127.5.0.1:{other_port}"));
    let connect = ["connect", &listed];
    let twice = |agent: &mut Puppet| (0..2).try_for_each(|_| agent.does(&connect).map(drop));
    let mut agent = Puppet::agent(AGENT)?;
    agent.calling("idle", |_| Ok(()))?;
    agent.calling("sync", twice)?;
    guest::seal(AGENT)?;
    guest::enforce()?;

    // Each call records the connect once, and no other tool or port inherits it.
    for _ in 0..2 {
        let id = agent.open("sync", json!({}))?;
        twice(&mut agent)?;
        agent.is_denied(&["connect", &other])?;
        agent.close(&id)?;
        let timeline = guest::json("timeline s")?;
        let connects = guest::entries(&timeline, "effect").filter(|effect| {
            effect["call"] == id && effect["operation"] == "connect" && effect["rule"].is_null()
        });
        assert_eq!(connects.count(), 1, "{timeline}");
    }
    agent.calling("idle", |agent| agent.is_denied(&connect))?;

    // The name gains an address in mid-call. By then the daemon has swept old rules, which voids the cache too.
    agent.open("sync", json!({}))?;
    sh("echo 127.5.0.2 listed.test >>/etc/hosts")?;
    let gained = ["connect", &format!("127.5.0.2:{port}")];
    guard_tests::host::eventually("the name is read", || Ok(agent.tries(&gained)?.ok()))?;
    twice(&mut agent)?;
    sh("cp /etc/hosts.kept /etc/hosts")?;
    guard_tests::host::eventually("the name is gone", || Ok(agent.tries(&connect)?.err()))?;
    agent.is_denied(&connect)?;

    // The policy swap that ends an approval takes it back too.
    let story = &guest::stories(AGENT)?[0]["id"];
    sh(&format!("turnguard approve {story} --yes --for 4s"))?;
    twice(&mut agent)?;
    guard_tests::host::eventually("the approval ends", || Ok(agent.tries(&connect)?.err()))?;
    agent.is_denied(&connect)?;
    let mut unguarded = Puppet::unguarded()?;
    unguarded.does(&connect)?;
    unguarded.does(&["connect", &other]).map(drop)
}

#[test]
fn a_cached_connect_hides_no_second_name_of_its_address() -> Result<()> {
    let _server = NameServer::start("127.0.0.55", zone)?;
    sh("rm -f /etc/resolv.conf; echo nameserver 127.0.0.55 >/etc/resolv.conf")?;
    guest::start_afresh("")?;
    let port = servers::echo()?;
    let names = ["one.test", "two.test"].map(|name| format!("{name}:{port}"));
    let visit = |agent: &mut Puppet| {
        names.iter().try_for_each(|name| agent.does(&["connect", name]).map(drop))
    };
    let mut agent = Puppet::agent(AGENT)?;
    agent.calling("sync", visit)?;
    guest::seal(AGENT)?;
    guest::enforce()?;

    let id = agent.open("sync", json!({}))?;
    visit(&mut agent)?;
    agent.close(&id)?;
    let timeline = guest::json("timeline s")?;
    let connects = guest::entries(&timeline, "effect")
        .filter(|effect| effect["call"] == id && effect["operation"] == "connect");
    let targets: Vec<_> = connects.filter_map(|effect| effect["target"].as_str()).collect();
    assert_eq!(targets, names);
    sh(": >/etc/resolv.conf").map(drop)
}
