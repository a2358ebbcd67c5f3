//! What the NRI plugin tells the node's pod: one line of JSON on a connection, answered by a refusal or null.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use guard_engine::pods::Container;
use guard_engine::story::Pod;
use serde::{Deserialize, Serialize};
use turnguard::paths;

#[derive(Serialize, Deserialize)]
pub enum PluginNotice {
    /// The list of containers has changed.
    Changed,
    /// This one is new in the list, and waits.
    Starting(Container),
    /// Audit lets this one start, though it can never be enrolled.
    Unguarded(Pod, String),
}

pub fn socket() -> PathBuf {
    paths::node_folder().join("node.sock")
}

impl PluginNotice {
    pub fn send(&self) -> Result<UnixStream> {
        let mut stream =
            UnixStream::connect(socket()).context("its pod on this node is not running")?;
        stream.write_all((serde_json::to_string(self)? + "\n").as_bytes())?;
        Ok(stream)
    }

    pub fn ask(&self, patience: Duration) -> Result<()> {
        let (stream, mut line) = (self.send()?, String::new());
        stream.set_read_timeout(Some(patience))?;
        let read = BufReader::new(stream).read_line(&mut line).ok();
        let answer: Option<Option<String>> = read.and_then(|_| serde_json::from_str(&line).ok());
        answer
            .context("its pod on this node did not answer in time")?
            .map_or(Ok(()), |it| Err(anyhow!(it)))
    }
}
