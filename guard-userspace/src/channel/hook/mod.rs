//! The hooks of coding clients: one event in, at most one answer out.

mod event;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::{env, fs};

use guard_engine::json::Json;
use guard_engine::protocol::{CallMessage, Channel, Message, Prompt, ToolResult};

use self::event::HookEvent;
use super::client::{DaemonClient, DaemonError, Decision, Handling, Review};
use super::json::{self, JsonText, JsonView, Outline};
use super::mcp::{MAX_MESSAGE, content};
use super::unique_id;
use crate::clients::{self, CodingClient, HookStage};

#[derive(Debug, PartialEq)]
pub enum HookAnswer {
    /// No objection. An explicit approval would skip the user's own permission prompts.
    Silence,
    Json(JsonText),
    /// Exit code 2 with this on stderr, which every client takes as a refusal of whatever the event was.
    Block(String),
}

pub fn answer(client: &CodingClient, event: &[u8], daemon: &mut DaemonClient) -> HookAnswer {
    let cause = match (event.len() <= MAX_MESSAGE).then(|| json::read(event)) {
        Some(Ok(event)) => return answer_event(client, &HookEvent::new(event), None, daemon),
        Some(Err(cause)) => format!("the event is not valid JSON: {cause}"),
        None => DaemonError::TooLarge.to_string(),
    };
    answer_event(client, &HookEvent::new(Outline::of(event).view()), Some(&cause), daemon)
}

/// `unread` says why the event is only an outline, if it is.
fn answer_event(
    client: &CodingClient,
    event: &HookEvent,
    unread: Option<&str>,
    daemon: &mut DaemonClient,
) -> HookAnswer {
    let stage = match stage(client, event) {
        Ok(Some(stage)) => stage,
        Ok(None) => return HookAnswer::Silence,
        Err(cause) => return give_up(unread.unwrap_or(&cause), daemon),
    };
    let (session, channel) = (text(event.session), Channel::Hook);
    let id = text(event.call).unwrap_or_else(unique_id);
    let tool = unread.map_or(text(event.tool).ok_or("the event has no tool_name"), Err);
    let arguments = event.input.to_json();
    let answer = match (stage, tool) {
        // A lost prompt only makes later calls look less trustworthy, and those are refused if the daemon stays away.
        (HookStage::Prompt, _) => {
            let subagent = text(event.subagent).is_some();
            let text = typed_by_user(&event.prompt.text()).into();
            _ = daemon.send(Message::Prompt(Prompt { session, text, subagent, channel }));
            None
        }
        (HookStage::End, _) => {
            _ = daemon.send(Message::Cancel { session, id: None, spares_subagents: false });
            None
        }
        (HookStage::BeforeTool, Err(cause)) => to_call(client, daemon.unjudged_call(&cause)),
        (HookStage::BeforeTool, Ok(_)) if runs_a_hook(&arguments) => Some(
            (client.refuse)("A tool may not run turnguard's hook, so this call did not run.")
                .into(),
        ),
        (HookStage::BeforeTool, Ok(tool)) => {
            let can_ask = client.asking_modes.contains(&&*event.mode.text());
            let own = Message::Cancel {
                session: session.clone(),
                id: Some(id.clone()),
                spares_subagents: false,
            };
            match daemon.call(CallMessage {
                session,
                id,
                tool,
                arguments,
                channel,
                can_ask,
                subagent: false,
            }) {
                Decision::Refuse { question: Some(question), .. } if !answers_itself(client) => {
                    Some(clients::ask_permission(&question).into())
                }
                decision => {
                    if matches!(decision, Decision::Refuse { question: Some(_), .. }) {
                        _ = daemon.send(own);
                    }
                    to_call(client, decision)
                }
            }
        }
        (_, Err(cause)) => to_result(client, event, daemon.unjudged_result(&cause)),
        (HookStage::AfterTool | HookStage::ToolFailed, Ok(tool)) => {
            let (tool, (content, is_error)) = (Some(tool), result(client, event, stage));
            let result = ToolResult { session, id, content, is_error, channel, tool, arguments };
            to_result(client, event, daemon.result(result))
        }
    };
    answer.map_or(HookAnswer::Silence, HookAnswer::Json)
}

/// The answer when it is not even known which event this is.
pub fn give_up(cause: &str, daemon: &mut DaemonClient) -> HookAnswer {
    if daemon.tolerates(&cause) {
        return HookAnswer::Silence;
    }
    HookAnswer::Block(format!("turnguard could not judge this step, so it is refused: {cause}"))
}

fn text(field: JsonView) -> Option<String> {
    Some(field.text().into_owned()).filter(|text| !text.is_empty())
}

/// `None` for an event that the hook is not registered for.
fn stage(client: &CodingClient, event: &HookEvent) -> Result<Option<HookStage>, String> {
    let name = &*text(event.name).ok_or("the event has no hook_event_name")?;
    let about_a_tool = |stage| matches!(stage, Some(HookStage::BeforeTool | HookStage::AfterTool));
    match (client.stage(name), clients::ALL.iter().find(|other| about_a_tool(other.stage(name)))) {
        (None, Some(other)) => Err(format!(
            "{name} is not an event of {}\n  fix: set the hook up with `turnguard connect {}`",
            client.name, other.name
        )),
        (stage, _) => Ok(stage),
    }
}

fn typed_by_user(prompt: &str) -> &str {
    let appendices = clients::ALL.iter().filter_map(|client| prompt.find(client.prompt_appendix?));
    &prompt[..appendices.min().unwrap_or(prompt.len())]
}

/// The probes would take a tool's shell with this command for the hook's own, and trust it as a channel.
fn runs_a_hook(arguments: &Json) -> bool {
    let command =
        arguments.root().get("command").and_then(|it| it.as_str()).unwrap_or_default().trim();
    clients::hook_commands().any(|hook| hook == command)
}

/// The tool's response as an MCP result, if it is one.
fn mcp_result(event: &HookEvent) -> Option<JsonText> {
    match event.response {
        _ if !event.is_mcp_tool() => None,
        blocks if blocks.is_array() => Some(JsonText::object([("content", blocks)])),
        result => result.get("content").is_array().then(|| result.into()),
    }
}

/// What the model will read, and whether it is a failure.
fn result(client: &CodingClient, event: &HookEvent, stage: HookStage) -> (Json, bool) {
    if stage == HookStage::ToolFailed {
        (event.error.to_json(), true)
    } else if let Some((text, failed)) = (client.read_response)(event.response.to_raw()) {
        (text.as_str().into(), failed)
    } else if let Some(result) = mcp_result(event) {
        (content::readable(result.view()).into_json(), result.view().get("isError").is_true())
    } else {
        (event.response.to_json(), false)
    }
}

fn to_call(client: &CodingClient, decision: Decision) -> Option<JsonText> {
    let Decision::Refuse { reason, notice, .. } = decision else { return None };
    Some(with_notice((client.refuse)(&reason).into(), notice))
}

/// Every client shows this member to its user.
fn with_notice(answer: JsonText, notice: Option<String>) -> JsonText {
    match notice {
        Some(notice) => answer.view().with("systemMessage", &*notice),
        None => answer,
    }
}

/// Whether the user's or the project's settings have a hook that could say yes in the user's place.
fn answers_itself(client: &CodingClient) -> bool {
    let (variable, usual) = client.settings_folder;
    let own = env::var_os(variable).map(PathBuf::from).or(env::home_dir().map(|it| it.join(usual)));
    let here = env::current_dir().unwrap_or_default();
    let names = || client.protected.split_whitespace().filter_map(|it| it.strip_prefix("**/"));
    let of_projects = here.ancestors().flat_map(|folder| names().map(|name| folder.join(name)));
    let mut files = of_projects
        .chain(own.map(|it| it.join(client.user_settings)))
        .chain([client.system_settings.into()]);
    files
        .any(|file| fs::read_to_string(file).is_ok_and(|text| text.contains(client.answering_word)))
}

fn to_result(client: &CodingClient, event: &HookEvent, review: Review) -> Option<JsonText> {
    if review.handling == Handling::Pass && review.denied_effects.is_none() {
        return None;
    }
    let (denied, seen) = (review.denied_effects.as_deref(), event.to_tool_event());
    let answer = match review.handling {
        Handling::Pass => None,
        Handling::Withhold(notice) => Some((client.withhold)(&seen, &notice, denied)),
        Handling::Replace(marked) => {
            (client.replace)(&seen, marked_response(event, marked).view().to_raw(), denied)
        }
    };
    (answer.map(|answer| JsonText::of(&answer)))
        .or_else(|| denied.is_some().then(|| clients::add_context(&seen, denied).into()))
        .map(|answer| with_notice(answer, review.notice))
}

/// The marked content, in the form that `tool_response` had.
fn marked_response(event: &HookEvent, marked: Json) -> JsonText {
    let Some(result) = mcp_result(event) else { return JsonText::of(&marked) };
    let result = content::mark(result.view(), &marked);
    if event.response.is_array() { result.view().get("content").into() } else { result }
}
