//! The steps of a sign-in, each passed on to the real authorization server with the real server's address.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use axum::http::header::{self, HeaderMap};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use lru::LruCache;
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::{Url, form_urlencoded};

use super::discovery::{self, OauthDocument};
use crate::channel::mcp::upstream::{UpstreamRequest, reply};
use crate::channel::{http, lock};

pub const MOST_SIGN_INS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
pub const CALLBACK: &str = "/callback/";
const SENDS_ISSUER: &str = "authorization_response_iss_parameter_supported";
const ENDPOINTS: [(&str, &str); 3] = [
    ("authorization_endpoint", "/authorize"),
    ("token_endpoint", "/token"),
    ("registration_endpoint", "/register"),
];
/// What would take a client past the proxy, or is signed over an address that the proxy changes.
const UNSUPPORTED: [&str; 5] = [
    "signed_metadata",
    "pushed_authorization_request_endpoint",
    "device_authorization_endpoint",
    "mtls_endpoint_aliases",
    "dpop_signing_alg_values_supported",
];

pub type FormPairs = Vec<(String, String)>;

pub fn pairs(form: &[u8]) -> FormPairs {
    form_urlencoded::parse(form).into_owned().collect()
}

pub fn value<'a>(pairs: &'a FormPairs, name: &str) -> Option<&'a str> {
    pairs.iter().find(|pair| pair.0 == name).map(|pair| &*pair.1)
}

pub fn short_digest(text: &str) -> String {
    Sha256::digest(text)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What the proxy remembers between the steps.
pub struct OpenSignIns {
    /// By callback and digest of the `state`, where the browser goes on to.
    returns: Mutex<LruCache<(String, String), Url>>,
    /// The callbacks that a registration has named.
    registered: Mutex<LruCache<String, ()>>,
}

impl Default for OpenSignIns {
    fn default() -> Self {
        Self {
            returns: Mutex::new(LruCache::new(MOST_SIGN_INS)),
            registered: Mutex::new(LruCache::new(MOST_SIGN_INS)),
        }
    }
}

/// A real authorization server, as the proxy stands in for it.
pub struct SignInFlow<'a> {
    pub upstream: &'a Url,
    pub open: &'a OpenSignIns,
    /// The issuer that the client knows.
    pub own_issuer: String,
    pub issuer: String,
    pub resource: String,
    /// Without one, the endpoints are those of revision 2025-03-26.
    pub document: Option<OauthDocument>,
}

impl SignInFlow<'_> {
    fn field(&self, name: &str) -> Option<&Value> {
        self.document.as_ref()?.get(name)
    }

    fn endpoint(&self, (name, path): (&str, &str)) -> Result<Url> {
        let usual = self.document.is_none().then(|| format!("{}{path}", self.issuer));
        let url = self.field(name).and_then(Value::as_str).or(usual.as_deref());
        let url = url
            .and_then(|it| Url::parse(it).ok())
            .filter(|it| matches!(it.scheme(), "http" | "https"));
        url.with_context(|| format!("the authorization server names no {name}"))
    }

    fn published_issuer(&self) -> &str {
        self.field("issuer").and_then(Value::as_str).unwrap_or(&self.issuer)
    }

    /// An issuer that is not the expected one stays as it is, for the client to refuse or accept as it would have.
    fn shown_issuer(&self) -> &str {
        let published = self.published_issuer();
        let is_expected = published.trim_end_matches('/') == self.issuer.trim_end_matches('/');
        if is_expected { &self.own_issuer } else { published }
    }

    fn sends_issuer(&self) -> bool {
        self.field(SENDS_ISSUER) == Some(&Value::Bool(true))
    }

    pub fn metadata(&self) -> Response {
        let Some(mut document) = self.document.clone() else {
            return StatusCode::NOT_FOUND.into_response();
        };
        document.insert("issuer".into(), self.shown_issuer().into());
        for (name, path) in ENDPOINTS {
            if let Some(endpoint) = document.get_mut(name).filter(|it| it.is_string()) {
                *endpoint = format!("{}{path}", self.own_issuer).into();
            }
        }
        document.retain(|name, _| !UNSUPPORTED.contains(&&**name));
        // A client's published document cannot list the proxy's callback, but a registration can.
        if self.sends_issuer() && self.field("registration_endpoint").is_some() {
            document.remove("client_id_metadata_document_supported");
        }
        reply(StatusCode::OK, &Value::Object(document))
    }

    /// The callback that stands for a client's own. It is a digest of that, so the authorization server's check of the
    /// one is a check of the other. A loopback port may vary, as RFC 8252 has it.
    fn callback_for(&self, redirect: &str) -> Option<String> {
        let mut redirect = Url::parse(redirect).ok()?;
        if http::is_loopback(&redirect) {
            _ = redirect.set_port(None);
        }
        Some(format!("{}{CALLBACK}{}", self.own_issuer, short_digest(redirect.as_str())))
    }

    /// The browser must come back through the proxy if it may bring an `iss`, which the client would not know.
    fn detour(&self, redirect: &str) -> Option<String> {
        self.callback_for(redirect)
            .filter(|it| self.sends_issuer() || lock(&self.open.registered).contains(it))
    }

    fn translate(&self, mut pairs: FormPairs) -> FormPairs {
        for (name, value) in &mut pairs {
            match &**name {
                "resource" if Url::parse(value).is_ok_and(|it| http::is_loopback(&it)) => {
                    value.clone_from(&self.resource)
                }
                "redirect_uri" => *value = self.detour(value).unwrap_or_else(|| value.clone()),
                _ => {}
            }
        }
        pairs
    }

    pub fn authorize(&self, asked: FormPairs) -> Result<Response> {
        if let Some(redirect) = value(&asked, "redirect_uri")
            && let Some(callback) = self.detour(redirect)
        {
            let state = short_digest(value(&asked, "state").unwrap_or_default());
            lock(&self.open.returns).put((callback, state), redirect.parse()?);
        }
        Ok(redirect(self.endpoint(ENDPOINTS[0])?, self.translate(asked)))
    }

    pub fn callback(&self, path: &str, mut given: FormPairs) -> Result<Response> {
        for (_, issuer) in given.iter_mut().filter(|pair| pair.0 == "iss") {
            ensure!(issuer == self.published_issuer(), "the answer comes from another issuer");
            *issuer = self.shown_issuer().into();
        }
        let state = short_digest(value(&given, "state").unwrap_or_default());
        let client = lock(&self.open.returns).pop(&(format!("{}{path}", self.own_issuer), state));
        Ok(redirect(client.context("no such sign-in is open")?, given))
    }

    pub async fn token(&self, headers: &HeaderMap, form: FormPairs) -> Result<Response> {
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(self.translate(form))
            .finish();
        Ok(self.post(ENDPOINTS[1], headers, form).await?.into_response())
    }

    pub async fn register(&self, headers: &HeaderMap, body: &[u8]) -> Result<Response> {
        let mut client: OauthDocument =
            serde_json::from_slice(body).ok().context("the registration is not a JSON object")?;
        let mut callbacks = Vec::new();
        if let Some(Value::Array(redirects)) = client.get_mut("redirect_uris") {
            callbacks.extend(redirects.iter().filter_map(|it| self.callback_for(it.as_str()?)));
            callbacks.dedup();
            redirects.extend(callbacks.iter().map(|it| Value::from(&**it)));
        }
        let (status, headers, mut body) =
            self.post(ENDPOINTS[2], headers, Value::Object(client).to_string()).await?;
        if let Ok(mut registered) = serde_json::from_slice::<OauthDocument>(&body)
            && let Some(Value::Array(redirects)) = registered.get_mut("redirect_uris")
        {
            redirects.retain(|it| !callbacks.iter().any(|own| it == own));
            body = Value::Object(registered).to_string().into();
        }
        if status.is_success() {
            callbacks.into_iter().for_each(|it| _ = lock(&self.open.registered).put(it, ()));
        }
        Ok((status, headers, body).into_response())
    }

    /// A client's own secret passes, and never a bearer token or a cookie.
    async fn post(
        &self,
        endpoint: (&str, &str),
        given: &HeaderMap,
        body: String,
    ) -> Result<(StatusCode, HeaderMap, Vec<u8>)> {
        let passed = given.iter().filter(|(name, value)| match **name {
            header::AUTHORIZATION => value.as_bytes().to_ascii_lowercase().starts_with(b"basic "),
            header::ACCEPT | header::CONTENT_TYPE | header::ORIGIN | header::USER_AGENT => true,
            _ => false,
        });
        let headers = passed.map(|(name, value)| (name.clone(), value.clone())).collect();
        let request =
            UpstreamRequest { method: Method::POST, url: self.endpoint(endpoint)?, headers };
        let (status, mut headers, body) =
            discovery::fetch(self.upstream, request, body.into()).await?;
        // Every service on loopback would be sent them.
        headers.remove(header::SET_COOKIE);
        Ok((status, headers, body))
    }
}

fn redirect(mut to: Url, added: FormPairs) -> Response {
    let is_kept = |name: &str| value(&added, name).is_none();
    let own = Vec::from_iter(to.query_pairs().into_owned().filter(|pair| is_kept(&pair.0)));
    to.query_pairs_mut().clear().extend_pairs(own).extend_pairs(&added);
    (StatusCode::FOUND, [(header::LOCATION, to.as_str()), (header::CACHE_CONTROL, "no-store")])
        .into_response()
}
