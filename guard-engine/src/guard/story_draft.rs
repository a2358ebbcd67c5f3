//! Gathers the deviations of one call, or of a runtime, into a story.

use jiff::Timestamp;

use super::action::Action;
use super::host::HostState;
use crate::approvable::Approvable;
use crate::ids::{SessionId, StoryId};
use crate::severity::{Severity, Stake};
use crate::stored::{StoredStory, StoryKey, Write};
use crate::story::Pod;
use crate::story::{Detail, Entry, Headline, Outcome, StoryState};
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
    severity: Severity,
    pod: Option<Pod>,
    uid: Option<u32>,
}

impl Incident {
    /// `parts` tell it from the agent's other incidents with this outcome. Unless it is given a stake, it is an outsider's text.
    pub fn new(agent: &str, outcome: Outcome, parts: &[&str], rule: &str, summary: String) -> Self {
        let digest = fingerprint(&serde_json::json!([agent, outcome, parts]).to_string());
        let (agent, rule) = (agent.to_owned(), rule.to_owned());
        Self {
            key: StoryKey::Deviation(digest),
            agent,
            outcome,
            rule,
            summary,
            severity: Severity::High,
            pod: None,
            uid: None,
        }
    }

    /// What an outsider led to never folds into the story of honest work.
    pub fn with_stake(self, stake: Stake, is_led: bool) -> Self {
        let own = Self { severity: Severity::of(stake, is_led), ..self };
        if is_led { own.apart("led") } else { own }
    }

    fn apart(mut self, part: &str) -> Self {
        if let StoryKey::Deviation(digest) = &mut self.key {
            *digest = fingerprint(&format!("{digest} {part}"));
        }
        self
    }

    /// Each pod gets a story of its own, and so its own Event.
    pub fn of_tree(self, pod: Option<&Pod>, uid: Option<u32>) -> Self {
        let own = Self { pod: pod.cloned(), uid, ..self };
        pod.into_iter().fold(own, |own, pod| own.apart(&format!("{} {}", pod.uid, pod.container)))
    }
}

#[derive(Default)]
pub struct StoryDraft {
    /// Absent while every incident has folded into an earlier story.
    headline: Option<Headline>,
    exported: bool,
    incidents: Vec<(StoryKey, StoryId)>,
    /// The other stories, none of them grave, in which its call could get a trial.
    mild: Vec<StoryId>,
    is_grave: bool,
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

    /// Whether the story has one of this draft's incidents.
    pub fn is_in(&self, story: StoryId) -> bool {
        self.incidents.iter().any(|it| it.1 == story)
    }

    pub fn story_of(&self, incident: &Incident) -> Option<StoryId> {
        self.incidents.iter().find(|(key, _)| *key == incident.key).map(|&(_, story)| story)
    }

    pub fn has_room_for(&self, incident: &Incident) -> bool {
        self.incidents.len() < MOST_DEVIATIONS
            && self.headline.as_ref().is_none_or(|it| it.outcome == incident.outcome)
    }

    /// The other draft's story that the incident would bring this one into.
    pub fn would_join(&self, host: &mut HostState, incident: &Incident) -> Option<StoryId> {
        host.stories.find(&incident.key, host.now).filter(|&it| !self.is_in(it))
    }

    /// Folds an incident into the story that tells of it already, or else adds it to this draft's own.
    pub fn add(
        &mut self,
        host: &mut HostState,
        new: Incident,
        session: Option<SessionId>,
    ) -> StoryId {
        let (Incident { key, agent, outcome, rule, summary, severity, pod, uid }, now) =
            (new, host.now);
        let story = if let Some(earlier) = host.stories.find(&key, now) {
            if !self.is_in(earlier) {
                host.stories.count_repeat(earlier, now);
                self.mild.extend((severity < Severity::High).then_some(earlier));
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
                    state: StoryState::Open,
                    severity,
                    uid,
                    user: None,
                    dismissed: None,
                }
            });
            (headline.last_seen, headline.severity) = (now, headline.severity.max(severity));
            host.stories.add_key(headline.id, key.clone(), now);
            headline.id
        };
        self.incidents.push((key, story));
        self.is_grave |= severity >= Severity::High;
        (self.last_incident, self.unsaved) = (Some(now), true);
        story
    }

    /// The stories that must not give its call a trial, since they do not show how grave it is. Each is named once.
    pub fn take_misleading(&mut self) -> Vec<StoryId> {
        if self.is_grave { std::mem::take(&mut self.mild) } else { Vec::new() }
    }

    /// `surroundings` gives the entries that lead up to the incidents, and the ordinary effects among them.
    pub fn save(
        &mut self,
        host: &mut HostState,
        surroundings: impl FnOnce(&HostState) -> [Vec<Entry>; 2],
    ) {
        if !std::mem::take(&mut self.unsaved) {
            return;
        }
        let Some(mut headline) = self.headline.clone() else { return };
        if let more @ 1.. = self.incidents.len() - 1 {
            headline.summary += &format!(", and {more} more");
        }
        let [mut timeline, ordinary] = surroundings(host);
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
