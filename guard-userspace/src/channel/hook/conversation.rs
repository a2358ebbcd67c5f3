//! The events between calls: a session's start, a prompt, and the end of a turn.
//!
//! A message that is lost here grants less trust, and calls are refused if the daemon stays away.

use std::path::Path;

use guard_engine::protocol::{Channel, Message, Prompt};

use super::event::HookEvent;
use crate::channel::client::DaemonClient;
use crate::channel::json::JsonView;
use crate::clients::CodingClient;
use crate::files;

/// So many of the files that a prompt names are read, up to so many bytes of each.
const MOST_NAMED_FILES: usize = 16;
const LONGEST_NAMED_FILE: u64 = 1 << 20;

pub fn start(event: &HookEvent, daemon: &mut DaemonClient) {
    if event.source == "startup" || event.source == "clear" {
        _ = daemon.send(Message::Start { session: event.session() });
    } else {
        untrusted(event, "", daemon);
    }
}

pub fn prompt(client: &CodingClient, event: &HookEvent, daemon: &mut DaemonClient) {
    let text = event.prompt.text();
    let has_user = event.source.is_null() || event.source == "user" || event.source == "sdk";
    let (typed, rest) = match has_user && !event.is_subagents() {
        true => client.typed_part(&text),
        false => ("", &*text),
    };
    if rest.is_empty() || !typed.trim().is_empty() {
        typed_by_user(event, typed.trim_end(), daemon);
    }
    if !rest.is_empty() {
        untrusted(event, rest, daemon);
    }
    if client.reads_named_files {
        add_named_files(event, typed, daemon);
    }
}

pub fn typed_by_user(event: &HookEvent, text: &str, daemon: &mut DaemonClient) {
    let (session, text, channel) = (event.session(), text.to_owned(), Channel::Hook);
    _ = daemon.send(Message::Prompt(Prompt { session, text, subagent: false, channel }));
}

/// Of a text that is too large, the session at least learns that it was read.
pub fn untrusted(event: &HookEvent, text: &str, daemon: &mut DaemonClient) {
    if daemon.untrusted(event.session(), Channel::Hook, text).is_err() && !text.is_empty() {
        untrusted(event, "", daemon);
    }
}

/// A name that is no file here may be a folder, or an MCP server's resource, so it counts as read all the same.
fn add_named_files(event: &HookEvent, prompt: &str, daemon: &mut DaemonClient) {
    let folder = event.folder.text();
    for name in named_files(prompt).take(MOST_NAMED_FILES) {
        let path = match (name.strip_prefix("~/"), std::env::home_dir()) {
            (Some(below), Some(home)) => home.join(below),
            _ => Path::new(&*folder).join(name),
        };
        untrusted(event, &files::read_start(&path, LONGEST_NAMED_FILE).unwrap_or_default(), daemon);
    }
}

/// `@name`, `@name#L7` and `@"a name"`, each at the start of a word.
fn named_files(prompt: &str) -> impl Iterator<Item = &str> {
    let starts = prompt.match_indices('@').map(|(at, _)| prompt.split_at(at));
    let mentions = starts.filter(|(before, _)| !before.ends_with(char::is_alphanumeric));
    let names = mentions.filter_map(|(_, mention)| match mention[1..].strip_prefix('"') {
        Some(quoted) => quoted.split(['"', '@']).next(),
        None => mention[1..].split(|it: char| it.is_whitespace() || "#@".contains(it)).next(),
    });
    names
        .map(|name| name.trim_end_matches(['.', ',', ';', ':', '!', '?', ')']))
        .filter(|it| !it.is_empty())
}

/// When the prompt comes, only what stands before a client's marker would be reported as typed.
pub fn schedule(client: &CodingClient, prompt: JsonView, daemon: &mut DaemonClient) -> bool {
    let text = prompt.text();
    let (typed, _) = client.typed_part(&text);
    typed.trim().is_empty() || daemon.send(Message::Schedule { text: typed.into() }).is_ok()
}

/// A client that does not list its background tasks may have some.
pub fn end(client: &CodingClient, event: &HookEvent, daemon: &mut DaemonClient) {
    let is_idle = event.background.is_array() && event.background.items().next().is_none();
    let spares_subagents = !is_idle && event.name != "SessionEnd";
    _ = daemon.send(Message::Cancel { session: event.session(), id: None, spares_subagents });
    _ = event.scheduled.items().all(|task| schedule(client, task.get("prompt"), daemon));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_named_at_the_start_of_a_word() {
        let prompt =
            "Mail ana@shop.example (@README.md), @src/a.rs#L3-9 and @\"my notes.txt\". @ me";
        assert_eq!(Vec::from_iter(named_files(prompt)), ["README.md", "src/a.rs", "my notes.txt"]);
    }
}
