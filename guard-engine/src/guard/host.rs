//! What all agents share while an input is handled.

use hashbrown::HashMap;
use jiff::Timestamp;
use lru::LruCache;

use super::action::Action;
use super::story_index::StoryIndex;
use crate::ids::TreeId;
use crate::reflection::SecretKey;
use crate::settings::Settings;
use crate::stored::{StoredContext, Write};
use crate::story::Pod;
use crate::values::fingerprint;

pub struct HostState {
    pub now: Timestamp,
    /// Those of the input that is being handled.
    pub actions: Vec<Action>,
    pub settings: Settings,
    pub enforcing: bool,
    pub purpose: Use,
    pub stories: StoryIndex,
    /// Of all agents together, since the store finds a context by the last id of its batch.
    pub unstored_contexts: Vec<StoredContext>,
    /// Numbers calls and contexts. It starts past every number that an earlier daemon used.
    pub last_number: u64,
    /// The most that messages may have added to memory since it was measured.
    pub growth: usize,
    /// What each agent's open calls may hold, while the host is short of room for them.
    pub open_share: Option<usize>,
    /// Those of the containers that are agents.
    pub pods: HashMap<TreeId, Pod>,
    /// The Unix user of each tree that has acted lately.
    pub users: LruCache<TreeId, u32>,
}

/// What a guard is used for.
pub enum Use {
    /// `boot` tells this boot's process trees from an earlier one's.
    Live { key: Box<SecretKey>, boot: String },
    /// Judges as a live guard does, but makes no history, receipt or story. An operator vouches for what it learns.
    Recordings,
}

impl HostState {
    /// The host's key, unless the guard keeps no records.
    pub fn key(&self) -> Option<&SecretKey> {
        match &self.purpose {
            Use::Live { key, .. } => Some(key),
            Use::Recordings => None,
        }
    }

    /// Tells a call from any other. With the host's key in it, no secret among the arguments can be guessed from it.
    pub fn fingerprint(&self, agent: &str, tool: &str, arguments: [u8; 32]) -> String {
        fingerprint(
            &serde_json::json!([
                self.key().map(SecretKey::to_hex),
                agent,
                tool,
                hex::encode(arguments)
            ])
            .to_string(),
        )
    }

    pub fn boot(&self) -> &str {
        if let Use::Live { boot, .. } = &self.purpose { boot } else { "" }
    }

    pub fn is_live(&self) -> bool {
        self.key().is_some()
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn store(&mut self, write: Write) {
        self.actions.push(Action::Store(write));
    }
}
