//! A program in a terminal that a test reads and types into, in a guest.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::guest::sh;

const TMUX: &str = "tmux -u -S /run/test-terminal";
/// An emulated guest takes this long to start a large client on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(400);

pub struct Terminal;

impl Terminal {
    pub fn start(script: &str) -> Result<Self> {
        std::fs::write("/run/test-terminal.sh", format!("{script}\nsleep 999"))?;
        sh(&format!("{TMUX} new-session -d -x 200 -y 60 bash /run/test-terminal.sh"))?;
        Ok(Self)
    }

    /// What the screen shows, once it shows `text`.
    pub fn shows(&self, text: &str) -> Result<String> {
        let start = Instant::now();
        loop {
            let screen = sh(&format!("{TMUX} capture-pane -p"))?;
            if screen.contains(text) {
                return Ok(screen);
            }
            ensure!(start.elapsed() < PATIENCE, "the terminal does not show {text:?}:\n{screen}");
            thread::sleep(Duration::from_secs(2));
        }
    }

    /// A client takes a key that follows at once for part of a paste, or for one that was meant for what it showed before.
    pub fn press(&self, key: &str) -> Result<()> {
        sh(&format!("sleep 4; {TMUX} send-keys {key}")).map(drop)
    }

    pub fn types(&self, line: &str) -> Result<()> {
        sh(&format!("{TMUX} send-keys -l '{line}'"))?;
        self.shows(line)?;
        self.press("Enter")
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = sh(&format!("{TMUX} kill-server"));
    }
}
