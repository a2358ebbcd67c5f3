//! The way to an HTTP server, and the bodies that pass either way.

use std::fmt::Display;
use std::mem;

use anyhow::Result;
use axum::http::header::{self, HeaderMap};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use url::Url;

use super::{MAX_MESSAGE, too_large};
use crate::channel::json::{JsonText, Outline};

const MOST_REDIRECTS: usize = 5;

pub struct UpstreamRequest {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
}

impl UpstreamRequest {
    /// Follows redirects within the origin. The headers hold the client's token, so it follows no other.
    pub async fn send(
        mut self,
        client: &reqwest::Client,
        body: Bytes,
    ) -> Result<reqwest::Response> {
        self.headers.insert(header::ACCEPT_ENCODING, header::HeaderValue::from_static("identity"));
        let mut hops = 0..MOST_REDIRECTS;
        loop {
            let request =
                client.request(self.method.clone(), self.url.clone()).headers(self.headers.clone());
            let response =
                request.body(body.clone()).send().await.map_err(reqwest::Error::without_url)?;
            match self.redirected(&response).filter(|_| hops.next().is_some()) {
                Some(next) => self.url = next,
                None => return Ok(response),
            }
        }
    }

    fn redirected(&self, response: &reqwest::Response) -> Option<Url> {
        let keeps_method = match response.status().as_u16() {
            307 | 308 => true,
            301..=303 => self.method == Method::GET,
            _ => false,
        };
        let location = response.headers().get(header::LOCATION).filter(|_| keeps_method)?;
        let next = secured(self.url.join(location.to_str().ok()?).ok()?, &self.url);
        (next.origin() == self.url.origin()).then_some(next)
    }
}

/// A server behind a proxy that ends TLS often names itself with `http`.
pub fn secured(mut named: Url, server: &Url) -> Url {
    if server.scheme() == "https" && named.host() == server.host() && named.port() == server.port()
    {
        _ = named.set_scheme("https");
    }
    named
}

/// The upstream's path, or the request's where the upstream has none. In the query, the upstream's parameters win.
pub fn target(upstream: &Url, path: &str, query: Option<&str>) -> Url {
    let mut target = upstream.clone();
    if upstream.path() == "/" {
        target.set_path(path);
    }
    let Some(own) = upstream.query() else {
        target.set_query(query);
        return target;
    };
    let is_new = |pair: &&str| {
        let name = url::form_urlencoded::parse(pair.as_bytes()).next();
        name.is_some_and(|(name, _)| upstream.query_pairs().all(|(own, _)| own != name))
    };
    let added = query.unwrap_or_default().split('&').filter(is_new);
    target.set_query(Some(&Vec::from_iter([own].into_iter().chain(added)).join("&")));
    target
}

pub fn reply(status: StatusCode, message: &impl Display) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], message.to_string()).into_response()
}

pub struct UnreadBody {
    pub outline: JsonText,
    pub cause: String,
    pub status: StatusCode,
}

/// Reads on past the limit, keeping nothing, because a sender that is cut off never sees the answer.
pub async fn read_body<E>(
    chunks: impl Stream<Item = Result<Bytes, E>>,
) -> Result<Bytes, UnreadBody> {
    let mut chunks = std::pin::pin!(chunks);
    let (mut body, mut outline, mut size) = (Vec::new(), Outline::default(), 0);
    while let Some(chunk) = chunks.next().await {
        let Ok(chunk) = chunk else {
            let (outline, cause) = (Outline::of(&body), "it was cut short".into());
            return Err(UnreadBody { outline, cause, status: StatusCode::BAD_REQUEST });
        };
        size += chunk.len();
        body.extend_from_slice(&chunk);
        if size > MAX_MESSAGE {
            outline.push(&mem::take(&mut body));
        }
        if size > 4 * MAX_MESSAGE {
            break;
        }
    }
    if size > MAX_MESSAGE {
        let status = StatusCode::PAYLOAD_TOO_LARGE;
        return Err(UnreadBody { outline: outline.finish(), cause: too_large(), status });
    }
    Ok(body.into())
}
