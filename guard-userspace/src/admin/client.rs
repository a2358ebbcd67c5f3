//! One request and its answer.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use super::{Envelope, Request, VERSION};
use crate::paths;

const PATIENCE: Duration = Duration::from_secs(120);

/// `T` is the answer that the request's documentation names.
pub fn ask<T: DeserializeOwned>(request: Request) -> Result<T> {
    let path = paths::admin_socket();
    let mut socket = UnixStream::connect(&path).map_err(|error| {
        let fix = match error.kind() {
            std::io::ErrorKind::PermissionDenied => "run this outside any agent",
            _ => "start it with `systemctl start turnguard`",
        };
        anyhow!("cannot reach the daemon at {}: {error}\n  fix: {fix}", path.display())
    })?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut line = serde_json::to_vec(&Envelope { v: VERSION, request })?;
    line.push(b'\n');
    // A daemon that refuses a request early still says why.
    let sent = socket.write_all(&line);
    line.clear();
    let received = BufReader::new(socket).read_until(b'\n', &mut line);
    if !line.ends_with(b"\n") {
        sent.and(received).context("the daemon did not answer")?;
    }
    ensure!(
        line.ends_with(b"\n"),
        "the daemon stopped before it answered\n  fix: see `journalctl -u turnguard`, and try again"
    );
    let answer: Result<T, String> = serde_json::from_slice(&line).map_err(|error| {
        anyhow!("cannot read the daemon's answer: {error}\n  fix: after an upgrade, run `systemctl restart turnguard`")
    })?;
    answer.map_err(anyhow::Error::msg)
}
