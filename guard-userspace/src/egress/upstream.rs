//! Connections to hosts: directly, once each address is judged, or through a company's proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::{FuturesUnordered, StreamExt};
use guard_engine::egress::{Outbound, Passage};
use hyper::Uri;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use url::Url;

use super::answers::ProxyRefusal;
use super::client::ClientConnection;

const BUFFER: usize = 64 << 10;
const CONNECT_PATIENCE: Duration = Duration::from_secs(30);
/// The next address is tried this much later, while the first has yet to answer.
const NEXT_ADDRESS: Duration = Duration::from_millis(250);
const LONGEST_PROXY_ANSWER: usize = 16 << 10;
/// How much a server may send ahead on one HTTP/2 stream, and on one connection.
const WINDOWS: [u32; 2] = [2 << 20, 8 << 20];

/// The header that the company's proxy wants, if its address names a user.
pub fn proxy_authorization(proxy: &Url) -> Option<HeaderValue> {
    let pair = format!("{}:{}", proxy.username(), proxy.password().unwrap_or_default());
    let encoded = STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
    HeaderValue::try_from(format!("Basic {encoded}")).ok().filter(|_| pair != ":")
}

async fn connect_to_proxy(proxy: &Url) -> Result<TcpStream> {
    let host = proxy.host_str().unwrap_or_default().trim_matches(['[', ']']);
    TcpStream::connect((host, proxy.port().unwrap_or(80)))
        .await
        .context("cannot reach the company's proxy")
}

async fn tunnel_through(proxy: &Url, host: &str, port: u16) -> Result<TcpStream> {
    let mut stream = connect_to_proxy(proxy).await?;
    let authorization = proxy_authorization(proxy)
        .and_then(|it| Some(format!("Proxy-Authorization: {}\r\n", it.to_str().ok()?)));
    let request = format!(
        "CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{}\r\n",
        authorization.unwrap_or_default()
    );
    stream.write_all(request.as_bytes()).await?;
    // What follows the head is the host's, so none of it may be read here.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < LONGEST_PROXY_ANSWER {
        head.push(stream.read_u8().await.context("the company's proxy hung up")?);
    }
    let status = head.get(9..12).map(String::from_utf8_lossy).unwrap_or_default();
    ensure!(status.starts_with('2'), "the company's proxy answered {status:?}");
    Ok(stream)
}

/// The name has been judged, so a lookup carries nothing out.
async fn connect_directly(client: &ClientConnection, host: &str, port: u16) -> Result<TcpStream> {
    let found = lookup_host((host.trim_matches(['[', ']']), port))
        .await
        .with_context(|| format!("cannot look up {host}"))?;
    let attempt = |(address, passage): (SocketAddr, Passage)| async move {
        TcpStream::connect(address).await.map(|stream| (stream, address.ip(), passage))
    };
    let mut judged = Vec::new();
    for address in found {
        judged.push((address, judge_address(client, host, port, address.ip()).await?));
    }
    let (mut waiting, mut attempts) = (judged.into_iter(), FuturesUnordered::new());
    let mut failure = anyhow!("{host} has no address");
    loop {
        attempts.extend(waiting.next().map(attempt));
        match timeout(NEXT_ADDRESS, attempts.next()).await {
            Ok(Some(Ok((stream, address, passage)))) => {
                client.done(Outbound::Address { host: host.into(), port, address }, &passage).await;
                return Ok(stream);
            }
            Ok(Some(Err(error))) => failure = error.into(),
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

async fn judge_address(
    client: &ClientConnection,
    host: &str,
    port: u16,
    address: IpAddr,
) -> Result<Passage> {
    Ok(client.ask(Outbound::Address { host: host.into(), port, address }).await?)
}

/// The company's proxy looks names up itself, so only an address that the client gave is judged here.
async fn company_proxy(client: &ClientConnection, host: &str, port: u16) -> Result<Option<Url>> {
    let proxy = client.keys.file.settings.upstream_for(host);
    if let (Some(_), Ok(address)) = (&proxy, host.trim_matches(['[', ']']).parse()) {
        judge_address(client, host, port, address).await?;
    }
    Ok(proxy)
}

pub async fn connect(client: &ClientConnection, host: &str, port: u16) -> Result<TcpStream> {
    let connecting = async {
        match company_proxy(client, host, port).await? {
            Some(proxy) => tunnel_through(&proxy, host, port).await,
            None => connect_directly(client, host, port).await,
        }
    };
    let stream = timeout(CONNECT_PATIENCE, connecting).await.context("it took too long")??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Keeps one client connection's connections to hosts.
pub type HostPool = Client<HostConnector, Incoming>;

pub fn pool(client: ClientConnection, is_http1_only: bool) -> HostPool {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http2_initial_stream_window_size(WINDOWS[0])
        .http2_initial_connection_window_size(WINDOWS[1])
        .http2_max_frame_size(1 << 18)
        .build(HostConnector { client, is_http1_only })
}

#[derive(Clone)]
pub struct HostConnector {
    client: ClientConnection,
    is_http1_only: bool,
}

impl HostConnector {
    async fn open(self, uri: Uri) -> Result<HostStream> {
        let (host, is_tls) = (uri.host().context("no host")?, uri.scheme_str() == Some("https"));
        let port = uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        let stream =
            |stream: Box<dyn ByteStream>, kind| HostStream { stream: TokioIo::new(stream), kind };
        // Company proxies allow CONNECT only to ports for TLS.
        if !is_tls && let Some(proxy) = company_proxy(&self.client, host, port).await? {
            return Ok(stream(Box::new(connect_to_proxy(&proxy).await?), HostStreamKind::ToProxy));
        }
        let plain = connect(&self.client, host, port).await?;
        if !is_tls {
            return Ok(stream(Box::new(plain), HostStreamKind::Http1));
        }
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        // By itself, rustls asks the kernel for 4 KiB at a time.
        let plain = BufReader::with_capacity(BUFFER, plain);
        let handshake =
            TlsConnector::from(self.client.keys.client(self.is_http1_only)).connect(name, plain);
        let secure = timeout(CONNECT_PATIENCE, handshake).await.context("it took too long")??;
        let is_http2 = secure.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(stream(
            Box::new(secure),
            if is_http2 { HostStreamKind::Http2 } else { HostStreamKind::Http1 },
        ))
    }
}

impl tower_service::Service<Uri> for HostConnector {
    type Response = HostStream;
    type Error = ProxyRefusal;
    type Future = Pin<Box<dyn Future<Output = Result<HostStream, ProxyRefusal>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), ProxyRefusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let opening = self.clone().open(uri);
        Box::pin(async { opening.await.map_err(ProxyRefusal::of_failure) })
    }
}

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> ByteStream for T {}

#[derive(Clone, Copy)]
enum HostStreamKind {
    Http1,
    Http2,
    ToProxy,
}

pub struct HostStream {
    stream: TokioIo<Box<dyn ByteStream>>,
    kind: HostStreamKind,
}

impl Connection for HostStream {
    fn connected(&self) -> Connected {
        match self.kind {
            HostStreamKind::Http1 => Connected::new(),
            HostStreamKind::Http2 => Connected::new().negotiated_h2(),
            HostStreamKind::ToProxy => Connected::new().proxy(true),
        }
    }
}

impl Read for HostStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl Write for HostStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

pub async fn pass(mut client: impl ByteStream, mut host: impl ByteStream) -> Result<()> {
    Ok(tokio::io::copy_bidirectional_with_sizes(&mut client, &mut host, BUFFER, BUFFER)
        .await
        .map(drop)?)
}
