//! `turnguard gateway`: a proxy for a model API.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use url::Url;

use super::input;
use crate::channel::gateway::{self, Upstream};

/// Each streamed reply takes a thread.
const MAX_THREADS: usize = 4096;

#[derive(clap::Args)]
pub struct GatewayArgs {
    /// The loopback address to serve, such as 127.0.0.1:8940
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// The model API, such as https://api.openai.com
    #[arg(long, value_name = "URL")]
    upstream: Url,
    /// Send the API key in this file, so that agents need only a placeholder
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Give up on an upstream that has been silent this long
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// When every call of a reply is denied, tell the model and ask it again, up to this often
    #[arg(long, value_name = "COUNT", default_value_t = 3)]
    retries: u8,
}

pub fn run(args: GatewayArgs) -> Result<()> {
    let key = args.key_file.as_deref().map(input::text).transpose()?;
    let timeout = Duration::from_secs(args.timeout.into());
    let upstream = Upstream::new(args.upstream, key.as_deref(), timeout)?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(MAX_THREADS).enable_all().build()?;
    runtime.block_on(gateway::serve(args.listen, upstream, args.retries))
}
