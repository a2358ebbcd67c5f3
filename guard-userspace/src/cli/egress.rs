//! `turnguard egress`: the egress proxy.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use rustix::net::sockopt::socket_acceptconn;

use crate::egress::{self, ProxyRole};
use crate::kernel::heap;

pub fn run() -> Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    ensure!(
        socket_acceptconn(&socket) == Ok(true),
        "systemd gives the proxy its socket\n  fix: give an agent `egress = \"proxy\"`, and run `systemctl reload turnguard`"
    );
    // No other process of its user may read its memory, and a crash leaves no copy of it.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    heap::keep_buffers();
    egress::serve(TcpListener::from(socket), ProxyRole::Proxy)
}
