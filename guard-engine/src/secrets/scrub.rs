//! Takes secrets out of a server's answer. Each byte of one becomes a star, so lengths and frames stay valid.

use std::sync::Arc;
use std::time::Duration;

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::Bytes;

use super::spellings::spellings;

/// What was held back is passed on after a pause of this length, so that a stream which waits for an answer goes on.
pub const LONGEST_HOLD: Duration = Duration::from_millis(250);

pub struct Scrubber {
    patterns: AhoCorasick,
    /// By a byte's value, whether a secret may have it.
    alphabet: [bool; 256],
}

impl Scrubber {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let texts = Vec::from_iter(secrets.into_iter().flat_map(spellings));
        let patterns = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&texts);
        let mut alphabet = std::array::from_fn(|byte| (byte as u8).is_ascii_alphanumeric());
        for byte in texts.iter().flat_map(|it| it.bytes()).chain(*b"-_.~+/=%\\") {
            alphabet[usize::from(byte)] = true;
        }
        Self {
            patterns: patterns.expect("the patterns are far below the library's limits"),
            alphabet,
        }
    }

    /// `None` if it holds no secret.
    pub fn scrub(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut found = self.patterns.find_iter(bytes).peekable();
        let mut copy = found.peek().map(|_| bytes.to_vec())?;
        found.for_each(|it| copy[it.range()].fill(b'*'));
        Some(copy)
    }

    /// How many of the last bytes may be the start of a secret. It does not compare them with one, or a client could
    /// guess that byte by byte from where its answers are cut.
    fn unfinished(&self, bytes: &[u8]) -> usize {
        let end = bytes.iter().rev().take(self.patterns.max_pattern_len().saturating_sub(1));
        end.take_while(|&&it| self.alphabet[usize::from(it)]).count()
    }
}

/// Scrubs a body chunk by chunk, in constant memory.
pub struct StreamScrubber {
    scrubber: Arc<Scrubber>,
    /// The end of what has come, if a secret may start there, and how much of that was passed on.
    tail: Vec<u8>,
    passed: usize,
}

impl StreamScrubber {
    pub fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, tail: Vec::new(), passed: 0 }
    }

    /// What may be passed on now. It comes in two parts, so that a large chunk need not be copied behind the tail.
    pub fn push(&mut self, chunk: Bytes) -> [Bytes; 2] {
        let start = chunk.get(..self.scrubber.patterns.max_pattern_len());
        if start.is_some_and(|it| !self.scrubber.patterns.is_match(&[&self.tail, it].concat())) {
            let held = self.release();
            (self.tail, self.passed) = (Vec::new(), 0);
            return [held, self.after_tail(chunk)];
        }
        [Bytes::new(), self.after_tail(chunk)]
    }

    fn after_tail(&mut self, chunk: Bytes) -> Bytes {
        let all = if self.tail.is_empty() { chunk } else { [&self.tail, &*chunk].concat().into() };
        let all = self.scrubber.scrub(&all).map_or(all, Bytes::from);
        let tail = all.len() - self.scrubber.unfinished(&all);
        let end = tail.max(self.passed);
        let start = std::mem::replace(&mut self.passed, end - tail);
        self.tail = all[tail..].to_vec();
        all.slice(start..end)
    }

    pub fn is_holding(&self) -> bool {
        self.passed < self.tail.len()
    }

    /// What was held back, at the body's end or after [`LONGEST_HOLD`]. The rest of a secret that starts in it is still scrubbed.
    pub fn release(&mut self) -> Bytes {
        Bytes::copy_from_slice(&self.tail[std::mem::replace(&mut self.passed, self.tail.len())..])
    }
}
