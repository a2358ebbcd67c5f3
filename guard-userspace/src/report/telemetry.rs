//! A story as an OpenTelemetry log record, and a session's spans under the GenAI conventions.

use guard_engine::spans::{CallSpan, SessionSpan, SpanSubject};
use guard_engine::story::Pod;
use guard_engine::story::{Headline, Story};
use opentelemetry::logs::{LogRecord, Severity};
use opentelemetry::trace::{
    SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLogRecord;
use opentelemetry_sdk::trace::SpanData;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{hostname, inert};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// `OTEL_RESOURCE_ATTRIBUTES` adds to it.
pub fn resource() -> Resource {
    let own = [KeyValue::new("service.version", VERSION), KeyValue::new("host.name", hostname())];
    Resource::builder().with_service_name("turnguard").with_attributes(own).build()
}

pub fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("turnguard").with_version(VERSION).build()
}

/// The same for a session's spans and its stories, across restarts.
fn trace_id(agent: &str, session: &str) -> TraceId {
    let digest = Sha256::digest(json!([hostname(), agent, session]).to_string());
    TraceId::from_bytes(std::array::from_fn(|at| digest[at]))
}

fn whose(agent: &str, session: Option<&str>, pod: Option<&Pod>) -> Vec<(&'static str, String)> {
    let mut all = vec![("gen_ai.agent.name", agent)];
    all.extend(session.map(|it| ("gen_ai.conversation.id", it)));
    all.extend(pod.into_iter().flat_map(|Pod { namespace, name, uid, container, image }| {
        [
            ("k8s.namespace.name", &**namespace),
            ("k8s.pod.name", name),
            ("k8s.pod.uid", uid),
            ("k8s.container.name", container),
            ("container.image.name", image),
        ]
    }));
    all.into_iter().map(|(name, value)| (name, inert::line(value).into_owned())).collect()
}

pub fn log(story: &Story, mut record: SdkLogRecord) -> SdkLogRecord {
    let Headline { id, agent, session, outcome, rule, summary, first_seen, pod, .. } =
        &story.headline;
    record.set_event_name("turnguard.story");
    record.set_timestamp((*first_seen).into());
    record.set_observed_timestamp((*first_seen).into());
    record.set_severity_number(Severity::Warn);
    record.set_severity_text("WARN");
    record.set_body(inert::line(summary).into_owned().into());
    record.add_attributes(whose(agent, session.as_deref(), pod.as_ref()));
    record.add_attributes([
        ("turnguard.story.id", id.to_string()),
        ("turnguard.story.outcome", outcome.to_string()),
        ("turnguard.story.rule", rule.clone()),
        ("turnguard.story.json", inert::json(story).expect("a story can be written")),
    ]);
    if let Some(session) = session {
        record.set_trace_context(trace_id(agent, session), SpanId::INVALID, None);
    }
    record
}

pub fn span(span: SessionSpan) -> SpanData {
    let SessionSpan { agent, session, pod, id, parent, start, end, subject } = span;
    let whose = whose(&agent, Some(&session), pod.as_ref());
    let mut attributes =
        Vec::from_iter(whose.into_iter().map(|(name, value)| KeyValue::new(name, value)));
    let mut status = Status::Unset;
    let name = match subject {
        SpanSubject::Session => {
            attributes.push(KeyValue::new("gen_ai.operation.name", "invoke_agent"));
            format!("invoke_agent {agent}")
        }
        SpanSubject::Turn(number) => {
            attributes.push(KeyValue::new("turnguard.turn", i64::from(number)));
            "turn".to_owned()
        }
        SpanSubject::Call(CallSpan { tool, id, verdict, rule, story, failure }) => {
            let tool = inert::line(&tool).into_owned();
            let own = [
                ("gen_ai.operation.name", Some("execute_tool".to_owned())),
                ("gen_ai.tool.name", Some(tool.clone())),
                ("gen_ai.tool.call.id", Some(inert::line(&id).into_owned())),
                ("turnguard.verdict", json!(verdict).as_str().map(str::to_owned)),
                ("turnguard.rule", rule),
                ("turnguard.story.id", story.map(String::from)),
                ("error.type", failure.map(str::to_owned)),
            ];
            attributes.extend(
                own.into_iter().filter_map(|(name, value)| Some(KeyValue::new(name, value?))),
            );
            status = failure.map_or(status, Status::error);
            format!("execute_tool {tool}")
        }
    };
    SpanData {
        span_context: SpanContext::new(
            trace_id(&agent, &session),
            id.into(),
            TraceFlags::SAMPLED,
            false,
            TraceState::NONE,
        ),
        parent_span_id: parent.map_or(SpanId::INVALID, Into::into),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: name.into(),
        start_time: start.into(),
        end_time: end.into(),
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status,
        instrumentation_scope: scope(),
    }
}
