//! Serves the metrics to Prometheus.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::executor::Shared;
use super::status;
use crate::helper::{Helper, HelperRequest};
use crate::report::metrics;

const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
/// Scrapes share the daemon's thread with decisions, so no more than 20 a second are taken.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct MetricsListener {
    address: Option<SocketAddr>,
    server: JoinSet<()>,
}

impl MetricsListener {
    /// Listens where the configuration says. A port that is taken is no reason to stop guarding, and is tried again
    /// each time.
    pub async fn follow(&mut self, shared: &Shared) {
        let wanted = shared.borrow().config.export.metrics;
        if wanted == self.address && !self.server.is_empty() {
            return;
        }
        self.server.shutdown().await;
        self.address = wanted;
        let error = match wanted {
            Some(address) => self.listen(address, Rc::clone(shared)).err(),
            None => None,
        };
        let known = &mut shared.borrow_mut().exporters.metrics_error;
        error.iter().filter(|_| error != *known).for_each(|error| tracing::error!("{error}"));
        *known = error;
    }

    fn listen(&mut self, address: SocketAddr, shared: Shared) -> Result<(), String> {
        let listener = bind(&shared.borrow().tracker.helper).map_err(|error| {
            format!("cannot serve metrics on {address}: {error:#}. It is tried again every few seconds: free the address, or change [export] and reload")
        })?;
        self.server.spawn_local(serve(listener, move || {
            let shared = shared.borrow();
            metrics::render(
                &status::of(&shared),
                &shared.exporters.dropped(),
                shared.refused_baselines.keys(),
            )
        }));
        Ok(())
    }
}

/// The helper binds it, since the port may be one of root's.
fn bind(helper: &Helper) -> anyhow::Result<TcpListener> {
    let ((), mut sockets) = helper.exchange(&HelperRequest::ListenForScrapes, &[])?;
    let socket = std::net::TcpListener::from(sockets.pop().context("the helper sent no socket")?);
    socket.set_nonblocking(true)?;
    Ok(TcpListener::from_std(socket)?)
}

async fn serve(listener: TcpListener, page: impl Fn() -> String + 'static) {
    let page = Rc::new(page);
    let mut connections = JoinSet::new();
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            let page = Rc::clone(&page);
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&request, &*page)))
            });
            let mut http = http1::Builder::new();
            let connection = http.keep_alive(false).serve_connection(TokioIo::new(stream), service);
            connections.spawn_local(timeout(PATIENCE, connection));
        }
        sleep(PAUSE).await;
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
    }
}

fn answer<B>(request: &Request<B>, page: &impl Fn() -> String) -> Response<String> {
    let (status, body) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, page()),
        _ => (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(metrics::CONTENT_TYPE));
    response
}
