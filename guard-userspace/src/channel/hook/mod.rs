//! The hooks of coding clients: one event in, at most one answer out.

mod conversation;
mod event;
mod result;
#[cfg(test)]
mod tests;

use std::{env, fs};

use guard_engine::protocol::{CallMessage, Channel};

use self::event::{HookEvent, text};
use super::client::{DaemonClient, DaemonError, Decision};
use super::json::{self, JsonText, Outline};
use super::mcp::MAX_MESSAGE;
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
    let id = text(event.call).unwrap_or_else(unique_id);
    let tool = unread.map_or(text(event.tool).ok_or("the event has no tool_name"), Err);
    let mut answer = None;
    match (stage, tool) {
        (HookStage::Start, _) => conversation::start(event, daemon),
        (HookStage::Prompt, _) if unread.is_some() => conversation::untrusted(event, "", daemon),
        (HookStage::Prompt, _) => conversation::prompt(client, event, daemon),
        (HookStage::End, _) => conversation::end(client, event, daemon),
        (HookStage::BeforeTool, Err(cause)) => {
            answer = to_call(client, daemon.unjudged_call(&cause))
        }
        (HookStage::BeforeTool, Ok(tool)) => answer = judge(client, event, (id, tool), daemon),
        (_, Err(cause)) => answer = result::answer(client, event, daemon.unjudged_result(&cause)),
        (_, Ok(tool)) => answer = result::report((client, stage), event, (id, tool), daemon),
    }
    with_warning(answer, daemon)
}

/// Clients hide the standard error of a hook that succeeds.
fn with_warning(answer: Option<JsonText>, daemon: &mut DaemonClient) -> HookAnswer {
    let warned = || Some(JsonText::object([("systemMessage", &*daemon.take_warning()?)]));
    answer.or_else(warned).map_or(HookAnswer::Silence, HookAnswer::Json)
}

fn judge(
    client: &CodingClient,
    event: &HookEvent,
    (id, tool): (String, String),
    daemon: &mut DaemonClient,
) -> Option<JsonText> {
    let [command, prompt, answers] = event.input.pick(["command", "prompt", "answers"]);
    // The probes would take a tool's shell with this command for the hook's own, and trust it as a channel.
    if clients::hook_commands().any(|hook| hook == command.text().trim()) {
        let reason = "A tool may not run turnguard's hook, so this call did not run.";
        return Some((client.refuse)(reason).into());
    }
    let doubt = if client.asking_tool == Some(&tool) && answers.members().next().is_some() {
        Some("it holds answers that would pass for the user's")
    } else {
        let is_noted = !client.scheduling_tools.contains(&&*tool)
            || conversation::schedule(client, prompt, daemon);
        (!is_noted).then_some("the daemon did not take note of its prompt")
    };
    if let Some(refusal) = doubt.and_then(|cause| to_call(client, daemon.unjudged_call(&cause))) {
        return Some(refusal);
    }
    let call = CallMessage {
        session: event.session(),
        id: id.clone(),
        tool,
        arguments: event.input.to_json(),
        channel: Channel::Hook,
        can_ask: client.asking_modes.contains(&&*event.mode.text()),
        subagent: event.is_subagents(),
    };
    let decision = daemon.call(call);
    if let Decision::Refuse { question: Some(question), .. } = &decision {
        if !answers_itself(client) {
            return Some(clients::ask_permission(question).into());
        }
        daemon.cancel(event.session(), id);
    }
    to_call(client, decision)
}

/// The answer when it is not even known which event this is.
pub fn give_up(cause: &str, daemon: &mut DaemonClient) -> HookAnswer {
    if daemon.tolerates(&cause) {
        return with_warning(None, daemon);
    }
    HookAnswer::Block(format!("turnguard could not judge this step, so it is refused: {cause}"))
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
    let own = env::home_dir().map(|home| client.folder_of_this_user(&home));
    let here = env::current_dir().unwrap_or_default();
    let names = || client.protected.split_whitespace().filter_map(|it| it.strip_prefix("**/"));
    let of_projects = here.ancestors().flat_map(|folder| names().map(|name| folder.join(name)));
    let mut files = of_projects
        .chain(own.map(|it| it.join(client.user_settings)))
        .chain([client.system_settings.into()]);
    files
        .any(|file| fs::read_to_string(file).is_ok_and(|text| text.contains(client.answering_word)))
}
