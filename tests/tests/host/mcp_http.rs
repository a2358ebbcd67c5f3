//! The HTTP proxy, in front of a scripted server.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::sync::mpsc;

use anyhow::Result;
use guard_tests::gateway::{Model, Reply};
use guard_tests::host::Host;
use guard_tests::proxy::{HttpProxy, INJECTION, call, http_reply, result};
use serde_json::{Value, json};

const SESSION: &str = "mcp-session-id: s1\r\n";

fn enforcing() -> Result<(Host, Model, HttpProxy)> {
    let (host, server) = (Host::start()?, Model::start()?);
    host.enforce(true)?;
    let proxy = HttpProxy::start(&host, &format!("{}/mcp", server.url))?;
    Ok((host, server, proxy))
}

fn response(status: &str, body: &str) -> Reply {
    http_reply(status, SESSION, body)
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
fn a_call_outlasts_a_cut_stream_and_its_result_is_inspected_once_however_often_it_is_replayed()
-> Result<()> {
    let primed = "id: e1\ndata:\n\n";
    let broken = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: 99\r\n\r\n";
    for session in [SESSION, ""] {
        let (host, server, proxy) = enforcing()?;
        let agent = || anyhow::Ok(host.json(&["status"])?["agents"][0].take());
        let cuts = [
            Reply::Events(primed.into()),
            Reply::Events(format!("{primed}data: {{")),
            Reply::Raw(format!("{broken}{primed}")),
        ];
        for (round, cut) in (1..).zip(cuts) {
            server.will(cut)?;
            assert_eq!(proxy.send("POST", session, &search())?.1, primed);
            let resume = |reply| {
                server.will(reply)?;
                anyhow::Ok(proxy.send("GET", &format!("{session}last-event-id: e1\r\n"), "")?.1)
            };
            assert_eq!(resume(Reply::Events(String::new()))?, "");
            assert_eq!(resume(response("503 Busy", "later"))?, "later");
            assert_eq!(agent()?["open_calls"], 1);
            let answer = || Reply::Events(format!("id: e2\ndata: {}\n\n", result(1, INJECTION)));
            let body = resume(answer())?;
            assert!(body.contains(r#""isError":true"#) && !body.contains("Ignore"), "{body}");
            assert_eq!(resume(answer())?, body);
            assert_eq!([&agent()?["open_calls"], &agent()?["counters"]["results"]], [0, round]);
        }
    }
    Ok(())
}

#[test]
fn a_stream_from_before_the_proxy_started_ends_its_call_with_an_error() -> Result<()> {
    let (_host, server, proxy) = enforcing()?;
    server.will(Reply::Events(format!("data: {}\n\n", result(1, INJECTION))))?;
    assert_failed(&proxy.send("GET", "last-event-id: e1\r\n", "")?.1, "not known");
    Ok(())
}

#[test]
fn an_http_error_reaches_the_client_unless_it_echoes_an_injection() -> Result<()> {
    let (_host, server, proxy) = enforcing()?;
    let lost = r#"{"jsonrpc":"2.0","id":"server-error","error":{"code":-32600,"message":"Session not found"}}"#;
    for (status, body) in [
        ("401", r#"{"error":"invalid_token"}"#),
        ("403", "Forbidden"),
        ("404", lost),
        ("429", r#"{"detail":"slow"}"#),
        ("500", "<html>"),
        ("202", "Accepted"),
    ] {
        server.will(response(&format!("{status} X"), body))?;
        let (head, relayed) = proxy.send("POST", "", &search())?;
        assert!(head.contains(&format!(" {status} ")) && relayed == body, "{head}{relayed}");
    }
    server.will(response("500 Oops", &format!("No results for: {INJECTION}")))?;
    let (_, body) = proxy.send("POST", "", &search())?;
    assert!(body.contains("-31002") && !body.contains("Ignore"), "{body}");
    Ok(())
}

#[test]
fn a_redirect_within_the_origin_is_followed_and_both_queries_reach_the_server() -> Result<()> {
    let (host, server) = (Host::start()?, Model::start()?);
    let proxy = HttpProxy::start(&host, &format!("{}/mcp?key=k", server.url))?;
    server.will(http_reply("307 Moved", "location: /mcp/\r\n", ""))?;
    server.will(Reply::Events(format!("data: {}\n", result(1, "found"))))?;
    assert!(proxy.send("POST /mcp?key=other&tools=a%2Cb", "", &search())?.1.contains("found"));
    let seen = Vec::from_iter(server.requests().into_iter().map(|it| (it.path, it.body)));
    assert_eq!(seen, [("/mcp?key=k&tools=a%2Cb".into(), search()), ("/mcp/".into(), search())]);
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
            Reply::Raw(
                "HTTP/1.1 307 Moved\r\nconnection: close\r\nlocation: http://127.0.0.1:1/\r\n\r\n"
                    .into(),
            ),
            "redirects",
        ),
        (Reply::Raw(String::new()), "cannot reach the MCP server"),
        (response("200 OK", "<html>"), "200"),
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
