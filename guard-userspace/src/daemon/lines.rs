//! Reads lines from a Unix socket, each with the sender that the kernel vouches for.

use std::cell::Cell;
use std::io::{self, IoSliceMut};
use std::mem::{self, MaybeUninit};

use anyhow::{Result, ensure};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;

const CHUNK: usize = 16 << 10;
/// Anyone may send a line this long. A longer one costs the daemon real time and memory.
const SHORT: usize = 64 << 10;
/// How many of the longest lines one client may have under way, over all its connections.
pub const LONGEST_LINES_AT_ONCE: usize = 4;
/// While all clients together hold more, each gets room for one.
pub const MOST_HELD_BY_ALL: usize = 128 << 20;

thread_local! {
    static HELD_BY_ALL: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    pub pid: u32,
    pub uid: u32,
}

pub struct Line {
    pub bytes: Vec<u8>,
    pub sender: Sender,
}

pub struct Lines<'a> {
    stream: UnixStream,
    limit: usize,
    /// The bytes that all connections of this client hold.
    held: &'a Cell<usize>,
    /// Received but not yet looked at, from `taken` on. The kernel never joins two senders' bytes in one read.
    chunk: Vec<u8>,
    taken: usize,
    chunk_sender: Option<Sender>,
    partial: Vec<u8>,
    partial_sender: Option<Sender>,
    /// The bytes of the line that was handed out last, which count until it has been answered.
    lent: usize,
    skipping: bool,
}

impl<'a> Lines<'a> {
    /// `stream` must have `SO_PASSCRED` set.
    pub fn new(stream: UnixStream, limit: usize, held: &'a Cell<usize>) -> Self {
        Self {
            stream,
            limit,
            held,
            chunk: Vec::new(),
            taken: 0,
            chunk_sender: None,
            partial: Vec::new(),
            partial_sender: None,
            lent: 0,
            skipping: false,
        }
    }

    /// `None` once the peer has closed the connection. `admit` hears of a line as it grows past the short ones.
    /// After an error, the rest of that line is skipped.
    pub async fn next(&mut self, admit: impl Fn(Sender) -> Result<()>) -> Option<Result<Line>> {
        self.take_back();
        loop {
            if self.taken == self.chunk.len() && self.receive().await.ok()? == 0 {
                // A last line needs no newline.
                let sender = self.partial_sender?;
                return Some(Ok(Line { bytes: self.take_partial(), sender }));
            }
            let sender = self.chunk_sender?;
            let rest = &self.chunk[self.taken..];
            let end = memchr::memchr(b'\n', rest);
            let piece = &rest[..end.unwrap_or(rest.len())];
            self.taken += piece.len() + usize::from(end.is_some());
            if self.skipping {
                self.skipping = end.is_none();
                continue;
            }
            if let Err(fault) = self.check(sender, piece.len(), &admit) {
                self.take_partial();
                self.take_back();
                self.skipping = end.is_none();
                return Some(Err(fault));
            }
            self.partial.extend_from_slice(piece);
            self.partial_sender = Some(sender);
            self.held.set(self.held.get() + piece.len());
            HELD_BY_ALL.set(HELD_BY_ALL.get() + piece.len());
            if end.is_some() {
                return Some(Ok(Line { bytes: self.take_partial(), sender }));
            }
        }
    }

    pub async fn send(&mut self, mut line: Vec<u8>) -> io::Result<()> {
        line.push(b'\n');
        self.stream.write_all(&line).await
    }

    fn check(
        &self,
        sender: Sender,
        more: usize,
        admit: impl Fn(Sender) -> Result<()>,
    ) -> Result<()> {
        let (limit, length) = (self.limit, self.partial.len() + more);
        ensure!(
            self.partial_sender.is_none_or(|first| first == sender),
            "two processes wrote parts of one line\n  fix: give each process its own connection"
        );
        ensure!(
            length <= limit,
            "the line is longer than {limit} bytes\n  fix: send less in one message"
        );
        let lines = if HELD_BY_ALL.get() > MOST_HELD_BY_ALL { 1 } else { LONGEST_LINES_AT_ONCE };
        ensure!(
            length <= CHUNK || self.held.get() <= lines * limit,
            "too many long lines are under way at once\n  fix: finish one, then send this again"
        );
        if (self.partial.len()..length).contains(&SHORT) { admit(sender) } else { Ok(()) }
    }

    fn take_partial(&mut self) -> Vec<u8> {
        self.lent += self.partial.len();
        self.partial_sender = None;
        mem::take(&mut self.partial)
    }

    fn take_back(&mut self) {
        self.held.set(self.held.get() - self.lent);
        HELD_BY_ALL.set(HELD_BY_ALL.get() - mem::take(&mut self.lent));
    }

    async fn receive(&mut self) -> io::Result<usize> {
        let Self { stream, chunk, chunk_sender, taken, .. } = self;
        let read = || {
            let mut bytes = [0; CHUNK];
            // With room for the credentials alone, the kernel drops any descriptors that were sent along.
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            let length = recvmsg(&*stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
            chunk.clear();
            chunk.extend_from_slice(&bytes[..length]);
            *taken = 0;
            // The end of the stream comes with credentials that name no process.
            if length > 0 {
                *chunk_sender = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmCredentials(from) => Some(Sender {
                        pid: from.pid.as_raw_pid().unsigned_abs(),
                        uid: from.uid.as_raw(),
                    }),
                    _ => None,
                });
            }
            Ok(length)
        };
        stream.async_io(Interest::READABLE, read).await
    }
}

impl Drop for Lines<'_> {
    fn drop(&mut self) {
        self.take_partial();
        self.take_back();
    }
}
