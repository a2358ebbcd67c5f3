//! Filters a streamed reply. Text passes at once, and every byte of a call waits for its verdict.

use std::mem;

use super::api::{Frame, FrameRole, Judge, ReplyStream};
use super::fault::Fault;
use super::limits::{self, MAX_BODY};
use crate::channel::sse::{Splitter, SseEvent};

#[derive(Clone, Copy, PartialEq)]
enum FilterState {
    Judging,
    /// Audit met something that it cannot read, and passes the rest as it comes.
    Passing,
    /// The upstream reported an error itself.
    Failed,
}

pub struct StreamFilter<J> {
    judge: J,
    events: Box<dyn ReplyStream>,
    splitter: Splitter,
    state: FilterState,
    held: Vec<Frame>,
    held_bytes: usize,
    /// What is ready for the client.
    pub output: Vec<u8>,
}

impl<J: Judge> StreamFilter<J> {
    pub fn new(events: Box<dyn ReplyStream>, judge: J) -> Self {
        Self {
            events,
            judge,
            splitter: Splitter::new(MAX_BODY),
            state: FilterState::Judging,
            held: Vec::new(),
            held_bytes: 0,
            output: Vec::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.state == FilterState::Failed
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn keep_alive(&mut self) {
        self.output.extend(self.events.keep_alive());
    }

    pub fn push(&mut self, mut chunk: &[u8]) -> Result<(), Fault> {
        while let Some(event) = self.splitter.take(&mut chunk).map_err(|_| Fault::ReplyTooLarge)? {
            self.event(event)?;
        }
        Ok(())
    }

    fn pass_unread(&mut self, event: SseEvent, cause: String) -> Result<(), Fault> {
        if self.state == FilterState::Judging {
            self.judge.tolerate(Fault::UnreadableReply(cause))?;
            self.state = FilterState::Passing;
            self.held.drain(..).for_each(|frame| frame.write(&mut self.output));
        }
        self.output.extend(event.raw);
        Ok(())
    }

    fn event(&mut self, event: SseEvent) -> Result<(), Fault> {
        let frame = match (self.state, Frame::read(&event)) {
            (FilterState::Judging, Ok(frame)) => frame,
            (FilterState::Failed, _) => return Ok(()),
            (_, unread) => return self.pass_unread(event, unread.err().unwrap_or_default()),
        };
        if frame.is_error() {
            self.state = FilterState::Failed;
            frame.write(&mut self.output);
            return Ok(());
        }
        match self.events.role(&frame) {
            FrameRole::Boundary => self.release()?,
            FrameRole::Late => {
                return self.pass_unread(event, "a call goes on after its end".into());
            }
            FrameRole::Other if self.held.is_empty() => {}
            FrameRole::Call | FrameRole::Other => {
                self.held.push(frame);
                self.held_bytes += event.raw.len();
                return match self.held_bytes {
                    bytes if bytes > MAX_BODY => Err(Fault::ReplyTooLarge),
                    bytes if self.held.len() > limits::held_events(bytes) => {
                        Err(Fault::TooManyEvents)
                    }
                    _ => Ok(()),
                };
            }
        }
        self.send(frame)
    }

    fn release(&mut self) -> Result<(), Fault> {
        self.held_bytes = 0;
        let frames = self.events.judge_held(mem::take(&mut self.held), &mut self.judge)?;
        frames.into_iter().try_for_each(|frame| self.send(frame))
    }

    fn send(&mut self, mut frame: Frame) -> Result<(), Fault> {
        self.events.amend(&mut frame, &mut self.judge)?;
        frame.write(&mut self.output);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(), Fault> {
        if self.state == FilterState::Passing {
            self.output.extend(self.splitter.unfinished());
            return Ok(());
        }
        // Some servers leave out the blank line after the last event.
        if !self.splitter.unfinished().is_empty() {
            let last = self.splitter.take(&mut &b"\n\n\n"[..]).map_err(|_| Fault::ReplyTooLarge)?;
            if let Some(event) = last.filter(|event| Frame::read(event).is_ok()) {
                self.event(event)?;
            }
        }
        match self.state {
            FilterState::Judging if self.events.ended() => self.release()?,
            FilterState::Judging => return Err(Fault::StreamCut),
            FilterState::Passing | FilterState::Failed => {}
        }
        Ok(())
    }
}
