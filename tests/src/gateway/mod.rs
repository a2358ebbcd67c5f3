//! The real gateway between a private daemon and a scripted model server.

mod model;
mod wire;

use std::fs::{self, File};
use std::process::Child;

use anyhow::Result;

pub use model::{Model, Reply, Request};
pub use wire::{Api, Turn};

use crate::host::{Host, eventually};

pub struct Gateway {
    process: Child,
    /// Such as `http://127.0.0.1:4000`.
    pub url: String,
}

impl Gateway {
    pub fn start(host: &Host, upstream: &str, options: &[&str]) -> Result<Self> {
        let log = host.path("gateway.log");
        let mut command =
            host.command(["gateway", "--listen", "127.0.0.1:0", "--upstream", upstream]);
        let process = command.args(options).stderr(File::create(&log)?).spawn()?;
        let mut gateway = Self { process, url: String::new() };
        gateway.url = eventually("the gateway listens", || {
            let log = fs::read_to_string(&log)?;
            let line = log.strip_prefix("listening on ").and_then(|rest| rest.split_once('\n'));
            Ok(line.map(|(url, _)| url.to_owned()))
        })?;
        Ok(gateway)
    }

    pub fn mib(&self, field: &str) -> Result<u64> {
        crate::proxy::mib(&self.process, field)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
