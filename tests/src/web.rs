//! A web server with a certificate of its own, which repeats a request's headers wherever it can, and a company's proxy.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

/// What the server takes as a bearer token or a password. Nothing but its place gives it away.
pub const SECRET: &str = "plum-tree/1987+x";
const BLOCK: &[u8] = &[b'.'; 1 << 16];

type Log = Arc<Mutex<Vec<String>>>;
type WebBody = UnsyncBoxBody<Bytes, Infallible>;

pub struct WebServer {
    pub address: SocketAddr,
    /// The certificate of its authority, as PEM.
    pub authority: String,
    log: Log,
}

#[expect(deprecated, reason = "the binary under test uses ring too")]
pub fn cryptography() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(names: &[&str]) -> Result<(String, ServerConfig)> {
    let (mut authority, authority_key) = (CertificateParams::default(), KeyPair::generate()?);
    authority.distinguished_name.push(DnType::CommonName, format!("Tests of {}", names[0]));
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let lines = String::from_iter(
        authority
            .self_signed(&authority_key)?
            .der()
            .chunks(48)
            .map(|it| STANDARD.encode(it) + "\n"),
    );
    let (mut own, key) = (
        CertificateParams::new(Vec::from_iter(names.iter().map(|&it| it.into())))?,
        KeyPair::generate()?,
    );
    own.use_authority_key_identifier_extension = true;
    let chain = vec![own.signed_by(&key, &Issuer::new(authority, authority_key))?.der().clone()];
    let mut config = ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok((format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n"), config))
}

impl WebServer {
    /// It speaks TLS and plain HTTP on one port, and has `files` under `/files`.
    pub fn start(address: &str, names: &[&str], files: &Path) -> Result<Self> {
        let (listener, (authority, config)) = (TcpListener::bind(address)?, certificates(names)?);
        let server = Self { address: listener.local_addr()?, authority, log: Log::default() };
        let (acceptor, site) =
            (TlsAcceptor::from(Arc::new(config)), (Arc::clone(&server.log), files.to_owned()));
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serving = async move {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, site, mut first) = (acceptor.clone(), site.clone(), [0]);
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    stream.peek(&mut first).await?;
                    if first[0].is_ascii_alphabetic() {
                        return serve(stream, false, site).await;
                    }
                    let secure = acceptor.accept(stream).await?;
                    let is_http2 = secure.get_ref().1.alpn_protocol() == Some(b"h2");
                    serve(secure, is_http2, site).await
                });
            }
            anyhow::Ok(())
        };
        thread::spawn(move || runtime.block_on(serving));
        Ok(server)
    }

    /// The requests since it was last asked, each as `METHOD HOST/PATH`, and then `with secret` if any part had that.
    pub fn take_log(&self) -> Vec<String> {
        self.log.lock().map(|mut it| std::mem::take(&mut *it)).unwrap_or_default()
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_http2: bool,
    site: (Log, PathBuf),
) -> Result<()> {
    let service = service_fn(move |request| answer(request, site.clone()));
    Ok(match is_http2 {
        true => {
            http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service)
                .await
        }
        false => {
            http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
                .await
        }
    }?)
}

async fn answer(
    mut request: Request<Incoming>,
    (log, files): (Log, PathBuf),
) -> Result<Response<WebBody>> {
    let header = |name| {
        request.headers().get(name).and_then(|it| it.to_str().ok()).unwrap_or_default().to_owned()
    };
    let (given, host) =
        (header("authorization"), request.uri().host().map_or_else(|| header("host"), Into::into));
    let basic =
        given.strip_prefix("Basic ").and_then(|it| STANDARD.decode(it).ok()).unwrap_or_default();
    let echo = format!("{given} {} {:?}", String::from_utf8_lossy(&basic), request.version());
    let (uri, method) = (request.uri().clone(), request.method().clone());
    let head = format!(
        "{echo} {uri} {:?}",
        Vec::from_iter(request.headers().values().map(|it| it.to_str().ok()))
    );
    let (upgrade, body) =
        (hyper::upgrade::on(&mut request), request.into_body().collect().await?.to_bytes());
    let has_secret = format!("{head}{}", String::from_utf8_lossy(&body)).contains(SECRET);
    let line = format!("{method} {}{}", host.split(':').next().unwrap_or_default(), uri.path());
    log.lock().ok().context("no log")?.push(line + if has_secret { " with secret" } else { "" });

    let whole = |bytes: Vec<u8>| Full::new(Bytes::from(bytes)).boxed_unsync();
    let response = Response::builder().header("x-echo", &echo);
    let (first, rest) = uri.path()[1..].split_once('/').unwrap_or((&uri.path()[1..], ""));
    Ok(match first {
        "public" => response.body(whole(format!("{host} {echo} {}\n", body.len()).into())),
        "bytes" => {
            let blocks = rest.parse::<usize>()? / BLOCK.len();
            let frames =
                stream::iter((0..blocks).map(|_| Ok(Frame::data(Bytes::from_static(BLOCK)))));
            response
                .header("content-length", blocks * BLOCK.len())
                .body(StreamBody::new(frames).boxed_unsync())
        }
        _ if !echo.contains(SECRET) => response
            .status(401)
            .header("www-authenticate", "Basic realm=\"tests\"")
            .body(whole(echo.into())),
        "files" => {
            match fs::read(files.join(rest)).or_else(|_| fs::read(files.join(rest).join("index"))) {
                Ok(bytes) => response
                    .header(
                        "content-type",
                        if bytes.starts_with(b"<") { "text/html" } else { "application/json" },
                    )
                    .body(whole(bytes)),
                Err(_) => response.status(404).body(whole(echo.into())),
            }
        }
        "redirect" => response
            .status(302)
            .header("location", uri.query().unwrap_or_default())
            .body(whole(Vec::new())),
        "gzip" => {
            let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            packed.write_all(echo.as_bytes())?;
            response.header("content-encoding", "gzip").body(whole(packed.finish()?))
        }
        // A few bytes at a time, and it never ends.
        "events" => {
            let pieces = Vec::from_iter(
                format!("data: {echo}\n\n").as_bytes().chunks(5).map(Bytes::copy_from_slice),
            );
            let slowly = stream::iter(pieces).then(|it| async {
                tokio::time::sleep(Duration::from_millis(5)).await;
                Ok(Frame::data(it))
            });
            response.body(StreamBody::new(slowly.chain(stream::pending())).boxed_unsync())
        }
        // One text frame with the echo, and then whatever the client sends.
        "socket" => {
            tokio::spawn(async move {
                let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgrade.await?));
                writer.write_all(&[&[0x81, echo.len() as u8], echo.as_bytes()].concat()).await?;
                anyhow::Ok(tokio::io::copy(&mut reader, &mut writer).await?)
            });
            response
                .status(101)
                .header("upgrade", "websocket")
                .header("connection", "upgrade")
                .body(whole(Vec::new()))
        }
        _ => response
            .body(whole(format!("{echo} {} {}\n", STANDARD.encode(&echo), body.len()).into())),
    }?)
}

/// Leads every `CONNECT` and request to one address. Returns its own address, and the heads that it was sent.
pub fn company_proxy(to: SocketAddr) -> Result<(SocketAddr, Log)> {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0")?, Log::default());
    let (address, own) = (listener.local_addr()?, Arc::clone(&log));
    let lead = move |client: TcpStream| {
        let (mut reader, mut head, mut server) =
            (BufReader::new(client.try_clone()?), String::new(), TcpStream::connect(to)?);
        while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
        own.lock().ok().context("no log")?.push(head.clone());
        if head.starts_with("CONNECT") {
            (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")
        } else {
            server.write_all(head.as_bytes())
        }?;
        let from_server = server.try_clone()?;
        thread::spawn(move || io::copy(&mut &from_server, &mut &client));
        anyhow::Ok(io::copy(&mut reader, &mut server)?)
    };
    thread::spawn(move || {
        for (client, lead) in listener.incoming().flatten().zip(std::iter::repeat(lead)) {
            thread::spawn(move || lead(client));
        }
    });
    Ok((address, log))
}
