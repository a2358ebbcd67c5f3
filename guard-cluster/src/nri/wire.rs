//! NRI's socket carries two ttrpc connections, in chunks that each start with a connection's number and a length.

use anyhow::{Result, ensure};
use prost::Message;

use super::messages::{RpcRequest, RpcResponse};

/// The runtime asks on the first, and the plugin on the second.
const PLUGIN_SERVICE: u32 = 1;
const RUNTIME_SERVICE: u32 = 2;
const CHUNK_HEAD: usize = 8;
/// A length, a stream's number, a type and flags.
const FRAME_HEAD: usize = 10;
const REQUEST: u8 = 1;
const RESPONSE: u8 = 2;
/// Twice what ttrpc sends.
const LONGEST_FRAME: usize = 8 << 20;

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn chunk(connection: u32, stream: u32, kind: u8, body: &[u8]) -> Vec<u8> {
    let numbers = [connection, (FRAME_HEAD + body.len()) as u32, body.len() as u32, stream];
    [numbers.map(u32::to_be_bytes).as_flattened(), &[kind, 0], body].concat()
}

/// The plugin asks only once, to register.
pub fn first_request(request: &RpcRequest) -> Vec<u8> {
    chunk(RUNTIME_SERVICE, 1, REQUEST, &request.encode_to_vec())
}

pub fn response(stream: u32, response: &RpcResponse) -> Vec<u8> {
    chunk(PLUGIN_SERVICE, stream, RESPONSE, &response.encode_to_vec())
}

#[derive(Default)]
pub struct RequestReader {
    chunks: Vec<u8>,
    frames: Vec<u8>,
}

/// Takes a head and its body from the start, if all of both is there.
fn take(bytes: &mut Vec<u8>, head: usize, length_at: usize) -> Result<Option<Vec<u8>>> {
    let Some(length) = number(bytes, length_at) else { return Ok(None) };
    let end = head + length as usize;
    ensure!(end <= LONGEST_FRAME, "the runtime does not speak NRI");
    Ok((end <= bytes.len()).then(|| bytes.drain(..end).collect()))
}

impl RequestReader {
    /// Returns the requests that these bytes complete, each with its stream.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<(u32, RpcRequest)>> {
        self.chunks.extend(bytes);
        while let Some(chunk) = take(&mut self.chunks, CHUNK_HEAD, 4)? {
            // A runtime that refuses the registration also hangs up, so its answer is not read.
            if number(&chunk, 0) == Some(PLUGIN_SERVICE) {
                self.frames.extend(&chunk[CHUNK_HEAD..]);
            }
        }
        let mut requests = Vec::new();
        while let Some(frame) = take(&mut self.frames, FRAME_HEAD, 0)? {
            if let (Some(stream), REQUEST) = (number(&frame, 4), frame[8]) {
                requests.push((stream, RpcRequest::decode(&frame[FRAME_HEAD..])?));
            }
        }
        Ok(requests)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn requests_come_out_whole_however_they_are_chunked_and_read(payload: Vec<u8>, chunked in 1..40_usize, read in 1..40_usize) {
            let request = RpcRequest { payload, ..RpcRequest::default() };
            let frames = [3, 5].map(|it| chunk(0, it, REQUEST, &request.encode_to_vec()).split_off(CHUNK_HEAD)).concat();
            let head = |part: &[u8]| [PLUGIN_SERVICE, part.len() as u32].map(u32::to_be_bytes).concat();
            let bytes = Vec::from_iter(frames.chunks(chunked).flat_map(|it| [head(it), it.into(), first_request(&request)].concat()));
            let mut reader = RequestReader::default();
            let found = Vec::from_iter(bytes.chunks(read).flat_map(|it| reader.push(it).unwrap()));
            prop_assert_eq!(found, [(3, request.clone()), (5, request)]);
        }
    }

    #[test]
    fn another_protocol_is_refused_before_it_is_buffered() {
        assert!(RequestReader::default().push(b"HTTP/1.1 400 Bad Request").is_err());
    }
}
