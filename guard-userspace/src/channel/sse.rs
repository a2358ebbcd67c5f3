//! Splits a stream of server-sent events, keeping every byte for those that pass untouched.

use std::mem;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SseEvent {
    /// As received. In order, the events' bytes are the stream.
    pub raw: Vec<u8>,
    pub name: Option<String>,
    pub id: Option<String>,
    /// The `data` lines, joined by line feeds.
    pub data: Option<Vec<u8>>,
    /// It has a line that is neither a comment nor a field of the standard.
    pub stray: bool,
}

impl SseEvent {
    /// An event's bytes. `data` is JSON, in which a line break is only white space, and can go.
    pub fn render(name: Option<&str>, id: Option<&str>, data: &[u8]) -> Vec<u8> {
        let field = |field, value: Option<&str>| value.map(|value| format!("{field}: {value}\n"));
        let head: String = field("event", name).into_iter().chain(field("id", id)).collect();
        let data = data.iter().filter(|byte| !matches!(byte, b'\n' | b'\r'));
        head.as_bytes().iter().chain(b"data: ").chain(data).chain(b"\n\n").copied().collect()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("an event is larger than {} MiB", .0 >> 20)]
pub struct TooLarge(usize);

#[derive(Default)]
pub struct Splitter {
    limit: usize,
    event: SseEvent,
    line_start: usize,
    has_field: bool,
    after_return: bool,
    first_line: bool,
}

impl Splitter {
    /// `limit` bounds one event, in bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, first_line: true, ..Self::default() }
    }

    /// Takes bytes from `chunk` until they complete an event. A comment between events is one too, without data, so that
    /// it is not delayed.
    pub fn take(&mut self, chunk: &mut &[u8]) -> Result<Option<SseEvent>, TooLarge> {
        while !chunk.is_empty() {
            let end = memchr::memchr2(b'\n', b'\r', chunk);
            let taken = match end {
                Some(end) if chunk[end..].starts_with(b"\r\n") => end + 2,
                Some(end) => end + 1,
                None => chunk.len(),
            };
            let (piece, rest) = chunk.split_at(taken);
            *chunk = rest;
            let line_end = end.map(|end| self.event.raw.len() + end);
            self.event.raw.extend_from_slice(piece);
            if self.event.raw.len() > self.limit {
                return Err(TooLarge(self.limit));
            }
            let split_pair = self.after_return && piece == b"\n";
            self.after_return = piece.ends_with(b"\r");
            let Some(line_end) = line_end else { break };
            if !split_pair {
                self.read_line(line_end);
            }
            if !self.has_field {
                self.line_start = 0;
                return Ok(Some(mem::take(&mut self.event)));
            }
            self.line_start = self.event.raw.len();
        }
        Ok(None)
    }

    /// The bytes of an event that has not ended. At the end of the stream, they mean that it was cut.
    pub fn unfinished(&self) -> &[u8] {
        &self.event.raw
    }

    fn read_line(&mut self, end: usize) {
        let mut line = &self.event.raw[self.line_start..end];
        if mem::take(&mut self.first_line) {
            line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        }
        if line.starts_with(b":") {
            return;
        }
        self.has_field = !line.is_empty();
        let (field, value) = match memchr::memchr(b':', line) {
            Some(colon) => (&line[..colon], &line[colon + 1..]),
            None => (line, &[][..]),
        };
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match (field, &mut self.event.data) {
            (b"data", None) => self.event.data = Some(value.to_vec()),
            (b"data", Some(data)) => {
                data.push(b'\n');
                data.extend_from_slice(value);
            }
            (b"event", _) => self.event.name = Some(String::from_utf8_lossy(value).into()),
            (b"id", _) => self.event.id = Some(String::from_utf8_lossy(value).into()),
            (b"retry" | b"", _) => {}
            _ => self.event.stray = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl Splitter {
        fn push(&mut self, mut chunk: &[u8]) -> Result<Vec<SseEvent>, TooLarge> {
            std::iter::from_fn(|| self.take(&mut chunk).transpose()).collect()
        }
    }

    fn data(events: &[SseEvent]) -> Vec<&[u8]> {
        events.iter().filter_map(|event| event.data.as_deref()).collect()
    }

    #[test]
    fn fields_are_read_with_any_line_ending_and_a_byte_order_mark() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream =
                "\u{feff}event: m\nid:7\n: note\ndata: a\ndata:b\n\n".replace('\n', ending);
            let events = Splitter::new(99).push(stream.as_bytes()).unwrap();
            let expected = SseEvent {
                raw: stream.into_bytes(),
                name: Some("m".into()),
                id: Some("7".into()),
                data: Some(b"a\nb".to_vec()),
                stray: false,
            };
            assert_eq!(events, [expected]);
        }
    }

    #[test]
    fn a_comment_comes_out_at_once_and_half_an_event_does_not() {
        let mut splitter = Splitter::new(99);
        let events = splitter.push(b": alive\ndata: half\n").unwrap();
        assert_eq!(events, [SseEvent { raw: b": alive\n".to_vec(), ..SseEvent::default() }]);
        assert_eq!(splitter.unfinished(), b"data: half\n");
    }

    #[test]
    fn an_event_past_the_limit_is_an_error() {
        assert!(Splitter::new(8).push(b"data: 123").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn chunking_changes_no_event_and_loses_no_byte(stream in "(data: ?é?|id: 1|:|x|\r|\n|\n\n){0,30}", size in 1..9usize) {
            let whole = Splitter::new(999).push(stream.as_bytes()).unwrap();
            let mut splitter = Splitter::new(999);
            let pieces: Vec<_> = stream.as_bytes().chunks(size).flat_map(|chunk| splitter.push(chunk).unwrap()).collect();
            prop_assert_eq!(data(&pieces), data(&whole));
            let mut bytes: Vec<u8> = pieces.into_iter().flat_map(|event| event.raw).collect();
            bytes.extend(splitter.unfinished());
            prop_assert_eq!(bytes, stream.as_bytes());
        }
    }
}
