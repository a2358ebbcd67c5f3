//! Filters a streamed reply. Text passes at once, and every byte of a call waits for its verdict.

use std::mem;

use super::api::{Api, FrameRole, Judge, ReplyStream};
use super::fault::Fault;
use super::frame::{Frame, FrameSplitter, Framing};
use super::limits::{self, MAX_BODY, MAX_FOLLOWED_UP};
use crate::channel::sse::SseEvent;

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
    api: &'static dyn Api,
    events: Box<dyn ReplyStream>,
    framing: Framing,
    splitter: FrameSplitter,
    /// The upstream's bytes so far, while the reply may still be followed up.
    received: Option<Vec<u8>>,
    state: FilterState,
    held: Vec<Frame>,
    held_bytes: usize,
    /// What is ready for the client.
    pub output: Vec<u8>,
}

impl<J: Judge> StreamFilter<J> {
    pub fn new(api: &'static dyn Api, framing: Framing, judge: J) -> Self {
        Self {
            api,
            events: api.events(),
            framing,
            splitter: FrameSplitter::new(framing),
            received: judge.is_enforcing().then(Vec::new),
            judge,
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
        self.events.keep_alive().write(self.framing, &mut self.output);
    }

    pub fn push(&mut self, mut chunk: &[u8]) -> Result<(), Fault> {
        while let Some(event) = self.splitter.take(&mut chunk)? {
            self.event(event)?;
        }
        Ok(())
    }

    fn pass_unread(&mut self, event: SseEvent, cause: String) -> Result<(), Fault> {
        if self.state == FilterState::Judging {
            self.judge.tolerate(Fault::UnreadableReply(cause))?;
            self.state = FilterState::Passing;
            self.held.drain(..).for_each(|frame| frame.write(self.framing, &mut self.output));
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
        self.received.take_if(|it| it.len() + event.raw.len() > MAX_FOLLOWED_UP);
        self.received.iter_mut().for_each(|received| received.extend(&event.raw));
        if frame.is_error() {
            self.state = FilterState::Failed;
            frame.write(self.framing, &mut self.output);
            return Ok(());
        }
        match self.events.role(&frame) {
            FrameRole::Boundary => self.release()?,
            FrameRole::End => return self.end(Some(frame)),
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

    fn judge_held(&mut self) -> Result<Vec<Frame>, Fault> {
        self.held_bytes = 0;
        self.events.judge_held(mem::take(&mut self.held), &mut self.judge)
    }

    fn release(&mut self) -> Result<(), Fault> {
        self.judge_held()?.into_iter().try_for_each(|frame| self.send(frame))
    }

    /// Sends what is held and the closing frame, with what the model says after a refusal between them.
    fn end(&mut self, closing: Option<Frame>) -> Result<(), Fault> {
        let mut last = self.judge_held()?;
        last.extend(closing);
        last.iter_mut().try_for_each(|frame| self.events.amend(frame, &mut self.judge))?;
        if let Some(received) = self.received.take()
            && let Some(later) =
                self.judge.go_on(&|| self.api.assemble(&self.framing.frames(&received)?))
        {
            last = self.events.splice(last, later.view());
        }
        last.into_iter().for_each(|frame| frame.write(self.framing, &mut self.output));
        Ok(())
    }

    fn send(&mut self, mut frame: Frame) -> Result<(), Fault> {
        self.events.amend(&mut frame, &mut self.judge)?;
        frame.write(self.framing, &mut self.output);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(), Fault> {
        if self.state == FilterState::Passing {
            self.output.extend(self.splitter.unfinished());
            return Ok(());
        }
        self.splitter.take_last()?.into_iter().try_for_each(|event| self.event(event))?;
        match self.state {
            FilterState::Judging if self.events.ended() => self.end(None)?,
            FilterState::Judging => return Err(Fault::StreamCut),
            FilterState::Passing | FilterState::Failed => {}
        }
        Ok(())
    }
}
