//! Frames between the daemon and the helper: a length, so much JSON, and any descriptors.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_FRAME: usize = 16 << 20;
const HEADER: usize = size_of::<u32>();
const CONTROL: usize = rustix::cmsg_space!(ScmRights(8));

pub struct Wire(pub UnixStream);

impl Wire {
    pub fn send(&mut self, value: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        let mut frame = vec![0; HEADER];
        serde_json::to_writer(&mut frame, value)?;
        let length = checked(frame.len() - HEADER)?;
        frame[..HEADER].copy_from_slice(&(length as u32).to_ne_bytes());
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let fits =
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors));
        ensure!(fits, "too many descriptors for one frame");
        let bytes = [IoSlice::new(&frame)];
        let sent = retry_on_intr(|| sendmsg(&self.0, &bytes, &mut control, SendFlags::NOSIGNAL))?;
        Ok(self.0.write_all(&frame[sent..])?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<OwnedFd>)> {
        let (mut header, mut space) = ([0; HEADER], [MaybeUninit::uninit(); CONTROL]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let bytes = &mut [IoSliceMut::new(&mut header)];
        let first =
            retry_on_intr(|| recvmsg(&self.0, bytes, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        self.0.read_exact(&mut header[first.bytes..])?;
        let mut json = vec![0; checked(u32::from_ne_bytes(header) as usize)?];
        self.0.read_exact(&mut json)?;
        Ok((serde_json::from_slice(&json)?, descriptors))
    }
}

fn checked(length: usize) -> Result<usize> {
    ensure!(length <= MAX_FRAME, "more than {MAX_FRAME} bytes cannot pass to or from the helper");
    Ok(length)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;

    use super::*;

    fn pair() -> [Wire; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(Wire)
    }

    #[test]
    fn queued_frames_each_keep_their_own_descriptors() {
        let ([mut near, mut far], file) = (pair(), File::open("/").unwrap());
        for count in [0, 2, 0, 1] {
            near.send(&count, &vec![file.as_fd(); count]).unwrap();
        }
        for count in [0, 2, 0, 1] {
            let (said, descriptors) = far.receive::<usize>().unwrap();
            assert_eq!((said, descriptors.len()), (count, count));
        }
        drop(near);
        assert!(far.receive::<usize>().is_err());
    }

    #[test]
    fn a_frame_past_the_limit_is_neither_sent_nor_taken() {
        let [mut near, mut far] = pair();
        assert!(near.send(&"x".repeat(MAX_FRAME), &[]).is_err());
        near.send(&"next", &[]).unwrap();
        assert_eq!(far.receive::<String>().unwrap().0, "next");
        near.0.write_all(&u32::MAX.to_ne_bytes()).unwrap();
        assert!(far.receive::<String>().unwrap_err().to_string().contains("cannot pass"));
    }
}
