//! What a client gets: the proxy's own refusals, and a server's answer without the secrets.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use guard_engine::secrets::{LONGEST_HOLD, Scrubber, StreamScrubber};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::time::{Sleep, sleep};

pub type ProxyBody = BoxBody<Bytes, hyper::Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{why}")]
pub struct ProxyRefusal {
    status: StatusCode,
    why: String,
}

pub fn whole(text: impl Into<Bytes>) -> ProxyBody {
    Full::new(text.into()).map_err(|never| match never {}).boxed()
}

impl ProxyRefusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Self {
        Self { status, why: why.into() }
    }

    pub fn bad_request(why: &str) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            format!("turnguard's egress proxy cannot take this: {why}."),
        )
    }

    /// A refusal among its causes stays what it is.
    pub fn of_failure(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        let own = error.chain().find_map(|it| it.downcast_ref::<Self>());
        own.cloned().unwrap_or_else(|| {
            Self::new(
                StatusCode::BAD_GATEWAY,
                format!("turnguard's egress proxy got no answer from this host: {error:#}"),
            )
        })
    }

    pub fn into_response(self) -> Response<ProxyBody> {
        // Of a refused CONNECT, most clients show only the status line.
        let phrase =
            String::from_iter(self.why.chars().filter(|c| matches!(c, ' '..='~')).take(300));
        let mut response = Response::new(whole(self.why + "\n"));
        *response.status_mut() = self.status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        ReasonPhrase::try_from(phrase)
            .into_iter()
            .for_each(|it| _ = response.extensions_mut().insert(it));
        response
    }
}

pub fn scrub_headers(headers: &mut HeaderMap, scrubber: &Scrubber) {
    let has_secret = |name: &&HeaderName| scrubber.scrub(name.as_str().as_bytes()).is_some();
    Vec::from_iter(headers.keys().filter(has_secret).cloned())
        .iter()
        .for_each(|it| _ = headers.remove(it));
    for value in headers.values_mut() {
        if let Some(scrubbed) = scrubber.scrub(value.as_bytes()) {
            *value = HeaderValue::try_from(scrubbed).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

pub struct ScrubbedBody {
    /// Absent once it has ended.
    body: Option<Incoming>,
    scrubber: Arc<Scrubber>,
    stream: StreamScrubber,
    /// Since the server fell silent, with bytes held back.
    pause: Option<Pin<Box<Sleep>>>,
    /// What follows the last frame at once.
    next: Bytes,
    trailers: Option<HeaderMap>,
    /// A scrubbed body is as long as the original.
    size: SizeHint,
}

impl ScrubbedBody {
    pub fn new(body: Incoming, scrubber: &Arc<Scrubber>) -> Self {
        let (size, stream) = (body.size_hint(), StreamScrubber::new(Arc::clone(scrubber)));
        Self {
            body: Some(body).filter(|it| !it.is_end_stream()),
            scrubber: Arc::clone(scrubber),
            stream,
            pause: None,
            next: Bytes::new(),
            trailers: None,
            size,
        }
    }
}

impl Body for ScrubbedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let own = &mut *self;
        while let Some(body) = &mut own.body {
            if !own.next.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut own.next)))));
            }
            let Poll::Ready(frame) = Pin::new(body).poll_frame(context) else {
                if !own.stream.is_holding() {
                    return Poll::Pending;
                }
                ready!(
                    own.pause
                        .get_or_insert_with(|| Box::pin(sleep(LONGEST_HOLD)))
                        .as_mut()
                        .poll(context)
                );
                return Poll::Ready(Some(Ok(Frame::data(own.stream.release()))));
            };
            own.pause = None;
            let bytes = match frame.transpose()?.map(Frame::into_data) {
                Some(Ok(bytes)) => {
                    let [first, next] = own.stream.push(bytes);
                    own.next = next;
                    first
                }
                last => {
                    own.trailers = last.and_then(|it| it.err()?.into_trailers().ok());
                    own.trailers.iter_mut().for_each(|it| scrub_headers(it, &own.scrubber));
                    own.body = None;
                    own.stream.release()
                }
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes))));
            }
        }
        Poll::Ready(own.trailers.take().map(|it| Ok(Frame::trailers(it))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.size
    }
}
