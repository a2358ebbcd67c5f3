//! What one span says, by OpenTelemetry's conventions for generative AI.

use std::collections::HashMap;

use guard_engine::json::{Json, JsonBuilder, Node};
use guard_engine::replay::RecordedStep;
use serde_json::Value;

use crate::channel::trace::error::quoted;
use crate::channel::trace::session::{arguments, speaks_of_calls, unrecorded, untrusted};

/// `None` stands for what was not recorded.
pub enum SpanPart {
    Text(String),
    Read(RecordedStep),
    Call { id: Option<String>, tool: String, arguments: Option<Json> },
    Result { id: Option<String>, content: Option<Json> },
}

#[derive(Default)]
pub struct GenAiSpan {
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub conversation: Option<String>,
    pub agent: Option<String>,
    pub service: Option<String>,
    pub start: u64,
    pub end: u64,
    pub is_tool: bool,
    /// It asked a model, and recorded no message.
    pub is_blank: bool,
    pub at_start: Vec<SpanPart>,
    pub at_end: Vec<SpanPart>,
}

pub fn spans(export: Node) -> Result<Vec<GenAiSpan>, String> {
    let mut all = Vec::new();
    for resource in list(export, "resourceSpans") {
        let own = resource.get("resource").into_iter();
        let service = SpanAttributes::of(own).text("service.name");
        for node in list(resource, "scopeSpans").flat_map(|scope| list(scope, "spans")) {
            let place = |cause| format!("span {} {cause}", quoted(&text(node, "spanId")));
            all.push(GenAiSpan { service: service.clone(), ..span(node).map_err(place)? });
        }
    }
    Ok(all)
}

fn span(node: Node) -> Result<GenAiSpan, String> {
    let attributes = SpanAttributes::of(list(node, "events").chain([node]));
    let time = |key| text(node, key).parse::<u64>().unwrap_or_default();
    let (operation, tool) =
        (attributes.text("gen_ai.operation.name"), attributes.text("gen_ai.tool.name"));
    let mut span = GenAiSpan {
        trace: text(node, "traceId"),
        id: text(node, "spanId"),
        parent: text(node, "parentSpanId"),
        conversation: attributes.text("gen_ai.conversation.id"),
        agent: attributes.text("gen_ai.agent.name"),
        start: time("startTimeUnixNano"),
        end: time("endTimeUnixNano").max(time("startTimeUnixNano")),
        is_tool: operation.as_ref().map_or(tool.is_some(), |it| it == "execute_tool"),
        ..GenAiSpan::default()
    };
    if span.is_tool {
        let named = || text(node, "name").strip_prefix("execute_tool ").map(String::from);
        let tool = tool.or_else(named).ok_or("has no gen_ai.tool.name")?;
        let id = attributes.text("gen_ai.tool.call.id");
        let arguments = attributes.value("gen_ai.tool.call.arguments").map(arguments);
        let failure = || node.get("status")?.get("message").map(Node::to_json);
        let content = attributes.value("gen_ai.tool.call.result").or_else(failure);
        span.at_start.push(SpanPart::Call { id: id.clone(), tool, arguments });
        span.at_end.push(SpanPart::Result { id, content });
        return Ok(span);
    }
    if let Some(system) = attributes.value("gen_ai.system_instructions").map(arguments) {
        span.at_start.extend(system.root().as_str().map(|text| SpanPart::Text(text.into())));
        for one in system.root().items() {
            span.at_start.extend(part(one, "system")?);
        }
    }
    let (input, output) = ("gen_ai.input.messages", "gen_ai.output.messages");
    let asks = ["chat", "generate_content", "text_completion"];
    span.is_blank = operation.is_some_and(|it| asks.contains(&&*it))
        && !attributes.0.contains_key(input)
        && !attributes.0.contains_key(output);
    span.at_start.extend(messages(&attributes, input)?);
    span.at_end = messages(&attributes, output)?;
    Ok(span)
}

fn messages(attributes: &SpanAttributes, key: &str) -> Result<Vec<SpanPart>, String> {
    let Some(messages) = attributes.value(key).map(arguments) else { return Ok(Vec::new()) };
    if !messages.root().is_array() {
        return Err(format!("has {key} that are no list. A limit on attributes may have cut them"));
    }
    let mut parts = Vec::new();
    for message in messages.root().items() {
        let own = message.get("parts").filter(|it| it.is_array());
        let role = text(message, "role");
        for one in own.ok_or_else(|| format!("has a message with no parts in {key}"))?.items() {
            parts.extend(part(one, &role)?);
        }
    }
    Ok(parts)
}

fn part(part: Node, role: &str) -> Result<Option<SpanPart>, String> {
    let value = |key| part.get(key).map(Node::to_json);
    let id = Some(text(part, "id")).filter(|id| !id.is_empty());
    let by_model = role == "assistant" || role == "model";
    Ok(Some(match &*text(part, "type") {
        "tool_call" => SpanPart::Call {
            id,
            tool: part.get("name").and_then(Node::as_str).ok_or("has a call with no name")?.into(),
            arguments: value("arguments").map(arguments),
        },
        // The conventions' schema says `response`, and their examples once said `result`.
        "tool_call_response" => {
            SpanPart::Result { id, content: value("response").or_else(|| value("result")) }
        }
        "server_tool_call" | "reasoning" | "thinking" => return Ok(None),
        "server_tool_call_response" | "compaction" => SpanPart::Read(untrusted(part)),
        kind if speaks_of_calls(kind) => {
            return Err(format!("may hold a call or result as {}", quoted(kind)));
        }
        _ if by_model => return Ok(None),
        "text" if ["user", "system", "developer"].contains(&role) => {
            let content = part.get("content").and_then(Node::as_str);
            content.map_or(SpanPart::Read(unrecorded()), |text| SpanPart::Text(text.into()))
        }
        "blob" => SpanPart::Read(unrecorded()),
        _ => SpanPart::Read(untrusted(part)),
    }))
}

fn list<'a>(node: Node<'a>, key: &str) -> impl Iterator<Item = Node<'a>> + use<'a> {
    node.get(key).into_iter().flat_map(Node::items)
}

fn text(node: Node, key: &str) -> String {
    let scalar = node.get(key).filter(|it| it.is_string() || it.is_number());
    scalar.and_then(Node::text).unwrap_or_default().into()
}

struct SpanAttributes<'a>(HashMap<&'a str, Node<'a>>);

impl<'a> SpanAttributes<'a> {
    fn of(owners: impl Iterator<Item = Node<'a>>) -> Self {
        let pairs = owners.flat_map(|owner| list(owner, "attributes"));
        Self(pairs.filter_map(|it| Some((it.get("key")?.as_str()?, it.get("value")?))).collect())
    }

    fn value(&self, key: &str) -> Option<Json> {
        let mut builder = JsonBuilder::default();
        add_plain(&mut builder, *self.0.get(key)?);
        Some(builder.finish()).filter(|value| !value.root().is_null())
    }

    fn text(&self, key: &str) -> Option<String> {
        self.value(key)?.root().text().map(String::from).filter(|text| !text.is_empty())
    }
}

/// Takes off the wrappers that OTLP puts around each value. A [`Json`] is of bounded depth, and so is this.
fn add_plain(builder: &mut JsonBuilder, value: Node) {
    match value.members().next() {
        Some(("arrayValue", array)) if array.is_object() => {
            builder.open_array();
            list(array, "values").for_each(|item| add_plain(builder, item));
            builder.close();
        }
        Some(("kvlistValue", pairs)) if pairs.is_object() => {
            builder.open_object();
            for pair in list(pairs, "values") {
                builder.string(&text(pair, "key"));
                match pair.get("value") {
                    Some(value) => add_plain(builder, value),
                    None if pair.is_object() => builder.value(&Value::Null),
                    None => builder.node(pair),
                }
            }
            builder.close();
        }
        Some(("intValue", number)) => match number.as_str().map(str::parse::<i64>) {
            Some(Ok(number)) => builder.value(&number.into()),
            _ => builder.node(number),
        },
        Some((_, inner)) => builder.node(inner),
        None if value.is_object() => builder.value(&Value::Null),
        None => builder.node(value),
    }
}
