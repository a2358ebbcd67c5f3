//! The egress proxy's own work, with curl as the agent. What the kernel adds is tested in a guest.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use guard_tests::egress::{ProxiedHost, connect_tls, read_head, tls_client};
use guard_tests::host::eventually;
use guard_tests::web::{SECRET, WebServer, company_proxy};

const STARS: &str = "Bearer ****************";
const TOKEN: &str = r#"-H "Authorization: Bearer $API_TOKEN""#;

fn plain() -> Result<ProxiedHost> {
    ProxiedHost::start(|_| Ok(String::new()))
}

/// All that it prints, and with no secret in that.
fn curl(proxied: &ProxiedHost, arguments: &str) -> Result<String> {
    let script = format!("exec curl --disable -sS --include --noproxy '' {arguments} 2>&1");
    let printed =
        String::from_utf8_lossy(&proxied.run(&["sh", "-c", &script]).output()?.stdout).into_owned();
    assert!(!printed.contains(SECRET), "{printed}");
    Ok(printed)
}

#[track_caller]
fn assert_has(text: Result<String>, parts: &[&str]) {
    let text = text.expect("the command succeeds");
    assert!(parts.iter().all(|it| text.contains(it)), "{parts:?} is not all in:\n{text}");
}

#[test]
fn a_secret_goes_into_headers_alone_and_comes_back_as_stars() -> Result<()> {
    let proxied = plain()?;
    for version in ["1.1", "2"] {
        let upload = "--data-binary @- https://localhost:$PORT/upload </usr/bin/perl";
        let size = format!(" {}\n", fs::metadata("/usr/bin/perl")?.len());
        assert_has(
            curl(&proxied, &format!("--http{version} {TOKEN} {upload}")),
            &[&format!("HTTP/{version} 200"), STARS, &size],
        );
    }
    assert_has(
        curl(&proxied, "-u ana:$API_TOKEN https://localhost:$PORT/basic"),
        &["HTTP/2 200", "ana:****"],
    );
    let elsewhere = "-A $API_TOKEN -d $API_TOKEN https://localhost:$PORT/else?$API_TOKEN";
    assert_has(curl(&proxied, elsewhere), &["HTTP/2 401"]);
    assert_has(
        curl(&proxied, &format!("{TOKEN} http://localhost:$PORT/plain")),
        &["401", "placeholder"],
    );
    assert_has(
        curl(&proxied, &format!("{TOKEN} --compressed https://localhost:$PORT/gzip")),
        &["502", "compressed"],
    );
    let expected = [
        "POST localhost/upload with secret",
        "POST localhost/upload with secret",
        "GET localhost/basic with secret",
        "POST localhost/else",
        "GET localhost/plain",
        "GET localhost/gzip with secret",
    ];
    assert_eq!(proxied.server.take_log(), expected);
    Ok(())
}

#[test]
fn a_secret_follows_no_redirect_and_goes_to_no_server_that_the_host_does_not_trust() -> Result<()> {
    let impostor = WebServer::start("127.0.0.1:0", &["api.test", "localhost"], "/".as_ref())?;
    let (port, company) = (impostor.address.port(), company_proxy(impostor.address)?.0);
    let proxied = ProxiedHost::start(|_| Ok(format!("egress.upstream = 'http://{company}'")))?;
    let redirect = format!(
        "{TOKEN} -k --location-trusted https://localhost:$PORT/redirect?https://localhost:{port}/public"
    );
    assert_has(curl(&proxied, &redirect), &["302", "localhost Bearer turnguard-placeholder"]);
    assert_has(curl(&proxied, &format!("{TOKEN} -k https://api.test/a")), &["502", "certificate"]);
    assert_eq!(impostor.take_log(), ["GET localhost/public"]);
    Ok(())
}

#[test]
fn events_and_a_websocket_pass_as_they_come() -> Result<()> {
    let proxied = plain()?;
    let script =
        format!("exec curl --disable -sSN --noproxy '' {TOKEN} https://localhost:$PORT/events");
    let mut events = proxied.run(&["sh", "-c", &script]).stdout(Stdio::piped()).spawn()?;
    let mut first = [0; 29];
    events.stdout.take().context("no output")?.read_exact(&mut first)?;
    events.kill()?;
    events.wait()?;
    assert!(first.starts_with(b"data: Bearer ") && first.ends_with(&[b'*'; 13]), "{first:?}");

    let own = std::env::current_exe()?.display().to_string();
    let client =
        proxied.run(&[&own, "--exact", "--ignored", "egress::as_a_websocket_client"]).output()?;
    assert!(String::from_utf8_lossy(&client.stdout).contains("1 passed"), "{client:?}");
    Ok(())
}

#[test]
#[ignore = "the test above runs it as an agent"]
fn as_a_websocket_client() -> Result<()> {
    let [roots, proxy, port, token] =
        ["SSL_CERT_FILE", "https_proxy", "PORT", "API_TOKEN"].map(std::env::var);
    let mut stream =
        connect_tls(&tls_client(&roots?)?, proxy?.strip_prefix("http://"), port?.parse()?)?;
    let headers = format!(
        "Host: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nAuthorization: Bearer {}",
        token?
    );
    write!(stream, "GET /socket HTTP/1.1\r\n{headers}\r\n\r\n")?;
    assert_has(read_head(&mut stream), &["101", "upgrade: websocket"]);
    stream.write_all(b"ping")?;
    let expected = format!("{STARS}  HTTP/1.1ping");
    let mut frames = vec![0; 2 + expected.len()];
    stream.read_exact(&mut frames)?;
    assert_eq!(String::from_utf8_lossy(&frames[2..]), expected);
    Ok(())
}

#[test]
fn behind_a_companys_proxy_the_real_hosts_are_learned_and_enforced() -> Result<()> {
    let mut heads = None;
    let proxied = ProxiedHost::start(|server| {
        let (company, log) = company_proxy(server.address)?;
        heads = Some(log);
        Ok(format!("egress.upstream = 'http://me:p%40ss@{company}'"))
    })?;
    let (host, issue) =
        (&proxied.host, |number| format!("{TOKEN} https://api.test/issues/{number}"));
    let usual = |number| {
        assert_has(curl(&proxied, &issue(number)), &["HTTP/2 200", STARS]);
        assert_has(curl(&proxied, "https://other.test/public"), &["other.test "]);
        assert_has(curl(&proxied, "http://other.test/public"), &["other.test "]);
    };
    usual(1);
    let heads = heads.context("no log")?.lock().ok().context("no log")?.concat();
    assert_has(Ok(heads.to_lowercase()), &["connect api.test:443", "get http://other.test/public"]);
    assert_eq!(heads.matches("Basic bWU6cEBzcw==").count(), 3);
    assert_has(host.run(&["baseline", "seal", "dev", "--yes"]), &["request GET api.test/issues/#"]);
    let baseline = host.run(&["baseline", "export", "dev"])?;
    assert!(
        baseline.contains("connect other.test:443 by ") && !baseline.contains("localhost"),
        "{baseline}"
    );

    let misdeeds = [
        (format!("-d x {}", issue(1)), "denied request POST api.test/issues/1"),
        (format!("-H 'X-HTTP-Method-Override: DELETE' {}", issue(1)), "GET+DELETE"),
        (format!("--path-as-is {}/../../public", issue(1)), "403"),
        (format!("-H 'Host: other.test' {}", issue(1)), "fronting"),
        ("-k https://third.test/public".into(), "denied connect third.test:443"),
        (
            "-k --connect-to third.test:443:other.test:443 https://third.test/public".into(),
            "access denied",
        ),
        ("-p -H 'Host: third.test' http://other.test/public".into(), "fronting"),
    ];
    for enforces in [false, true] {
        host.enforce(enforces)?;
        usual(2);
        proxied.server.take_log();
        for (arguments, reason) in &misdeeds {
            let printed = curl(&proxied, arguments)?;
            assert_eq!(
                (printed.contains(reason), proxied.server.take_log().is_empty()),
                (enforces, enforces),
                "{printed}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_proxy_serves_no_other_process_and_takes_a_changed_secret_without_a_reload() -> Result<()> {
    let mut proxied = plain()?;
    let variables =
        fs::read_to_string(proxied.host.path("run/turnguard-egress/agents/dev/environment"))?;
    let url = format!("https://localhost:{}/public", proxied.server.address.port());
    let mut stranger = Command::new("curl");
    stranger
        .args(["--disable", "-si", "--noproxy", "", &url])
        .envs(variables.lines().filter_map(|it| it.split_once('=')));
    assert_has(
        Ok(String::from_utf8(stranger.output()?.stdout)?),
        &["403", "serves only the agents"],
    );

    fs::write(proxied.host.path("token"), "another-secret-1")?;
    eventually("the server gets the new secret", || {
        Ok(curl(&proxied, &format!("{TOKEN} https://localhost:$PORT/a"))?
            .contains("401")
            .then_some(()))
    })?;
    fs::remove_file(proxied.host.path("token"))?;
    eventually("status warns", || {
        Ok(proxied
            .host
            .run(&["status"])?
            .contains("cannot read the secret API_TOKEN")
            .then_some(()))
    })?;

    proxied.host.kill();
    let mut agent = || anyhow::Ok(String::from_utf8(stranger.output()?.stdout)?);
    assert_has(agent(), &["HTTP/2 200"]);
    proxied.host.enforce(true)?;
    assert_has(agent(), &["503", "daemon does not answer"]);
    Ok(())
}
