//! What the egress proxy adds to a request and takes from a download, for a sealed agent under enforce.
//!
//! The benchmark is also its own client and server. `MITMDUMP` names mitmproxy's program, to measure that beside it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use guard_tests::egress::{ProxiedHost, TlsStream, connect_tls, read_head, tls_client};
use guard_tests::host::{eventually, status_field};
use guard_tests::web::SECRET;

const REQUESTS: usize = 3000;
const CONNECTIONS: usize = 300;
const DOWNLOADS: usize = 5;
const DOWNLOAD: u64 = 1 << 30;

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("learn") => client(1, 1 << 16),
        Some("client") => client(usize::MAX, DOWNLOAD),
        _ => measure(),
    }
}

/// In milliseconds.
fn median(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    };
    let mut times = (0..rounds).map(timed).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[rounds / 2].as_secs_f64() * 1e3)
}

fn client(most_rounds: usize, bytes: u64) -> Result<()> {
    let (port, token, proxy) =
        (env::var("PORT")?.parse()?, env::var("API_TOKEN").ok(), env::var("https_proxy").ok());
    let (path, token) = token.map_or(("/public", String::new()), |it| ("/issues/7", it));
    let (config, proxy) = (
        tls_client(&env::var("SSL_CERT_FILE")?)?,
        proxy.as_deref().map(|it| it.trim_start_matches("http://")),
    );
    let open = || anyhow::Ok(BufReader::with_capacity(1 << 16, connect_tls(&config, proxy, port)?));
    let get = |stream: &mut BufReader<TlsStream>, path: &str| {
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nAuthorization: Bearer {token}\r\n\r\n"
        );
        stream.get_mut().write_all(request.as_bytes())?;
        let head = read_head(stream)?.to_lowercase();
        ensure!(head.contains(" 200 "), "{head}");
        let length = head
            .lines()
            .find_map(|it| it.strip_prefix("content-length: "))
            .context("no length")?
            .parse()?;
        ensure!(
            io::copy(&mut stream.take(length), &mut io::sink())? == length,
            "the body was cut off"
        );
        Ok(())
    };
    let mut kept = open()?;
    let request = median(REQUESTS.min(most_rounds), || get(&mut kept, path))?;
    let connection = median(CONNECTIONS.min(most_rounds), || get(&mut open()?, path))?;
    let download =
        median(DOWNLOADS.min(most_rounds), || get(&mut kept, &format!("/bytes/{bytes}")))?;
    println!(
        "{request:>10.3} ms {connection:>14.3} ms {:>10.0} MiB/s",
        (bytes >> 20) as f64 * 1e3 / download
    );
    Ok(())
}

fn row(name: &str, client: &mut Command, proxy: Option<u32>) -> Result<()> {
    let mut running = client.stdout(Stdio::piped()).spawn()?;
    let line = BufReader::new(running.stdout.take().context("no output")?)
        .lines()
        .next()
        .context("no figures")??;
    running.wait()?;
    println!(
        "{name:<10} {line} {:>14}",
        proxy.map_or(Ok(String::new()), |pid| status_field(pid, "VmHWM"))?
    );
    Ok(())
}

fn measure() -> Result<()> {
    let (proxied, own) = (
        ProxiedHost::start(|_| Ok("[agents.plain]\negress = 'proxy'".into()))?,
        env::current_exe()?.display().to_string(),
    );
    let (host, port) = (&proxied.host, proxied.server.address.port());
    let without_secret = |role: &str| {
        let mut run = host.command(["run", "--agent", "plain", "--", &own, role]);
        run.env("PORT", port.to_string());
        run
    };
    for (agent, mut lesson) in
        [("dev", proxied.run(&[&own, "learn"])), ("plain", without_secret("learn"))]
    {
        let output = lesson.output()?;
        ensure!(output.status.success(), "it could not learn: {output:?}");
        host.run(&["baseline", "seal", agent, "--yes"])?;
    }
    host.enforce(true)?;
    let unguarded = |roots| {
        let mut client = Command::new(&own);
        client
            .arg("client")
            .env_clear()
            .env("PORT", port.to_string())
            .env("API_TOKEN", SECRET)
            .env("SSL_CERT_FILE", roots);
        client
    };
    println!(
        "{:<10} {:>13} {:>17} {:>16} {:>14}",
        "", "request", "new connection", "1 GiB", "peak memory"
    );
    row("direct", &mut unguarded(host.path("roots.pem")), None)?;
    row("no secret", &mut without_secret("client"), Some(proxied.proxy.id()))?;
    row("a secret", &mut proxied.run(&[&own, "client"]), Some(proxied.proxy.id()))?;

    let Some(program) = env::var_os("MITMDUMP") else { return Ok(()) };
    let (address, folder) =
        (TcpListener::bind("127.0.0.1:0")?.local_addr()?, host.path("mitmproxy"));
    fs::create_dir(&folder)?;
    let mut other = Command::new(program);
    other.args([
        "--quiet",
        "--listen-host",
        "127.0.0.1",
        "--listen-port",
        &address.port().to_string(),
    ]);
    let roots = host.path("roots.pem");
    for setting in [
        format!("confdir={}", folder.display()),
        format!("ssl_verify_upstream_trusted_ca={}", roots.display()),
        "stream_large_bodies=1m".into(),
        format!("modify_headers=|~q|Authorization|Bearer {SECRET}"),
    ] {
        other.args(["--set", &setting]);
    }
    let mut other = other.spawn()?;
    let outcome = eventually("mitmproxy listens", || Ok(TcpStream::connect(address).ok()))
        .and_then(|_| {
            let mut client = unguarded(folder.join("mitmproxy-ca-cert.pem"));
            row("mitmproxy", client.env("https_proxy", address.to_string()), Some(other.id()))
        });
    other.kill()?;
    other.wait()?;
    outcome
}
