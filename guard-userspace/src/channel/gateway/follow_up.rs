//! Asks the model again after a reply whose calls were all refused, so that a denial does not end the agent's run.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::{HeaderMap, Method};
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;
use tokio::time::sleep;
use url::Url;

use super::api::Api;
use super::limits::{KEEP_ALIVE, MAX_FOLLOWED_UP};
use super::{Gateway, collect, framing_of};
use crate::channel::json::{self, JsonText};

pub struct FollowUp {
    pub gateway: Arc<Gateway>,
    pub url: Url,
    pub headers: HeaderMap,
    pub is_streamed: bool,
    /// Where a streaming client listens, and what keeps it waiting.
    pub client: Option<(Sender<Vec<u8>>, Vec<u8>)>,
}

impl FollowUp {
    /// The whole reply, not yet judged. It blocks. On any failure the agent gets the refusal alone.
    pub fn ask(&self, api: &dyn Api, request: Bytes) -> Option<JsonText> {
        let mut headers = self.headers.clone();
        // A provider would answer a repeated key with its first reply.
        headers.remove("idempotency-key");
        let exchange = async {
            let sent =
                self.gateway.upstream.send(Method::POST, self.url.clone(), &headers, request);
            let reply = sent.await.ok().filter(|reply| reply.status().is_success())?;
            let framing = framing_of(reply.headers(), self.is_streamed);
            Some((framing, collect(reply.bytes_stream(), MAX_FOLLOWED_UP).await.ok()??))
        };
        let (framing, body) = Handle::current().block_on(async {
            tokio::select! {
                received = exchange => received,
                () = self.keep_client() => None,
            }
        })?;
        match framing {
            Some(framing) => api.assemble(&framing.frames(&body)?),
            None => json::read(&body)
                .ok()
                .filter(|it| it.is_object() && it.get("error").is_null())
                .map(Into::into),
        }
    }

    /// Returns when the client has gone.
    async fn keep_client(&self) {
        let Some((client, sign_of_life)) = &self.client else {
            return std::future::pending().await;
        };
        loop {
            sleep(KEEP_ALIVE).await;
            if client.send(sign_of_life.clone()).await.is_err() {
                return;
            }
        }
    }
}
