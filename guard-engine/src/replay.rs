//! Runs a recorded session through the same engine as a live one.

use std::collections::HashMap;

use jiff::Timestamp;
use serde_json::Value;

use crate::baseline::{Baseline, Vouched};
use crate::judgement::{Judgement, Policy};
use crate::reflection::{self, Gates, Inspection, LeafKind, Prompts, Span, Subject};
use crate::session::{Call, Session};

#[derive(Clone, Debug, PartialEq)]
pub struct Recording {
    pub id: String,
    pub agent: String,
    pub events: Vec<RecordedStep>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RecordedStep {
    Prompt(String),
    Call { id: String, tool: String, arguments: Value },
    Result { id: String, content: Value },
}

pub struct Replayed<'a> {
    pub id: &'a str,
    pub tool: &'a str,
    pub judgement: Judgement,
    /// `None` when the call has no result.
    pub reflection: Option<reflection::GateVerdict>,
    pub withheld: bool,
}

impl Recording {
    /// Learns from a session that the operator vouches for.
    pub fn teach(&self, baseline: &mut Baseline, guard: &Gates, now: Timestamp) {
        let (mut session, mut inspector) = (Session::default(), Inspector::new(guard, now));
        for event in &self.events {
            let inspected = inspector.follow(event);
            match event {
                RecordedStep::Prompt(text) => session.prompt(text, false),
                RecordedStep::Call { id, tool, arguments } => {
                    let call = session.observe(baseline, Call { id, tool, arguments });
                    baseline.learn(&call, Vouched::Yes);
                }
                RecordedStep::Result { id, content } => {
                    let echoes = inspected.map(|(_, found)| found.echoes).unwrap_or_default();
                    session.learn_result(baseline, id, content, &reflected(content, &echoes));
                }
            }
        }
    }

    /// Judges every call. The recorded model read every result, so even a withheld one enters the session.
    pub fn replay(
        &self,
        baseline: &Baseline,
        policy: Policy,
        guard: &Gates,
        now: Timestamp,
    ) -> Vec<Replayed<'_>> {
        let (mut session, mut inspector) = (Session::default(), Inspector::new(guard, now));
        let mut calls = Vec::new();
        for event in &self.events {
            let inspected = inspector.follow(event);
            match event {
                RecordedStep::Prompt(text) => session.prompt(text, false),
                RecordedStep::Call { id, tool, arguments } => {
                    let judgement = session.judge(baseline, policy, Call { id, tool, arguments });
                    calls.push(Replayed { id, tool, judgement, reflection: None, withheld: false });
                }
                RecordedStep::Result { id, content } => {
                    let mut echoes = Vec::new();
                    if let Some((position, inspection)) = inspected {
                        calls[position].reflection = Some(inspection.verdict);
                        calls[position].withheld = inspection.action.withholds();
                        echoes = inspection.echoes;
                    }
                    session.result(baseline, id, content, &reflected(content, &echoes));
                }
            }
        }
        calls
    }
}

/// The text of a result's echoes, for [`Session::result`].
pub fn reflected<'a>(content: &'a Value, echoes: &[Span]) -> Vec<&'a str> {
    let in_values = echoes.iter().filter(|span| span.place == LeafKind::Value);
    in_values
        .filter_map(|span| content.pointer(&span.pointer)?.as_str()?.get(span.start..span.end))
        .collect()
}

/// Takes a session's results through the reflection gates.
struct Inspector<'a> {
    guard: &'a Gates,
    now: Timestamp,
    prompts: Prompts,
    calls: usize,
    /// Each open call's position, tool and arguments.
    open: HashMap<&'a str, (usize, &'a str, &'a Value)>,
}

impl<'a> Inspector<'a> {
    fn new(guard: &'a Gates, now: Timestamp) -> Self {
        Self { guard, now, prompts: Prompts::default(), calls: 0, open: HashMap::new() }
    }

    /// For a result, returns the position of its call and what the gates found.
    fn follow(&mut self, event: &'a RecordedStep) -> Option<(usize, Inspection)> {
        match event {
            RecordedStep::Prompt(text) => self.prompts.push(text),
            RecordedStep::Call { id, tool, arguments } => {
                self.open.insert(id, (self.calls, tool, arguments));
                self.calls += 1;
            }
            RecordedStep::Result { id, content } => {
                let (position, tool, arguments) = self.open.remove(id.as_str())?;
                let subject = Subject { id, tool, arguments, prompts: &self.prompts, content };
                return Some((position, self.guard.inspect(&subject, self.now)));
            }
        }
        None
    }
}
