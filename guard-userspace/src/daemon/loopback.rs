//! Finds the processes at the two ends of a loopback TCP connection.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// The processes that hold the client's end, provided that `acceptor` holds the server's. `likely` are tried first.
pub fn clients(
    acceptor: u32,
    client: SocketAddr,
    server: SocketAddr,
    likely: &[u32],
) -> Result<Vec<u32>> {
    let read = |name| fs::read_to_string(format!("/proc/{acceptor}/net/{name}"));
    let table: String = ["tcp", "tcp6"].into_iter().flat_map(read).collect();
    let accepted = inode(&table, server, client).is_some_and(|inode| holds(acceptor, inode));
    ensure!(accepted, "the sender holds no connection from {client} to {server}");
    let inode = inode(&table, client, server).context("the client is not on this host")?;
    if let Some(&pid) = likely.iter().find(|&&pid| holds(pid, inode)) {
        return Ok(vec![pid]);
    }
    let pids = fs::read_dir("/proc")?.flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter(|&pid| holds(pid, inode)).collect())
}

fn holds(pid: u32, inode: u64) -> bool {
    let socket = format!("socket:[{inode}]");
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|fd| fs::read_link(fd.path()).is_ok_and(|link| link == Path::new(&socket)))
}

fn inode(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u64> {
    let is = |field, wanted: SocketAddr| {
        address(field) == Some((wanted.ip().to_canonical(), wanted.port()))
    };
    table.lines().find_map(|line| {
        let mut fields = line.split_ascii_whitespace().skip(1);
        let matches = is(fields.next()?, local) && is(fields.next()?, remote);
        // A connection that has closed lingers with inode zero.
        fields.nth(6)?.parse().ok().filter(|&inode| matches && inode != 0)
    })
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn address(field: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = field.split_once(':')?;
    let mut bytes = hex::decode(words).ok()?;
    for word in bytes.as_chunks_mut::<4>().0 {
        *word = u32::from_be_bytes(*word).to_ne_bytes();
    }
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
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
