//! Reports what a request holds, and tells whose each text is.

use std::collections::HashMap;

use axum::http::HeaderMap;

use super::api::{Api, HistoryItem};
use super::history;
use super::session::GatewaySession;
use crate::channel::client::DaemonClient;
use crate::channel::json::{JsonText, JsonView};
use crate::clients::{self, CodingClient};

/// Names a session for any client, and takes precedence over the clients' own headers.
const SESSION_HEADER: &str = "x-turnguard-session";

/// What a request's headers say of who sends it.
pub struct RequestSender<'a> {
    pub session: Option<&'a str>,
    client: Option<&'static CodingClient>,
    is_subagent: bool,
}

impl<'a> RequestSender<'a> {
    pub fn of(headers: &'a HeaderMap) -> Self {
        let value = |name: &&str| headers.get(*name)?.to_str().ok();
        let mut all = clients::ALL.iter().copied();
        let named =
            all.clone().find_map(|it| Some((it, it.session_headers.iter().find_map(value)?)));
        Self {
            session: value(&SESSION_HEADER).or(named.map(|it| it.1)),
            client: named.map(|it| it.0),
            is_subagent: all.any(|it| it.subagent_headers.iter().any(|name| value(name).is_some())),
        }
    }

    /// Whether a tool or the client itself asks the model, with text of its own in the user's place.
    fn speaks_for_no_user(
        &self,
        session: &GatewaySession,
        request: JsonView,
        entries: &[HistoryItem],
    ) -> bool {
        let has_history = entries.iter().any(HistoryItem::shows_a_past);
        let is_chore = || self.client.is_some() && request.get("tools").items().next().is_none();
        self.is_subagent
            || (self.session.is_some()
                && !has_history
                && (!session.open.is_empty() || (session.has_results && is_chore())))
    }
}

pub struct Reported {
    /// The request, if a result in it must change.
    pub changed: Option<JsonText>,
    /// The daemon lacks something that the model is about to read.
    pub is_incomplete: bool,
}

pub fn report<'a>(
    (session, daemon): (&mut GatewaySession, &mut DaemonClient),
    (api, sender): (&dyn Api, &RequestSender),
    request: JsonView<'a>,
    entries: &[HistoryItem<'a>],
) -> Reported {
    let mut latest = HashMap::new();
    for (position, entry) in entries.iter().enumerate() {
        if let HistoryItem::Result(slot) = entry {
            latest.insert(&*slot.id, position);
        }
    }
    let has_no_user = sender.speaks_for_no_user(session, request, entries);
    let preamble = sender.client.and_then(|client| client.preamble);
    let (mut calls, mut changes, mut is_complete) = (HashMap::new(), Vec::new(), true);
    for (position, entry) in entries.iter().enumerate() {
        match entry {
            // A coding client mixes a repository's text into its own. Its hooks see none of that either.
            HistoryItem::Instructions(_) if sender.client.is_some() => {}
            HistoryItem::Prompt(text) if preamble.is_some_and(|it| text.starts_with(it)) => {}
            HistoryItem::Instructions(text) => {
                is_complete &= session.prompt(daemon, text, !has_no_user)
            }
            HistoryItem::Prompt(text) => {
                let (typed, rest) = sender
                    .client
                    .map_or_else(|| clients::typed_part(text), |it| it.typed_part(text));
                is_complete &= session.prompt(daemon, typed, !has_no_user);
                is_complete &= session.prompt(daemon, rest, false);
            }
            HistoryItem::Turn => {}
            HistoryItem::Call(call) => _ = calls.insert(&*call.id, call),
            HistoryItem::Result(slot) => {
                let content = slot.holder.get(slot.member);
                let is_latest = latest.get(&*slot.id) == Some(&position);
                let review =
                    session.result(daemon, slot, content, calls.get(&*slot.id).copied(), is_latest);
                let new = match slot.member {
                    "response" => history::reviewed_object(content, &review),
                    _ => history::reviewed(content, &review, api.text_type()),
                };
                changes.extend(new.map(|new| (slot.holder, slot.holder.with(slot.member, new))));
            }
            HistoryItem::Attachment(_)
            | HistoryItem::Fetched { .. }
            | HistoryItem::Summary { .. } => {
                is_complete &= session.has_read(daemon, entry);
            }
        }
    }
    Reported { changed: request.replace(changes), is_incomplete: !is_complete }
}
