//! A private daemon with its egress proxy, and a server for which the agent `dev` has a secret.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::host::Host;
use crate::web::{SECRET, WebServer, cryptography};

pub struct ProxiedHost {
    pub host: Host,
    pub server: WebServer,
    pub proxy: Child,
}

impl ProxiedHost {
    /// `config` gives the rest of the configuration. The secret is for `localhost` on that port, and for `api.test`.
    pub fn start(config: impl FnOnce(&WebServer) -> Result<String>) -> Result<Self> {
        let mut host = Host::stopped("")?;
        let server =
            WebServer::start("127.0.0.1:0", &["localhost", "api.test", "other.test"], host.root())?;
        let (file, roots, port) =
            (host.path("token"), host.path("roots.pem"), server.address.port());
        fs::write(&file, format!("{SECRET}\r\n"))?;
        fs::write(&roots, &server.authority)?;
        let secret = format!(
            "agent = 'dev'\nenv = 'API_TOKEN'\nfile = {file:?}\nhosts = ['localhost:{port}', 'API.test']"
        );
        host.configure(&format!("{}\n[[secrets]]\n{secret}", config(&server)?))?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let [mut daemon, mut proxy] = ["daemon", "egress"].map(|it| host.command([it]));
        for command in [&mut daemon, &mut proxy] {
            command.env("SSL_CERT_FILE", &roots).env_remove("SSL_CERT_DIR");
        }
        daemon.env("TURNGUARD_EGRESS_PORT", listener.local_addr()?.port().to_string());
        host.restart_as(daemon)?;
        let proxy = proxy.stdin(OwnedFd::from(listener)).spawn()?;
        Ok(Self { host, server, proxy })
    }

    /// The command as the runtime of `dev`, with `$PORT` for the server's.
    pub fn run(&self, command: &[&str]) -> Command {
        let mut run = self.host.command([&["run", "--agent", "dev", "--"], command].concat());
        run.env("PORT", self.server.address.port().to_string());
        run
    }
}

impl Drop for ProxiedHost {
    fn drop(&mut self) {
        let _ = self.proxy.kill();
        let _ = self.proxy.wait();
    }
}

/// Reads up to the blank line, and no further.
pub fn read_head(stream: &mut impl Read) -> Result<String> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8(head)?)
}

/// A client that trusts these roots, and speaks HTTP/1.1.
pub fn tls_client(roots: &str) -> Result<std::sync::Arc<ClientConfig>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(CertificateDer::pem_file_iter(roots)?.flatten());
    let builder = ClientConfig::builder_with_provider(cryptography());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(store)
        .with_no_client_auth()
        .into())
}

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// To `localhost`, through the proxy at this address if there is one.
pub fn connect_tls(
    config: &std::sync::Arc<ClientConfig>,
    proxy: Option<&str>,
    port: u16,
) -> Result<TlsStream> {
    let mut stream =
        proxy.map_or_else(|| TcpStream::connect(("127.0.0.1", port)), TcpStream::connect)?;
    stream.set_nodelay(true)?;
    if proxy.is_some() {
        stream.write_all(
            format!("CONNECT localhost:{port} HTTP/1.1\r\nHost: localhost:{port}\r\n\r\n")
                .as_bytes(),
        )?;
        let head = read_head(&mut stream)?;
        ensure!(head.contains(" 200 "), "{head}");
    }
    Ok(StreamOwned::new(ClientConnection::new(config.clone(), "localhost".try_into()?)?, stream))
}
