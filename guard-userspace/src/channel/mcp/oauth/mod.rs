//! Lets a client sign in to a server that it knows only by the proxy's address.
//!
//! A client asks for a token for the address that it uses, and a server accepts only tokens for its own. So the proxy
//! stands in for the authorization server too, and exchanges the one address for the other. It keeps no token.

mod discovery;
mod flow;

use std::ops::Range;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use lru::LruCache;
use serde_json::{Value, json};
use url::Url;

use self::discovery::{MAX_DOCUMENT, RESOURCE_DOCUMENT, SERVER_DOCUMENTS};
use self::flow::{CALLBACK, FormPairs, MOST_SIGN_INS, OpenSignIns, SignInFlow};
use super::upstream::{self, UpstreamRequest, reply};
use crate::channel::lock;

/// Followed by a digest of the real issuer and resource, so that a client keeps each one's credentials apart.
const ISSUERS: &str = "/turnguard/oauth/";

#[derive(Clone)]
struct RealIssuer {
    issuer: String,
    resource: String,
}

pub struct SignIn {
    upstream: Url,
    /// By the server's path, where its latest challenge said that its metadata is.
    hints: Mutex<LruCache<String, Url>>,
    /// By the path that stands for each.
    issuers: Mutex<LruCache<String, RealIssuer>>,
    open: OpenSignIns,
}

impl SignIn {
    pub fn new(upstream: Url) -> Self {
        let (hints, issuers) = (LruCache::new(MOST_SIGN_INS), LruCache::new(MOST_SIGN_INS));
        Self {
            upstream,
            hints: Mutex::new(hints),
            issuers: Mutex::new(issuers),
            open: OpenSignIns::default(),
        }
    }

    /// Points the server's challenges at the proxy's own metadata.
    pub fn localize_challenges(&self, origin: &str, path: &str, headers: &mut HeaderMap) {
        let header::Entry::Occupied(mut challenges) = headers.entry(header::WWW_AUTHENTICATE)
        else {
            return;
        };
        let server = upstream::target(&self.upstream, path, None);
        for challenge in challenges.iter_mut() {
            let mut text = String::from_utf8_lossy(challenge.as_bytes()).into_owned();
            let Some(place) = metadata_parameter(&text) else { continue };
            if let Ok(hint) = server.join(text[place.clone()].trim_matches('"')) {
                lock(&self.hints).put(server.path().into(), upstream::secured(hint, &server));
            }
            let path = if path == "/" { "" } else { path };
            // Parsing escapes whatever in the path could end the quotation.
            let Ok(own) = Url::parse(&format!("{origin}{RESOURCE_DOCUMENT}{path}")) else {
                continue;
            };
            text.replace_range(place, &format!("\"{own}\""));
            HeaderValue::try_from(text).into_iter().for_each(|own| *challenge = own);
        }
    }

    /// `None` if the request is no part of a sign-in. `origin` is the proxy's, if the request is addressed to loopback.
    pub async fn serve(&self, origin: Option<&str>, head: &Parts, body: &[u8]) -> Option<Response> {
        let path = head.uri.path();
        let is_own = ["/.well-known/", ISSUERS, CALLBACK].iter().any(|it| path.starts_with(it))
            || matches!(path, "/authorize" | "/token" | "/register");
        if !is_own || path == self.upstream.path() {
            return None;
        }
        let Some(origin) = origin else { return Some(StatusCode::FORBIDDEN.into_response()) };
        Some(match self.route(origin, head, body).await {
            Ok(response) => response.unwrap_or_else(|| StatusCode::NOT_FOUND.into_response()),
            Err(cause) => {
                let text = format!("turnguard cannot relay the sign-in: {cause:#}");
                eprintln!(
                    "error: {text}\n  fix: sign in again, and check that --upstream is the address that the server publishes"
                );
                reply(
                    StatusCode::BAD_GATEWAY,
                    &json!({"error": "server_error", "error_description": text}),
                )
            }
        })
    }

    async fn route(&self, origin: &str, head: &Parts, body: &[u8]) -> Result<Option<Response>> {
        ensure!(
            body.len() <= MAX_DOCUMENT,
            "the request is larger than {} MiB",
            MAX_DOCUMENT >> 20
        );
        let (path, is_get) = (head.uri.path(), head.method == Method::GET);
        if let Some(path) =
            path.strip_prefix(RESOURCE_DOCUMENT).filter(|it| it.is_empty() || it.starts_with('/'))
        {
            return if is_get { self.resource(origin, path).await } else { Ok(None) };
        }
        let described =
            SERVER_DOCUMENTS.iter().find_map(|it| path.strip_prefix(it).or(path.strip_suffix(it)));
        let (base, step) = match (described, path.strip_prefix(ISSUERS)) {
            (Some(base), _) => (base, ""),
            (None, Some(rest)) => {
                path.split_at(ISSUERS.len() + rest.find('/').unwrap_or(rest.len()))
            }
            (None, None) if path.starts_with("/.well-known/") => return Ok(None),
            (None, None) => ("", path),
        };
        let given = flow::pairs(if is_get {
            head.uri.query().unwrap_or_default().as_bytes()
        } else {
            body
        });
        let Some(flow) = self.flow(origin, base, &given).await? else { return Ok(None) };
        Ok(Some(match (&head.method, step) {
            (&Method::GET, "") => flow.metadata(),
            (&Method::GET, "/authorize") => flow.authorize(given)?,
            (&Method::GET, _) if step.starts_with(CALLBACK) => flow.callback(step, given)?,
            (&Method::POST, "/token") => flow.token(&head.headers, given).await?,
            (&Method::POST, "/register") => flow.register(&head.headers, body).await?,
            _ => return Ok(None),
        }))
    }

    async fn resource(&self, origin: &str, path: &str) -> Result<Option<Response>> {
        let server = upstream::target(&self.upstream, path, None);
        let hint = lock(&self.hints).get(server.path()).cloned();
        let Some(mut document) = discovery::resource_document(&server, hint).await? else {
            return Ok(None);
        };
        // One that is another server's stays as it is, for the client to refuse.
        let resource = document
            .get("resource")
            .and_then(Value::as_str)
            .filter(|it| discovery::covers(it, &server));
        if let Some(resource) = resource.map(String::from) {
            let listed = document.get_mut("authorization_servers").and_then(Value::as_array_mut);
            for named in listed.into_iter().flatten() {
                let Some(issuer) = named.as_str().map(String::from) else { continue };
                let base = format!(
                    "{ISSUERS}{}",
                    flow::short_digest(&json!([issuer, resource]).to_string())
                );
                *named = format!("{origin}{base}").into();
                lock(&self.issuers).put(base, RealIssuer { issuer, resource: resource.clone() });
            }
            document.insert("resource".into(), format!("{origin}{path}").into());
            document.retain(|name, _| name != "signed_metadata" && !name.starts_with("dpop_"));
        }
        Ok(Some(reply(StatusCode::OK, &Value::Object(document))))
    }

    /// At the root, the server is its own authorization server, as in revision 2025-03-26.
    async fn flow(
        &self,
        origin: &str,
        base: &str,
        given: &FormPairs,
    ) -> Result<Option<SignInFlow<'_>>> {
        let asked = flow::value(given, "resource").and_then(|it| Url::parse(it).ok());
        let path = asked.as_ref().map_or("", Url::path);
        let real = if base.is_empty() {
            let server = upstream::target(&self.upstream, path, None);
            let issuer = server.origin().ascii_serialization();
            Some(RealIssuer { resource: format!("{issuer}{}", server.path()), issuer })
        } else {
            if base.starts_with(ISSUERS) && !lock(&self.issuers).contains(base) {
                self.discover_again(origin, path).await?;
            }
            lock(&self.issuers).get(base).cloned()
        };
        let Some(RealIssuer { issuer, resource }) = real else { return Ok(None) };
        let document = discovery::server_document(&self.upstream, &issuer).await?;
        let (upstream, open, own_issuer) = (&self.upstream, &self.open, format!("{origin}{base}"));
        Ok(Some(SignInFlow { upstream, open, own_issuer, issuer, resource, document }))
    }

    /// A client refreshes its token at the endpoint that an earlier proxy gave it.
    async fn discover_again(&self, origin: &str, path: &str) -> Result<()> {
        let wanted = [
            (header::CONTENT_TYPE, "application/json"),
            (header::ACCEPT, "application/json, text/event-stream"),
        ];
        let headers = wanted
            .into_iter()
            .map(|(name, value)| (name, HeaderValue::from_static(value)))
            .collect();
        let request = UpstreamRequest {
            method: Method::POST,
            url: upstream::target(&self.upstream, path, None),
            headers,
        };
        let ping = json!({"jsonrpc": "2.0", "id": 0, "method": "ping"}).to_string();
        let (_, mut headers, _) = discovery::fetch(&self.upstream, request, ping.into()).await?;
        self.localize_challenges(origin, path, &mut headers);
        self.resource(origin, path).await.map(drop)
    }
}

/// Where the value of `resource_metadata` is, with its quotes if it has any.
fn metadata_parameter(challenge: &str) -> Option<Range<usize>> {
    const NAME: &str = "resource_metadata";
    let lower = challenge.to_ascii_lowercase();
    lower.match_indices(NAME).find_map(|(at, _)| {
        let value = challenge[at + NAME.len()..].trim_start().strip_prefix('=')?.trim_start();
        let length = match value.strip_prefix('"') {
            Some(quoted) => quoted.find('"')? + 2,
            None => value.find([',', ' ']).unwrap_or(value.len()),
        };
        let start = challenge.len() - value.len();
        Some(start..start + length)
    })
}
