//! One request to the HTTP proxy, and its response.

use std::collections::HashMap;
use std::convert::Infallible;
use std::mem;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::body::Body;
use axum::http::header;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use guard_engine::redact;
use serde_json::Value;
use tokio::sync::oneshot;
use url::Url;

use super::clients::{ClientKey, ClientLink, HttpClients};
use super::oauth::SignIn;
use super::relay::Relay;
use super::resumption::ResumableStream;
use super::upstream::{UnreadBody, UpstreamRequest, read_body, reply};
use super::wire::{self, Code, Inbound, Outgoing};
use super::{MAX_MESSAGE, answer_not_relayed, too_large};
use crate::channel::json::{self, JsonText, Outline};
use crate::channel::sse::{Splitter, SseEvent};
use crate::channel::{http, lock, unique_id};

const SESSION: &str = "mcp-session-id";
const CUT: &str = "the MCP server's stream was cut";

pub struct McpProxy {
    clients: Mutex<HttpClients>,
    pub upstream: Url,
    pub sign_in: SignIn,
    client: reqwest::Client,
    /// By token, the requests whose streams wait for the answer to a question, which comes in a request of its own.
    asking: Mutex<HashMap<String, oneshot::Sender<Resumed>>>,
}

type Resumed = Result<(Value, JsonText), JsonText>;

impl McpProxy {
    pub fn new(clients: HttpClients, upstream: Url) -> Result<Self> {
        let (client, sign_in) =
            (http::upstream_client(&upstream, None)?, SignIn::new(upstream.clone()));
        Ok(Self {
            clients: Mutex::new(clients),
            upstream,
            sign_in,
            client,
            asking: Mutex::default(),
        })
    }
}

fn event(message: &[u8]) -> Bytes {
    SseEvent::render(Some("message"), None, message).into()
}

fn events(messages: &[Value]) -> Vec<u8> {
    messages.iter().flat_map(|message| event(message.to_string().as_bytes())).collect()
}

/// One HTTP request and its response. Dropping it, as when the client hangs up, closes the calls that it opened.
pub struct HttpExchange {
    proxy: Arc<McpProxy>,
    link: ClientLink,
    client: ClientKey,
    relay: Arc<Mutex<Relay>>,
    scope: String,
    /// Names its stream, and those that resume it.
    stream: String,
    is_resumed: bool,
    /// If it carries an `initialize`, whether that client shows forms.
    initializes: Option<bool>,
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
            lock(&self.relay).withdraw_question(token);
        }
        if !self.ids.is_empty() && !self.resumable {
            lock(&self.relay).abandon(&self.scope, &self.ids);
        }
    }
}

impl HttpExchange {
    pub fn new(proxy: Arc<McpProxy>, link: ClientLink, request: &UpstreamRequest) -> Self {
        let mut clients = lock(&proxy.clients);
        let session = request.headers.get(SESSION).cloned();
        let client = ClientKey { process: clients.identify(&link), session };
        let relay = clients.relay(&client);
        drop(clients);
        let last_event =
            request.headers.get("last-event-id").filter(|_| request.method == Method::GET);
        let resumed = last_event.and_then(|id| lock(&relay).resumptions.stream_of(id.as_bytes()));
        let ids =
            resumed.as_ref().map(|it| lock(&relay).pending.on_stream(&it.name)).unwrap_or_default();
        let ResumableStream { scope, name } = resumed.unwrap_or_else(|| ResumableStream {
            scope: if client.session.is_some() { String::new() } else { unique_id() },
            name: unique_id(),
        });
        let is_resumed = last_event.is_some();
        Self {
            proxy,
            link,
            client,
            relay,
            scope,
            stream: name,
            is_resumed,
            initializes: None,
            ids,
            resumable: is_resumed,
            question: None,
        }
    }

    pub async fn run(mut self, request: UpstreamRequest, body: Bytes) -> Response {
        if body.is_empty() {
            return self.forward(request, body).await;
        }
        let outbound = self.with(|exchange, relay| {
            let outbound = relay.client_sent(&exchange.scope, &body);
            exchange.initializes =
                mem::take(&mut relay.is_initializing).then_some(relay.shows_forms);
            outbound
        });
        let (ids, body) = match outbound {
            Outgoing::Forward(ids) => (ids, body),
            Outgoing::Substitute(own) => (Vec::new(), own.into_bytes().into()),
            Outgoing::Ask(token, question) => return self.ask(token, &question, request),
            Outgoing::Resume(token, resumed) => {
                match (lock(&self.proxy.asking).remove(&token), resumed) {
                    (Some(waiting), resumed) => {
                        _ = waiting.send(resumed);
                        return StatusCode::ACCEPTED.into_response();
                    }
                    (None, Ok((id, call))) => (vec![id], call.into_bytes().into()),
                    (None, Err(_)) => return StatusCode::ACCEPTED.into_response(),
                }
            }
            Outgoing::Answer(answer)
                if answer.view().member("id").is_none_or(|id| !id.is_null()) =>
            {
                return reply(StatusCode::OK, &answer);
            }
            Outgoing::Answer(answer) => return reply(StatusCode::BAD_REQUEST, &answer),
            Outgoing::Drop => return StatusCode::BAD_REQUEST.into_response(),
        };
        self.ids = ids;
        self.forward(request, body).await
    }

    /// This blocks while the daemon answers, which decides for an agent's messages one by one anyway.
    fn with<T>(&mut self, work: impl FnOnce(&mut Self, &mut Relay) -> T) -> T {
        let relay = self.relay.clone();
        let mut relay = lock(&relay);
        // A daemon that has restarted can find the client only by a connection that is still open.
        if self.client.process.is_some() {
            relay.daemon.set_greeting(self.link.attach());
        }
        let output = work(self, &mut relay);
        self.ids.retain(|id| relay.pending.awaits(&self.scope, id));
        output
    }

    async fn forward(mut self, request: UpstreamRequest, body: Bytes) -> Response {
        let is_delete = request.method == Method::DELETE;
        let sent = request.send(&self.proxy.client, body).await;
        let status = sent.as_ref().map_or(StatusCode::BAD_GATEWAY, reqwest::Response::status);
        if is_delete && status.is_success() {
            self.with(|exchange, relay| relay.fail_all(&exchange.scope, ""));
        }
        {
            let mut clients = lock(&self.proxy.clients);
            match (&sent, self.initializes) {
                (Ok(response), Some(shows_forms)) if status.is_success() => {
                    clients.begin(
                        &self.client,
                        response.headers().get(SESSION).cloned(),
                        shows_forms,
                    );
                }
                _ if is_delete && self.client.session.is_some() => clients.end(&self.client),
                // That is how a server says that it offers no stream of its own.
                _ if status.is_success() || status == StatusCode::METHOD_NOT_ALLOWED => {}
                _ => clients.fail(&self.client),
            }
        }
        match sent {
            Ok(response) => self.respond(response).await,
            Err(cause) => {
                // The client tries to resume again, and the server may be back by then.
                if self.is_resumed {
                    self.ids.clear();
                }
                self.fail(format!("turnguard cannot reach the MCP server: {cause:#}"))
            }
        }
    }

    /// Answers with a stream: the question, and after the user's answer the refusal or what the server says.
    fn ask(mut self, token: String, question: &JsonText, request: UpstreamRequest) -> Response {
        let (sender, answer) = oneshot::channel();
        lock(&self.proxy.asking).insert(token.clone(), sender);
        self.question = Some(token);
        let rest = async move {
            let (id, call) = match answer.await {
                Ok(Ok(resumed)) => resumed,
                Ok(Err(refusal)) => return Body::from(event(&refusal.into_bytes())),
                Err(_) => return Body::empty(),
            };
            self.ids = vec![id.clone()];
            let (head, body) = self.forward(request, call.into_bytes().into()).await.into_parts();
            if http::is_event_stream(&head.headers) && head.status.is_success() {
                return body;
            }
            let body = axum::body::to_bytes(body, MAX_MESSAGE).await.unwrap_or_default();
            if head.status == StatusCode::ACCEPTED {
                return Body::empty();
            }
            if json::read(&body).is_ok_and(|it| it.get("id").to_id() == id) {
                return Body::from(event(&body));
            }
            // The stream has begun, so no status can tell the client.
            let text = format!("the MCP server answered {}", head.status);
            Body::from(events(&[wire::error(&id, Code::NoAnswer, &text)]))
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

    async fn respond(mut self, response: reqwest::Response) -> Response {
        let (status, mut headers) = (response.status(), http::end_to_end(response.headers()));
        if status.is_redirection()
            && let Some(location) = headers.get(header::LOCATION)
        {
            // A client that followed it would leave the proxy.
            let location = format!("{location:?}");
            let location = redact::text(&location);
            eprintln!("the server redirects to {location}\n  fix: give that address as --upstream");
            return self.fail("the MCP server redirects where turnguard does not follow".into());
        }
        if headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return self.fail("the MCP server compressed its answer unasked".into());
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
        let is_deferred = status == StatusCode::ACCEPTED;
        self.resumable = match self.is_resumed {
            true => !matches!(status.as_u16(), 400 | 404 | 405 | 410),
            false => self.client.session.is_some() && is_deferred,
        };
        if body.trim_ascii().is_empty() {
            return Ok(body);
        }
        let names_request =
            || relay.pending.answered_by(&self.scope, &Outline::of(&body).view().get("id").to_id());
        let is_refusal =
            !status.is_success() || json::read(&body).is_ok_and(|it| it.member("error").is_some());
        let needs_no_answer = is_refusal || is_deferred || self.ids.is_empty();
        let inbound = if !(needs_no_answer && wire::is_plain(&body) && names_request().is_none()) {
            relay.server_sent(&self.scope, &body)
        } else if is_refusal && !self.resumable {
            relay.server_refused(&self.scope, &self.ids, &body)
        } else {
            Inbound::Forward
        };
        match inbound {
            Inbound::Forward => Ok(body),
            Inbound::Replace(message) => Err(message),
            Inbound::Drop => {
                relay.lost = None;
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
                    Ok(None) if lacks_only_its_end(splitter.unfinished()) => {
                        Bytes::from_static(b"\n\n")
                    }
                    Ok(None) | Err(_) => break (!exchange.resumable).then(|| CUT.into()),
                };
                let relayed = exchange.with(|exchange, relay| {
                    let (mut rest, too_large) = (&chunk[..], |_| answer_not_relayed(&too_large()));
                    while let Some(event) = splitter.take(&mut rest).map_err(too_large)? {
                        bytes.extend(exchange.event(relay, event)?);
                        if let Some(text) = relay.lost.take() {
                            bytes.extend(events(&relay.fail(
                                &exchange.scope,
                                &exchange.ids,
                                &text,
                            )));
                        }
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
        if let Some(id) = id.as_deref().filter(|id| !id.is_empty() && !self.ids.is_empty()) {
            if !mem::replace(&mut self.resumable, true) {
                relay.pending.set_stream(&self.scope, &self.ids, &self.stream);
            }
            let stream = ResumableStream { scope: self.scope.clone(), name: self.stream.clone() };
            relay.resumptions.note_event(id, stream);
        }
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
            Inbound::Drop => {
                // The client may be waiting for it since before the proxy started.
                let outline = Outline::of(&data);
                let id = outline.view().get("id").to_id();
                if !self.is_resumed
                    || id.is_null()
                    || wire::request_id(&outline).is_some()
                    || !wire::may_be_answer(&data)
                {
                    return Ok(Vec::new());
                }
                let text = answer_not_relayed("its request is not known");
                render(wire::error(&id, Code::NoAnswer, &text).to_string().as_bytes())
            }
        })
    }

    fn end_stream(&mut self, relay: &mut Relay, fault: Option<String>) -> Vec<u8> {
        let text = match fault {
            Some(fault) => fault,
            None if self.resumable || self.ids.is_empty() => return Vec::new(),
            None => "the MCP server ended its stream without an answer".into(),
        };
        eprintln!("error: {text}");
        events(&relay.fail(&self.scope, &self.ids, &text))
    }
}

/// Some servers close the stream in place of an event's empty line.
fn lacks_only_its_end(unfinished: &[u8]) -> bool {
    let ended = [unfinished, b"\n\n"].concat();
    let event = Splitter::new(MAX_MESSAGE).take(&mut &ended[..]).ok().flatten();
    event.and_then(|it| it.data).is_some_and(|data| json::read(&data).is_ok())
}
