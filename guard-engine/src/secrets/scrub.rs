//! Takes secrets out of a server's answer. Each byte of one becomes a star, so lengths and frames stay valid.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::Bytes;

use super::spellings::spellings;

/// A shorter start of a secret is not held back, since a stream that pauses there by chance would stall.
const SHORTEST_HELD: usize = 4;

pub struct Scrubber {
    patterns: AhoCorasick,
    texts: Vec<String>,
}

impl Scrubber {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let texts = Vec::from_iter(secrets.into_iter().flat_map(spellings));
        let patterns = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&texts);
        Self { patterns: patterns.expect("the patterns are far below the library's limits"), texts }
    }

    /// `None` if it holds no secret.
    pub fn scrub(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut found = self.patterns.find_iter(bytes).peekable();
        let mut copy = found.peek().map(|_| bytes.to_vec())?;
        found.for_each(|it| copy[it.range()].fill(b'*'));
        Some(copy)
    }

    /// How many of the last bytes may be the start of a secret.
    fn unfinished(&self, bytes: &[u8]) -> usize {
        let longest = self.texts.iter().filter_map(|text| {
            let end = &bytes[bytes.len().saturating_sub(text.len() - 1)..];
            let mut starts = memchr::memchr_iter(text.as_bytes()[0], end);
            starts.find(|&at| text.as_bytes().starts_with(&end[at..])).map(|at| end.len() - at)
        });
        longest.max().unwrap_or(0)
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

    /// What may be passed on now.
    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let all = if self.tail.is_empty() { chunk } else { [&self.tail, &*chunk].concat().into() };
        let all = self.scrubber.scrub(&all).map_or(all, Bytes::from);
        let tail = all.len() - self.scrubber.unfinished(&all);
        let end = if all.len() - tail < SHORTEST_HELD { all.len() } else { tail.max(self.passed) };
        let start = std::mem::replace(&mut self.passed, end - tail);
        self.tail = all[tail..].to_vec();
        all.slice(start..end)
    }

    /// What was held back, at the body's end.
    pub fn finish(&mut self) -> Bytes {
        Bytes::from(std::mem::take(&mut self.tail)).slice(std::mem::take(&mut self.passed)..)
    }
}
