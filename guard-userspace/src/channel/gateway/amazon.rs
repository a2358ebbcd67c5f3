//! Amazon's event stream, in which Bedrock wraps each event of a reply.
//!
//! A message is its length, the length of its headers, a checksum of those two, the headers, a payload and a checksum
//! of it all. A chunk's payload is JSON, with the event in base64 under `bytes`.

use std::mem;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::fault::Fault;
use super::limits::MAX_BODY;
use crate::channel::json;
use crate::channel::sse::SseEvent;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
const STRING_HEADER: u8 = 7;

#[derive(Default)]
pub struct AmazonSplitter(Vec<u8>);

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

impl AmazonSplitter {
    pub fn take(&mut self, chunk: &mut &[u8]) -> Result<Option<SseEvent>, Fault> {
        loop {
            let length = number(&self.0, 0).map_or(4, |it| it.max(PRELUDE + CHECKSUM));
            if length > MAX_BODY {
                return Err(Fault::ReplyTooLarge);
            }
            if self.0.len() == length {
                return Ok(Some(event(mem::take(&mut self.0))));
            }
            let (piece, rest) = chunk.split_at(chunk.len().min(length - self.0.len()));
            if piece.is_empty() {
                return Ok(None);
            }
            self.0.extend(piece);
            *chunk = rest;
        }
    }

    pub fn unfinished(&self) -> &[u8] {
        &self.0
    }
}

fn event(raw: Vec<u8>) -> SseEvent {
    let read = || {
        let (message, checksum) = raw.split_last_chunk::<CHECKSUM>()?;
        let is_sound = crc32fast::hash(message).to_be_bytes() == *checksum;
        let payload = message.get(PRELUDE + number(&raw, 4)?..).filter(|_| is_sound)?;
        let payload = json::read(payload).ok()?;
        match payload.member("bytes") {
            Some(bytes) => BASE64_STANDARD.decode(&*bytes.as_str()?).ok(),
            // Only an exception has none.
            None => Some(br#"{"type":"error"}"#.to_vec()),
        }
    };
    let data = read();
    SseEvent { stray: data.is_none(), data, raw, ..SseEvent::default() }
}

fn message(kinds: [(&str, &str); 2], payload: &[u8]) -> Vec<u8> {
    let mut headers = Vec::new();
    for (name, value) in kinds.into_iter().chain([(":content-type", "application/json")]) {
        let length = (value.len() as u16).to_be_bytes();
        headers.extend(
            [&[name.len() as u8], name.as_bytes(), &[STRING_HEADER], &length, value.as_bytes()]
                .concat(),
        );
    }
    let length = PRELUDE + headers.len() + payload.len() + CHECKSUM;
    let mut message = [length, headers.len()].map(|it| (it as u32).to_be_bytes()).concat();
    message.extend(crc32fast::hash(&message).to_be_bytes());
    message.extend(headers.iter().chain(payload));
    message.extend(crc32fast::hash(&message).to_be_bytes());
    message
}

pub fn chunk(event: &[u8]) -> Vec<u8> {
    let payload = json!({"bytes": BASE64_STANDARD.encode(event)}).to_string();
    message([(":message-type", "event"), (":event-type", "chunk")], payload.as_bytes())
}

/// `error` is JSON with a `message`.
pub fn exception(error: &str) -> Vec<u8> {
    let kinds = [(":message-type", "exception"), (":exception-type", "modelStreamErrorException")];
    message(kinds, error.as_bytes())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn split(stream: &[u8], size: usize) -> Vec<SseEvent> {
        let (mut splitter, mut events) = (AmazonSplitter::default(), Vec::new());
        for mut piece in stream.chunks(size) {
            events.extend(std::iter::from_fn(|| splitter.take(&mut piece).ok()?));
        }
        events
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn chunks_read_back_in_any_pieces_and_a_damaged_one_does_not(texts in prop::collection::vec(".{0,40}", 1..4), size in 1..99usize, at in 0..999usize) {
            let mut stream = Vec::from_iter(texts.iter().flat_map(|text| chunk(text.as_bytes())));
            let read = |stream: &[u8]| Vec::from_iter(split(stream, size).into_iter().filter_map(|it| it.data));
            prop_assert_eq!(read(&stream), Vec::from_iter(texts.iter().map(|it| it.as_bytes().to_vec())));
            let at = at % stream.len();
            stream[at] ^= 1;
            prop_assert!(read(&stream).len() < texts.len());
        }
    }
}
