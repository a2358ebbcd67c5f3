//! What the channels that proxy HTTP share.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::header::{self, HeaderMap};
use tokio::net::TcpListener;
use url::{Host, Url};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// The headers of one hop, the length, and an offer of compression.
const NOT_PASSED_ON: &str = "accept-encoding,connection,content-length,expect,host,keep-alive,\
    proxy-authenticate,proxy-authorization,te,trailer,transfer-encoding,upgrade";

/// Listens on loopback, and says where on stderr, since the port may have been left to the kernel.
pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    ensure!(
        address.ip().is_loopback(),
        "cannot listen on {address}: it is not a loopback address\n  fix: use --listen 127.0.0.1:{}",
        address.port()
    );
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}

/// A client that follows no redirect, and reaches a loopback upstream directly whatever `HTTP_PROXY` says.
/// `timeout` is how long the upstream may stay silent.
pub fn upstream_client(upstream: &Url, timeout: Option<Duration>) -> Result<reqwest::Client> {
    ensure!(
        matches!(upstream.scheme(), "http" | "https"),
        "the upstream is not an HTTP address\n  fix: start it with http:// or https://"
    );
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_DEADLINE)
        .tls_built_in_root_certs(upstream.scheme() == "https");
    if let Some(timeout) = timeout {
        builder = builder.read_timeout(timeout);
    }
    let builder = if is_loopback(upstream) { builder.no_proxy() } else { builder };
    builder.build().context("cannot set up the HTTP client")
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The headers to pass on, either way.
pub fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let mut kept = headers.clone();
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    for name in listed.chain([NOT_PASSED_ON]).flat_map(|names| names.split(',')) {
        kept.remove(name.trim());
    }
    kept
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = content_type.and_then(|value| value.split(';').next());
    essence.is_some_and(|essence| essence.trim().eq_ignore_ascii_case("text/event-stream"))
}
