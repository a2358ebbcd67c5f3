//! The daemon's side: starts the helper, and asks it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Error, Result};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::request::HelperRequest;
use super::wire::Wire;
use crate::locks::locked;

const SILENT: &str = "cannot ask turnguard's helper\n  fix: see `journalctl -u turnguard`";

#[derive(Clone)]
pub struct Helper {
    /// The helper's standard input, which takes new lines. The helper ends when it closes.
    door: Arc<Mutex<Wire>>,
    quick: Arc<Mutex<HelperLine>>,
}

/// One thread of the helper serves it, so a slow request holds up no other line.
pub struct HelperLine(Wire);

impl HelperLine {
    fn open(door: &Mutex<Wire>) -> Result<Self> {
        let (near, far) = UnixStream::pair().context(SILENT)?;
        locked(door).send(&(), &[far.as_fd()]).context(SILENT)?;
        Ok(Self(Wire(near)))
    }

    pub fn exchange<T: DeserializeOwned>(
        &mut self,
        request: &HelperRequest,
        descriptors: &[BorrowedFd],
    ) -> Result<(T, Vec<OwnedFd>)> {
        self.0.send(request, descriptors).context(SILENT)?;
        let (answer, descriptors) = self.0.receive::<Result<T, String>>().context(SILENT)?;
        Ok((answer.map_err(Error::msg)?, descriptors))
    }
}

impl Helper {
    /// The helper gets the privileges that this process has now.
    pub fn spawn() -> Result<(Self, Child)> {
        let (near, far) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("turnguard").arg("helper").stdin(OwnedFd::from(far));
        let child =
            command.env_remove("NOTIFY_SOCKET").spawn().context("cannot start the helper")?;
        let door = Arc::new(Mutex::new(Wire(near)));
        let quick = Arc::new(Mutex::new(HelperLine::open(&door)?));
        Ok((Self { door, quick }, child))
    }

    pub fn line(&self) -> Result<HelperLine> {
        HelperLine::open(&self.door)
    }

    /// Blocks, so it is for requests that wait for no search and no network.
    pub fn ask<T: DeserializeOwned>(&self, request: &HelperRequest) -> Result<T> {
        self.exchange(request, &[]).map(|(answer, _)| answer)
    }

    /// Like [`ask`](Self::ask), with descriptors.
    pub fn exchange<T: DeserializeOwned>(
        &self,
        request: &HelperRequest,
        descriptors: &[BorrowedFd],
    ) -> Result<(T, Vec<OwnedFd>)> {
        locked(&self.quick).exchange(request, descriptors)
    }

    /// Waits on a line and a thread of its own. In a pool, a few slow enrolments would keep all others waiting.
    pub async fn ask_slowly<T: DeserializeOwned + Send + 'static>(
        &self,
        request: HelperRequest,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let (mut line, (done, answer)) = (self.line()?, oneshot::channel());
        thread::Builder::new().spawn(move || drop(done.send(line.exchange(&request, &[]))))?;
        answer.await?
    }
}
