//! The gate: a fanotify group at which opens of credentials and start-up files wait, on a host that enforces without BPF LSM.
//!
//! A probe that the kernel cannot skip judges each open as it is queued. This only passes the verdict on, so it waits for nothing.

#![expect(unsafe_code, reason = "fanotify has no safe wrapper")]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::{ptr, thread};

use anyhow::{Context, Result};
use aya::maps::{Array, MapData};
use libc::fanotify_event_metadata;

use super::pins;

/// The kernel opens each file for the listener, and denies the waiting open if that fails. On other filesystems it can,
/// as when a file server distrusts root. These are ext4, XFS, btrfs, tmpfs, ramfs, overlay, ZFS, F2FS and bcachefs.
const LOCAL_FILESYSTEMS: [u32; 9] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x8584_58f6,
    0x794c_7630,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0xca45_1a4e,
];
/// Each one that is read holds a descriptor until it is answered.
const EVENTS_AT_ONCE: usize = 64;

pub struct Gate(Arc<File>);

impl Gate {
    /// It listens until the process ends, and holds no file yet.
    pub fn new() -> Result<Self> {
        // A queue that is full would let opens through.
        let flags = libc::FAN_CLASS_CONTENT
            | libc::FAN_CLOEXEC
            | libc::FAN_REPORT_TID
            | libc::FAN_UNLIMITED_QUEUE
            | libc::FAN_UNLIMITED_MARKS;
        // Otherwise anyone with a lease on a file could make the listener wait.
        let opening = libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the call takes only numbers, and returns a new descriptor that nothing else owns.
        let group = match unsafe { libc::fanotify_init(flags, opening.cast_unsigned()) } {
            -1 => return Err(io::Error::last_os_error()).context("cannot start fanotify"),
            // SAFETY: as above.
            number => Arc::new(unsafe { File::from_raw_fd(number) }),
        };
        let (own, refused) = (Arc::clone(&group), pins::open("REFUSED")?);
        thread::Builder::new().name("gate".to_owned()).spawn(move || listen(&own, &refused))?;
        Ok(Self(group))
    }

    /// Makes opens of this file wait or, for a folder, those of the files directly in it. `handle` may be an `O_PATH` one.
    pub fn hold(&self, handle: impl AsFd) -> io::Result<()> {
        if !LOCAL_FILESYSTEMS.contains(&(rustix::fs::fstatfs(&handle)?.f_type as u32)) {
            return Ok(());
        }
        let path = format!("/proc/self/fd/{}\0", handle.as_fd().as_raw_fd());
        self.mark(libc::FAN_MARK_ADD, libc::FAN_OPEN_PERM | libc::FAN_EVENT_ON_CHILD, Some(&path))
    }

    pub fn release_all(&self) -> io::Result<()> {
        self.mark(libc::FAN_MARK_FLUSH, 0, None)
    }

    fn mark(&self, action: u32, events: u64, path: Option<&str>) -> io::Result<()> {
        let path = path.map_or(ptr::null(), |path| path.as_ptr().cast());
        // SAFETY: the path is null, or ends in a NUL and outlives the call.
        match unsafe {
            libc::fanotify_mark(self.0.as_raw_fd(), action, events, libc::AT_FDCWD, path)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn listen(mut group: &File, refused: &Array<MapData, u64>) {
    const SIZE: usize = size_of::<fanotify_event_metadata>();
    let mut buffer = [0; EVENTS_AT_ONCE * SIZE];
    loop {
        // An error is that of one event, whose open the kernel has then denied.
        let length = group.read(&mut buffer).unwrap_or(0);
        for bytes in buffer[..length].as_chunks::<SIZE>().0 {
            // SAFETY: the record is made of integers, and this group's events have nothing after it.
            let event: fanotify_event_metadata =
                unsafe { ptr::read_unaligned(bytes.as_ptr().cast()) };
            if event.fd < 0 {
                continue;
            }
            // SAFETY: the kernel opened it for this listener alone.
            let file = unsafe { OwnedFd::from_raw_fd(event.fd) };
            let thread = event.pid.cast_unsigned();
            let word = refused.get(&(thread / u64::BITS), 0).unwrap_or(u64::MAX);
            let verdict = if word >> (thread % u64::BITS) & 1 == 0 {
                libc::FAN_ALLOW
            } else {
                libc::FAN_DENY
            };
            // It fails only if the opener was killed meanwhile.
            let _ =
                group.write([file.as_raw_fd().to_ne_bytes(), verdict.to_ne_bytes()].as_flattened());
        }
    }
}
