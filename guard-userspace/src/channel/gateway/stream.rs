//! Relays a streamed reply. Text passes at once, and every byte of a call waits for its verdict.

use std::convert::Infallible;
use std::mem;
use std::time::Duration;

use axum::body::Body;
use futures_util::stream;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, Sender};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::MAX_BODY;
use super::api::{Frame, FrameRole, ReplyStream};
use super::exchange::ModelExchange;
use super::fault::Fault;
use crate::channel::sse::{Splitter, SseEvent};

/// While a long call is held, the client hears from us this often, so that it does not give up.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub fn relay(exchange: ModelExchange, mut reply: reqwest::Response) -> Body {
    let (client, mut chunks) = mpsc::channel(8);
    spawn_blocking(move || {
        let mut filter = StreamFilter::new(exchange);
        if let Err(fault) = filter.run(&mut reply, &client) {
            filter.output.extend(fault.into_event());
        }
        _ = client.blocking_send(filter.output);
    });
    Body::from_stream(stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>))
    }))
}

#[derive(Clone, Copy, PartialEq)]
enum FilterState {
    Judging,
    /// Audit met something that it cannot read, and passes the rest as it comes.
    Passing,
    /// The upstream reported an error itself.
    Failed,
}

struct StreamFilter {
    exchange: ModelExchange,
    events: Box<dyn ReplyStream>,
    splitter: Splitter,
    state: FilterState,
    held: Vec<Frame>,
    held_bytes: usize,
    output: Vec<u8>,
}

impl StreamFilter {
    fn new(exchange: ModelExchange) -> Self {
        Self {
            events: exchange.api.events(),
            exchange,
            splitter: Splitter::new(MAX_BODY),
            state: FilterState::Judging,
            held: Vec::new(),
            held_bytes: 0,
            output: Vec::new(),
        }
    }

    fn run(
        &mut self,
        reply: &mut reqwest::Response,
        client: &Sender<Vec<u8>>,
    ) -> Result<(), Fault> {
        let mut last_sent = Instant::now();
        while self.state != FilterState::Failed {
            let chunk = Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    () = client.closed() => None,
                    () = sleep_until(last_sent + KEEP_ALIVE), if !self.held.is_empty() => None,
                    chunk = reply.chunk() => Some(chunk),
                }
            });
            match chunk {
                Some(Ok(Some(chunk))) => self.push(&chunk)?,
                Some(Err(error)) if error.is_timeout() => return Err(Fault::upstream(error)),
                Some(_) => return self.finish(),
                None => self.output.extend(self.events.keep_alive()),
            }
            if !self.output.is_empty() {
                if client.blocking_send(mem::take(&mut self.output)).is_err() {
                    break;
                }
                last_sent = Instant::now();
            }
        }
        Ok(())
    }

    fn push(&mut self, chunk: &[u8]) -> Result<(), Fault> {
        let events = self.splitter.push(chunk).map_err(|_| Fault::ReplyTooLarge)?;
        events.into_iter().try_for_each(|event| self.event(event))
    }

    fn event(&mut self, event: SseEvent) -> Result<(), Fault> {
        let frame = match (self.state, Frame::read(&event)) {
            (FilterState::Judging, Ok(frame)) => frame,
            (FilterState::Failed, _) => return Ok(()),
            (state, unread) => {
                if let (FilterState::Judging, Err(cause)) = (state, unread) {
                    self.exchange.tolerate(Fault::UnreadableReply(cause))?;
                    self.state = FilterState::Passing;
                    self.held.drain(..).for_each(|frame| frame.write(&mut self.output));
                }
                self.output.extend(event.raw);
                return Ok(());
            }
        };
        if frame.is_error() {
            self.state = FilterState::Failed;
            frame.write(&mut self.output);
            return Ok(());
        }
        match self.events.role(&frame) {
            FrameRole::Boundary => self.release(),
            FrameRole::Other if self.held.is_empty() => {}
            FrameRole::Call | FrameRole::Other => {
                self.held.push(frame);
                self.held_bytes += event.raw.len();
                return if self.held_bytes > MAX_BODY { Err(Fault::ReplyTooLarge) } else { Ok(()) };
            }
        }
        self.send(frame);
        Ok(())
    }

    fn release(&mut self) {
        self.held_bytes = 0;
        for frame in self.events.judge_held(mem::take(&mut self.held), &mut self.exchange) {
            self.send(frame);
        }
    }

    fn send(&mut self, mut frame: Frame) {
        self.events.amend(&mut frame, &mut self.exchange);
        frame.write(&mut self.output);
    }

    fn finish(&mut self) -> Result<(), Fault> {
        if self.state == FilterState::Passing {
            self.output.extend(self.splitter.unfinished());
            return Ok(());
        }
        // Some servers leave out the blank line after the last event.
        if !self.splitter.unfinished().is_empty() {
            let last = self.splitter.push(b"\n\n").map_err(|_| Fault::ReplyTooLarge)?;
            if let Some(event) = last.into_iter().find(|event| Frame::read(event).is_ok()) {
                self.event(event)?;
            }
        }
        match self.state {
            FilterState::Judging if self.events.ended() => self.release(),
            FilterState::Judging => return Err(Fault::StreamCut),
            FilterState::Passing | FilterState::Failed => {}
        }
        Ok(())
    }
}
