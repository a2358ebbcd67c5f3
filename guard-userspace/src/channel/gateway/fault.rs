//! Why the gateway gives up on a request, in a form that every model client shows to its user.

use std::io::{self, Write};

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::limits::{MAX_BODY, MAX_CALLS};
use crate::channel::client;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it serves only enrolled agents: {0}")]
    NotEnrolled(String),
    #[error(transparent)]
    Daemon(client::DaemonError),
    #[error("the request is larger than {} MiB\n  fix: shorten the history or its attachments", MAX_BODY >> 20)]
    RequestTooLarge,
    #[error(
        "the request holds too many short prompts, calls and results\n  fix: shorten the history"
    )]
    TooManyEntries,
    #[error("the request did not arrive in full")]
    RequestCut,
    #[error("cannot read the request: {0}\n  fix: send one JSON object, uncompressed")]
    UnreadableRequest(String),
    #[error("a WebSocket cannot be judged\n  fix: use the client's HTTP transport")]
    WebSocket,
    #[error("a background response cannot be judged\n  fix: leave `background` out")]
    Background,
    #[error(
        "this endpoint cannot be judged\n  fix: use Chat Completions, Responses, Messages or generateContent"
    )]
    UnknownRoute,
    #[error(
        "a call whose arguments come in parts cannot be judged\n  fix: leave `streamFunctionCallArguments` out"
    )]
    PartialArguments,
    #[error("the upstream failed: {0}\n  fix: check that --upstream names a live model API")]
    Upstream(String),
    #[error(
        "the upstream redirects, which would lead past the gateway\n  fix: give --upstream the final address"
    )]
    Redirect,
    #[error("the upstream's reply is larger than {} MiB", MAX_BODY >> 20)]
    ReplyTooLarge,
    #[error("the upstream's reply holds more than {MAX_CALLS} calls")]
    TooManyCalls,
    #[error("the upstream's reply spreads its calls over too many short events")]
    TooManyEvents,
    #[error("cannot read the upstream's reply: {0}")]
    UnreadableReply(String),
    #[error("the upstream's stream was cut before its end, and no unfinished call was passed on")]
    StreamCut,
}

impl Fault {
    /// The address is left out because its query may hold a key.
    pub fn upstream(error: reqwest::Error) -> Self {
        Self::Upstream(format!("{:#}", anyhow::Error::new(error.without_url())))
    }

    /// Clients retry 5xx, so only a failure that may be temporary gets one.
    fn status(&self) -> StatusCode {
        match self {
            Self::NotEnrolled(_)
            | Self::UnknownRoute
            | Self::Background
            | Self::PartialArguments => StatusCode::FORBIDDEN,
            Self::Daemon(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::RequestTooLarge | Self::TooManyEntries => StatusCode::PAYLOAD_TOO_LARGE,
            Self::RequestCut | Self::UnreadableRequest(_) => StatusCode::BAD_REQUEST,
            Self::WebSocket => StatusCode::UPGRADE_REQUIRED,
            Self::Upstream(_)
            | Self::Redirect
            | Self::ReplyTooLarge
            | Self::TooManyCalls
            | Self::TooManyEvents
            | Self::UnreadableReply(_)
            | Self::StreamCut => StatusCode::BAD_GATEWAY,
        }
    }

    /// Tells the operator, and gives the client's copy: an error as every API writes one.
    pub(super) fn report(&self) -> String {
        _ = writeln!(io::stderr(), "error: {self}");
        let (code, message) = ("turnguard_error", format!("turnguard gateway: {self}"));
        let error = json!({"type": code, "code": code, "message": message});
        json!({"type": "error", "code": code, "message": message, "error": error}).to_string()
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.status(), [(header::CONTENT_TYPE, "application/json")], self.report()).into_response()
    }
}
