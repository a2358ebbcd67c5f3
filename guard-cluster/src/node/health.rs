//! Answers the kubelet's probes.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, bail};
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use turnguard::admin::Request;

use super::ClusterNode;
use super::daemon::ask;
use crate::host::PluginClaim;

const PORT: u16 = 9465;

/// Any pod can reach this port, and must not be able to flood the daemon through it.
static ASKING: Semaphore = Semaphore::const_new(1);

pub async fn serve(node: Arc<ClusterNode>) -> Result<Infallible> {
    let routes = Router::new()
        .route("/livez", get(is_alive))
        .route("/readyz", get(is_ready))
        .with_state(node);
    let listener = match TcpListener::bind(("::", PORT)).await {
        Ok(listener) => listener,
        // The node has no IPv6.
        Err(_) => TcpListener::bind(("0.0.0.0", PORT)).await?,
    };
    axum::serve(listener, routes).await?;
    bail!("the probes are no longer answered")
}

/// A daemon that hangs makes this time out. One that has ended is started again without the kubelet.
async fn is_alive(State(node): State<Arc<ClusterNode>>) -> StatusCode {
    if node.has_daemon.load(Ordering::Relaxed) {
        let _turn = ASKING.acquire().await;
        let _ = ask::<serde_json::Value>(Request::HostKey).await;
    }
    StatusCode::OK
}

async fn is_ready(State(node): State<Arc<ClusterNode>>) -> Result<(), (StatusCode, &'static str)> {
    match (node.has_daemon.load(Ordering::Relaxed), PluginClaim::is_current()) {
        (true, true) => Ok(()),
        (false, _) => Err((StatusCode::SERVICE_UNAVAILABLE, "the daemon is not ready")),
        (_, false) => Err((StatusCode::SERVICE_UNAVAILABLE, "the NRI plugin is not connected")),
    }
}
