//! The processes that have connected to the agents' socket. Only those are enrolled, because a label on any other would let
//! the daemon stop it, or read the arguments and the environment of its children.

use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lru::LruCache;

use crate::kernel::{lasting_id, parent_of};

/// Past this many, the process that connected first must connect again to enrol.
const MAX_VISITORS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Visitors(LruCache<u64, ()>);

impl Visitors {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_VISITORS))
    }

    /// A socket keeps the name that it was bound to, which differs from `socket` by its extension.
    pub fn introduce(&mut self, connection: &UnixStream, socket: &Path) -> Result<()> {
        let (own, other) = (connection.local_addr()?, connection.peer_addr()?);
        let is_ours = |name: &Path| name.with_extension("") == socket.with_extension("");
        // A socket that somebody else listens on has a name.
        ensure!(
            own.as_pathname().is_some_and(is_ours) && other.is_unnamed(),
            "this connection was not accepted on the agents' socket"
        );
        let pid = rustix::net::sockopt::socket_peercred(connection)?.pid;
        let id = lasting_id(pid.as_raw_pid().unsigned_abs()).context("the process is gone")?;
        self.0.put(id, ());
        Ok(())
    }

    /// A child may use the connection that its parent made.
    pub fn check(&self, pid: u32) -> Result<()> {
        let ids = [Some(pid), parent_of(pid)].map(|pid| lasting_id(pid?));
        ensure!(
            ids.iter().flatten().any(|id| self.0.contains(id)),
            "process {pid} has not connected to the agents' socket\n  fix: enrol on a new connection"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn only_a_connection_accepted_on_the_agents_socket_lets_its_process_enrol() {
        let (folder, me) = (tempfile::tempdir().unwrap(), std::process::id());
        let ends = |name: &str| {
            let listener = UnixListener::bind(folder.path().join(name)).unwrap();
            let client = UnixStream::connect(folder.path().join(name)).unwrap();
            (listener.accept().unwrap().0, client)
        };
        let (socket, mut visitors) = (folder.path().join("agent.sock"), Visitors::new());
        let ((accepted, client), (elsewhere, _client)) = (ends("agent.new"), ends("admin.new"));
        for false_proof in [&client, &elsewhere, &UnixStream::pair().unwrap().0] {
            assert!(visitors.introduce(false_proof, &socket).is_err());
        }
        assert!(visitors.check(me).is_err());
        visitors.introduce(&accepted, &socket).unwrap();
        visitors.check(me).unwrap();
        assert!(visitors.check(std::os::unix::process::parent_id()).is_err());
    }
}
