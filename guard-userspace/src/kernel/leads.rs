//! Attaches the probes that lead connections to the egress proxy. Every connect on the host passes them, so they wait until an
//! agent has the proxy.

use std::fs::{self, File};

use anyhow::{Context, Result};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSockAddr, CgroupSockAddrAttachType};
use guard_common::policy::state;

use super::cgroups::CGROUP_ROOT;
use super::pins::{self, StateMap};

pub const PROGRAMS: [(&str, CgroupSockAddrAttachType); 2] = [
    ("egress_connect4", CgroupSockAddrAttachType::Connect4),
    ("egress_connect6", CgroupSockAddrAttachType::Connect6),
];

/// They then stay until the probes are unloaded.
pub fn require() -> Result<()> {
    let mut state = StateMap::open()?;
    if state.get(state::LEADS)? == 0 {
        attach().context("cannot attach the probes for the egress proxy")?;
    }
    state.set(state::LEADS, 1)
}

/// Puts the programs that were just pinned in the place of those that are attached, if any are.
pub fn renew() -> Result<()> {
    if StateMap::open()?.get(state::LEADS)? == 0 { Ok(()) } else { attach() }
}

fn attach() -> Result<()> {
    let (root, folder) = (File::open(CGROUP_ROOT)?, pins::folder("leads"));
    fs::create_dir_all(&folder)?;
    for (name, hook) in PROGRAMS {
        let mut program = CgroupSockAddr::from_pin(pins::folder("programs").join(name), hook)?;
        let link = program.attach(&root, CgroupAttachMode::Single)?;
        let link = FdLink::try_from(program.take_link(link)?)?;
        pins::pin_over(&folder.join(name), |pin| Ok(link.pin(pin).map(drop)?))?;
    }
    Ok(())
}
