//! Whether the process that made a connection still runs. The pid that a socket reports may be another's by now.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// `None` before Linux 6.5, which cannot tell.
pub fn is_peer_running(connection: &UnixStream) -> Option<bool> {
    match peer_pidfd(connection) {
        Ok(process) => {
            let mut ended = [PollFd::new(&process, PollFlags::IN)];
            Some(poll(&mut ended, Some(&Timespec::default())) == Ok(0))
        }
        Err(error) => (error.raw_os_error() != Some(libc::ENOPROTOOPT)).then_some(false),
    }
}

#[expect(unsafe_code, reason = "no safe wrapper reads SO_PEERPIDFD")]
fn peer_pidfd(connection: &UnixStream) -> io::Result<OwnedFd> {
    let (mut pidfd, mut length) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    let (socket, value) = (connection.as_raw_fd(), (&raw mut pidfd).cast());
    // SAFETY: `value` points to `length` bytes. On success they hold a new descriptor, which nothing else owns.
    unsafe {
        match libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERPIDFD, value, &mut length) {
            0 => Ok(OwnedFd::from_raw_fd(pidfd)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
