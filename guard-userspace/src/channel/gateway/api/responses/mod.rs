//! OpenAI Responses.

mod stream;

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::{Value, json};

use self::stream::ResponsesStream;
use super::{
    Api, Fault, Frame, HistoryItem, Judge, ReplyStream, RequestManner, ResultSlot, ToolCall,
    arguments, check_calls, is_prompt, joined, visit_content, with_usage,
};
use crate::channel::gateway::forgotten::json_hash;
use crate::channel::gateway::history::{self, shell_failure};
use crate::channel::json::{JsonText, JsonView};

/// Starts the id of each item that the gateway makes up. A provider never sees one.
const OWN_ID: &str = "msg_turnguard_";
const APPROVAL: &str = "mcp_approval_request";

pub struct Responses;

impl Api for Responses {
    fn text_type(&self) -> &'static str {
        "input_text"
    }

    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let [instructions, input, template] = request.pick(["instructions", "input", "prompt"]);
        instructions.as_str().map(HistoryItem::Instructions).into_iter().for_each(&mut *visit);
        for (_, value) in template.get("variables").members() {
            visit(super::prompt_part("user", value));
        }
        input.as_str().map(HistoryItem::Prompt).into_iter().for_each(&mut *visit);
        let mut hosted = HashSet::new();
        for holder in input.items() {
            let [role, content, kind, call_id, id, status] =
                holder.pick(["role", "content", "type", "call_id", "id", "status"]);
            let (role, kind) = (role.text(), kind.text());
            hosted.extend(call_id.as_str().filter(|_| is_hosted(holder)));
            if let Some(item) = given(holder).filter(|_| {
                !is_result(&kind) || is_hosted(holder) || hosted.contains(&call_id.text())
            }) {
                visit(HistoryItem::Turn);
                visit(item);
            } else if is_result(&kind) {
                let (id, is_error) = (call_id.as_str().unwrap_or(id.text()), status == "failed");
                visit(HistoryItem::Result(ResultSlot { id, is_error, holder, member: "output" }));
            } else if is_prompt(&role) {
                visit_content((&role, content), visit);
            } else if kind != "additional_tools" && kind != "mcp_approval_response" {
                visit(HistoryItem::Turn);
                is_call(holder).then(|| visit(HistoryItem::Call(call(holder))));
            }
        }
    }

    fn manner(&self, request: JsonView) -> Result<RequestManner, Fault> {
        let [background, stream, conversation, previous, text] =
            request.pick(["background", "stream", "conversation", "previous_response_id", "text"]);
        if background.is_true() {
            return Err(Fault::Background);
        }
        Ok(RequestManner {
            is_streamed: stream.is_true(),
            is_parsed: text.get("format").get("type").text().starts_with("json"),
            conversation: conversation.as_str().or(conversation.get("id").as_str()).map(Into::into),
            previous: previous.as_str().map(Into::into),
            is_kept: true,
        })
    }

    fn mend(
        &self,
        request: JsonView,
        previous: Option<&str>,
        owed: Vec<Value>,
    ) -> Option<JsonText> {
        let moved = previous.map(|id| request.with("previous_response_id", id));
        let request = moved.as_ref().map_or(request, JsonText::view);
        let input = request.get("input");
        let has_own = input.source().contains("turnguard") && input.items().any(is_own);
        if owed.is_empty() && !has_own {
            return moved;
        }
        let items = owed.into_iter().map(JsonText::from).chain(without_own_ids(input));
        Some(request.with("input", JsonText::array(items)))
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let [id, output] = reply.pick(["id", "output"]);
        id.as_str().into_iter().for_each(|id| judge.stored_as(&id));
        check_calls(output.items().filter(|item| is_call(*item)).count())?;
        output.items().filter_map(given).for_each(|item| judge.has_read(&item));
        let refused = |item| {
            let reason = refusal(item, judge)?;
            Some((item, stand_in(item, Some(&*reason).filter(|_| !judge.is_parsed())).into()))
        };
        Ok(reply.replace(unanswered(output).filter_map(refused)))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(ResponsesStream::default())
    }

    fn assemble(&self, frames: &[Frame]) -> Option<JsonText> {
        stream::assemble(frames)
    }

    fn follow_up(&self, request: JsonView, reply: JsonView, judge: &dyn Judge) -> Option<JsonText> {
        let ([input, conversation], output) =
            (request.pick(["input", "conversation"]), reply.get("output"));
        let results =
            unanswered(output).map(|item| refused(item, &judge.reason(&call(item))).into());
        if !conversation.is_null() {
            return Some(
                request.with("input", JsonText::array(results.collect::<Vec<JsonText>>())),
            );
        }
        // Where nothing is stored, reasoning can be sent back only in its encrypted form.
        let is_lost = |item: &JsonView| {
            is_reasoning(*item)
                && request.get("store").source() == "false"
                && item.get("encrypted_content").is_null()
        };
        let said = match output.items().find(is_lost) {
            Some(_) => Vec::from_iter(
                output.items().filter(|it| !is_reasoning(*it)).map(|it| it.without("id")),
            ),
            None => Vec::from_iter(output.items().map(JsonText::from)),
        };
        Some(request.with("input", JsonText::array(listed(input).chain(said).chain(results))))
    }

    fn refusal_reply(&self, like: JsonView, reason: &str) -> JsonText {
        let mut message = stand_in(like, None);
        message["content"] = json!([{"type": "refusal", "refusal": reason}]);
        like.without("usage").with("output", json!([message]))
    }

    fn merge(&self, first: JsonView, later: JsonView) -> JsonText {
        let output = joined(first.get("output"), later.get("output").items().map(JsonText::from));
        with_usage(first, later, "usage").with("output", output)
    }
}

/// The items of an `input`, which may be one prompt.
fn listed(input: JsonView<'_>) -> impl Iterator<Item = JsonText> {
    let prompt =
        input.is_string().then(|| JsonText::from(json!({"role": "user"})).with("content", input));
    input.items().map(JsonText::from).chain(prompt)
}

fn is_reasoning(item: JsonView) -> bool {
    let [kind, id] = item.pick(["type", "id"]);
    kind == "reasoning" || (kind == "item_reference" && id.text().starts_with("rs_"))
}

/// Some clients drop an item's id, and keep its text.
fn is_own(item: JsonView) -> bool {
    let [id, role, content] = item.pick(["id", "role", "content"]);
    let is_reason =
        || history::texts(content).next().is_some_and(|it| it.starts_with("turnguard "));
    id.text().starts_with(OWN_ID) || (id.is_null() && role == "assistant" && is_reason())
}

/// The provider checks that stored reasoning stands with the items that it led to. Where a refusal stands in for one
/// of them, the reasoning is left out, and the others lose their ids. That depends on nothing but the request.
fn without_own_ids(input: JsonView) -> Vec<JsonText> {
    if !input.is_array() {
        return listed(input).collect();
    }
    let items = Vec::from_iter(input.items());
    let is_input =
        |item: JsonView| is_prompt(&item.get("role").text()) || is_result(&item.get("type").text());
    let mut kept = Vec::new();
    for step in items.chunk_by(|&one, &next| {
        !is_input(one) && !is_input(next) && (is_reasoning(one) || !is_reasoning(next))
    }) {
        let is_broken = step.iter().any(|item| is_own(*item));
        kept.extend(step.iter().filter_map(|&item| match &*item.get("type").text() {
            _ if !is_broken => Some(item.into()),
            _ if is_reasoning(item) => None,
            _ if is_own(item) => {
                let parts = item.get("content").items().map(|it| it.get("refusal").text());
                let text = String::from_iter(history::texts(item.get("content")).chain(parts));
                (!text.is_empty()).then(|| json!({"role": "assistant", "content": text}).into())
            }
            "function_call" | "custom_tool_call" | "message" => Some(item.without("id")),
            _ => Some(item.into()),
        }));
    }
    kept
}

pub fn is_result(kind: &str) -> bool {
    kind.ends_with("_output")
}

/// The provider runs it, and puts its result into the reply.
fn is_hosted(item: JsonView) -> bool {
    let [kind, execution, environment] = item.pick(["type", "execution", "environment"]);
    kind == "clock_call"
        || kind == "program"
        || execution == "server"
        || environment.get("type").text().starts_with("container")
}

/// An item has a `call_id` so that the client can answer it, so a kind of call that the API adds later is judged too.
pub fn is_call(item: JsonView) -> bool {
    let [kind, id] = item.pick(["type", "call_id"]);
    kind == "function_call"
        || kind == APPROVAL
        || (id.is_string() && !is_result(&kind.text()) && !is_hosted(item))
}

/// The calls that the client is to run. A client runs a function whatever else the reply holds.
fn unanswered(output: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> {
    let answered = HashSet::<_>::from_iter(output.items().filter_map(hosted_result_id));
    output.items().filter(move |item| is_call(*item) && !is_answered(*item, &answered))
}

pub fn hosted_result_id(item: JsonView<'_>) -> Option<Cow<'_, str>> {
    let [kind, id] = item.pick(["type", "call_id"]);
    id.as_str().filter(|_| kind == "shell_call_output")
}

pub fn is_answered(
    call: JsonView,
    answered: &HashSet<impl std::borrow::Borrow<str> + Eq + std::hash::Hash>,
) -> bool {
    let [kind, id, environment] = call.pick(["type", "call_id", "environment"]);
    kind == "shell_call" && environment.is_null() && answered.contains(&*id.text())
}

/// What the provider has put before the model, if this item of a reply shows any.
pub fn given(item: JsonView<'_>) -> Option<HistoryItem<'_>> {
    let [kind, id, call_id, approval, name] =
        item.pick(["type", "id", "call_id", "approval_request_id", "name"]);
    let (kind, id) = (kind.text(), approval.as_str().or(call_id.as_str()).unwrap_or(id.text()));
    let content = item
        .pick(["output", "outputs", "result", "results", "error", "tools"])
        .into_iter()
        .find(|it| !it.is_null());
    let tool = match &*kind {
        "compaction" => return HistoryItem::summary(item),
        "clock_call_output" | "image_generation_call" => return None,
        "mcp_call" => mcp_tool(item, &name.text()),
        "mcp_list_tools" => kind.into(),
        _ if is_result(&kind) => kind.trim_end_matches("_output").trim_end_matches("_call").into(),
        _ if call_id.is_null() && !is_call(item) => kind.strip_suffix("_call")?.into(),
        _ => return None,
    };
    // A search does not show the pages that it gave the model.
    Some(content.map_or(HistoryItem::UNREADABLE, |content| HistoryItem::Fetched {
        id,
        tool: tool.into(),
        content,
    }))
}

fn mcp_tool(item: JsonView, name: &str) -> String {
    format!("mcp__{}__{name}", item.get("server_label").text())
}

pub fn call_id(item: JsonView<'_>) -> Cow<'_, str> {
    item.get(if item.get("type") == APPROVAL { "id" } else { "call_id" }).text()
}

fn call(item: JsonView) -> ToolCall {
    let bookkeeping = ["call_id", "name", "namespace", "type", "id", "status"];
    let [_, name, namespace, kind, ..] = item.pick(bookkeeping);
    let name = name.as_str().unwrap_or(kind.text().trim_end_matches("_call").to_owned().into());
    let tool = match namespace.text().trim_end_matches('_') {
        _ if kind == APPROVAL => mcp_tool(item, &name),
        "" => name.into(),
        namespace => format!("{namespace}__{name}"),
    };
    let arguments = item.member("arguments").map(arguments).unwrap_or_else(|| {
        let rest = item
            .members()
            .filter(|(key, value)| !bookkeeping.contains(&&**key) && !value.is_null());
        JsonText::object(rest).into_json()
    });
    ToolCall::new(&call_id(item), &tool, arguments)
}

pub fn refusal(item: JsonView, judge: &mut dyn Judge) -> Option<String> {
    judge.refusal(&call(item)).inspect(|reason| judge.owe(refused(item, reason)))
}

/// The result that answers a refused call.
fn refused(item: JsonView, reason: &str) -> Value {
    let (kind, id) = (item.get("type").text(), call_id(item));
    let mut result = json!({"type": format!("{kind}_output"), "call_id": id, "output": reason});
    match &*kind {
        APPROVAL => {
            return json!({"type": "mcp_approval_response", "approval_request_id": id, "approve": false, "reason": reason});
        }
        "shell_call" => result["output"] = shell_failure(reason),
        "apply_patch_call" => result["status"] = "failed".into(),
        _ => {}
    }
    result
}

/// The item that takes the place of a refused call, so that later items keep their indices.
pub fn stand_in(call: JsonView, reason: Option<&str>) -> Value {
    let part =
        |text| json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []});
    let key = json_hash(&call.pick(["call_id", "id"]).map(JsonView::text));
    let number = u64::from_be_bytes(key.as_chunks().0[0]);
    json!({
        "type": "message",
        "id": format!("{OWN_ID}{number:016x}"),
        "role": "assistant",
        "status": "completed",
        "content": Value::from_iter(reason.map(part)),
    })
}
