//! A stream to one host, which the client asked for with CONNECT or the kernel led here. It is passed on, or opened.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow, ensure};
use guard_engine::egress::{Outbound, Passage, host_of};
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::answers::ProxyRefusal;
use super::client::ClientConnection;
use super::exchange::{self, Carrier, HEAD_PATIENCE, OpenTunnel};
use super::upstream::{self, ByteStream, pass};

const LONGEST_HELLO: usize = 64 << 10;
const HANDSHAKE_RECORD: u8 = 22;
/// The TLS alert `access_denied`.
const DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// A host that the daemon has let the client have.
pub struct Tunnel {
    host: String,
    port: u16,
    passage: Passage,
    /// Absent for a host that is opened.
    upstream: Option<TcpStream>,
}

impl Tunnel {
    pub async fn open(
        client: &ClientConnection,
        host: String,
        port: u16,
    ) -> Result<Self, ProxyRefusal> {
        let asked = Outbound::Host { host: host.clone(), port };
        let passage = client.ask(asked.clone()).await?;
        let mut upstream = None;
        if passage.opened_as.is_none() {
            upstream = Some(
                upstream::connect(client, &host, port).await.map_err(ProxyRefusal::of_failure)?,
            );
            client.done(asked, &passage).await;
        }
        Ok(Self { host, port, passage, upstream })
    }

    pub async fn serve(self, client: ClientConnection, mut stream: impl ByteStream) -> Result<()> {
        let mut start = Vec::new();
        match &self.upstream {
            // In some protocols the server speaks first.
            Some(upstream) if !self.passage.is_web => {
                let mut first = [0];
                tokio::select! {
                    read = stream.read_buf(&mut start) => read?,
                    peeked = upstream.peek(&mut first) => peeked?,
                }
            }
            _ => timeout(HEAD_PATIENCE, stream.read_buf(&mut start)).await??,
        };
        if start.first() == Some(&HANDSHAKE_RECORD) {
            let named = read_hello(&mut stream, &mut start).await?;
            self.serve_tls(client, (start, stream), named).await
        } else if self.passage.is_web {
            let carrier = Carrier::Plain(Some(self.host), self.port);
            exchange::serve(client, rewound(start, stream), carrier).await
        } else {
            pass(rewound(start, stream), self.upstream.context("the host is opened")?).await
        }
    }

    async fn serve_tls(
        self,
        client: ClientConnection,
        (start, mut stream): (Vec<u8>, impl ByteStream),
        named: Option<String>,
    ) -> Result<()> {
        let Self { host, port, passage, upstream } = self;
        // Given no name, a server picks its tenant by a header that the proxy cannot see.
        let is_address = host == "localhost"
            || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
        if named.as_ref().map_or(!is_address && upstream.is_some(), |it| *it != host) {
            let named = named.unwrap_or_else(|| "(no name)".into());
            if client.ask(Outbound::Fronting { host: host.clone(), port, named }).await.is_err() {
                return Ok(stream.write_all(&DENIED).await?);
            }
        }
        let stream = rewound(start, stream);
        let Some(agent) = passage.opened_as else {
            return pass(stream, upstream.context("no connection")?).await;
        };
        let acceptor = TlsAcceptor::from(client.keys.opened(&agent, &host, port)?.server.clone());
        let secure = timeout(HEAD_PATIENCE, acceptor.accept(stream)).await??;
        let is_http2 = secure.get_ref().1.alpn_protocol() == Some(b"h2");
        exchange::serve(client, secure, Carrier::Opened { agent, host, port, is_http2 }).await
    }
}

/// The client knows that it speaks to a proxy.
pub async fn serve_direct(client: ClientConnection, stream: impl ByteStream) -> Result<()> {
    let open: OpenTunnel = |client, (host, port), upgrade| {
        Box::pin(async move {
            let tunnel = Tunnel::open(&client, host, port).await?;
            tokio::spawn(async move { tunnel.serve(client, TokioIo::new(upgrade.await?)).await });
            Ok(())
        })
    };
    exchange::serve(client, stream, Carrier::Proxy(open)).await
}

/// The client takes the proxy for its destination, so the host's name is in what it sends.
pub async fn serve_led(client: ClientConnection, mut stream: TcpStream) -> Result<()> {
    let (destination, mut start) = (client.destination.context("it was not led here")?, Vec::new());
    timeout(HEAD_PATIENCE, stream.read_buf(&mut start)).await??;
    // A tool that is set up for the company's proxy is served as if it had come here.
    let upstream = client
        .keys
        .file
        .settings
        .upstream()
        .ok()
        .flatten()
        .and_then(|it| it.port_or_known_default());
    let target = start.split(|&it| it == b' ').nth(1).unwrap_or(b"/");
    if upstream == Some(destination.port())
        && start.first() != Some(&HANDSHAKE_RECORD)
        && !target.starts_with(b"/")
    {
        return serve_direct(client, rewound(start, stream)).await;
    }
    if start.first() != Some(&HANDSHAKE_RECORD) {
        return exchange::serve(
            client,
            rewound(start, stream),
            Carrier::Plain(None, destination.port()),
        )
        .await;
    }
    let named = read_hello(&mut stream, &mut start).await?;
    let address = destination.to_string();
    let host = named.clone().or_else(|| host_of(address.rsplit_once(':')?.0)).context("no host")?;
    match Tunnel::open(&client, host, destination.port()).await {
        Ok(tunnel) => tunnel.serve_tls(client, (start, stream), named).await,
        Err(_) => Ok(stream.write_all(&DENIED).await?),
    }
}

/// Reads on to the end of the client's hello, and returns the host that it names.
async fn read_hello(stream: &mut impl ByteStream, start: &mut Vec<u8>) -> Result<Option<String>> {
    let (mut acceptor, mut at) = (Acceptor::default(), 0);
    let reading = async {
        loop {
            if at == start.len() {
                ensure!(
                    at < LONGEST_HELLO && stream.read_buf(start).await? > 0,
                    "the hello is cut off"
                );
            }
            at += acceptor.read_tls(&mut &start[at..])?;
            if let Some(hello) = acceptor.accept().map_err(|(error, _)| anyhow!(error))? {
                return hello
                    .client_hello()
                    .server_name()
                    .map(|it| host_of(it).context("no host"))
                    .transpose();
            }
        }
    };
    timeout(HEAD_PATIENCE, reading).await?
}

fn rewound(start: Vec<u8>, stream: impl ByteStream) -> impl ByteStream {
    let (reader, writer) = tokio::io::split(stream);
    tokio::io::join(Cursor::new(start).chain(reader), writer)
}
