//! The steps of one conversation, from spans that repeat each other.

use std::collections::{HashMap, HashSet, VecDeque};

use guard_engine::json::Json;
use guard_engine::replay::RecordedStep;

use super::span::{GenAiSpan, SpanPart};
use crate::channel::trace::session::unrecorded;

/// What the spans did not record.
#[derive(Default)]
pub struct SpanGaps {
    pub arguments: usize,
    pub results: usize,
    pub prompts: usize,
}

type PartKey = (u8, Option<String>, [u8; 32]);

/// A call is seen twice: in the model's messages, and in its tool's span.
struct SpanCall {
    step: usize,
    id: String,
    has_own_id: bool,
    tool: String,
    is_paired: bool,
    in_tool_span: bool,
    has_arguments: bool,
    has_result: bool,
}

#[derive(Default)]
struct SpanConversation {
    steps: Vec<RecordedStep>,
    calls: Vec<SpanCall>,
    by_id: HashMap<String, usize>,
    /// By tool, and by whether they came from its span.
    unpaired: HashMap<(String, bool), VecDeque<usize>>,
    /// The messages' calls that have no id, which are answered in order.
    awaited: VecDeque<usize>,
    /// How often each part has occurred in the longest history.
    told: HashMap<PartKey, usize>,
    taken_ids: HashSet<String>,
}

/// The spans are in the order of their starts, each with whether it ran inside a tool.
pub fn steps(spans: Vec<(GenAiSpan, bool)>, gaps: &mut SpanGaps) -> Vec<RecordedStep> {
    let mut moments = Vec::new();
    for (at, (span, _)) in spans.iter().enumerate() {
        moments.extend([(span.start, at, false), (span.end, at, true)]);
    }
    moments.sort_unstable();
    let mut conversation = SpanConversation::default();
    let (mut spans, mut running, mut histories) = (spans, HashMap::new(), HashMap::new());
    for (_, at, is_end) in moments {
        let (span, is_delegated) = &mut spans[at];
        let mut history: HashMap<PartKey, usize> = histories.remove(&at).unwrap_or_default();
        for part in std::mem::take(if is_end { &mut span.at_end } else { &mut span.at_start }) {
            if !span.is_tool && !conversation.is_new(&part, &mut history) {
                continue;
            }
            match part {
                SpanPart::Text(text) if *is_delegated || is_end => {
                    conversation.steps.push(RecordedStep::Untrusted(text));
                }
                SpanPart::Text(text) => conversation.steps.push(RecordedStep::Prompt(text)),
                SpanPart::Read(step) => conversation.steps.push(step),
                SpanPart::Call { id, tool, arguments } => {
                    running.insert(at, conversation.call(id, tool, arguments, span.is_tool));
                }
                SpanPart::Result { id, content } => {
                    let call = match &id {
                        _ if span.is_tool => running.remove(&at),
                        Some(id) => conversation.by_id.get(id).copied(),
                        None => conversation.awaited.pop_front(),
                    };
                    conversation.result(call, id, content);
                }
            }
        }
        if !is_end {
            histories.insert(at, history);
        }
    }
    let SpanConversation { mut steps, calls, .. } = conversation;
    gaps.arguments += calls.iter().filter(|call| !call.has_arguments).count();
    gaps.results += calls.iter().filter(|call| call.in_tool_span && !call.has_result).count();
    if matches!(steps.first(), Some(RecordedStep::Call { .. })) {
        gaps.prompts += 1;
        steps.insert(0, unrecorded());
    }
    steps
}

impl SpanConversation {
    /// Counts occurrences, since a user may say the same thing twice and a history may lose its start.
    fn is_new(&mut self, part: &SpanPart, history: &mut HashMap<PartKey, usize>) -> bool {
        let digest = |value: &Option<Json>| value.as_ref().map(Json::digest).unwrap_or_default();
        let key = match part {
            SpanPart::Text(text) => (0, None, Json::from(&**text).digest()),
            SpanPart::Read(RecordedStep::Untrusted(text)) => {
                (1, None, Json::from(&**text).digest())
            }
            SpanPart::Read(_) => return true,
            SpanPart::Call { id, tool, arguments } => {
                (2, Some(format!("{id:?}{tool}")), digest(arguments))
            }
            SpanPart::Result { id, content } => (3, id.clone(), digest(content)),
        };
        let (here, before) =
            (history.entry(key.clone()).or_default(), self.told.entry(key).or_default());
        *here += 1;
        let is_new = *here > *before;
        *before = (*before).max(*here);
        is_new
    }

    fn call(
        &mut self,
        id: Option<String>,
        tool: String,
        arguments: Option<Json>,
        in_tool_span: bool,
    ) -> usize {
        let known = self.other_sighting(id.as_deref(), &tool, in_tool_span);
        let at = known.unwrap_or(self.calls.len());
        if known.is_none() {
            // Some models number their calls anew in each turn.
            let own = id.clone().filter(|id| self.taken_ids.insert(id.clone()));
            let own =
                own.unwrap_or_else(|| format!("{}#{}", id.as_deref().unwrap_or("call"), at + 1));
            self.unpaired.entry((tool.clone(), in_tool_span)).or_default().push_back(at);
            self.calls.push(SpanCall {
                step: self.steps.len(),
                id: own.clone(),
                has_own_id: id.is_some(),
                tool: tool.clone(),
                is_paired: false,
                in_tool_span,
                has_arguments: false,
                has_result: false,
            });
            self.steps.push(RecordedStep::Call { id: own, tool, arguments: Json::default() });
        }
        let call = &mut self.calls[at];
        call.is_paired = known.is_some();
        call.in_tool_span |= in_tool_span;
        // What the tool was given counts over what the model asked for.
        if let Some(given) = arguments.filter(|_| in_tool_span || !call.has_arguments)
            && let RecordedStep::Call { arguments, .. } = &mut self.steps[call.step]
        {
            (*arguments, call.has_arguments) = (given, true);
        }
        match id {
            Some(id) => _ = self.by_id.insert(id, at),
            None if !in_tool_span => self.awaited.push_back(at),
            None => {}
        }
        at
    }

    /// The same call from the other kind of span: by its id or, if either lacks one, by its tool and its turn.
    fn other_sighting(
        &mut self,
        id: Option<&str>,
        tool: &str,
        in_tool_span: bool,
    ) -> Option<usize> {
        let fits =
            |it: &SpanCall| !it.is_paired && it.in_tool_span != in_tool_span && it.tool == tool;
        if let Some(&at) = id.and_then(|id| self.by_id.get(id)).filter(|at| fits(&self.calls[**at]))
        {
            return Some(at);
        }
        let waiting = self.unpaired.get_mut(&(tool.into(), !in_tool_span))?;
        while waiting.pop_front_if(|at| self.calls[*at].is_paired).is_some() {}
        waiting.pop_front_if(|at| id.is_none() || !self.calls[*at].has_own_id)
    }

    fn result(&mut self, call: Option<usize>, id: Option<String>, content: Option<Json>) {
        let call = call.map(|at| &mut self.calls[at]);
        if call.as_ref().is_some_and(|call| call.has_result) {
            return;
        }
        let Some(content) = content else { return self.steps.push(unrecorded()) };
        let own = call.map(|call| {
            call.has_result = true;
            call.id.clone()
        });
        self.steps
            .push(RecordedStep::Result { id: own.or(id).unwrap_or("result".into()), content });
    }
}
