//! The JSON documents of a file: one a line or pretty-printed, plain or compressed.

use std::io::{self, BufRead, BufReader, Read};
use std::mem;

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::error::{MAX_LINE, TraceError};
use crate::channel::json::JsonView;

const BUFFER: usize = 64 << 10;

pub enum TraceDocument<'a> {
    Whole(JsonView<'a>),
    Broken {
        cause: String,
        /// It is sound as far as it goes.
        is_cut: bool,
        /// No line break follows it, so it may still be being written.
        is_open: bool,
        is_object: bool,
    },
}

pub struct TraceDocuments<'a> {
    input: Box<dyn BufRead + 'a>,
    text: String,
    /// The part of `text` that was handed out last.
    start: usize,
    end: usize,
    lines_read: usize,
    line: usize,
}

impl<'a> TraceDocuments<'a> {
    pub fn new(input: impl Read + 'a) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(BUFFER, input);
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            [0x1f, ..] => Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(input))),
            [0x28, 0xb5, ..] => Box::new(BufReader::with_capacity(BUFFER, ZstdFrames::new(input)?)),
            _ => Box::new(input),
        };
        Ok(Self { input, text: String::new(), start: 0, end: 0, lines_read: 0, line: 0 })
    }

    /// With the number of the line on which it starts, or breaks.
    pub fn read(&mut self) -> Result<Option<(usize, TraceDocument<'_>)>, TraceError> {
        let is_first = self.line == 0;
        if !self.skip_padding()? {
            return Ok(None);
        }
        if is_first && first_value(&self.text[self.start..]).is_err_and(|error| error.is_eof()) {
            self.append_rest()?;
        }
        let rest = &self.text[self.start..];
        let (line, document) = match first_value(rest) {
            Ok(value) => {
                self.end = self.start + value.source().len();
                (self.line, TraceDocument::Whole(value))
            }
            Err(error) => {
                self.end = self.text.len();
                let place = format!(" at line {} column ", error.line());
                let broken = TraceDocument::Broken {
                    cause: error.to_string().replace(&place, " at column "),
                    is_cut: error.is_eof(),
                    is_open: !rest.ends_with('\n'),
                    is_object: rest.starts_with('{'),
                };
                (self.line + error.line().saturating_sub(1), broken)
            }
        };
        Ok(Some((line, document)))
    }

    pub fn line(&self) -> usize {
        self.line
    }

    /// Moves to the next document, and says whether there is one.
    fn skip_padding(&mut self) -> Result<bool, TraceError> {
        loop {
            let next = self.text.len() - self.text[self.end..].trim_start_matches(is_padding).len();
            if next < self.text.len() {
                self.line += self.text[self.start..next].matches('\n').count();
                (self.start, self.end) = (next, next);
                return Ok(true);
            }
            self.lines_read += 1;
            (self.line, self.start, self.end) = (self.lines_read, 0, 0);
            let mut bytes = mem::take(&mut self.text).into_bytes();
            bytes.clear();
            if self.input.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut bytes)? == 0 {
                return Ok(false);
            }
            self.text = decoded(bytes)?;
        }
    }

    fn append_rest(&mut self) -> Result<(), TraceError> {
        let mut bytes = self.text.as_bytes().to_vec();
        let room = (MAX_LINE + 1).saturating_sub(bytes.len());
        self.input.by_ref().take(room as u64).read_to_end(&mut bytes)?;
        self.text = decoded(bytes)?;
        Ok(())
    }
}

/// A crash can leave zeros where a file system had not yet written.
fn is_padding(letter: char) -> bool {
    letter.is_whitespace() || letter == '\u{feff}' || letter == '\0'
}

fn first_value(text: &str) -> serde_json::Result<JsonView<'_>> {
    let mut values = Deserializer::from_str(text.trim_end_matches(is_padding));
    serde::Deserialize::deserialize(&mut values).map(|raw: &RawValue| raw.into())
}

fn decoded(bytes: Vec<u8>) -> Result<String, TraceError> {
    if bytes.len() > MAX_LINE {
        return Err(TraceError::TooLong);
    }
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// The library's decoder stops after one frame, and a file may have several.
struct ZstdFrames<R: BufRead>(Option<StreamingDecoder<R, FrameDecoder>>);

impl<R: BufRead> ZstdFrames<R> {
    fn new(mut input: R) -> io::Result<Self> {
        if input.fill_buf()?.is_empty() {
            return Ok(Self(None));
        }
        Ok(Self(Some(StreamingDecoder::new(input).map_err(io::Error::other)?)))
    }
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(frame) = &mut self.0 {
            let length = frame.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            if let Some(ended) = self.0.take() {
                *self = Self::new(ended.into_inner())?;
            }
        }
        Ok(0)
    }
}
