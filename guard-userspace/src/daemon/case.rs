//! Gathers the deviations of one call, or of a runtime, and tells them as a story.

use guard_engine::Verdict;
use guard_engine::approvable::Approvable;
use guard_engine::effects::Operation;
use guard_engine::judgement::Origin;
use guard_engine::story::{Detail, Entry, Headline, Outcome};
use jiff::Timestamp;

use super::agent::Agent;
use super::host::Host;
use crate::store::{EffectLog, LoggedEffect, Mark, StoryRow};

/// Further deviations go on in a new story, so that a flood hides none.
const MOST_DEVIATIONS: usize = 64;
/// Of each kind: programs and connections, and the rest.
const ORDINARY_EFFECTS: usize = 24;

#[derive(Default)]
pub struct Case {
    /// Absent while every deviation has folded into an earlier story.
    story: Option<Opened>,
    /// The story that the latest deviation is in.
    pub latest: Option<u64>,
    pub last_charged: Option<Timestamp>,
    deviations: Vec<(Mark, u64)>,
    /// What the story shows besides the call, its opening results and its ordinary effects.
    pub entries: Vec<Entry>,
    pub remedies: Vec<Approvable>,
    /// The story has grown since it was saved.
    pub grown: bool,
}

struct Opened {
    id: u64,
    headline: Headline,
    saved: bool,
}

/// Whose case it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Party {
    Call(u64),
    Tree(u64),
}

pub struct Charge<'a> {
    /// Tells this deviation from others, in any session.
    pub key: &'a [&'a str],
    pub outcome: Outcome,
    pub rule: &'a str,
    pub summary: String,
}

impl Case {
    pub fn has_story(&self) -> bool {
        self.story.is_some()
    }
}

impl Agent {
    pub fn case(&mut self, party: Party) -> Option<&mut Case> {
        match party {
            Party::Call(serial) => self.ledger.calls.get_mut(&serial).map(|call| &mut call.case),
            Party::Tree(id) => self.trees.get_mut(&id).map(|tree| &mut tree.case),
        }
    }

    /// Folds a deviation into the story that tells of it already, or else adds it to the party's own.
    /// Returns that story, and whether the deviation is new to this party.
    pub fn charge(
        &mut self,
        host: &mut Host,
        party: Party,
        charge: Charge,
        now: Timestamp,
    ) -> Option<(u64, bool)> {
        let mark = super::shelf::deviation(&self.row.name, charge.outcome, charge.key);
        let case = self.case(party)?;
        if let Some(&(_, story)) = case.deviations.iter().find(|(known, _)| *known == mark) {
            return Some((story, false));
        }
        let other_outcome =
            case.story.as_ref().is_some_and(|it| it.headline.outcome != charge.outcome);
        if other_outcome || case.deviations.len() >= MOST_DEVIATIONS {
            self.close_case(host, party);
        }
        let agent = self.row.name.clone();
        let session = match party {
            Party::Call(serial) => {
                self.ledger.calls.get(&serial).map(|call| call.session.to_string())
            }
            Party::Tree(_) => None,
        };
        let case = self.case(party)?;
        let had_story = case.has_story();
        let story = if let Some(earlier) = host.shelf.find(&host.reader, &host.writer, &mark, now) {
            if case.deviations.iter().all(|&(_, story)| story != earlier) {
                host.shelf.repeat(earlier, now);
            }
            earlier
        } else {
            let story = case.story.get_or_insert_with(|| {
                let id = host.shelf.new_id();
                let headline = Headline {
                    id: id.to_string(),
                    agent,
                    session,
                    outcome: charge.outcome,
                    rule: charge.rule.to_owned(),
                    summary: charge.summary,
                    first_seen: now,
                    last_seen: now,
                    count: 1,
                };
                Opened { id, headline, saved: false }
            });
            story.headline.last_seen = now;
            host.shelf.mark(story.id, mark.clone(), now);
            story.id
        };
        case.deviations.push((mark, story));
        (case.latest, case.last_charged, case.grown) = (Some(story), Some(now), true);
        let opened = case.has_story() && !had_story;
        self.row.counters.stories += u64::from(opened);
        Some((story, true))
    }

    /// Saves the party's story, and lets its next deviation start another.
    pub fn close_case(&mut self, host: &mut Host, party: Party) {
        self.save_case(host, party);
        if let Some(case) = self.case(party) {
            *case = Case::default();
        }
    }

    pub fn save_case(&mut self, host: &mut Host, party: Party) {
        let Some(case) = self.case(party).filter(|case| case.grown) else { return };
        case.grown = false;
        let Some(story) = &mut case.story else { return };
        let is_new = !std::mem::replace(&mut story.saved, true);
        let (id, mut headline) = (story.id, story.headline.clone());
        if let more @ 1.. = case.deviations.len() - 1 {
            headline.summary += &format!(", and {more} more");
        }
        let (mut during, remedies) = (case.entries.clone(), case.remedies.clone());
        let mut timeline = self.prelude(party, &mut during);
        during.sort_by_key(|entry| (matches!(entry.detail, Detail::Result(_)), entry.time));
        timeline.append(&mut during);
        host.shelf.save(&host.writer, id, StoryRow { headline, timeline, remedies }, is_new);
    }

    /// The results that came before and the call itself. Its ordinary effects go to `during`.
    fn prelude(&self, party: Party, during: &mut Vec<Entry>) -> Vec<Entry> {
        match party {
            Party::Call(serial) => self.ledger.calls.get(&serial).map(|call| {
                let (turn, id) = (call.record.turn, call.record.id.as_str());
                during.extend(ordinary(&call.log).map(|effect| effect.into_entry(turn, Some(id))));
                let session = self.sessions.get(&call.session);
                let opening = session.map(|session| session.opening(turn, &call.deviations));
                let mut entries = opening
                    .filter(|it| !it.is_empty())
                    .unwrap_or_else(|| call.stored_results.clone());
                entries.push(call.record.to_entry());
                entries
            }),
            Party::Tree(id) => {
                (self.trees.get(&id).and_then(|tree| self.sessions.get(&tree.session)))
                    .map(|session| session.opening(session.turn(), &[]))
            }
        }
        .unwrap_or_default()
    }

    /// Opens the story of a call that is denied.
    pub fn charge_call(
        &mut self,
        host: &mut Host,
        serial: u64,
        key: &str,
        now: Timestamp,
    ) -> Option<u64> {
        let call = self.ledger.calls.get(&serial)?;
        let denied = call.deviations.iter().filter(|deviation| deviation.verdict == Verdict::Deny);
        let remedies: Vec<_> = denied.cloned().map(Approvable::Call).collect();
        let first = call.deviations.first()?;
        let what = match first.argument.as_ref().zip(first.value.as_ref()) {
            Some((argument, value)) => {
                let origin = match &first.origin {
                    Origin::FreeText(source) => format!("free text that {} returned", source.tool),
                    other => other.to_string(),
                };
                format!("{} was called with {argument} = {value:?}, from {origin}", first.tool)
            }
            None => format!("{} was called, but {}", first.tool, first.rule.explanation()),
        };
        let outcome = Outcome::of(call.record.entry.blocked);
        let charge = Charge { key: &[key], outcome, rule: first.rule.name(), summary: what };
        let (story, _) = self.charge(host, Party::Call(serial), charge, now)?;
        self.case(Party::Call(serial))?.remedies = remedies;
        self.save_case(host, Party::Call(serial));
        Some(story)
    }
}

fn ordinary(log: &EffectLog) -> impl Iterator<Item = LoggedEffect> {
    let (mut notable, mut others) = (0..ORDINARY_EFFECTS, 0..ORDINARY_EFFECTS);
    log.effects().filter(|effect| effect.entry.rule.is_none()).filter(move |effect| {
        match effect.entry.operation {
            Operation::Exec | Operation::Connect | Operation::Send | Operation::Lookup => {
                notable.next()
            }
            _ => others.next(),
        }
        .is_some()
    })
}
