//! The hooks on packets are only where agents are, and no agent gets a lookup out from elsewhere.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::host::eventually;
use guard_tests::puppet::{Puppet, denial_of};
use guard_tests::servers::NameServer;

const AGENT: &str = "watched";
const WATCHES: &str = "/sys/fs/bpf/turnguard/v1/watches";

fn zone(_: &str) -> Vec<IpAddr> {
    vec![Ipv4Addr::new(127, 7, 0, 1).into()]
}

/// How many of the two hooks the packets of this cgroup pass.
fn hooks_on(cgroup: &str) -> Result<usize> {
    Ok(sh(&format!("bpftool cgroup show /sys/fs/cgroup/{cgroup} effective"))?
        .matches("packet_")
        .count())
}

fn agent_in(cgroup: &str) -> Result<Puppet> {
    Puppet::start(&format!(
        "mkdir -p /srv/{AGENT} /sys/fs/cgroup/{cgroup}; echo 0 >/sys/fs/cgroup/{cgroup}/cgroup.procs
        cd /srv/{AGENT}; exec turnguard run --agent {AGENT} -- actor"
    ))
}

#[test]
fn packets_are_read_only_where_agents_are_and_a_moved_agent_gains_nothing() -> Result<()> {
    let server = NameServer::start("127.0.0.70", zone)?;
    sh("rm -f /etc/resolv.conf; printf 'nameserver 127.0.0.70\\noptions timeout:1 attempts:1\\n' >/etc/resolv.conf
        mkdir -p /sys/fs/cgroup/unwatched")?;
    guest::reset("")?;
    let mut first = agent_in("watched")?;
    first.does(&["resolve", "known.test"])?;
    assert_eq!([hooks_on("watched")?, hooks_on("unwatched")?], [2, 0]);
    // No agent has the egress proxy, so no connect of the host passes its probes.
    assert!(!sh("bpftool cgroup show /sys/fs/cgroup")?.contains("egress_connect"));
    guest::seal(AGENT)?;
    guest::enforce()?;

    drop(first);
    eventually("the cgroup is removed", || Ok(fs::remove_dir("/sys/fs/cgroup/watched").ok()))?;
    let mut turn = 0;
    let mut agent = eventually("its watch is dropped", || {
        turn += 1;
        let agent = agent_in(&format!("later-{turn}"))?;
        Ok((fs::read_dir(WATCHES)?.count() == turn).then_some(agent))
    })?;
    agent.does(&["resolve", "known.test"])?;
    assert!(agent.tries(&["resolve", "first.test"])?.is_err() && !server.was_asked("first.test"));
    denial_of(AGENT, "first.test")?;

    // With no helper to follow it, it can look nothing up.
    let pid = agent.does(&["pid"])?;
    sh(&format!("systemctl stop turnguard; echo {pid} >/sys/fs/cgroup/unwatched/cgroup.procs"))?;
    assert!(agent.tries(&["resolve", "second.test"])?.is_err() && !server.was_asked("second.test"));
    assert!(agent.tries(&["resolve", "known.test"])?.is_err() && hooks_on("unwatched")? == 0);
    Puppet::unguarded()?.does(&["resolve", "second.test"])?;
    assert!(server.was_asked("second.test"));

    guest::systemctl("start turnguard")?;
    assert_eq!(denial_of(AGENT, "127.0.0.70:53")?["rule"], "self_protection");
    eventually("the whole host is watched", || Ok((hooks_on("")? == 2).then_some(())))?;
    eventually("it resolves again", || Ok(agent.tries(&["resolve", "known.test"])?.ok()))?;
    assert!(agent.tries(&["resolve", "third.test"])?.is_err() && !server.was_asked("third.test"));
    denial_of(AGENT, "third.test")?;
    assert_eq!(hooks_on(&format!("later-{turn}"))?, 2);
    drop(agent);
    sh(": >/etc/resolv.conf").map(drop)
}
