//! Finds the processes at the two ends of a loopback TCP connection.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use procfs::net::TcpNetEntry;
use procfs::process::Process;

/// The processes that hold the client's end, provided that `acceptor` holds the server's. `likely` are tried first.
pub fn clients(
    acceptor: u32,
    client: SocketAddr,
    server: SocketAddr,
    likely: &[u32],
) -> Result<Vec<u32>> {
    let tables = Process::new(acceptor.cast_signed()).map(|it| [it.tcp(), it.tcp6()]);
    let table: Vec<_> = tables.into_iter().flatten().flatten().flatten().collect();
    let accepted = inode(&table, server, client).is_some_and(|inode| holds(acceptor, inode));
    ensure!(accepted, "the sender holds no connection from {client} to {server}");
    let inode = inode(&table, client, server).context("the client is not on this host")?;
    if let Some(&pid) = likely.iter().find(|&&pid| holds(pid, inode)) {
        return Ok(vec![pid]);
    }
    let pids = procfs::process::all_processes()?.flatten().map(|it| it.pid.cast_unsigned());
    Ok(pids.filter(|&pid| holds(pid, inode)).collect())
}

/// It may run for every process, and `procfs` would make four system calls for each descriptor.
fn holds(pid: u32, inode: u64) -> bool {
    let socket = format!("socket:[{inode}]");
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|link| link == Path::new(&socket)))
}

fn inode(table: &[TcpNetEntry], local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let ends = |entry: &TcpNetEntry| [entry.local_address, entry.remote_address].map(plain);
    // A connection that has closed lingers with inode zero.
    let open = table.iter().find(|it| ends(it) == [local, remote].map(plain) && it.inode != 0);
    open.map(|entry| entry.inode)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_the_acceptor_of_a_connection_learns_its_client() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let _client = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        let (me, parent) = (std::process::id(), std::os::unix::process::parent_id());
        assert!(clients(me, client, server, &[]).unwrap().contains(&me));
        assert!(clients(parent, client, server, &[]).is_err());
    }
}
