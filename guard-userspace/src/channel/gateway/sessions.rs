//! Model APIs name no session, so a request is tied to one by what it repeats of earlier replies.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::api::ToolCall;
use crate::channel::client::Review;

/// At least this many of the latest links are remembered. A forgotten session starts again from its history.
const REMEMBERED: usize = 20_000;

pub type Fingerprint = [u8; 32];

pub fn fingerprint(value: &impl Serialize) -> Fingerprint {
    Sha256::digest(serde_json::to_vec(value).expect("it has only string keys")).into()
}

/// Something in a request that shows which session it continues.
#[derive(Clone, Copy, Serialize)]
pub enum Link<'a> {
    /// The client's own name for it.
    Name(&'a str),
    /// A response or conversation that the provider keeps.
    Stored(&'a str),
    Call(&'a ToolCall),
    CallId(&'a str),
    /// An argument of an open call, which becomes a subagent's prompt.
    Argument(&'a str),
}

pub struct Session {
    pub name: String,
    /// The prompts and results that one instance of the daemon has heard.
    pub reported: HashSet<Fingerprint>,
    pub reported_to: Option<u32>,
    /// Whether the model wrote each prompt.
    pub prompts: HashMap<Fingerprint, bool>,
    /// The daemon's answers, so that history is rewritten the same way on every request.
    pub reviews: HashMap<Fingerprint, Review>,
    /// Calls that await their result, by the model's id, with the id that the daemon knows.
    pub open: HashMap<String, (String, ToolCall)>,
    /// For each stored response or conversation, the results that the provider expects for refused calls.
    pub owed: HashMap<String, Vec<Value>>,
    uses: HashMap<String, u32>,
}

impl Session {
    pub fn new(name: Option<&str>) -> Arc<Mutex<Self>> {
        let random = || format!("gateway-{}", crate::channel::unique_id());
        Arc::new(Mutex::new(Self {
            name: name.map_or_else(random, str::to_owned),
            reported: HashSet::new(),
            reported_to: None,
            prompts: HashMap::new(),
            reviews: HashMap::new(),
            open: HashMap::new(),
            owed: HashMap::new(),
            uses: HashMap::new(),
        }))
    }

    /// Some providers give the same id to a call in every turn, or none at all.
    pub fn unique_id(&mut self, id: &str) -> String {
        let uses = self.uses.entry(id.to_owned()).or_default();
        *uses += 1;
        if *uses == 1 && !id.is_empty() { id.to_owned() } else { format!("{id}#{uses}") }
    }

    /// Whether the model wrote `prompt`, as an argument of a call that is still running.
    pub fn delegates(&self, prompt: &str) -> bool {
        self.prompts.get(&fingerprint(&prompt)) != Some(&false)
            && self.open.values().any(|(_, call)| call.texts().any(|text| text == prompt))
    }
}

type Links = HashMap<Fingerprint, Arc<Mutex<Session>>>;

/// The current links and, to be dropped when those fill up, the previous ones.
#[derive(Default)]
pub struct Sessions(Mutex<(Links, Links)>);

impl Sessions {
    pub fn find(&self, agent: &str, link: Link) -> Option<Arc<Mutex<Session>>> {
        let key = fingerprint(&(agent, link));
        let (current, previous) = &*lock(&self.0);
        current.get(&key).or(previous.get(&key)).cloned()
    }

    pub fn link(&self, agent: &str, link: Link, session: &Arc<Mutex<Session>>) {
        let key = fingerprint(&(agent, link));
        let (current, previous) = &mut *lock(&self.0);
        if current.len() >= REMEMBERED {
            *previous = mem::take(current);
        }
        current.insert(key, session.clone());
    }
}

/// A panic in one request must not fail all later ones.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
