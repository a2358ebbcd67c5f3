//! The model gateway: a proxy for a model API that judges the calls in replies and the results in requests.

mod amazon;
pub mod api;
mod exchange;
mod fault;
pub mod filter;
mod follow_up;
mod forgotten;
pub mod frame;
mod history;
mod limits;
mod request;
mod route;
mod runtime;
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
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::serve::IncomingStream;
use futures_util::{Stream, StreamExt};
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::http;
use api::Judge;
use exchange::ModelExchange;
pub use fault::Fault;
use follow_up::FollowUp;
use frame::Framing;
use limits::MAX_BODY;
use route::Route;
use runtime::{Runtime, TcpPeer};
use sessions::SessionTable;
pub use upstream::Upstream;

/// How long the body of a request may take to arrive over loopback.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

struct Gateway {
    upstream: Upstream,
    sessions: Mutex<SessionTable>,
    /// How often the model is asked again within one request.
    retries: u8,
}

pub async fn serve(address: SocketAddr, upstream: Upstream, retries: u8) -> Result<()> {
    let gateway = Arc::new(Gateway { upstream, sessions: SessionTable::new(), retries });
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
        let read = timeout(REQUEST_DEADLINE, collect(&mut body, MAX_BODY)).await;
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
    let follow_up = |is_streamed| FollowUp {
        gateway: gateway.clone(),
        url: url.clone(),
        headers: head.headers.clone(),
        is_streamed,
        client: None,
    };
    let (exchange, body) = match Route::of(&head.method, &url) {
        Route::Model(api, is_streamed) => {
            let follow_up = follow_up(is_streamed);
            blocking(move || ModelExchange::open(follow_up, runtime, api, body)).await?
        }
        Route::Stored(id) => {
            let follow_up = follow_up(false);
            (Some(blocking(move || ModelExchange::retrieve(follow_up, runtime, id)).await), body)
        }
        Route::WithoutTools => (None, body),
        Route::Unknown => {
            blocking(move || runtime.tolerate(Fault::UnknownRoute)).await?;
            (None, body)
        }
    };

    let reply = gateway.upstream.send(head.method, url, &head.headers, body).await?;
    let (status, headers) = (reply.status(), http::end_to_end(reply.headers()));
    let body = match exchange {
        Some(mut exchange) if status.is_success() => {
            match framing_of(&headers, exchange.follow_up.is_streamed) {
                Some(framing) => stream::relay(exchange, framing, reply),
                None => {
                    let body = collect(reply.bytes_stream(), MAX_BODY).await;
                    let body = body.map_err(Fault::upstream)?.ok_or(Fault::ReplyTooLarge)?;
                    blocking(move || exchange.whole_reply(body)).await?.into()
                }
            }
        }
        Some(exchange) => {
            let is_redirect = status.is_redirection();
            blocking(move || if is_redirect { exchange.tolerate(Fault::Redirect) } else { Ok(()) })
                .await?;
            Body::from_stream(reply.bytes_stream())
        }
        None => Body::from_stream(reply.bytes_stream()),
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

/// `None` for a reply in one piece. Some servers stream without saying so, and some answer a request for a stream whole.
fn framing_of(reply: &HeaderMap, wants_stream: bool) -> Option<Framing> {
    let kind =
        reply.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    if kind.contains("amazon.eventstream") {
        return Some(Framing::Amazon);
    }
    (http::is_event_stream(reply) || (wants_stream && !kind.contains("json")))
        .then_some(Framing::ServerSent)
}

/// All of a body, or nothing if it is larger than `most_bytes`.
async fn collect<E>(
    mut chunks: impl Stream<Item = Result<Bytes, E>> + Unpin,
    most_bytes: usize,
) -> Result<Option<Bytes>, E> {
    let mut body = Vec::new();
    while let Some(chunk) = chunks.next().await {
        body.extend_from_slice(&chunk?);
        if body.len() > most_bytes {
            return Ok(None);
        }
    }
    Ok(Some(body.into()))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
