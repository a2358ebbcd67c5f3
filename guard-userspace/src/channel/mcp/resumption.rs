//! What a resumed stream needs: which stream an event was on, and what became of an answer that comes again.

use std::num::NonZeroUsize;

use lru::LruCache;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::wire::{self, Code, Inbound};
use crate::channel::json::{JsonText, JsonView};

/// Of one client.
const MOST_EVENTS: usize = 1024;
const MOST_ANSWERS: usize = 64;
/// A changed answer that is longer than this is replayed as an error.
const LONGEST_REPLAY: usize = 16 << 10;

type Fingerprint = [u8; 32];

#[derive(Clone)]
pub struct ResumableStream {
    pub scope: String,
    pub name: String,
}

pub struct Resumptions {
    events: LruCache<Fingerprint, ResumableStream>,
    /// With what the client was sent instead.
    answers: LruCache<Fingerprint, Option<JsonText>>,
}

impl Default for Resumptions {
    fn default() -> Self {
        let room = |count| NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN);
        Self {
            events: LruCache::new(room(MOST_EVENTS)),
            answers: LruCache::new(room(MOST_ANSWERS)),
        }
    }
}

impl Resumptions {
    pub fn note_event(&mut self, id: &str, stream: ResumableStream) {
        self.events.put(Sha256::digest(id).into(), stream);
    }

    pub fn stream_of(&mut self, event: &[u8]) -> Option<ResumableStream> {
        self.events.get(&Fingerprint::from(Sha256::digest(event))).cloned()
    }

    pub fn note_answer(
        &mut self,
        scope: &str,
        id: &Value,
        answer: JsonView,
        sent: Option<&JsonText>,
    ) {
        let kept = sent.map(|sent| match sent.view().source().len() {
            ..=LONGEST_REPLAY => sent.view().into(),
            _ => {
                let text = super::answer_not_relayed("it came again, and was too long to keep");
                wire::error(id, Code::NoAnswer, &text).into()
            }
        });
        self.answers.put(fingerprint(scope, answer), kept);
    }

    /// The client may have missed it the first time, so it gets the same again, and the daemon hears of it once.
    pub fn replayed(&mut self, scope: &str, answer: JsonView) -> Option<Inbound> {
        let sent = self.answers.get(&fingerprint(scope, answer))?.as_ref();
        Some(sent.map_or(Inbound::Forward, |sent| Inbound::Replace(sent.view().into())))
    }
}

fn fingerprint(scope: &str, answer: JsonView) -> Fingerprint {
    Sha256::new()
        .chain_update(scope)
        .chain_update([0])
        .chain_update(answer.source())
        .finalize()
        .into()
}
