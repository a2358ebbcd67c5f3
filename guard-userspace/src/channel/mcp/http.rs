//! The proxy for Streamable HTTP.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use guard_engine::redact;
use serde_json::Value;
use tokio::sync::oneshot;
use url::Url;

use super::relay::{self, Inbound, Outbound, Relay};
use super::wire::{self, Code};
use super::{MAX_MESSAGE, answer_not_relayed, too_large};
use crate::channel::json::{JsonText, Outline};
use crate::channel::sse::{Splitter, SseEvent};
use crate::channel::{http, lock, unique_id};

const SESSION: &str = "mcp-session-id";

struct McpProxy {
    relay: Mutex<Relay>,
    upstream: Url,
    client: reqwest::Client,
    /// By token, the requests whose streams wait for the answer to a question, which comes in a request of its own.
    asking: Mutex<HashMap<String, oneshot::Sender<Resumed>>>,
}

type Resumed = Result<(Value, JsonText), JsonText>;

pub async fn serve(relay: Relay, address: SocketAddr, upstream: Url) -> Result<()> {
    let client = http::upstream_client(&upstream, None)?;
    let proxy =
        Arc::new(McpProxy { relay: Mutex::new(relay), upstream, client, asking: Mutex::default() });
    let listener = http::listen(address).await?.tap_io(|stream| _ = stream.set_nodelay(true));
    Ok(axum::serve(listener, Router::new().fallback(handle).with_state(proxy)).await?)
}

async fn handle(State(proxy): State<Arc<McpProxy>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut headers = http::end_to_end(&head.headers);
    if let Some(host) = foreign_host(&head.headers) {
        // This may be DNS rebinding. A local server is passed the name, to refuse it itself. A remote one would never see it.
        if !http::is_loopback(&proxy.upstream) {
            let text = "turnguard serves only requests addressed to loopback";
            return reply(StatusCode::FORBIDDEN, &wire::error(&Value::Null, Code::Refused, text));
        }
        headers.insert(header::HOST, host.clone());
    }
    if head.uri.path().starts_with("/.well-known/") {
        return StatusCode::NOT_FOUND.into_response();
    }
    let body = match read_body(body.into_data_stream()).await {
        Ok(body) => body,
        Err(UnreadBody { outline, cause, status }) => {
            return reply(status, &relay::unrelayed_request(&outline, Code::Invalid, &cause));
        }
    };

    let session = head.headers.get(SESSION).map(|id| format!("session {id:?}"));
    let mut exchange = HttpExchange {
        proxy: proxy.clone(),
        in_session: session.is_some(),
        scope: session.unwrap_or_else(unique_id),
        ids: Vec::new(),
        resumable: false,
        question: None,
    };
    let ends_session = head.method == Method::DELETE;
    // The length of a call that was held is not that of the request which resumes it.
    headers.remove(header::CONTENT_LENGTH);
    let request =
        proxy.client.request(head.method, target(&proxy.upstream, &head.uri)).headers(headers);
    let outbound = match body.is_empty() {
        true => Outbound::Forward(Vec::new()),
        false => exchange.with(|exchange, relay| relay.client_sent(&exchange.scope, &body)),
    };
    let (ids, body) = match outbound {
        Outbound::Forward(ids) => (ids, body),
        Outbound::Ask(token, question) => return exchange.ask(token, &question, request),
        Outbound::Resume(token, resumed) => match (lock(&proxy.asking).remove(&token), resumed) {
            (Some(waiting), resumed) => {
                _ = waiting.send(resumed);
                return StatusCode::ACCEPTED.into_response();
            }
            (None, Ok((id, call))) => (vec![id], call.into_bytes().into()),
            (None, Err(_)) => return StatusCode::ACCEPTED.into_response(),
        },
        Outbound::Answer(answer) if answer.view().member("id").is_none_or(|id| !id.is_null()) => {
            return reply(StatusCode::OK, &answer);
        }
        Outbound::Answer(answer) => return reply(StatusCode::BAD_REQUEST, &answer),
        Outbound::Drop => return StatusCode::BAD_REQUEST.into_response(),
    };
    exchange.ids = ids;
    exchange.forward(request.body(body), ends_session).await
}

fn event(message: &[u8]) -> Bytes {
    SseEvent::render(Some("message"), None, message).into()
}

fn foreign_host(headers: &HeaderMap) -> Option<&header::HeaderValue> {
    let local =
        |host| Url::parse(&format!("http://{host}")).is_ok_and(|url| http::is_loopback(&url));
    headers.get(header::HOST).filter(|host| !host.to_str().is_ok_and(local))
}

/// The upstream's path and query, or the request's where the upstream has none.
fn target(upstream: &Url, requested: &Uri) -> Url {
    let mut target = upstream.clone();
    if upstream.path() == "/" {
        target.set_path(requested.path());
    }
    target.set_query(upstream.query().or(requested.query()));
    target
}

fn reply(status: StatusCode, message: &impl Display) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], message.to_string()).into_response()
}

struct UnreadBody {
    outline: JsonText,
    cause: String,
    status: StatusCode,
}

/// Reads on past the limit, keeping nothing, because a sender that is cut off never sees the answer.
async fn read_body<E>(chunks: impl Stream<Item = Result<Bytes, E>>) -> Result<Bytes, UnreadBody> {
    let mut chunks = std::pin::pin!(chunks);
    let (mut body, mut outline, mut size) = (Vec::new(), Outline::default(), 0);
    while let Some(chunk) = chunks.next().await {
        let Ok(chunk) = chunk else {
            let (outline, cause) = (Outline::of(&body), "it was cut short".into());
            return Err(UnreadBody { outline, cause, status: StatusCode::BAD_REQUEST });
        };
        size += chunk.len();
        body.extend_from_slice(&chunk);
        if size > MAX_MESSAGE {
            outline.push(&mem::take(&mut body));
        }
        if size > 4 * MAX_MESSAGE {
            break;
        }
    }
    if size > MAX_MESSAGE {
        let status = StatusCode::PAYLOAD_TOO_LARGE;
        return Err(UnreadBody { outline: outline.finish(), cause: too_large(), status });
    }
    Ok(body.into())
}

/// One HTTP request and its response. Dropping it, as when the client hangs up, closes the calls that it opened.
struct HttpExchange {
    proxy: Arc<McpProxy>,
    scope: String,
    in_session: bool,
    /// The requests that it carried and that may be unanswered.
    ids: Vec<Value>,
    /// The server gave an event id, so the client can fetch the rest of the stream with a GET.
    resumable: bool,
    /// The token of the question that it waits for.
    question: Option<String>,
}

impl Drop for HttpExchange {
    fn drop(&mut self) {
        if let Some(token) = &self.question {
            lock(&self.proxy.asking).remove(token);
            lock(&self.proxy.relay).withdraw_question(token);
        }
        if !self.ids.is_empty() && !self.resumable {
            lock(&self.proxy.relay).abandon(&self.scope, &self.ids);
        }
    }
}

impl HttpExchange {
    /// This blocks while the daemon answers. Every message waits for the one relay, so another thread would let none
    /// pass sooner.
    fn with<T>(&mut self, work: impl FnOnce(&mut Self, &mut Relay) -> T) -> T {
        let proxy = self.proxy.clone();
        let mut relay = lock(&proxy.relay);
        let output = work(self, &mut relay);
        self.ids.retain(|id| relay.awaits(&self.scope, id));
        output
    }

    async fn forward(self, request: reqwest::RequestBuilder, ends_session: bool) -> Response {
        match request.send().await {
            Ok(response) => self.respond(response, ends_session).await,
            Err(cause) => {
                let cause = anyhow::Error::from(cause.without_url());
                self.fail(format!("turnguard cannot reach the MCP server: {cause:#}"))
            }
        }
    }

    /// Answers with a stream: the question, and after the user's answer the refusal or what the server says.
    fn ask(
        mut self,
        token: String,
        question: &JsonText,
        request: reqwest::RequestBuilder,
    ) -> Response {
        let (sender, answer) = oneshot::channel();
        lock(&self.proxy.asking).insert(token.clone(), sender);
        self.question = Some(token);
        let rest = async move {
            let (id, call) = match answer.await {
                Ok(Ok(resumed)) => resumed,
                Ok(Err(refusal)) => return Body::from(event(&refusal.into_bytes())),
                Err(_) => return Body::empty(),
            };
            self.ids = vec![id];
            let (head, body) =
                self.forward(request.body(call.into_bytes()), false).await.into_parts();
            if http::is_event_stream(&head.headers) {
                return body;
            }
            Body::from(event(&axum::body::to_bytes(body, MAX_MESSAGE).await.unwrap_or_default()))
        };
        let first = stream::iter([Ok(event(question.to_string().as_bytes()))]);
        let body =
            Body::from_stream(first.chain(stream::once(rest).flat_map(Body::into_data_stream)));
        ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
    }

    /// Closes the unanswered requests, and returns the message that tells the client why.
    fn failure(&mut self, relay: &mut Relay, text: &str) -> Value {
        eprintln!("error: {text}");
        let mut errors = relay.fail(&self.scope, &self.ids, text);
        match errors.len() {
            0 => wire::error(&Value::Null, Code::NoAnswer, text),
            1 => errors.remove(0),
            _ => errors.into(),
        }
    }

    fn fail(mut self, text: String) -> Response {
        let failure = self.with(|exchange, relay| exchange.failure(relay, &text));
        reply(StatusCode::BAD_GATEWAY, &failure)
    }

    async fn respond(mut self, response: reqwest::Response, ends_session: bool) -> Response {
        let (status, mut headers) = (response.status(), http::end_to_end(response.headers()));
        if status.is_redirection()
            && let Some(location) = headers.get(header::LOCATION)
        {
            // A client that followed it would leave the proxy.
            let location = format!("{location:?}");
            let location = redact::text(&location);
            eprintln!("the server redirects to {location}\n  fix: give that address as --upstream");
            return self.fail("the MCP server redirects, which turnguard does not follow".into());
        }
        if headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return self.fail("the MCP server compressed its answer unasked".into());
        }
        if ends_session && status.is_success() {
            self.with(|exchange, relay| relay.fail_all(&exchange.scope, ""));
        }
        if http::is_event_stream(&headers) && status.is_success() {
            return (status, headers, self.stream(response)).into_response();
        }
        let body = match read_body(response.bytes_stream()).await {
            Ok(body) => body,
            Err(UnreadBody { cause, .. }) => return self.fail(answer_not_relayed(&cause)),
        };
        let body = self.with(|exchange, relay| exchange.whole_answer(relay, status, body));
        let body = body.unwrap_or_else(|message| {
            headers
                .insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
            message.into_bytes().into()
        });
        (status, headers, Body::from(body)).into_response()
    }

    /// The server's bytes, or else the message that replaces them. The status is kept, since clients tell MCP revisions apart by it.
    fn whole_answer(
        &mut self,
        relay: &mut Relay,
        status: StatusCode,
        body: Bytes,
    ) -> Result<Bytes, JsonText> {
        // In a session, the answer to an accepted request may come on another stream.
        self.resumable = self.in_session && status == StatusCode::ACCEPTED;
        if body.trim_ascii().is_empty() {
            return Ok(body);
        }
        match relay.server_sent(&self.scope, &body) {
            Inbound::Forward => Ok(body),
            Inbound::Replace(message) => Err(message),
            Inbound::Drop => {
                let text = format!(
                    "the MCP server answered {status}, with a body that turnguard cannot relay"
                );
                Err(self.failure(relay, &text).into())
            }
        }
    }

    fn stream(self, response: reqwest::Response) -> Body {
        let start = Some((self, response, Splitter::new(MAX_MESSAGE)));
        Body::from_stream(stream::unfold(start, async |state| {
            let (mut exchange, mut response, mut splitter) = state?;
            let mut bytes = Vec::new();
            let ending = loop {
                let chunk = match response.chunk().await {
                    Ok(Some(chunk)) => chunk,
                    Ok(None) if splitter.unfinished().is_empty() => break None,
                    Ok(None) | Err(_) => break Some("the MCP server's stream was cut".into()),
                };
                let relayed = exchange.with(|exchange, relay| {
                    let (mut rest, too_large) = (&chunk[..], |_| answer_not_relayed(&too_large()));
                    while let Some(event) = splitter.take(&mut rest).map_err(too_large)? {
                        bytes.extend(exchange.event(relay, event)?);
                    }
                    Ok(())
                });
                match relayed {
                    Err(fault) => break Some(fault),
                    Ok(()) if bytes.is_empty() => {}
                    Ok(()) => {
                        let next = Some((exchange, response, splitter));
                        return Some((Ok::<_, Infallible>(bytes), next));
                    }
                }
            };
            bytes.extend(exchange.with(|exchange, relay| exchange.end_stream(relay, ending)));
            Some((Ok(bytes), None))
        }))
    }

    /// What to send for it, or why the stream must end.
    fn event(&mut self, relay: &mut Relay, event: SseEvent) -> Result<Vec<u8>, String> {
        let SseEvent { raw, name, id, data, stray } = event;
        if name.as_deref() == Some("endpoint") {
            return Err(
                "the MCP server speaks HTTP+SSE, but turnguard needs Streamable HTTP or stdio"
                    .into(),
            );
        }
        self.resumable |= self.in_session && id.is_some();
        let data = data.unwrap_or_default();
        let inbound = match data.trim_ascii() {
            [] => Inbound::Forward,
            message => relay.server_sent(&self.scope, message),
        };
        let render = |data: &[u8]| SseEvent::render(name.as_deref(), id.as_deref(), data);
        Ok(match inbound {
            Inbound::Forward if !stray || relay.tolerates("a line that is no part of an event") => {
                raw
            }
            Inbound::Forward => render(&data),
            Inbound::Replace(message) => render(&message.into_bytes()),
            Inbound::Drop => Vec::new(),
        })
    }

    fn end_stream(&mut self, relay: &mut Relay, fault: Option<String>) -> Vec<u8> {
        let text = match fault {
            Some(fault) => fault,
            None if self.resumable || self.ids.is_empty() => return Vec::new(),
            None => "the MCP server ended its stream without an answer".into(),
        };
        eprintln!("error: {text}");
        let errors = relay.fail(&self.scope, &self.ids, &text);
        let render =
            |error: &Value| SseEvent::render(Some("message"), None, error.to_string().as_bytes());
        errors.iter().flat_map(render).collect()
    }
}
