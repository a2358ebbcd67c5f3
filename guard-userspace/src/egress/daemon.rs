//! The proxy's end of its socket to the daemon: one JSON object a line, each answered by one line.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Mutex;
use std::time::Duration;

use guard_engine::egress::{Outbound, ProxyClient};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::locks::locked;
use crate::paths;

const PATIENCE: Duration = Duration::from_secs(5);
const IDLE_LINES: usize = 16;

#[derive(Serialize, Deserialize)]
pub enum ProxyQuestion {
    /// Who has made this connection? The answer is a [`ProxiedConnection`](crate::kernel::ProxiedConnection).
    Who { client: SocketAddrV4, server: SocketAddrV4 },
    /// The answer is a [`Passage`](guard_engine::egress::Passage).
    May { client: Box<ProxyClient>, outbound: Outbound, is_done: bool },
}

#[derive(Default)]
pub struct DaemonLines(Mutex<Vec<BufReader<UnixStream>>>);

/// A flag that cannot be looked up counts as set.
pub fn is_enforcing() -> bool {
    paths::enforce_flag().try_exists().unwrap_or(true)
}

impl DaemonLines {
    /// The inner error is the daemon's refusal.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        question: &ProxyQuestion,
    ) -> io::Result<Result<T, String>> {
        let question = serde_json::to_string(question)? + "\n";
        let asking = async {
            loop {
                let kept = locked(&self.0).pop();
                let was_kept = kept.is_some();
                match self.exchange(kept, &question).await {
                    // The daemon may have restarted since, or be restarting now.
                    Err(_) if was_kept => {}
                    Err(_) if is_enforcing() => sleep(PATIENCE / 50).await,
                    answer => return answer,
                }
            }
        };
        Ok(serde_json::from_str(&timeout(PATIENCE, asking).await??)?)
    }

    async fn exchange(
        &self,
        kept: Option<BufReader<UnixStream>>,
        question: &str,
    ) -> io::Result<String> {
        let mut line = match kept {
            Some(line) => line,
            None => BufReader::new(UnixStream::connect(paths::egress_socket()).await?),
        };
        let mut answer = String::new();
        line.write_all(question.as_bytes()).await?;
        if line.read_line(&mut answer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut idle = locked(&self.0);
        idle.truncate(IDLE_LINES - 1);
        idle.push(line);
        Ok(answer)
    }
}
