//! The processes that have connected to the agents' socket. Only those are enrolled, because a label on any other would let
//! the daemon stop it, or read the arguments and the environment of its children.

use std::fs;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lru::LruCache;

use crate::kernel::{is_peer_running, lasting_id, parent_of};

/// Past this many, the process that connected first must connect again to enrol.
const MAX_VISITORS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Visitors {
    known: LruCache<u64, ()>,
    helper: u32,
    /// Absent where the daemon shares its user with agents.
    daemon_user: Option<u32>,
}

impl Visitors {
    pub fn new(helper: u32, daemon_user: Option<u32>) -> Self {
        Self { known: LruCache::new(MAX_VISITORS), helper, daemon_user }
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
        let peer = rustix::net::sockopt::socket_peercred(connection)?;
        let id = self.identify(peer.pid.as_raw_pid().unsigned_abs(), peer.uid.as_raw())?;
        // A process that runs after its id was read has had that pid throughout.
        ensure!(is_peer_running(connection) != Some(false), "the process is gone");
        self.known.put(id, ());
        Ok(())
    }

    /// A connection keeps its maker's pid after that process has ended, when any other can have it.
    fn identify(&self, pid: u32, user: u32) -> Result<u64> {
        ensure!(Some(user) != self.daemon_user, "the daemon's user cannot run an agent");
        let id = lasting_id(pid).context("the process is gone")?;
        let is_same_user = fs::metadata(format!("/proc/{pid}")).is_ok_and(|it| it.uid() == user);
        ensure!(is_same_user, "process {pid} is not of the user who connected");
        Ok(id)
    }

    /// A child may use the connection that its parent made.
    pub fn check(&self, pid: u32) -> Result<()> {
        let is_helper = fs::exists(format!("/proc/{}/task/{pid}", self.helper))?;
        ensure!(!is_helper, "the helper cannot be enrolled");
        let ids = [Some(pid), parent_of(pid)].map(|pid| lasting_id(pid?));
        ensure!(
            ids.iter().flatten().any(|id| self.known.contains(id)),
            "process {pid} has not connected to the agents' socket\n  fix: enrol on a new connection"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::process::Command;

    use super::*;

    #[test]
    fn only_a_connection_accepted_on_the_agents_socket_lets_its_process_enrol() {
        let (folder, me) = (tempfile::tempdir().unwrap(), std::process::id());
        let ends = |name: &str| {
            let listener = UnixListener::bind(folder.path().join(name)).unwrap();
            let client = UnixStream::connect(folder.path().join(name)).unwrap();
            (listener.accept().unwrap().0, client)
        };
        let (socket, mut visitors) = (folder.path().join("agent.sock"), Visitors::new(1, None));
        let ((accepted, client), (elsewhere, _client)) = (ends("agent.new"), ends("admin.new"));
        for false_proof in [&client, &elsewhere, &UnixStream::pair().unwrap().0] {
            assert!(visitors.introduce(false_proof, &socket).is_err());
        }
        assert!(visitors.check(me).is_err());
        visitors.introduce(&accepted, &socket).unwrap();
        visitors.check(me).unwrap();
        assert!(visitors.check(std::os::unix::process::parent_id()).is_err());
    }

    #[test]
    fn the_daemons_user_another_users_pid_and_the_helpers_threads_are_refused() {
        let (me, user) = (std::process::id(), rustix::process::geteuid().as_raw());
        assert!(Visitors::new(1, Some(user)).identify(me, user).is_err());
        let mut visitors = Visitors::new(me, None);
        assert!(visitors.identify(me, user + 1).is_err());
        visitors.known.put(lasting_id(parent_of(me).unwrap()).unwrap(), ());
        for task in [me, rustix::thread::gettid().as_raw_pid().unsigned_abs()] {
            assert!(visitors.check(task).unwrap_err().to_string().contains("helper"));
        }
    }

    #[test]
    fn a_process_that_has_ended_is_not_introduced_although_its_pid_is_in_use() {
        use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("agent.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let connect = ["-MIO::Socket::UNIX", "-e", "IO::Socket::UNIX->new(Peer => shift)"];
        let mut child = Command::new("perl").args(connect).arg(&socket).spawn().unwrap();
        let accepted = listener.accept().unwrap().0;
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), unreaped).unwrap();
        let can_tell = is_peer_running(&UnixStream::pair().unwrap().0).is_some();
        assert_eq!(Visitors::new(1, None).introduce(&accepted, &socket).is_err(), can_tell);
        child.wait().unwrap();
    }
}
