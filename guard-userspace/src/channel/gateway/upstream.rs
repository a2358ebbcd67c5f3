//! The model API behind the gateway: its addresses, its endpoints and its key.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::body::Bytes;
use axum::http::header::{ACCEPT_ENCODING, AUTHORIZATION};
use axum::http::{HeaderMap, HeaderValue, Method, Uri};
use reqwest::Request;
use url::Url;

use super::api::{Api, Chat, Messages, Responses};
use super::fault::Fault;
use crate::channel::http;

/// Endpoints whose replies hold no call.
const WITHOUT_TOOLS: [&str; 8] = [
    "audio",
    "conversations",
    "embeddings",
    "files",
    "images",
    "moderations",
    "uploads",
    "vector_stores",
];

pub struct Upstream {
    base: Url,
    client: reqwest::Client,
    key: Option<ApiKey>,
}

struct ApiKey {
    plain: HeaderValue,
    bearer: HeaderValue,
}

impl Upstream {
    /// `timeout` is how long the upstream may stay silent.
    pub fn new(base: Url, key: Option<&str>, timeout: Duration) -> Result<Self> {
        let client = http::upstream_client(&base, Some(timeout))?;
        Ok(Self { base, client, key: key.map(ApiKey::new).transpose()? })
    }

    pub(super) fn holds_key(&self) -> bool {
        self.key.is_some()
    }

    /// Users put `/v1` in the upstream's address, in the agent's base URL or in both, and all three work.
    pub(super) fn url(&self, request: &Uri) -> Result<Url, Fault> {
        let (base, path) = (self.base.path().trim_end_matches('/'), request.path());
        let below = |prefix| path.strip_prefix(prefix).filter(|rest: &&str| rest.starts_with('/'));
        let below_v1 = if base.ends_with("/v1") { below("/v1") } else { None };
        let rest = below(base).or(below_v1).unwrap_or(path);
        let query: Vec<_> = self.base.query().into_iter().chain(request.query()).collect();
        let mut url = self.base.clone();
        url.set_path(&format!("{base}{rest}"));
        url.set_query(Some(&*query.join("&")).filter(|query| !query.is_empty()));
        let escaped = !url.path().starts_with(&format!("{base}/"));
        if escaped { Err(Fault::UnknownRoute) } else { Ok(url) }
    }

    pub(super) async fn send(
        &self,
        method: Method,
        url: Url,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<reqwest::Response, Fault> {
        let mut request = Request::new(method, url);
        *request.headers_mut() = http::end_to_end(headers);
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(key) = &self.key {
            key.replace_in(request.headers_mut());
        }
        *request.body_mut() = Some(body.into());
        self.client.execute(request).await.map_err(Fault::upstream)
    }
}

impl ApiKey {
    fn new(key: &str) -> Result<Self> {
        let key = key.trim();
        ensure!(
            !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the key file does not hold one API key\n  fix: put the key in it, and nothing else"
        );
        let secret = |text: &str| {
            let mut value = HeaderValue::from_str(text)?;
            value.set_sensitive(true);
            anyhow::Ok(value)
        };
        Ok(Self { plain: secret(key)?, bearer: secret(&format!("Bearer {key}"))? })
    }

    /// Puts the key in the header where the client put its placeholder.
    fn replace_in(&self, headers: &mut HeaderMap) {
        let [anthropic, azure, bearer] =
            ["x-api-key", "api-key", "authorization"].map(|name| headers.remove(name).is_some());
        if azure {
            headers.insert("api-key", self.plain.clone());
        } else if anthropic || (!bearer && headers.contains_key("anthropic-version")) {
            headers.insert("x-api-key", self.plain.clone());
        } else {
            headers.insert(AUTHORIZATION, self.bearer.clone());
        }
    }
}

pub enum Route {
    Model(&'static dyn Api),
    WithoutTools,
    Unknown,
}

impl Route {
    pub fn of(method: &Method, url: &Url) -> Self {
        let path = url.path().to_ascii_lowercase();
        let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
        match (method, &steps[..]) {
            (_, [.., "threads", _, "messages"]) => Self::Unknown,
            (&Method::POST, [.., "chat", "completions"]) => Self::Model(&Chat),
            (&Method::POST, [.., "responses"] | [.., "responses", "compact" | "input_tokens"]) => {
                Self::Model(&Responses)
            }
            (&Method::POST, [.., "messages"] | [.., "messages", "count_tokens"]) => {
                Self::Model(&Messages)
            }
            // The upstream may decode an escape into one of the paths above.
            _ if path.contains('%') && method != Method::GET => Self::Unknown,
            (&Method::POST, [.., "completions"]) | (&Method::HEAD | &Method::DELETE, _) => {
                Self::WithoutTools
            }
            (&Method::GET, _) if steps.contains(&"models") => Self::WithoutTools,
            _ if steps.iter().any(|step| WITHOUT_TOOLS.contains(step)) => Self::WithoutTools,
            _ => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(base: &str, request: &str) -> Option<String> {
        let base = format!("http://127.0.0.1:1{base}").parse().unwrap();
        let upstream = Upstream::new(base, None, Duration::MAX).unwrap();
        let url = upstream.url(&request.parse().unwrap()).ok()?;
        Some(url[url::Position::BeforePath..].to_owned())
    }

    #[test]
    fn the_version_may_stand_in_either_address_or_both() {
        for (base, request) in [("", "/v1/x"), ("/v1", "/x"), ("/v1/", "/v1/x")] {
            assert_eq!(url(base, request).unwrap(), "/v1/x");
        }
        assert_eq!(url("/api/v1?a=1", "/v1/x?b=2").unwrap(), "/api/v1/x?a=1&b=2");
        assert_eq!(url("/anthropic", "/v1/x").unwrap(), "/anthropic/v1/x");
    }

    #[test]
    fn a_request_cannot_climb_out_of_the_upstreams_path() {
        assert_eq!(url("/team/v1", "/v1/%2e%2e/../admin"), None);
    }
}
