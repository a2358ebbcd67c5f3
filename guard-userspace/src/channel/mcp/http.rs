//! The proxy for Streamable HTTP.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::extract::connect_info::{ConnectInfo, Connected};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
use axum::response::Response;
use axum::serve::IncomingStream;
use serde_json::Value;
use tokio::net::TcpListener;
use url::Url;

use super::clients::{ClientLink, HttpClients};
use super::exchange::{HttpExchange, McpProxy};
use super::upstream::{self, UnreadBody, UpstreamRequest, read_body, reply};
use super::wire::{self, Code};
use crate::channel::http;

pub async fn serve(clients: HttpClients, address: SocketAddr, upstream: Url) -> Result<()> {
    let proxy = Arc::new(McpProxy::new(clients, upstream)?);
    let service = Router::new().fallback(handle).with_state(proxy);
    let service = service.into_make_service_with_connect_info::<ClientLink>();
    Ok(axum::serve(http::listen(address).await?, service).await?)
}

impl Connected<IncomingStream<'_, TcpListener>> for ClientLink {
    fn connect_info(stream: IncomingStream<'_, TcpListener>) -> Self {
        _ = stream.io().set_nodelay(true);
        let server = stream.io().local_addr().expect("an accepted socket has an address");
        Self::new(*stream.remote_addr(), server)
    }
}

pub(super) async fn handle(
    State(proxy): State<Arc<McpProxy>>,
    ConnectInfo(link): ConnectInfo<ClientLink>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let mut headers = http::end_to_end(&head.headers);
    let host = head.headers.get(header::HOST);
    let origin = host.and_then(loopback_origin);
    if let Some(host) = host.filter(|_| origin.is_none()) {
        // This may be DNS rebinding. A local server is passed the name, to refuse it itself. A remote one would never see it.
        if !http::is_loopback(&proxy.upstream) {
            let text = "turnguard serves only requests addressed to loopback";
            return reply(StatusCode::FORBIDDEN, &wire::error(&Value::Null, Code::Refused, text));
        }
        headers.insert(header::HOST, host.clone());
    }
    let body = match read_body(body.into_data_stream()).await {
        Ok(body) => body,
        Err(UnreadBody { outline, cause, status }) => {
            return reply(status, &wire::unrelayed_request(&outline, Code::Invalid, &cause));
        }
    };
    if let Some(response) = proxy.sign_in.serve(origin.as_deref(), &head, &body).await {
        return response;
    }
    let url = upstream::target(&proxy.upstream, head.uri.path(), head.uri.query());
    let request = UpstreamRequest { method: head.method, url, headers };
    let mut response = HttpExchange::new(proxy.clone(), link, &request).run(request, body).await;
    if let Some(origin) = origin {
        proxy.sign_in.localize_challenges(&origin, head.uri.path(), response.headers_mut());
    }
    response
}

/// The proxy's origin as the client spells it.
fn loopback_origin(host: &HeaderValue) -> Option<String> {
    let url = Url::parse(&format!("http://{}", host.to_str().ok()?)).ok()?;
    http::is_loopback(&url).then(|| url.origin().ascii_serialization())
}
