//! Gathers the deviations of one call, or of a runtime, into a story.

use jiff::Timestamp;

use super::action::Action;
use super::host::HostState;
use crate::approvable::Approvable;
use crate::ids::{SessionId, StoryId};
use crate::stored::{StoredStory, StoryKey, Write};
use crate::story::Pod;
use crate::story::{Detail, Entry, Headline, Outcome};
use crate::values::fingerprint;

/// Further deviations go on in a new story, so that a flood hides none.
const MOST_DEVIATIONS: usize = 64;

/// A denied call, a denied effect, a withheld result or a changed definition.
pub struct Incident {
    /// The same for every repeat, in any session.
    key: StoryKey,
    agent: String,
    outcome: Outcome,
    rule: String,
    summary: String,
    pod: Option<Pod>,
}

impl Incident {
    /// `parts` tell it from the agent's other incidents with this outcome.
    pub fn new(agent: &str, outcome: Outcome, parts: &[&str], rule: &str, summary: String) -> Self {
        let digest = fingerprint(&serde_json::json!([agent, outcome, parts]).to_string());
        let (agent, rule) = (agent.to_owned(), rule.to_owned());
        Self { key: StoryKey::Deviation(digest), agent, outcome, rule, summary, pod: None }
    }

    /// Each pod gets a story of its own, and so its own Event.
    pub fn in_pod(mut self, pod: Option<&Pod>) -> Self {
        if let (Some(pod), StoryKey::Deviation(digest)) = (pod, &mut self.key) {
            *digest = fingerprint(&format!("{digest} {} {}", pod.uid, pod.container));
        }
        Self { pod: pod.cloned(), ..self }
    }
}

#[derive(Default)]
pub struct StoryDraft {
    /// Absent while every incident has folded into an earlier story.
    headline: Option<Headline>,
    exported: bool,
    incidents: Vec<(StoryKey, StoryId)>,
    pub last_incident: Option<Timestamp>,
    /// What the story shows besides the call, the results before it and its ordinary effects.
    pub entries: Vec<Entry>,
    pub approvable: Vec<Approvable>,
    /// It has changed since it was handed to the store.
    pub unsaved: bool,
}

impl StoryDraft {
    pub fn has_story(&self) -> bool {
        self.headline.is_some()
    }

    /// The story that the latest incident is in.
    pub fn latest(&self) -> Option<StoryId> {
        self.incidents.last().map(|&(_, story)| story)
    }

    pub fn story_of(&self, incident: &Incident) -> Option<StoryId> {
        self.incidents.iter().find(|(key, _)| *key == incident.key).map(|&(_, story)| story)
    }

    pub fn has_room_for(&self, incident: &Incident) -> bool {
        self.incidents.len() < MOST_DEVIATIONS
            && self.headline.as_ref().is_none_or(|it| it.outcome == incident.outcome)
    }

    /// Folds an incident into the story that tells of it already, or else adds it to this draft's own.
    pub fn add(
        &mut self,
        host: &mut HostState,
        new: Incident,
        session: Option<SessionId>,
    ) -> StoryId {
        let (Incident { key, agent, outcome, rule, summary, pod }, now) = (new, host.now);
        let story = if let Some(earlier) = host.stories.find(&key, now) {
            if self.incidents.iter().all(|&(_, story)| story != earlier) {
                host.stories.count_repeat(earlier, now);
            }
            earlier
        } else {
            let headline = self.headline.get_or_insert_with(|| {
                let (id, first_seen, last_seen) = (host.stories.new_id(), now, now);
                Headline {
                    id,
                    agent,
                    session,
                    outcome,
                    rule,
                    summary,
                    first_seen,
                    last_seen,
                    count: 1,
                    pod,
                }
            });
            headline.last_seen = now;
            host.stories.add_key(headline.id, key.clone(), now);
            headline.id
        };
        self.incidents.push((key, story));
        (self.last_incident, self.unsaved) = (Some(now), true);
        story
    }

    /// `surroundings` gives the entries that lead up to the incidents, and the ordinary effects among them.
    pub fn save(&mut self, host: &mut HostState, surroundings: impl FnOnce() -> [Vec<Entry>; 2]) {
        if !std::mem::take(&mut self.unsaved) {
            return;
        }
        let Some(mut headline) = self.headline.clone() else { return };
        if let more @ 1.. = self.incidents.len() - 1 {
            headline.summary += &format!(", and {more} more");
        }
        let [mut timeline, ordinary] = surroundings();
        let mut during = [self.entries.clone(), ordinary].concat();
        during.sort_by_key(|entry| (matches!(entry.detail, Detail::Result(_)), entry.time));
        timeline.append(&mut during);
        let keys = host.stories.take_keys(headline.id);
        let story = StoredStory { headline, timeline, approvable: self.approvable.clone() };
        if !std::mem::replace(&mut self.exported, true) {
            host.actions.push(Action::Export(Box::new(story.clone().into_story(Vec::new()))));
        }
        host.store(Write::Story(Box::new(story), keys));
    }
}
