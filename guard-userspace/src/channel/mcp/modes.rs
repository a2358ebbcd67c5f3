//! Whatever enforce would change, audit tells the daemon of: the same traffic goes through both modes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::thread;

use axum::body::{Body, to_bytes};
use axum::extract::{ConnectInfo, Request, State};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokio::runtime::Builder;

use super::clients::{ClientLink, HttpClients};
use super::exchange::McpProxy;
use super::{Relay, http};
use crate::channel::scripted::Scripted;

const REQUESTS: &[&str] = &[
    r#"{"id":ID,"method":"tools/call","params":{"name":"t","arguments":{"q":TEXT}}}"#,
    r#"{"id":ID,"method":"resources/read","params":{"uri":TEXT}}"#,
    r#"{"id":ID,"method":"tools/call","params":[TEXT]}"#,
    r#"{"id":ID,"method":"initialize","params":{}}"#,
    r#"{"id":ID,"method":"tools/list"}"#,
    r#"{"id":ID,"method":"tasks/result","params":{"taskId":"t"}}"#,
    r#"{"method":"notifications/cancelled","params":{"requestId":ID}}"#,
    r#"{"id":ID,"result":{"text":TEXT}}"#,
];
const ANSWERS: &[&str] = &[
    r#"{"id":ID,"result":{"content":[{"type":"text","text":TEXT}]}}"#,
    r#"{"id":ID,"result":{"tools":[{"name":TEXT}]}}"#,
    r#"{"id":ID,"result":{"task":{"taskId":"t","statusMessage":TEXT}}}"#,
    r#"{"id":ID,"result":{"requestState":"turnguard/1"}}"#,
    r#"{"id":ID,"error":{"code":1,"message":TEXT}}"#,
    r#"{"id":ID,"result":{},"error":{}}"#,
    r#"{"id":ID,"method":"sampling/createMessage","params":{"systemPrompt":TEXT}}"#,
    r#"{"level":30,"id":ID}"#,
    "<html>TEXT</html>",
    "",
];

fn message(shapes: &'static [&'static str]) -> impl Strategy<Value = String> {
    let id = prop_oneof![4 => select(&["1", "2"][..]), 1 => select(&["1.0", "\"1\"", "null", "{}", "\"turnguard/1\""][..])];
    let text = prop_oneof![6 => select(&["\"a\"", "\"K_DENY\"", "\"K_HOLD\"", "\"\\ud83d\""][..]), 1 => select(&["NaN", r#"{"a":1,"a":2}"#][..])];
    (select(shapes), id, text, 0..24usize).prop_map(|(shape, id, text, damage)| {
        let whole = shape.replace("ID", id).replace("TEXT", text);
        match damage {
            0 => format!("[{whole}]"),
            1 => format!("[{whole},{whole}]"),
            2 => format!("{whole}{whole}"),
            3 => format!("\u{feff}{whole}"),
            4 => whole[..whole.len() / 2].into(),
            _ => whole,
        }
    })
}

fn response() -> impl Strategy<Value = String> {
    let status = prop_oneof![2 => Just(200), 1 => select(&[202, 400, 401, 404, 429, 500][..])];
    let framing = select(
        &[
            "",
            "",
            "data: M\n\n",
            "id: e\ndata: M\n\n",
            "id: e\ndata:\n\n",
            "stray\ndata: M\n\n",
            "data: M",
            "data: M\n\ndata: M\n\n",
        ][..],
    );
    (status, framing, message(ANSWERS)).prop_map(|(status, framing, message)| {
        let (kind, body) = match framing {
            "" => ("application/json", message),
            _ => ("text/event-stream", framing.replace('M', &message)),
        };
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-type: {kind}\r\n\r\n{body}")
    })
}

/// What came out of each step, and whether the daemon was then told of something unjudged.
type Outcomes = Vec<(String, bool)>;

fn outcome(daemon: &Scripted, output: String) -> (String, bool) {
    (output, daemon.heard_types().contains(&"unjudged".into()))
}

/// After the first difference the two proxies know different things, so only that one is compared.
fn check(run: impl Fn(Scripted) -> Outcomes) -> Result<(), TestCaseError> {
    let (audit, enforce) = (run(Scripted::audit()), run(Scripted::enforce()));
    if let Some((audit, enforce)) =
        audit.iter().zip(&enforce).find(|(audit, enforce)| audit.0 != enforce.0)
    {
        prop_assert!(audit.1, "audit gave {} in silence, and enforce {}", audit.0, enforce.0);
    }
    Ok(())
}

/// `None` after a connection without a request, which stops the server.
fn serve_once(
    listener: &TcpListener,
    response: &mpsc::Receiver<String>,
    seen: &mpsc::Sender<Vec<u8>>,
) -> Option<()> {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let head = Vec::from_iter(
        stream.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()),
    );
    head.first()?;
    let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body).unwrap();
    seen.send(body).unwrap();
    _ = stream.get_mut().write_all(response.try_iter().last()?.as_bytes());
    Some(())
}

fn over_http(daemon: &Scripted, in_session: bool, steps: &[(Option<String>, String)]) -> Outcomes {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let ((will, responses), (seen, requests)) = (mpsc::channel(), mpsc::channel());
    let server = thread::spawn(move || while serve_once(&listener, &responses, &seen).is_some() {});
    let clients = HttpClients::new(daemon.client(), true);
    let proxy =
        Arc::new(McpProxy::new(clients, format!("http://{address}/mcp").parse().unwrap()).unwrap());
    let (runtime, link) = (
        Builder::new_current_thread().enable_all().build().unwrap(),
        ClientLink::new(address, address),
    );
    let outcomes = Vec::from_iter(steps.iter().map(|(body, response)| {
        will.send(response.clone()).unwrap();
        let mut request = match body {
            Some(_) => Request::post("/mcp"),
            None => Request::get("/mcp").header("last-event-id", "e"),
        };
        if in_session {
            request = request.header("mcp-session-id", "s");
        }
        let request = request.body(Body::from(body.clone().unwrap_or_default())).unwrap();
        let answer = runtime.block_on(async {
            let response =
                http::handle(State(proxy.clone()), ConnectInfo(link.clone()), request).await;
            (response.status(), to_bytes(response.into_body(), usize::MAX).await.unwrap())
        });
        outcome(
            daemon,
            format!("{answer:?} after {:?}", requests.try_recv().map(String::from_utf8)),
        )
    }));
    drop(std::net::TcpStream::connect(address));
    server.join().unwrap();
    outcomes
}

#[test]
fn a_difference_between_the_modes_shows_in_the_outcomes() {
    let log = "HTTP/1.1 200 X\r\nconnection: close\r\ncontent-type: text/event-stream\r\n\r\ndata: log\n\n";
    let run = |daemon| over_http(&daemon, true, &[(None, log.into())]).remove(0);
    let (audit, enforce) = (run(Scripted::audit()), run(Scripted::enforce()));
    assert_eq!(
        [audit.0.contains("log"), audit.1, enforce.0.contains("log"), enforce.1],
        [true, true, false, false]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_relay_tells_in_audit_of_all_that_enforce_changes(steps in prop::collection::vec((message(REQUESTS), message(ANSWERS)), 1..6)) {
        check(|daemon| {
            let mut relay = Relay::new(daemon.client());
            steps.iter().flat_map(|(request, answer)| [
                outcome(&daemon, format!("{:?}", relay.client_sent("", request.as_bytes()))),
                outcome(&daemon, format!("{:?}", relay.server_sent("", answer.as_bytes()))),
            ]).collect()
        })?;
    }

    #[test]
    fn the_http_proxy_tells_in_audit_of_all_that_enforce_changes(
        in_session: bool,
        steps in prop::collection::vec((prop::option::weighted(0.8, message(REQUESTS)), response()), 1..6),
    ) {
        check(|daemon| over_http(&daemon, in_session, &steps))?;
    }
}
