//! Ties each effect that the kernel reports to its call, and learns it or tells of it.

use guard_engine::approvable::Approvable;
use guard_engine::baseline::EffectOwner;
use guard_engine::branch::{self, CallCandidate};
use guard_engine::effects::{Effect, Footprint, Operation, Ruling};
use guard_engine::redact;
use guard_engine::story::{Attribution, Detail, EffectEntry, Entry, Outcome};
use jiff::{SignedDuration, Timestamp};

use super::agent::Agent;
use super::case::{Charge, Party};
use super::host::Host;
use crate::kernel::EventSource;
use crate::store::{Lesson, Mark};

/// A call with more effects than this is incomplete, and teaches nothing.
const MOST_LESSONS: usize = 200_000;
const MOST_BRANCHES: usize = 4096;
const MOST_REFUSALS: usize = 5;
const SHOWN_TARGET: usize = 200;
/// A runtime's deviations that follow each other this closely are one story.
const BURST: SignedDuration = SignedDuration::from_secs(2);
/// About what an effect adds to its batch.
const EFFECT_BYTES: usize = 100;

/// The moment of one drain.
#[derive(Clone, Copy)]
pub struct Clock {
    pub now: Timestamp,
    /// When the boot clock began, in microseconds since the Unix epoch.
    pub boot: i64,
}

impl Agent {
    /// Tells the calls of a branch from the arguments and environment of a program that it runs.
    pub fn started(&mut self, host: &Host, origin: EventSource, strings: &[u8], now: Timestamp) {
        let (context, calls) = self.ledger.context(host, &self.row.name, origin.context, now);
        if origin.branch == 0
            || context.branches.get(&origin.branch).is_some_and(|branch| branch.matched)
        {
            return;
        }
        let seated: Vec<_> =
            context.calls.iter().filter_map(|call| calls.get(&call.serial)).collect();
        let candidates = seated.iter().map(|call| CallCandidate {
            id: &call.record.id,
            arguments: call
                .open
                .as_ref()
                .map_or(&call.record.entry.arguments, |open| &open.arguments),
        });
        let candidates: Vec<_> = candidates.collect();
        let mut found = branch::matching(strings, &candidates);
        let matched = !found.is_empty();
        if !matched {
            // Any other tool may start programs that its arguments do not name.
            found.extend(
                (0..seated.len()).filter(|&at| !branch::is_shell_call(candidates[at].arguments)),
            );
        }
        if context.branches.len() < MOST_BRANCHES {
            let calls = found.into_iter().map(|at| seated[at].record.serial).collect();
            context.branches.insert(origin.branch, super::ledger::Branch { calls, matched });
        }
    }

    /// Fills `calls` with the effect's candidates, oldest first. None means the runtime.
    fn attribute(
        &mut self,
        host: &Host,
        origin: EventSource,
        calls: &mut Vec<u64>,
        now: Timestamp,
    ) -> Attribution {
        calls.clear();
        if origin.context == 0 {
            return Attribution::Exact;
        }
        let (context, _) = self.ledger.context(host, &self.row.name, origin.context, now);
        let shared = context.calls.iter().any(|call| call.channel.is_shared());
        match shared.then(|| context.branches.get(&origin.branch)).flatten() {
            Some(branch) => calls.extend(&branch.calls),
            None => calls.extend(context.calls.iter().map(|call| call.serial)),
        }
        // A context without calls is one that a crash kept from the store.
        match (calls.len() > 1 || context.calls.is_empty(), shared) {
            (true, _) => Attribution::Ambiguous,
            (false, true) => Attribution::Inferred,
            (false, false) => Attribution::Exact,
        }
    }

    /// `calls` is scratch space. Returns whose story has to be saved.
    pub fn effect(
        &mut self,
        host: &mut Host,
        origin: EventSource,
        effect: Effect,
        clock: Clock,
        calls: &mut Vec<u64>,
    ) -> Option<Party> {
        let now = clock.now;
        let attribution = self.attribute(host, origin, calls, now);
        // A connection is reported again once it is made, and that report is the one that teaches.
        if effect.attempt
            && effect.ruling == Ruling::Learning
            && effect.operation == Operation::Connect
        {
            return None;
        }
        let micros = clock.boot + origin.since_boot.as_micros() as i64;
        let counters = &mut self.row.counters;
        counters.effects += 1;
        counters.effects_in_calls += u64::from(!calls.is_empty());
        self.unsaved.row = true;
        self.unsaved.history += EFFECT_BYTES;

        let listed = calls
            .iter()
            .filter(|_| calls.len() > 1)
            .filter_map(|serial| self.ledger.calls.get(serial));
        let candidates: Vec<String> = listed.map(|call| call.record.id.clone()).collect();
        match calls.first().and_then(|serial| self.ledger.calls.get_mut(serial)) {
            Some(call) => call.log.push(micros, &effect, attribution, &candidates),
            None => {
                self.tree(host, origin.tree, now).log.push(
                    micros,
                    &effect,
                    attribution,
                    &candidates,
                );
                self.last_uncalled_effect = Some(now);
            }
        }

        if effect.ruling.denies() {
            let time = Timestamp::from_microsecond(micros).unwrap_or(now);
            let entry = EffectEntry {
                operation: effect.operation,
                target: redact::name(&effect.target.to_string()).into_owned(),
                attribution,
                candidates,
                blocked: effect.blocked,
                rule: Some(effect.ruling.name().to_owned()),
                process: effect.process.clone(),
            };
            return self.deviate(host, origin.tree, calls, &effect, (time, entry), now);
        }
        if effect.ruling == Ruling::Learning && !effect.attempt {
            match calls[..] {
                [] if attribution == Attribution::Ambiguous || !self.is_learning(now) => {}
                [] => {
                    self.unsaved.baseline |=
                        self.precedent.learned.learn_effect(EffectOwner::Runtime, &effect, &[])
                }
                [serial] => self.note_lesson(serial, effect, now),
                _ if self.explains(calls, &effect) => {}
                _ => calls.iter().for_each(|&serial| self.note_lesson(serial, effect.clone(), now)),
            }
        }
        None
    }

    /// Whether one of the calls' tools has done this before, so that the others need not learn it.
    fn explains(&self, calls: &[u64], effect: &Effect) -> bool {
        let mut needed = Footprint::default();
        needed.learn(effect, &[]);
        let calls = calls.iter().filter_map(|serial| self.ledger.calls.get(serial));
        let mut footprints = calls.filter_map(|call| self.precedent.learned.footprint(call.tool()));
        footprints.any(|footprint| needed.rules().all(|rule| footprint.covers(rule)))
    }

    fn note_lesson(&mut self, serial: u64, effect: Effect, now: Timestamp) {
        let Some(call) = self.ledger.calls.get_mut(&serial) else { return };
        match &mut call.open {
            Some(open) if open.lessons.len() < MOST_LESSONS => open.lessons.push(effect),
            Some(_) => call.record.entry.incomplete = true,
            None => self.learn_from_call(serial, &effect, now),
        }
    }

    pub fn learn_from_open_calls(&mut self, host: &Host, now: Timestamp) {
        let lost = host.tracker.lost(self.row.id);
        for serial in self.ledger.open.clone() {
            let call =
                self.ledger.calls.get_mut(&serial).filter(|call| !call.record.entry.incomplete);
            let open = call.and_then(|call| call.open.as_mut()).filter(|open| open.lost == lost);
            for effect in open.map(|open| std::mem::take(&mut open.lessons)).unwrap_or_default() {
                self.learn_from_call(serial, &effect, now);
            }
        }
    }

    pub fn learn_from_call(&mut self, serial: u64, effect: &Effect, now: Timestamp) {
        let learning = self.is_learning(now);
        let Some(call) = self.ledger.calls.get_mut(&serial).filter(|_| learning) else { return };
        let owner = match &call.record.lesson {
            Lesson::None => return,
            Lesson::Precedent => EffectOwner::Tool(&call.record.entry.tool),
            Lesson::Pending(id) => EffectOwner::Pending(id),
        };
        self.unsaved.baseline = true;
        if self.precedent.learned.learn_effect(owner, effect, &call.whole_arguments)
            && !std::mem::replace(&mut call.deviated, true)
        {
            self.count_deviating();
        }
    }

    fn deviate(
        &mut self,
        host: &mut Host,
        tree: u64,
        calls: &[u64],
        effect: &Effect,
        (time, entry): (Timestamp, EffectEntry),
        now: Timestamp,
    ) -> Option<Party> {
        self.row.counters.effects_denied += 1;
        self.row.counters.effects_blocked += u64::from(effect.blocked);
        let rule = effect.ruling.name();
        let target = &entry.target[..entry.target.floor_char_boundary(SHOWN_TARGET)];
        let action = format!("{} {target}", effect.operation);
        let (mut tools, mut others, mut place) = (Vec::new(), Vec::new(), None);
        for serial in calls {
            let Some(call) = self.ledger.calls.get_mut(serial) else { continue };
            let refusal = format!("{action} ({rule})");
            if effect.blocked
                && call.refusals.len() < MOST_REFUSALS
                && !call.refusals.contains(&refusal)
            {
                call.refusals.push(refusal);
            }
            tools.push(call.tool().to_owned());
            match place {
                None => {
                    place =
                        Some((Party::Call(*serial), call.record.turn, Some(call.record.id.clone())))
                }
                Some(_) => others.push(call.record.to_entry()),
            }
            if !std::mem::replace(&mut call.deviated, true) {
                self.count_deviating();
            }
        }
        let (party, turn, call) = place.unwrap_or_else(|| self.runtime_place(host, tree, now));
        tools.sort_unstable();
        tools.dedup();

        let owner = if tools.is_empty() { "the runtime".to_owned() } else { tools.join(" or ") };
        let program = effect.process.program.as_deref().unwrap_or("a process");
        let summary = format!("{action} by {program}, under {owner}");
        let operation = effect.operation.to_string();
        let key = [rule, &owner, &operation, &entry.target, program];
        let charge = Charge { key: &key, outcome: Outcome::of(effect.blocked), rule, summary };
        let (story, is_new) = self.charge(host, party, charge, now)?;
        host.shelf.mark(story, Mark::Pid(effect.process.pid), now);
        if is_new {
            host.shelf.mark(story, Mark::Target(entry.target.clone()), now);
            let case = self.case(party)?;
            others.retain(|other| !case.entries.contains(other));
            case.entries.append(&mut others);
            case.entries.push(Entry { time, turn, call, detail: Detail::Effect(entry) });
            let owners = tools
                .iter()
                .map(|tool| Some(tool.as_str()))
                .chain(tools.is_empty().then_some(None));
            for remedy in owners.filter_map(|tool| Approvable::of_effect(tool, effect)) {
                let text = remedy.to_string();
                if case.remedies.iter().all(|listed| listed.to_string() != text) {
                    case.remedies.push(remedy);
                }
            }
        }
        is_new.then_some(party)
    }

    fn runtime_place(
        &mut self,
        host: &mut Host,
        tree: u64,
        now: Timestamp,
    ) -> (Party, u32, Option<String>) {
        let own = self.tree(host, tree, now);
        let name = std::sync::Arc::clone(&own.session);
        if own.case.last_charged.is_some_and(|last| now.duration_since(last) > BURST) {
            self.close_case(host, Party::Tree(tree));
        }
        (Party::Tree(tree), self.session(host, &name, now).0.turn(), None)
    }
}
