//! Numbers new stories, and knows which story a repeated deviation folds into.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use lru::LruCache;

use crate::ids::StoryId;
use crate::stored::{StoryKey, Write};

/// After this long without a repeat, a deviation makes a new story.
pub const FOLDING: SignedDuration = SignedDuration::from_hours(24);
/// So does a deviation that this many others have followed.
pub const FOLDED_DEVIATIONS: usize = 32_768;

pub struct StoryIndex {
    last_id: StoryId,
    /// By deviation: its story, and when it was last seen.
    known: LruCache<StoryKey, (StoryId, Timestamp)>,
    unstored_repeats: HashMap<StoryId, (u64, Timestamp)>,
    unstored_keys: HashSet<(StoryId, StoryKey)>,
}

impl StoryIndex {
    pub fn new(last_id: StoryId, recent: Vec<(StoryKey, StoryId, Timestamp)>) -> Self {
        let mut known = LruCache::unbounded();
        recent.into_iter().for_each(|(key, story, seen)| _ = known.put(key, (story, seen)));
        Self { last_id, known, unstored_repeats: HashMap::new(), unstored_keys: HashSet::new() }
    }

    pub fn new_id(&mut self) -> StoryId {
        self.last_id.0 += 1;
        self.last_id
    }

    /// The story that already tells of this deviation.
    pub fn find(&mut self, deviation: &StoryKey, now: Timestamp) -> Option<StoryId> {
        let (story, seen) = self.known.get_mut(deviation).filter(|it| it.1 >= now - FOLDING)?;
        *seen = now;
        Some(*story)
    }

    /// When each deviation was last seen.
    pub fn times(&mut self) -> impl Iterator<Item = &mut Timestamp> {
        self.known.iter_mut().map(|(_, (_, seen))| seen)
    }

    pub fn count_repeat(&mut self, story: StoryId, now: Timestamp) {
        let repeats = self.unstored_repeats.entry(story).or_insert((0, now));
        *repeats = (repeats.0 + 1, now);
    }

    /// Lets the story be found by this key.
    pub fn add_key(&mut self, story: StoryId, key: StoryKey, now: Timestamp) {
        if matches!(key, StoryKey::Deviation(_)) {
            self.known.put(key.clone(), (story, now));
            if self.known.len() > FOLDED_DEVIATIONS {
                self.known.pop_lru();
            }
        }
        self.unstored_keys.insert((story, key));
    }

    pub fn take_keys(&mut self, of: StoryId) -> Vec<StoryKey> {
        self.unstored_keys.extract_if(|(story, _)| *story == of).map(|(_, key)| key).collect()
    }

    /// A repeat of what these stories told must tell it anew.
    pub fn forget(&mut self, stories: Vec<StoryId>) {
        let gone = HashSet::<_>::from_iter(stories);
        let keys = self.known.iter().filter(|(_, (story, _))| gone.contains(story));
        for key in keys.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.known.pop(&key);
        }
    }

    /// Every story that has an id must have been handed to the store.
    pub fn take_repeats(&mut self) -> Option<Write> {
        let repeats = std::mem::take(&mut self.unstored_repeats);
        let keys = Vec::from_iter(std::mem::take(&mut self.unstored_keys));
        (!repeats.is_empty() || !keys.is_empty()).then_some(Write::Repeats(repeats, keys))
    }
}
