//! The requests that the proxy can read: each is judged, given its secrets, sent on, and its answer scrubbed.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use bytes::BytesMut;
use futures_util::future::BoxFuture;
use guard_engine::effects::HttpRequest;
use guard_engine::egress::{Outbound, effective_method, fill_in, host_of};
use guard_engine::secrets::{LONGEST_HOLD, Scrubber, StreamScrubber};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::answers::{ProxyBody, ProxyRefusal, ScrubbedBody, scrub_headers, whole};
use super::client::ClientConnection;
use super::keys::OpenedHost;
use super::upstream::{self, ByteStream, HostPool};

pub const HEAD_PATIENCE: Duration = Duration::from_secs(120);
/// A client that is still sending shows no answer, so a refused request is read on for this long.
const DRAINING: Duration = Duration::from_secs(1);
const LONGEST_PATH: usize = 8 << 10;
const ONE_HOP: [&str; 6] =
    ["connection", "host", "keep-alive", "proxy-authorization", "proxy-connection", "upgrade"];

/// Takes over a connection that has asked for this host and port.
pub type OpenTunnel =
    fn(ClientConnection, (String, u16), OnUpgrade) -> BoxFuture<'static, Result<(), ProxyRefusal>>;

/// What the requests come in.
pub enum Carrier {
    /// The client knows that it speaks to a proxy.
    Proxy(OpenTunnel),
    /// Plain HTTP to this port and, if the client has asked for one, to this host.
    Plain(Option<String>, u16),
    Opened {
        agent: String,
        host: String,
        port: u16,
        is_http2: bool,
    },
}

struct Exchanges {
    client: ClientConnection,
    carrier: Carrier,
    /// For any request, and for one that leaves HTTP/1.1.
    pools: [OnceLock<HostPool>; 2],
}

/// It is boxed because a request can ask for a tunnel, which carries requests again.
pub fn serve(
    client: ClientConnection,
    stream: impl ByteStream,
    carrier: Carrier,
) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
    let is_http2 = matches!(carrier, Carrier::Opened { is_http2: true, .. });
    let exchanges = Arc::new(Exchanges { client, carrier, pools: Default::default() });
    let service = service_fn(move |request| {
        let exchanges = Arc::clone(&exchanges);
        async move {
            Ok::<_, Infallible>(
                exchanges.answer(request).await.unwrap_or_else(ProxyRefusal::into_response),
            )
        }
    });
    let stream = TokioIo::new(Box::new(stream) as Box<dyn ByteStream>);
    Box::pin(async move {
        if is_http2 {
            return Ok(http2::Builder::new(TokioExecutor::new())
                .serve_connection(stream, service)
                .await?);
        }
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_PATIENCE).auto_date_header(false);
        Ok(builder.serve_connection(stream, service).with_upgrades().await?)
    })
}

/// Every host that a request names, with its port if it gives one.
fn named_hosts(request: &Request<Incoming>) -> Result<Vec<(String, Option<u16>)>, ProxyRefusal> {
    let in_headers = request
        .headers()
        .get_all(header::HOST)
        .iter()
        .map(|it| Authority::try_from(it.as_bytes()).ok());
    let all = request.uri().authority().cloned().map(Some).into_iter().chain(in_headers);
    let hosts: Option<Vec<_>> =
        all.map(|it| it.and_then(|it| Some((host_of(it.host())?, it.port_u16())))).collect();
    hosts
        .filter(|it| !it.is_empty())
        .ok_or_else(|| ProxyRefusal::bad_request("it names no valid host"))
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    let listed = Vec::from_iter(
        headers
            .get_all(header::CONNECTION)
            .iter()
            .filter_map(|it| it.to_str().ok().map(str::to_owned)),
    );
    // Otherwise a client could take the framing from a request's body, and have the server read that as another request.
    let listed = listed.iter().flat_map(|it| it.split(',')).map(str::trim);
    let is_framing = |it: &&str| {
        ["content-length", "transfer-encoding", "te"]
            .iter()
            .any(|name| it.eq_ignore_ascii_case(name))
    };
    listed.filter(|it| !is_framing(it)).chain(ONE_HOP).for_each(|name| _ = headers.remove(name));
}

/// Says whether any went in.
fn add_secrets(headers: &mut HeaderMap, opened: &OpenedHost) -> bool {
    let mut has_secret = false;
    for (name, value) in headers.iter_mut() {
        for secret in &opened.secrets {
            let filled = value
                .to_str()
                .ok()
                .and_then(|it| fill_in(name.as_str(), it, &secret.placeholder, &secret.value));
            if let Some(filled) = filled.and_then(|it| HeaderValue::try_from(it).ok()) {
                (*value, has_secret) = (filled, true);
                value.set_sensitive(true);
            }
        }
    }
    // No secret can be found in what is compressed.
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    has_secret
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let codings =
        [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].map(|it| headers.get_all(it));
    codings.iter().flatten().any(|it| {
        !["identity", "chunked"]
            .iter()
            .any(|plain| it.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    })
}

impl Exchanges {
    async fn answer(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Response<ProxyBody>, ProxyRefusal> {
        let named = named_hosts(&request)?;
        let (first, scheme) = (named[0].clone(), request.uri().scheme_str());
        let (host, port, agent) = match &self.carrier {
            Carrier::Proxy(open) if request.method() == Method::CONNECT => {
                let port = first.1.ok_or_else(|| ProxyRefusal::bad_request("it names no port"))?;
                open(self.client.clone(), (first.0, port), hyper::upgrade::on(request)).await?;
                return Ok(Response::new(whole("")));
            }
            _ if request.method() == Method::CONNECT => {
                return Err(ProxyRefusal::bad_request(
                    "a tunnel inside a tunnel would hide its host",
                ));
            }
            Carrier::Proxy(_) if scheme == Some("http") => (first.0, first.1.unwrap_or(80), None),
            Carrier::Proxy(_) => {
                return Err(ProxyRefusal::bad_request(
                    "ask for an http:// address, or use CONNECT",
                ));
            }
            Carrier::Plain(host, port) => (host.clone().unwrap_or(first.0), *port, None),
            Carrier::Opened { agent, host, port, .. } => (host.clone(), *port, Some(agent)),
        };
        let fronted = named.into_iter().map(|it| it.0).find(|it| *it != host);
        let path = request.uri().path();
        if !path.starts_with('/') || path.len() > LONGEST_PATH {
            return Err(ProxyRefusal::bad_request(
                "its path must start with a slash, and have at most 8 KiB",
            ));
        }
        let headers =
            request.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        let method = effective_method(request.method().as_str(), headers);
        let asked =
            Outbound::Request(HttpRequest { method, host: host.clone(), port, path: path.into() });
        let judged = async {
            if let Some(named) = &fronted {
                self.client
                    .ask(Outbound::Fronting { host: host.clone(), port, named: named.clone() })
                    .await?;
            }
            self.client.ask(asked.clone()).await
        };
        let passage = match judged.await {
            Ok(passage) => passage,
            Err(refusal) => {
                let _ = tokio::time::timeout(DRAINING, async {
                    while let Some(Ok(_)) = request.frame().await {}
                })
                .await;
                return Err(refusal);
            }
        };

        let upgrade = request
            .headers()
            .get(header::UPGRADE)
            .cloned()
            .filter(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client_upgrade = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        let given_host = request.headers().get(header::HOST).cloned();
        self.aim(&mut request, (&host, port), agent.is_some())?;
        // Audit changes nothing of what it only records, and gives no secret to the other tenant.
        request
            .headers_mut()
            .extend(given_host.filter(|_| fronted.is_some()).map(|it| (header::HOST, it)));
        request.headers_mut().extend(upgrade.into_iter().flat_map(|it| {
            [(header::UPGRADE, it), (header::CONNECTION, HeaderValue::from_static("upgrade"))]
        }));
        let opened = agent
            .map(|it| self.client.current_keys().opened(it, &host, port))
            .transpose()
            .map_err(ProxyRefusal::of_failure)?;
        let scrubber = opened.as_ref().and_then(|it| it.scrubber.clone());
        let opened =
            opened.filter(|_| scrubber.is_some() && passage.gets_secrets && fronted.is_none());
        let has_secret = opened.is_some_and(|it| add_secrets(request.headers_mut(), &it));

        let is_http1_only = client_upgrade.is_some();
        let pool = self.pools[usize::from(is_http1_only)]
            .get_or_init(|| upstream::pool(self.client.clone(), is_http1_only));
        let response = pool.request(request).await.map_err(ProxyRefusal::of_failure)?;
        self.client.done(asked, &passage).await;
        if has_secret && is_compressed(response.headers()) {
            let why = "turnguard withheld this answer: it is compressed, though the request asked for none, so it could hide the secret.";
            return Err(ProxyRefusal::new(StatusCode::BAD_GATEWAY, why));
        }
        Ok(hand_on(response, client_upgrade, scrubber))
    }

    /// Makes the client's request one for the host that was judged.
    fn aim(
        &self,
        request: &mut Request<Incoming>,
        (host, port): (&str, u16),
        is_tls: bool,
    ) -> Result<(), ProxyRefusal> {
        let (scheme, usual) = if is_tls { ("https", 443) } else { ("http", 80) };
        let authority = if port == usual { host.to_owned() } else { format!("{host}:{port}") };
        let target = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let uri = Uri::builder().scheme(scheme).authority(authority).path_and_query(target).build();
        *request.uri_mut() =
            uri.map_err(|_| ProxyRefusal::bad_request("its address is malformed"))?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        drop_hop_headers(headers);
        // HTTP/2 may split the header, and HTTP/1.1 may not.
        let cookies =
            Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes))
                .join(&b"; "[..]);
        headers.remove(header::COOKIE);
        headers.extend(
            HeaderValue::try_from(cookies)
                .ok()
                .filter(|it| !it.is_empty())
                .map(|it| (header::COOKIE, it)),
        );
        let proxy = self.client.keys.file.settings.upstream_for(host).filter(|_| !is_tls);
        headers.extend(
            proxy
                .as_ref()
                .and_then(upstream::proxy_authorization)
                .map(|it| (header::PROXY_AUTHORIZATION, it)),
        );
        Ok(())
    }
}

fn hand_on(
    mut response: Response<Incoming>,
    client_upgrade: Option<OnUpgrade>,
    scrubber: Option<Arc<Scrubber>>,
) -> Response<ProxyBody> {
    match client_upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        Some(client) => {
            _ = tokio::spawn(pass_upgraded(
                client,
                hyper::upgrade::on(&mut response),
                scrubber.clone(),
            ))
        }
        None => drop_hop_headers(response.headers_mut()),
    }
    *response.version_mut() = Version::HTTP_11;
    let Some(scrubber) = scrubber else { return response.map(BodyExt::boxed) };
    // The server's own words for its status are among them.
    response.extensions_mut().clear();
    scrub_headers(response.headers_mut(), &scrubber);
    response.map(|body| ScrubbedBody::new(body, &scrubber).boxed())
}

/// A WebSocket's server sends its frames unmasked, so they are scrubbed as they are.
async fn pass_upgraded(
    client: OnUpgrade,
    host: OnUpgrade,
    scrubber: Option<Arc<Scrubber>>,
) -> Result<()> {
    let (client, host) = (TokioIo::new(client.await?), TokioIo::new(host.await?));
    let Some(mut stream) = scrubber.map(StreamScrubber::new) else {
        return upstream::pass(client, host).await;
    };
    let ((mut from_client, mut to_client), (mut from_host, mut to_host)) =
        (tokio::io::split(client), tokio::io::split(host));
    let sending = async {
        tokio::io::copy(&mut from_client, &mut to_host).await?;
        to_host.shutdown().await
    };
    let receiving = async {
        let mut chunk = BytesMut::with_capacity(16 << 10);
        loop {
            let passed = tokio::select! {
                biased;
                read = from_host.read_buf(&mut chunk) => match read? {
                    0 => break,
                    _ => stream.push(chunk.split().freeze()).concat().into(),
                },
                () = tokio::time::sleep(LONGEST_HOLD), if stream.is_holding() => stream.release(),
            };
            to_client.write_all(&passed).await?;
            to_client.flush().await?;
            chunk.reserve(16 << 10);
        }
        to_client.write_all(&stream.release()).await?;
        to_client.shutdown().await
    };
    Ok(tokio::try_join!(sending, receiving).map(drop)?)
}
