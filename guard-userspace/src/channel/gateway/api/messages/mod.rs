//! Anthropic Messages, also as Vertex and Bedrock serve them.

mod stream;

use guard_engine::json::Json;
use serde_json::{Value, json};

use self::stream::MessagesStream;
use super::{
    Api, Fault, Frame, HistoryItem, Judge, ReplyStream, RequestManner, ResultSlot, ToolCall,
    arguments, check_calls, is_prompt, joined, prompt_part, visit_content, with_usage,
};
use crate::channel::json::{JsonText, JsonView};

pub struct Messages;

impl Api for Messages {
    fn visit<'a>(&self, request: JsonView<'a>, visit: &mut dyn FnMut(HistoryItem<'a>)) {
        let [system, messages] = request.pick(["system", "messages"]);
        visit_content(("system", system), visit);
        for message in messages.items() {
            let [role, content] = message.pick(["role", "content"]);
            let role = &*role.text();
            if !is_prompt(role) {
                visit(HistoryItem::Turn);
            }
            for holder in content.items().chain(content.is_string().then_some(content)) {
                let [kind, id, failed] = holder.pick(["type", "tool_use_id", "is_error"]);
                if kind == "tool_result" {
                    let (id, is_error) = (id.text(), failed.is_true());
                    visit(HistoryItem::Result(ResultSlot {
                        id,
                        is_error,
                        holder,
                        member: "content",
                    }));
                } else if is_call(holder) {
                    visit(HistoryItem::Call(call(holder, None)));
                } else if let Some(item) = given(holder) {
                    visit(item);
                } else if is_prompt(role) && !kind.text().starts_with("tool_") {
                    visit(prompt_part(role, holder));
                }
            }
        }
    }

    fn manner(&self, request: JsonView) -> Result<RequestManner, Fault> {
        let [stream, thread, config, format] =
            request.pick(["stream", "thread", "output_config", "output_format"]);
        Ok(RequestManner {
            is_streamed: stream.is_true(),
            is_parsed: format.is_object() || config.get("format").is_object(),
            previous: thread.get("previous_message_id").as_str().map(Into::into),
            is_kept: thread.is_object(),
            conversation: None,
        })
    }

    /// Results must stand first in the message that follows their calls.
    fn mend(
        &self,
        request: JsonView,
        previous: Option<&str>,
        owed: Vec<Value>,
    ) -> Option<JsonText> {
        let moved = previous
            .and_then(|id| request.edit("thread", |it| Some(it.with("previous_message_id", id))));
        if owed.is_empty() {
            return moved;
        }
        moved.as_ref().map_or(request, JsonText::view).edit("messages", |all| {
            let mut rest = all.items().peekable();
            let first = rest.next_if(|message| message.get("role") == "user");
            let content = first.map_or(JsonView::NULL, |message| message.get("content"));
            let text = content
                .is_string()
                .then(|| JsonText::from(json!({"type": "text"})).with("text", content));
            let blocks = owed
                .into_iter()
                .map(JsonText::from)
                .chain(content.items().map(Into::into))
                .chain(text);
            let first = first.map_or_else(|| json!({"role": "user"}).into(), JsonText::from);
            let first = first.with("content", JsonText::array(blocks));
            Some(JsonText::array([first].into_iter().chain(rest.map(Into::into))))
        })
    }

    fn judge_whole(
        &self,
        reply: JsonView,
        judge: &mut dyn Judge,
    ) -> Result<Option<JsonText>, Fault> {
        let [id, content] = reply.pick(["id", "content"]);
        id.as_str().into_iter().for_each(|id| judge.stored_as(&id));
        let blocks = content.items();
        let calls = blocks.clone().filter(|block| is_call(*block));
        check_calls(calls.clone().count())?;
        blocks.clone().filter_map(given).for_each(|item| judge.has_read(&item));
        let refusals = Vec::from_iter(calls.map(|block| refusal(&call(block, None), judge)));
        if refusals.iter().all(Option::is_none) {
            return Ok(None);
        }
        // The API expects a turn's calls to come last in it.
        let before = blocks.clone().take_while(|block| !is_call(*block)).map(JsonText::from);
        let told = refusals.iter().flatten().filter(|_| !judge.is_parsed());
        let reasons = told.map(|reason| text_block(reason).into());
        let mut kept = refusals.iter().map(Option::is_none);
        let rest = (blocks.skip_while(|block| !is_call(*block)))
            .filter(|block| !is_call(*block) || kept.next() == Some(true));
        let changed = reply.with(
            "content",
            JsonText::array(before.chain(reasons).chain(rest.map(JsonText::from))),
        );
        let has_calls = refusals.iter().any(Option::is_none);
        Ok(Some(end_turn(changed.view()).filter(|_| !has_calls).unwrap_or(changed)))
    }

    fn events(&self) -> Box<dyn ReplyStream> {
        Box::new(MessagesStream::default())
    }

    fn assemble(&self, frames: &[Frame]) -> Option<JsonText> {
        stream::assemble(frames)
    }

    fn follow_up(&self, request: JsonView, reply: JsonView, judge: &dyn Judge) -> Option<JsonText> {
        let [id, content, container] = reply.pick(["id", "content", "container"]);
        let calls = content.items().filter(|block| is_call(*block)).map(|block| call(block, None));
        let results = Value::from_iter(calls.map(|call| refused(&call, &judge.reason(&call))));
        let results = JsonText::from(json!({"role": "user", "content": results}));
        let mut request = JsonText::from(request);
        if let Some(id) = container.member("id") {
            request = request.with("container", id);
        }
        if request.view().get("thread").is_object() {
            let thread =
                JsonText::from(json!({"type": "continue"})).with("previous_message_id", id);
            let fields = request.view().members().filter(|(key, _)| !CREATE_ONLY.contains(&&**key));
            return Some(
                JsonText::object(fields)
                    .with("thread", thread)
                    .with("messages", JsonText::array([results])),
            );
        }
        let said = JsonText::from(json!({"role": "assistant"})).with("content", content);
        request.view().edit("messages", |all| Some(joined(all, [said, results])))
    }

    fn refusal_reply(&self, like: JsonView, reason: &str) -> JsonText {
        let details = json!({"type": "refusal", "explanation": reason});
        let reply = like.without("usage").with("content", json!([]));
        reply.with("stop_reason", "refusal").with("stop_details", details)
    }

    fn merge(&self, first: JsonView, later: JsonView) -> JsonText {
        let content = joined(first.get("content"), later_blocks(later).map(JsonText::from));
        with_usage(first, later, "usage").with("content", content)
    }
}

/// A thread keeps these from the request that created it.
const CREATE_ONLY: [&str; 2] = ["system", "tools"];

/// A block of thinking is bound to the history before it. The client never has that of a later reply.
pub fn later_blocks(later: JsonView<'_>) -> impl Iterator<Item = JsonView<'_>> {
    later.get("content").items().filter(|block| !block.get("type").text().ends_with("thinking"))
}

/// What the provider has put before the model.
pub fn given(block: JsonView<'_>) -> Option<HistoryItem<'_>> {
    let [kind, id, content] = block.pick(["type", "tool_use_id", "content"]);
    if kind == "compaction" || kind == "compaction_delta" {
        return HistoryItem::summary(block);
    }
    let tool = kind.text().strip_suffix("_tool_result")?.to_owned().into();
    // A fetched PDF holds no text that could be searched.
    let is_binary = content.get("content").get("source").get("type") == "base64";
    Some(if is_binary {
        HistoryItem::UNREADABLE
    } else {
        HistoryItem::Fetched { id: id.text(), tool, content }
    })
}

pub fn refusal(call: &ToolCall, judge: &mut dyn Judge) -> Option<String> {
    judge.refusal(call).inspect(|reason| judge.owe(refused(call, reason)))
}

fn refused(call: &ToolCall, reason: &str) -> Value {
    json!({"type": "tool_result", "tool_use_id": call.id, "is_error": true, "content": reason})
}

/// Any kind of call counts, known or not, except those that the provider runs itself.
pub fn is_call(block: JsonView) -> bool {
    match &*block.get("type").text() {
        "server_tool_use" | "mcp_tool_use" => false,
        kind => kind.ends_with("tool_use"),
    }
}

pub fn call(block: JsonView, streamed: Option<Json>) -> ToolCall {
    let [id, name, input] = block.pick(["id", "name", "input"]);
    ToolCall::new(&id.text(), &name.text(), streamed.unwrap_or_else(|| arguments(input)))
}

/// `None` unless it says that the turn stops for its calls.
pub fn end_turn(message: JsonView) -> Option<JsonText> {
    let ended = message.edit("stop_reason", |it| (it == "tool_use").then(|| "end_turn".into()))?;
    let details = |it: JsonView| it.is_object().then(|| json!({"type": "end_turn"}).into());
    ended.view().edit("stop_details", details).or(Some(ended))
}

pub fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}
