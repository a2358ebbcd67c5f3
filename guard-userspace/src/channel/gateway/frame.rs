//! One event of a streamed reply, whether it travels as a server-sent event or in Amazon's binary form.

use std::borrow::Cow;

use serde_json::Value;

use super::amazon;
use super::fault::Fault;
use super::limits::MAX_BODY;
use crate::channel::json::{self, JsonText, JsonView};
use crate::channel::sse::{Splitter, SseEvent};

/// The data of the event that ends a stream of Chat Completions.
pub const DONE: &str = "[DONE]";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    ServerSent,
    Amazon,
}

pub enum FrameSplitter {
    ServerSent(Splitter),
    Amazon(amazon::AmazonSplitter),
}

impl FrameSplitter {
    pub fn new(framing: Framing) -> Self {
        match framing {
            Framing::ServerSent => Self::ServerSent(Splitter::new(MAX_BODY)),
            Framing::Amazon => Self::Amazon(amazon::AmazonSplitter::default()),
        }
    }

    /// Takes bytes from `chunk` until they complete an event.
    pub fn take(&mut self, chunk: &mut &[u8]) -> Result<Option<SseEvent>, Fault> {
        match self {
            Self::ServerSent(splitter) => splitter.take(chunk).map_err(|_| Fault::ReplyTooLarge),
            Self::Amazon(splitter) => splitter.take(chunk),
        }
    }

    pub fn unfinished(&self) -> &[u8] {
        match self {
            Self::ServerSent(splitter) => splitter.unfinished(),
            Self::Amazon(splitter) => splitter.unfinished(),
        }
    }

    /// Some servers leave out the blank line after the last event.
    pub fn take_last(&mut self) -> Result<Option<SseEvent>, Fault> {
        let is_open = matches!(self, Self::ServerSent(_)) && !self.unfinished().is_empty();
        let last = if is_open { self.take(&mut &b"\n\n\n"[..])? } else { None };
        Ok(last.filter(|event| Frame::read(event).is_ok()))
    }
}

impl Framing {
    /// The frames of a whole stream that have data. `None` if one is an error or cannot be read.
    pub fn frames(self, mut stream: &[u8]) -> Option<Vec<Frame>> {
        let (mut splitter, mut frames) = (FrameSplitter::new(self), Vec::new());
        while let Some(event) =
            splitter.take(&mut stream).ok()?.or_else(|| splitter.take_last().ok()?)
        {
            let frame = Frame::read(&event).ok().filter(|frame| !frame.is_error())?;
            frames
                .extend(Some(Frame { raw: None, ..frame }).filter(|it| !it.data.view().is_null()));
        }
        Some(frames)
    }

    pub fn error(self, fault: &Fault) -> Vec<u8> {
        match self {
            Self::ServerSent => SseEvent::render(Some("error"), None, fault.report().as_bytes()),
            Self::Amazon => amazon::exception(&fault.report()),
        }
    }
}

pub struct Frame {
    /// The bytes as received, until the data is changed.
    raw: Option<Vec<u8>>,
    name: Option<String>,
    pub data: JsonText,
}

const COMMENT: &[u8] = b": keep-alive\n\n";

impl Frame {
    pub fn read(event: &SseEvent) -> Result<Self, String> {
        let data = match event.data.as_deref().map(<[u8]>::trim_ascii) {
            _ if event.stray => return Err("it is not a stream of events".into()),
            None | Some(b"") => JsonView::NULL.into(),
            Some(b"[DONE]") => DONE.into(),
            Some(data) => json::read(data).map_err(|error| error.to_string())?.into(),
        };
        Ok(Self { raw: Some(event.raw.clone()), name: event.name.clone(), data })
    }

    /// An event that is named after the `type` of its data.
    pub fn typed(data: impl Into<JsonText>) -> Self {
        let data = data.into();
        Self { raw: None, name: data.view().get("type").as_str().map(Into::into), data }
    }

    pub fn comment() -> Self {
        Self { raw: Some(COMMENT.to_vec()), name: None, data: Value::Null.into() }
    }

    pub fn get(&self, key: &str) -> JsonView<'_> {
        self.data.view().get(key)
    }

    pub fn kind(&self) -> Cow<'_, str> {
        self.get("type").as_str().unwrap_or(self.name.as_deref().unwrap_or_default().into())
    }

    /// Takes new data, if there is any.
    pub fn change(&mut self, data: Option<JsonText>) {
        if let Some(data) = data {
            (self.raw, self.data) = (None, data);
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<JsonText>) {
        self.change(Some(self.data.view().with(key, value)));
    }

    /// An error ends the stream. One that comes with more than the error is judged like any event.
    pub fn is_error(&self) -> bool {
        let has_content = |key: &str| self.data.view().member(key).is_some();
        (self.kind() == "error" || self.get("error").is_object())
            && self.data.view().is_object()
            && !["choices", "candidates", "item", "response", "content_block", "delta"]
                .into_iter()
                .any(has_content)
            && !self.get("message").is_object()
    }

    pub fn write(self, framing: Framing, output: &mut Vec<u8>) {
        let data = self.data.view().source().as_bytes();
        // Amazon's form has no comments.
        if matches!(framing, Framing::Amazon) && self.raw.as_deref() == Some(COMMENT) {
            return output.extend(amazon::chunk(br#"{"choices":[]}"#));
        }
        output.extend(self.raw.unwrap_or_else(|| match framing {
            Framing::ServerSent => SseEvent::render(self.name.as_deref(), None, data),
            Framing::Amazon => amazon::chunk(data),
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sign_of_life_keeps_the_streams_own_framing() {
        for framing in [Framing::ServerSent, Framing::Amazon] {
            let mut stream = Vec::new();
            Frame::comment().write(framing, &mut stream);
            Frame::typed(serde_json::json!({"type": "last"})).write(framing, &mut stream);
            assert_eq!(framing.frames(&stream).unwrap().last().unwrap().kind(), "last");
        }
    }
}
