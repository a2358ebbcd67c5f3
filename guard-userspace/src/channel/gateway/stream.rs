//! Carries a streamed reply from the upstream, through its filter, to the client.

use std::convert::Infallible;
use std::mem;

use axum::body::Body;
use futures_util::stream;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, Sender};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::exchange::ModelExchange;
use super::fault::Fault;
use super::filter::StreamFilter;
use super::frame::Framing;
use super::limits::KEEP_ALIVE;

pub fn relay(mut exchange: ModelExchange, framing: Framing, mut reply: reqwest::Response) -> Body {
    let (client, mut chunks) = mpsc::channel(8);
    let mut sign_of_life = Vec::new();
    exchange.api.events().keep_alive().write(framing, &mut sign_of_life);
    exchange.follow_up.client = Some((client.clone(), sign_of_life));
    spawn_blocking(move || {
        let mut filter = StreamFilter::new(exchange.api, framing, exchange);
        if let Err(fault) = run(&mut filter, &mut reply, &client) {
            filter.output.extend(framing.error(&fault));
        }
        _ = client.blocking_send(filter.output);
    });
    Body::from_stream(stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>))
    }))
}

fn run(
    filter: &mut StreamFilter<ModelExchange>,
    reply: &mut reqwest::Response,
    client: &Sender<Vec<u8>>,
) -> Result<(), Fault> {
    let mut last_sent = Instant::now();
    while !filter.has_failed() {
        let chunk = Handle::current().block_on(async {
            tokio::select! {
                biased;
                () = client.closed() => None,
                () = sleep_until(last_sent + KEEP_ALIVE), if filter.is_holding() => None,
                chunk = reply.chunk() => Some(chunk),
            }
        });
        match chunk {
            Some(Ok(Some(chunk))) => filter.push(&chunk)?,
            Some(Err(error)) if error.is_timeout() => return Err(Fault::upstream(error)),
            Some(_) => return filter.finish(),
            None => filter.keep_alive(),
        }
        if !filter.output.is_empty() {
            if client.blocking_send(mem::take(&mut filter.output)).is_err() {
                break;
            }
            last_sent = Instant::now();
        }
    }
    Ok(())
}
