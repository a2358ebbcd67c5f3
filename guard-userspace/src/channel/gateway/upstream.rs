//! The model API behind the gateway: its address and its key.

use std::time::Duration;

use anyhow::{Result, ensure};
use axum::body::Bytes;
use axum::http::header::{ACCEPT_ENCODING, AUTHORIZATION};
use axum::http::{HeaderMap, HeaderValue, Method, Uri};
use reqwest::Request;
use url::Url;

use super::fault::Fault;
use crate::channel::http;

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
        mut url: Url,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<reqwest::Response, Fault> {
        let is_in_query = self.key.is_some() && url.query_pairs().any(|(name, _)| name == "key");
        if is_in_query {
            let others = Vec::from_iter(url.query_pairs().into_owned().filter(|it| it.0 != "key"));
            url.query_pairs_mut().clear().extend_pairs(others);
        }
        let mut request = Request::new(method, url);
        *request.headers_mut() = http::end_to_end(headers);
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(key) = &self.key {
            key.replace_in(request.headers_mut(), is_in_query);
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

    /// Puts the key in the header where the client put its placeholder. Only Google takes one in the query.
    fn replace_in(&self, headers: &mut HeaderMap, was_in_query: bool) {
        let [anthropic, azure, google, bearer] =
            ["x-api-key", "api-key", "x-goog-api-key", "authorization"]
                .map(|name| headers.remove(name).is_some());
        if google || was_in_query {
            headers.insert("x-goog-api-key", self.plain.clone());
        } else if azure {
            headers.insert("api-key", self.plain.clone());
        } else if anthropic || (!bearer && headers.contains_key("anthropic-version")) {
            headers.insert("x-api-key", self.plain.clone());
        } else {
            headers.insert(AUTHORIZATION, self.bearer.clone());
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
