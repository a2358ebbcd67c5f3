//! The model gateway: a proxy for a model API that judges the calls in replies and the results in requests.

pub mod api;
mod exchange;
mod fault;
pub mod filter;
mod forgotten;
mod history;
mod limits;
mod session;
mod sessions;
mod stream;
mod upstream;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::serve::IncomingStream;
use futures_util::{Stream, StreamExt};
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::http;
use api::Judge;
use exchange::{ModelExchange, Runtime, TcpPeer};
pub use fault::Fault;
use limits::MAX_BODY;
use sessions::SessionTable;
use upstream::Route;
pub use upstream::Upstream;

/// How long the body of a request may take to arrive over loopback.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

struct Gateway {
    upstream: Upstream,
    sessions: Mutex<SessionTable>,
}

pub async fn serve(address: SocketAddr, upstream: Upstream) -> Result<()> {
    let gateway = Arc::new(Gateway { upstream, sessions: SessionTable::new() });
    let service = Router::new().fallback(handle).with_state(gateway);
    let service = service.into_make_service_with_connect_info::<SharedPeer>();
    Ok(axum::serve(http::listen(address).await?, service).await?)
}

#[derive(Clone)]
struct SharedPeer(Arc<Mutex<TcpPeer>>);

impl Connected<IncomingStream<'_, TcpListener>> for SharedPeer {
    fn connect_info(stream: IncomingStream<'_, TcpListener>) -> Self {
        // Otherwise a token could wait for the acknowledgement of the one before it.
        _ = stream.io().set_nodelay(true);
        let server = stream.io().local_addr().expect("an accepted socket has an address");
        Self(Arc::new(Mutex::new(TcpPeer::new(*stream.remote_addr(), server))))
    }
}

async fn handle(
    State(gateway): State<Arc<Gateway>>,
    ConnectInfo(SharedPeer(peer)): ConnectInfo<SharedPeer>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let outcome = async {
        let holds_key = gateway.upstream.holds_key();
        let runtime = blocking(move || Runtime::identify(peer, holds_key)).await?;
        let read = timeout(REQUEST_DEADLINE, collect(&mut body)).await;
        let body = read.map_err(|_| Fault::RequestCut)?.map_err(|_| Fault::RequestCut)?;
        relay(gateway, runtime, head, body.ok_or(Fault::RequestTooLarge)?).await
    };
    match outcome.await {
        Ok(response) => response,
        Err(fault) => {
            // A client that is still sending would see a reset, and not the reason.
            let drain = async { while let Some(Ok(_)) = body.next().await {} };
            _ = timeout(REQUEST_DEADLINE / 6, drain).await;
            fault.into_response()
        }
    }
}

async fn relay(
    gateway: Arc<Gateway>,
    runtime: Runtime,
    head: Parts,
    body: Bytes,
) -> Result<Response, Fault> {
    if head.headers.contains_key(header::SEC_WEBSOCKET_KEY) {
        return Err(Fault::WebSocket);
    }
    let url = gateway.upstream.url(&head.uri)?;
    let (exchange, body) = match Route::of(&head.method, &url) {
        Route::Model(api) => {
            let (gateway, headers) = (gateway.clone(), head.headers.clone());
            blocking(move || ModelExchange::open(gateway, runtime, api, &headers, body)).await?
        }
        Route::WithoutTools => (None, body),
        Route::Unknown => {
            runtime.tolerate(Fault::UnknownRoute)?;
            (None, body)
        }
    };

    let reply = gateway.upstream.send(head.method, url, &head.headers, body).await?;
    let (status, headers) = (reply.status(), http::end_to_end(reply.headers()));
    let body = match exchange {
        Some(exchange) if status.is_success() && exchange.expects_events(&headers) => {
            stream::relay(exchange, reply)
        }
        Some(mut exchange) if status.is_success() => {
            let body = collect(reply.bytes_stream()).await.map_err(Fault::upstream)?;
            let body = body.ok_or(Fault::ReplyTooLarge)?;
            blocking(move || exchange.whole_reply(body)).await?.into()
        }
        Some(exchange) if status.is_redirection() => {
            exchange.tolerate(Fault::Redirect)?;
            Body::from_stream(reply.bytes_stream())
        }
        _ => Body::from_stream(reply.bytes_stream()),
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

/// All of a body, or nothing if it is larger than [`MAX_BODY`].
async fn collect<E>(
    mut chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
) -> Result<Option<Bytes>, E> {
    let mut body = Vec::new();
    while let Some(chunk) = chunks.next().await {
        body.extend_from_slice(&chunk?);
        if body.len() > MAX_BODY {
            return Ok(None);
        }
    }
    Ok(Some(body.into()))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
