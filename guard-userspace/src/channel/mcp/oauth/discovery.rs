//! Finds a server's OAuth documents, with the checks that a client would make of them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use bytes::Bytes;
use serde_json::{Map, Value};
use url::{Host, Url};

use crate::channel::http;
use crate::channel::mcp::upstream::UpstreamRequest;

/// The most bytes of a document, or of a request or an answer that is part of a sign-in.
pub const MAX_DOCUMENT: usize = 1 << 20;
const SIGN_IN_DEADLINE: Duration = Duration::from_secs(30);

pub const RESOURCE_DOCUMENT: &str = "/.well-known/oauth-protected-resource";
pub const SERVER_DOCUMENTS: [&str; 2] =
    ["/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"];

pub type OauthDocument = Map<String, Value>;

/// Whether the proxy goes where the server sends it. A certificate keeps a name from leading to a local service.
fn may_reach(upstream: &Url, url: &Url) -> bool {
    let is_named = matches!(url.host(), Some(Host::Domain(_))) && !http::is_loopback(url);
    let is_beside =
        url.host() == upstream.host() || (http::is_loopback(upstream) && http::is_loopback(url));
    match url.scheme() {
        "https" => is_named || is_beside,
        "http" => is_beside && upstream.scheme() == "http",
        _ => false,
    }
}

pub async fn fetch(
    upstream: &Url,
    request: UpstreamRequest,
    body: Bytes,
) -> Result<(StatusCode, HeaderMap, Vec<u8>)> {
    ensure!(
        may_reach(upstream, &request.url),
        "the server names an address that is neither on its host nor a name with HTTPS"
    );
    let client = http::upstream_client(&request.url, None)?;
    let whole = async {
        let (mut response, mut bytes) = (request.send(&client, body).await?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            bytes.extend(chunk);
            ensure!(
                bytes.len() <= MAX_DOCUMENT,
                "an answer is larger than {} MiB",
                MAX_DOCUMENT >> 20
            );
        }
        Ok((response.status(), http::end_to_end(response.headers()), bytes))
    };
    tokio::time::timeout(SIGN_IN_DEADLINE, whole).await.context("no answer came in time")?
}

/// The first that has `field`. An outage is an error, since a client takes a missing document for an older server.
async fn first_document(
    upstream: &Url,
    urls: Vec<Url>,
    field: &str,
) -> Result<Option<OauthDocument>> {
    let mut outage = Ok(None);
    for url in urls {
        let headers =
            HeaderMap::from_iter([(header::ACCEPT, HeaderValue::from_static("application/json"))]);
        let found =
            fetch(upstream, UpstreamRequest { method: Method::GET, url, headers }, Bytes::new())
                .await;
        let found = found.and_then(|(status, _, body)| {
            let is_down = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
            ensure!(!is_down, "a request for metadata got {status}");
            let document = serde_json::from_slice::<OauthDocument>(&body).ok();
            Ok(document.filter(|it| status.is_success() && it.contains_key(field)))
        });
        match found {
            Ok(None) => {}
            Ok(Some(_)) => return found,
            Err(_) => outage = found,
        }
    }
    outage
}

fn at(url: &Url, path: &str) -> Option<Url> {
    Url::parse(&format!("{}{path}", url.origin().ascii_serialization())).ok()
}

/// RFC 9728. `hint` is the address that the server's challenge gave.
pub async fn resource_document(server: &Url, hint: Option<Url>) -> Result<Option<OauthDocument>> {
    let paths = [server.path(), server.path().trim_end_matches('/'), ""];
    let usual =
        paths.into_iter().filter_map(|path| at(server, &format!("{RESOURCE_DOCUMENT}{path}")));
    let mut urls = Vec::from_iter(hint.into_iter().chain(usual));
    urls.dedup();
    first_document(server, urls, "resource").await
}

/// RFC 8414, and then OpenID Connect's two places.
pub async fn server_document(upstream: &Url, issuer: &str) -> Result<Option<OauthDocument>> {
    let issuer = Url::parse(issuer).context("the issuer is not an address")?;
    let (path, [oauth, openid]) = (issuer.path().trim_end_matches('/'), SERVER_DOCUMENTS);
    let paths = [format!("{oauth}{path}"), format!("{openid}{path}"), format!("{path}{openid}")];
    let mut urls = Vec::from_iter(paths.iter().filter_map(|path| at(&issuer, path)));
    urls.dedup();
    first_document(upstream, urls, "token_endpoint").await
}

/// Otherwise a server could have the user sign in for another, and be sent that token.
pub fn covers(resource: &str, server: &Url) -> bool {
    let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
    Url::parse(resource)
        .is_ok_and(|it| it.origin() == server.origin() && folder(server).starts_with(&folder(&it)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_server_cannot_send_the_proxy_to_a_local_or_plain_address() {
        let reaches = |url: &str| {
            may_reach(&"https://mcp.example/mcp".parse().unwrap(), &url.parse().unwrap())
        };
        assert!(reaches("https://login.example/token") && reaches("https://mcp.example:8443/"));
        for url in [
            "http://login.example/",
            "http://mcp.example/",
            "https://localhost/",
            "https://192.0.2.1/",
            "file:///a",
        ] {
            assert!(!reaches(url), "{url}");
        }
    }

    #[test]
    fn a_resource_covers_only_servers_at_or_below_it() {
        let server = "https://a.example/one/mcp".parse().unwrap();
        let resources = [
            "https://a.example",
            "https://a.example/one/mcp/",
            "https://a.example/on",
            "https://b.example",
        ];
        assert_eq!(resources.map(|it| covers(it, &server)), [true, true, false, false]);
    }
}
