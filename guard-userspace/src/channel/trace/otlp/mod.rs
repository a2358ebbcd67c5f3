//! OpenTelemetry's spans of generative AI, as OTLP JSON. They come in any order, so all are read before one is judged.

mod conversation;
mod span;

use std::collections::{HashMap, HashSet};

use guard_engine::replay::Recording;

use self::conversation::SpanGaps;
use self::span::GenAiSpan;
use super::session::{TraceSession, UNNAMED_AGENT};
use crate::channel::json::JsonView;

const RECORD_CONTENT: &str = "have the instrumentation record content, for most with \
    OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY and \
    OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental";

/// A collector can write all its signals into one file.
pub fn recognises(document: JsonView) -> bool {
    document
        .pick(["resourceSpans", "resourceLogs", "resourceMetrics"])
        .iter()
        .any(|it| it.is_array())
}

#[derive(Default)]
pub struct OtlpExports {
    spans: Vec<GenAiSpan>,
    /// By trace and id. An exporter that tries again sends a span twice.
    seen: HashSet<(String, String)>,
    has_exports: bool,
}

impl OtlpExports {
    pub fn add(&mut self, export: JsonView) -> Result<(), String> {
        if !recognises(export) && export.members().next().is_some() {
            return Err("this is no export of OTLP".into());
        }
        self.has_exports = true;
        for span in span::spans(export.to_json().root())? {
            if span.id.is_empty() || self.seen.insert((span.trace.clone(), span.id.clone())) {
                self.spans.push(span);
            }
        }
        Ok(())
    }

    pub fn finish(mut self, warnings: &mut Vec<String>) -> Vec<TraceSession> {
        self.spans.sort_by_key(|span| span.start);
        let blank = self.spans.iter().filter(|span| span.is_blank).count();
        let (mut sessions, mut gaps) = (Vec::new(), SpanGaps::default());
        for (id, spans) in by_session(self.spans) {
            let agent = spans.iter().find_map(|(span, _)| span.agent.clone());
            let agent = agent.or_else(|| spans.iter().find_map(|(span, _)| span.service.clone()));
            let agent = agent.filter(|name| !name.starts_with("unknown_service"));
            let (names_agent, events) = (agent.is_some(), conversation::steps(spans, &mut gaps));
            if !events.is_empty() {
                let agent = agent.unwrap_or(UNNAMED_AGENT.into());
                let recording = Recording { id, agent, events };
                sessions.push(TraceSession { recording, names_agent });
            }
        }
        let missing = [
            (gaps.arguments, "the arguments of", "calls"),
            (gaps.results, "the results of", "calls"),
            (gaps.prompts, "the prompts of", "sessions"),
            (blank, "the messages of", "requests to a model"),
        ];
        let missing = missing.iter().filter(|(count, ..)| *count > 0);
        let missing =
            Vec::from_iter(missing.map(|(count, what, of)| format!("{what} {count} {of}")));
        if !missing.is_empty() {
            warnings.push(format!(
                "the spans lack {}, so an attack there cannot be seen\n  fix: {RECORD_CONTENT}",
                missing.join(", ")
            ));
        } else if self.has_exports && sessions.is_empty() {
            warnings.push(format!("no span has GenAI messages or calls\n  fix: {RECORD_CONTENT}"));
        }
        sessions
    }
}

/// Each span comes with whether it ran inside a tool, where a prompt is a model's.
fn by_session(spans: Vec<GenAiSpan>) -> Vec<(String, Vec<(GenAiSpan, bool)>)> {
    let (mut children, mut of_trace) = (HashMap::<_, Vec<usize>>::new(), HashMap::new());
    for (at, span) in spans.iter().enumerate() {
        children.entry((&span.trace, &span.parent)).or_default().push(at);
        if let Some(conversation) = &span.conversation {
            of_trace.entry(span.trace.clone()).or_insert_with(|| conversation.clone());
        }
    }
    let mut is_delegated = vec![false; spans.len()];
    let mut parents = Vec::from_iter(spans.iter().filter(|it| it.is_tool && !it.id.is_empty()));
    while let Some(parent) = parents.pop() {
        for at in children.remove(&(&parent.trace, &parent.id)).unwrap_or_default() {
            is_delegated[at] = true;
            parents.extend(Some(&spans[at]).filter(|it| !it.id.is_empty()));
        }
    }
    let (mut sessions, mut positions) = (Vec::new(), HashMap::new());
    for (span, is_delegated) in spans.into_iter().zip(is_delegated) {
        let id = span.conversation.as_ref().or(of_trace.get(&span.trace)).unwrap_or(&span.trace);
        let at = *positions.entry(id.clone()).or_insert_with(|| {
            sessions.push((id.clone(), Vec::new()));
            sessions.len() - 1
        });
        sessions[at].1.push((span, is_delegated));
    }
    sessions
}
