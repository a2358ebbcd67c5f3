//! Numbers new stories, folds repeats into them, and hands them to the store.

use std::collections::{HashMap, HashSet};

use guard_engine::story::Outcome;
use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::export::Exporters;
use crate::store::{Mark, Store, StoryRow, WriteKind, Writer};

/// After this long without a repeat, a deviation makes a new story.
const FOLDING: SignedDuration = SignedDuration::from_hours(24);
const REMEMBERED: usize = 8192;

pub struct Shelf {
    last_id: u64,
    absences: usize,
    /// By deviation: its story, and when it was last seen.
    known: HashMap<Mark, (u64, Timestamp)>,
    repeats: HashMap<u64, (u64, Timestamp)>,
    marks: HashSet<(u64, Mark)>,
    /// The newest story that was handed to the store.
    pub newest: watch::Sender<u64>,
    pub exporters: Exporters,
}

/// The same for every repeat of one agent's deviation with one outcome.
pub fn deviation(agent: &str, outcome: Outcome, parts: &[&str]) -> Mark {
    let digest = Sha256::digest(serde_json::json!([agent, outcome, parts]).to_string());
    Mark::Deviation(hex::encode(&digest[..16]))
}

impl Shelf {
    pub fn new(last_id: u64, exporters: Exporters) -> Self {
        Self {
            last_id,
            absences: 0,
            known: HashMap::new(),
            repeats: HashMap::new(),
            marks: HashSet::new(),
            newest: watch::Sender::new(last_id),
            exporters,
        }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The story that already tells of this deviation.
    pub fn find(
        &mut self,
        reader: &Store,
        writer: &Writer,
        deviation: &Mark,
        now: Timestamp,
    ) -> Option<u64> {
        // The store may lack a story that is remembered here, and then a repeat tells it anew.
        let absences = writer.absent_stories();
        if std::mem::replace(&mut self.absences, absences) != absences {
            self.known.clear();
        }
        let since = now - FOLDING;
        let remembered = self.known.get(deviation).filter(|(_, seen)| *seen >= since);
        let story = remembered.map(|&(story, _)| story);
        let story = story.or_else(|| reader.marked_story(deviation, since).ok()?)?;
        self.known.insert(deviation.clone(), (story, now));
        Some(story)
    }

    pub fn repeat(&mut self, story: u64, now: Timestamp) {
        let repeats = self.repeats.entry(story).or_insert((0, now));
        *repeats = (repeats.0 + 1, now);
    }

    /// Lets the story be found by this mark.
    pub fn mark(&mut self, story: u64, mark: Mark, now: Timestamp) {
        if matches!(mark, Mark::Deviation(_)) {
            self.known.insert(mark.clone(), (story, now));
        }
        self.marks.insert((story, mark));
    }

    /// Stores a new story, or what an earlier one has grown to.
    pub fn save(&mut self, writer: &Writer, id: u64, row: StoryRow, is_new: bool) {
        if is_new {
            self.exporters.announce(&row.clone().into_story(Vec::new()));
        }
        let marks: Vec<_> = self.marks.extract_if(|(story, _)| *story == id).collect();
        writer.write(WriteKind::Story, 2048 * row.timeline.len(), move |store| {
            store.save_story(&row)?;
            marks.iter().try_for_each(|(story, mark)| store.mark_story(*story, mark))
        });
        self.newest.send_modify(|newest| *newest = id.max(*newest));
    }

    /// Stores the repeats. Every story that has an id must have been saved.
    pub fn flush(&mut self, writer: &Writer) {
        if self.known.len() > REMEMBERED {
            let mut times: Vec<_> = self.known.values().map(|&(_, seen)| seen).collect();
            let older = times.len() - REMEMBERED / 2;
            let median = *times.select_nth_unstable(older).1;
            self.known.retain(|_, (_, seen)| *seen > median);
        }
        if self.repeats.is_empty() && self.marks.is_empty() {
            return;
        }
        let (repeats, marks) = (std::mem::take(&mut self.repeats), std::mem::take(&mut self.marks));
        writer.write(WriteKind::Routine, 128 * (repeats.len() + marks.len()), move |store| {
            for (story, (count, last_seen)) in repeats {
                store.repeat_story(story, count, last_seen)?;
            }
            marks.iter().try_for_each(|(story, mark)| store.mark_story(*story, mark))
        });
    }
}
