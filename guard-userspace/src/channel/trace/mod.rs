//! Recorded sessions: one JSON object a line, with messages in OpenAI's chat format, plain or gzipped.

mod messages;

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use guard_engine::redact;
use guard_engine::replay::Recording;

use self::messages::recording;

/// The longest session, in bytes.
pub const MAX_LINE: usize = 256 << 20;
const GZIP: u8 = 0x1f;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("{0}\n  fix: check that the file is a whole trace in UTF-8, plain or gzipped")]
    Unreadable(#[from] io::Error),
    #[error("the session is longer than {} MiB\n  fix: split it into several", MAX_LINE >> 20)]
    TooLong,
    #[error(
        "{}\n  fix: write one session a line, as {{\"id\", \"agent\", \"messages\"}}, with messages in OpenAI's chat format",
        redact::text(.0).replace(char::is_control, " ")
    )]
    Malformed(String),
}

pub struct TraceReader<'a> {
    input: Box<dyn BufRead + 'a>,
    text: String,
    line: usize,
}

impl<'a> TraceReader<'a> {
    pub fn new(input: impl Read + 'a) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(64 << 10, input);
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            [GZIP, ..] => Box::new(BufReader::with_capacity(64 << 10, MultiGzDecoder::new(input))),
            _ => Box::new(input),
        };
        Ok(Self { input, text: String::new(), line: 0 })
    }

    /// The number of the line that was read last.
    pub fn line(&self) -> usize {
        self.line
    }

    pub fn read(&mut self) -> Result<Option<Recording>, TraceError> {
        loop {
            self.text.clear();
            self.line += 1;
            match self.input.by_ref().take(MAX_LINE as u64 + 1).read_line(&mut self.text)? {
                0 => return Ok(None),
                length if length > MAX_LINE => return Err(TraceError::TooLong),
                _ => {}
            }
            let text = self.text.trim_start_matches('\u{feff}').trim_end();
            if !text.is_empty() {
                return recording(text).map(Some).map_err(TraceError::Malformed);
            }
        }
    }
}
