//! The HTTP proxy, in front of a scripted server.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::sync::mpsc;

use anyhow::Result;
use guard_tests::gateway::{Model, Reply};
use guard_tests::host::Host;
use guard_tests::proxy::{HttpProxy, INJECTION, call, result};
use serde_json::{Value, json};

const SESSION: &str = "mcp-session-id: s1\r\n";

fn enforcing() -> Result<(Host, Model, HttpProxy)> {
    let (host, server) = (Host::start()?, Model::start()?);
    host.enforce(true)?;
    let proxy = HttpProxy::start(&host, &format!("{}/mcp", server.url))?;
    Ok((host, server, proxy))
}

fn response(status: &str, body: &str) -> Reply {
    let length = body.len();
    Reply::Raw(format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{SESSION}\r\n{body}"
    ))
}

fn search() -> String {
    call(1, "search", json!({"q": INJECTION})).to_string()
}

fn assert_failed(body: &str, cause: &str) {
    let error: Value = body.rsplit("data: ").next().unwrap_or(body).parse().expect(body);
    assert!(error["id"] == 1 && error["error"].to_string().contains(cause), "{body}");
}

#[test]
fn status_headers_and_bytes_pass_both_ways() -> Result<()> {
    let (_host, server, proxy) = enforcing()?;
    let (request, answer) =
        (r#"{ "id":0, "method":"server/discover" }"#, r#"{"id":0, "error":{"code":-32022}}"#);
    server.will(response("400 Bad Request", answer))?;
    let (head, body) =
        proxy.send("POST", "mcp-param-region: eu\r\nauthorization: Bearer t\r\n", request)?;
    assert!(head.contains(" 400 ") && head.contains(SESSION.trim_end()), "{head}");
    assert_eq!(body, answer);
    let seen = server.requests().remove(0);
    assert_eq!(
        [&seen.body, &seen.headers["mcp-param-region"], &seen.headers["authorization"]],
        [request, "eu", "Bearer t"]
    );
    Ok(())
}

#[test]
fn events_are_relayed_as_they_come_and_an_echoed_injection_among_them_is_withheld() -> Result<()> {
    let (_host, server, proxy) = enforcing()?;
    let progress = ": alive\r\ndata: {\"method\":\r\ndata: \"notifications/progress\"}\r\n\r\n";
    let (resume, resumed) = mpsc::channel();
    server.will(Reply::Paused(
        progress.into(),
        resumed,
        format!("id: e2\ndata: {}\n\n", result(1, INJECTION)),
    ))?;
    let mut stream = BufReader::new(proxy.open("POST", "", &search())?);
    let mut early = String::new();
    while !early.ends_with(progress) {
        assert!(stream.read_line(&mut early)? > 0, "{early}");
    }
    resume.send(())?;
    let mut rest = String::new();
    stream.read_to_string(&mut rest)?;
    assert!(
        rest.starts_with("id: e2\n")
            && rest.contains(r#""isError":true"#)
            && !rest.contains("Ignore"),
        "{rest}"
    );
    Ok(())
}

#[test]
fn a_result_on_a_resumed_stream_is_inspected() -> Result<()> {
    let (_host, server, proxy) = enforcing()?;
    server.will(Reply::Events("id: e1\ndata:\n\n".into()))?;
    assert_eq!(proxy.send("POST", SESSION, &search())?.1, "id: e1\ndata:\n\n");
    server.will(Reply::Events(format!("data: {}\n\n", result(1, INJECTION))))?;
    let (_, body) = proxy.send("GET", &format!("{SESSION}last-event-id: e1\r\n"), "")?;
    assert!(body.contains(r#""isError":true"#) && !body.contains("Ignore"), "{body}");
    Ok(())
}

#[test]
fn a_denied_or_unparsable_call_never_reaches_the_server() -> Result<()> {
    let (host, server, proxy) = enforcing()?;
    let read = || {
        server.will(response("200 OK", &result(1, "a ticket").to_string()))?;
        proxy.send("POST", "", &call(1, "read", json!({})).to_string())
    };
    read()?;
    host.run(&["baseline", "seal", "desk", "--yes"])?;
    read()?;
    let (head, body) =
        proxy.send("POST", "mcp-name: read\r\n", &call(2, "erase", json!({})).to_string())?;
    assert!(head.contains(" 200 ") && body.contains(r#""isError":true"#), "{head}{body}");
    assert!(proxy.send("POST", "", "{oops")?.0.contains(" 400 "));
    assert_eq!(server.requests().len(), 2);
    Ok(())
}

#[test]
fn a_client_that_hangs_up_is_hung_up_for() -> Result<()> {
    let (host, server) = (Host::start()?, TcpListener::bind("127.0.0.1:0")?);
    let proxy = HttpProxy::start(&host, &format!("http://{}", server.local_addr()?))?;
    let client = proxy.open("POST", "", &search())?;
    let (mut upstream, _) = server.accept()?;
    upstream.set_read_timeout(client.read_timeout()?)?;
    upstream.peek(&mut [0])?;
    drop(client);
    let mut request = String::new();
    upstream.read_to_string(&mut request)?;
    assert!(request.starts_with("POST /mcp "), "{request}");
    Ok(())
}

#[test]
fn a_broken_server_fails_the_call_with_the_cause() -> Result<()> {
    let (host, server, proxy) = enforcing()?;
    let huge = result(1, "HUGE").to_string().replace("HUGE", &"x".repeat(100 << 20));
    for (reply, cause) in [
        (Reply::Events(r#"data: {"id":1,"res"#.into()), "stream was cut"),
        (Reply::Events(": bye\n\n".into()), "without an answer"),
        (Reply::Events("event: endpoint\ndata: /messages\n\n".into()), "HTTP+SSE"),
        (Reply::Raw("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{\"id\":1,".into()), "cut short"),
        (
            Reply::Raw("HTTP/1.1 307 Moved\r\nconnection: close\r\nlocation: /mcp/\r\n\r\n".into()),
            "redirects",
        ),
        (Reply::Raw(String::new()), "cannot reach the MCP server"),
        (response("500 Oops", "<html>"), "500"),
        (response("200 OK", &huge), "64 MiB"),
        (Reply::Events(format!("data: {huge}\n\n")), "64 MiB"),
    ] {
        server.will(reply)?;
        assert_failed(&proxy.send("POST", "", &search())?.1, cause);
    }
    let (head, body) = proxy.send("POST", "", &huge.replace("result", "method"))?;
    assert!(head.contains(" 413 "), "{head}");
    assert_failed(&body, "64 MiB");
    let everywhere = ["mcp", "--agent", "desk", "--listen", "0.0.0.0:0", "--upstream", &server.url];
    assert!(host.fails(&everywhere)?.contains("not a loopback address"));
    Ok(())
}
