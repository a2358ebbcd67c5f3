//! The kernel reports effects: each is tied to its call, and learned or told of.

use jiff::{SignedDuration, Timestamp};

use super::agent::Agent;
use super::calls::{Call, CallState, SeenEffect};
use super::contexts::Branch;
use super::host::HostState;
use super::input::{EventSource, KernelEvent};
use super::masking::masked_path;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, leads, trials};
use crate::approvable::Approvable;
use crate::baseline::EffectOwner;
use crate::branch::{self, CallCandidate};
use crate::effect_log::EffectLog;
use crate::effects::{Effect, EffectRule, Footprint, Operation, Ruling, narrow_rules};
use crate::ids::{CallId, CallNumber, StoryId, TreeId};
use crate::redact;
use crate::severity::{Stake, is_listing_processes};
use crate::stored::StoryKey;
use crate::story::{Attribution, Detail, EffectEntry, Entry, Outcome};

/// A call with more effects than this is incomplete, and teaches nothing.
const MOST_UNLEARNED: usize = 200_000;
const MOST_BRANCHES: usize = 4096;
const MOST_REFUSALS: usize = 5;
const SHOWN_TARGET: usize = 200;
/// A runtime's deviations that follow each other this closely are one story.
const BURST: SignedDuration = SignedDuration::from_secs(2);
/// About what an effect adds to its batch.
const EFFECT_BYTES: usize = 100;
const READ_BYTES: usize = 30;

/// The events' contexts, and the evidence of their calls, are in memory.
pub fn on_events(agent: &mut Agent, host: &mut HostState, events: Vec<KernelEvent>, boot: i64) {
    // A branch's first effects come before the event that tells its call.
    for event in &events {
        if let KernelEvent::Started(source, strings) = event {
            match_branch(agent, *source, strings);
        }
    }
    let (mut grown, mut calls) = (Vec::new(), Vec::new());
    for event in events {
        let source = event.source();
        let micros = boot + source.since_boot.as_micros() as i64;
        match event {
            KernelEvent::Started(..) => {}
            KernelEvent::Effect(_, mut effect) => {
                agent.mask(&mut effect);
                let attribution = attribute(agent, source, &mut calls, host.now);
                let owner = (source.tree, &calls[..], attribution);
                grown.extend(on_effect(agent, host, owner, effect, micros));
            }
            KernelEvent::Reads(_, process, reads) => {
                let attribution = attribute(agent, source, &mut calls, host.now);
                let (secrets, candidates) = (agent.secrets.clone(), candidates(agent, &calls));
                let paths = reads.iter().map(|(after, it)| (*after, masked_path(&secrets, it)));
                let log = log_for(agent, host, (source.tree, &calls), (reads.len(), READ_BYTES));
                log.push_reads(micros, (&process, attribution, &candidates), paths);
            }
        }
    }
    grown.into_iter().for_each(|owner| stories::save(agent, host, owner));
}

/// A call that was open while events were lost has an incomplete record.
pub fn on_events_lost(agent: &mut Agent, total: u64) {
    if std::mem::replace(&mut agent.lost_events, total) != total {
        for number in Vec::from_iter(agent.calls.open().map(|call| call.number)) {
            agent
                .calls
                .evidence(number)
                .into_iter()
                .for_each(|it| it.record.entry.incomplete = true);
        }
    }
}

/// Tells the calls of a branch from the arguments and environment of a program that it runs.
fn match_branch(agent: &mut Agent, source: EventSource, strings: &[u8]) -> Option<()> {
    let context = agent.contexts.get_mut(source.context?)?;
    if source.branch == 0 || context.branches.get(&source.branch).is_some_and(|it| it.matched) {
        return None;
    }
    let candidates = context.calls.iter().filter_map(|call| {
        let call = agent.calls.get(call.number)?;
        let evidence = call.evidence.as_ref()?;
        Some((
            call.number,
            CallCandidate { id: &evidence.record.id, command: evidence.command.as_deref() },
        ))
    });
    let (numbers, candidates): (Vec<_>, Vec<_>) = candidates.unzip();
    let mut found = branch::matching(strings, &candidates);
    let matched = !found.is_empty();
    if !matched {
        // Any other tool may start programs that its arguments do not name.
        found.extend((0..numbers.len()).filter(|&at| candidates[at].command.is_none()));
    }
    if context.branches.len() < MOST_BRANCHES {
        let calls: Vec<_> = found.into_iter().map(|at| numbers[at]).collect();
        for &number in calls.iter().filter(|_| matched) {
            if let Some(Call { state: CallState::Open(open), .. }) = agent.calls.get_mut(number) {
                open.question.iter_mut().for_each(|it| it.has_started = true);
            }
        }
        context.branches.insert(source.branch, Branch { calls, matched });
    }
    Some(())
}

/// Fills `calls` with those that an effect may belong to, oldest first. None means the runtime.
fn attribute(
    agent: &mut Agent,
    source: EventSource,
    calls: &mut Vec<CallNumber>,
    now: Timestamp,
) -> Attribution {
    calls.clear();
    let Some(id) = source.context else { return Attribution::Exact };
    let Some(context) = agent.contexts.get_mut(id) else { return Attribution::Ambiguous };
    context.last_used = now;
    for call in &context.calls {
        agent.calls.evidence(call.number).into_iter().for_each(|it| it.last_used = now);
    }
    let shared = context.calls.iter().any(|call| call.channel.is_shared());
    match context.branches.get(&source.branch) {
        Some(branch) if shared => calls.extend(&branch.calls),
        _ => calls.extend(context.calls.iter().map(|call| call.number)),
    }
    // A context without calls is one that a crash kept from the store.
    match (calls.len() > 1 || context.calls.is_empty(), shared) {
        (true, _) => Attribution::Ambiguous,
        (false, true) => Attribution::Inferred,
        (false, false) => Attribution::Exact,
    }
}

/// The ids of the calls, if there are several.
fn candidates(agent: &mut Agent, calls: &[CallNumber]) -> Vec<CallId> {
    let several = calls.iter().filter(|_| calls.len() > 1);
    several.filter_map(|&it| Some(agent.calls.evidence(it)?.record.id.clone())).collect()
}

/// Counts so many effects of about so many bytes each, and returns the log that they belong in.
fn log_for<'a>(
    agent: &'a mut Agent,
    host: &mut HostState,
    (tree, calls): (TreeId, &[CallNumber]),
    (count, bytes): (usize, usize),
) -> &'a mut EffectLog {
    agent.record.counters.effects += count as u64;
    agent.record.counters.effects_in_calls += count as u64 * u64::from(!calls.is_empty());
    agent.unsaved.record = true;
    agent.unsaved.history += count * bytes;
    match calls.first().filter(|&&number| agent.calls.evidence(number).is_some()) {
        Some(&number) => &mut agent.calls.evidence(number).expect("it was just found").log,
        None => {
            agent.last_uncalled_effect = Some(host.now);
            &mut agent.tree(host, tree).log
        }
    }
}

/// Returns whose story has to be saved.
fn on_effect(
    agent: &mut Agent,
    host: &mut HostState,
    (tree, calls, attribution): (TreeId, &[CallNumber], Attribution),
    effect: Effect,
    micros: i64,
) -> Option<StoryOwner> {
    // A connection is reported again once it is made, and that report is the one that teaches.
    if effect.attempt && effect.ruling == Ruling::Learning && effect.operation == Operation::Connect
    {
        return None;
    }
    let candidates = candidates(agent, calls);
    let log = log_for(agent, host, (tree, calls), (1, EFFECT_BYTES));
    log.push(micros, &effect, attribution, &candidates);

    if trials::take_effect(agent, calls, &effect)
        || (agent.layers.profile.is_some() && is_listing_processes(&effect))
    {
        return None;
    }
    if effect.ruling.denies() {
        let entry = EffectEntry {
            operation: effect.operation,
            target: redact::name(&effect.target.to_string()).into_owned(),
            attribution,
            candidates,
            blocked: effect.blocked,
            rule: Some(effect.ruling.name().to_owned()),
            process: effect.process.clone(),
        };
        let time = Timestamp::from_microsecond(micros).unwrap_or(host.now);
        return report_denial(agent, host, (tree, calls), &effect, (time, entry));
    }
    if effect.ruling == Ruling::Learning && !effect.attempt {
        match *calls {
            [] if attribution == Attribution::Ambiguous || !agent.is_learning(host.now) => {}
            [] => {
                let doubt = leads::runtimes_doubt(agent, tree, &effect);
                let learned = agent.layers.learned_mut();
                agent.unsaved.baseline |= match doubt {
                    Some(doubt) => {
                        learned.hold_effect(None, &effect, &doubt);
                        true
                    }
                    None => learned.learn_effect(EffectOwner::Runtime, &effect, &[]),
                };
            }
            [number] => learn_at_close(agent, host, (number, attribution), effect),
            _ if has_precedent(agent, calls, &effect) => {}
            _ => calls
                .iter()
                .for_each(|&it| learn_at_close(agent, host, (it, attribution), effect.clone())),
        }
    }
    None
}

/// Whether one of the calls' tools has done this before, so that the others need not learn it.
fn has_precedent(agent: &Agent, calls: &[CallNumber], effect: &Effect) -> bool {
    let mut needed = Footprint::default();
    needed.learn(effect, &[]);
    let calls = calls.iter().filter_map(|&number| agent.calls.get(number));
    let mut footprints = calls.filter_map(|call| agent.layers.learned().footprint(&call.tool));
    footprints.any(|footprint| needed.rules().all(|rule| footprint.covers(&rule)))
}

fn learn_at_close(
    agent: &mut Agent,
    host: &HostState,
    (number, attribution): (CallNumber, Attribution),
    effect: Effect,
) {
    // Under a hook, the runtime's own work goes on during a call.
    let is_runtimes =
        attribution != Attribution::Exact && agent.layers.learned().runtime().permits(&effect);
    let effect =
        SeenEffect { doubt: leads::doubt(agent, number, &effect).filter(|_| !is_runtimes), effect };
    match agent.calls.get_mut(number) {
        Some(Call { state: CallState::Open(open), evidence: Some(evidence), .. }) => {
            if open.unlearned.len() < MOST_UNLEARNED {
                open.unlearned.push(effect);
            } else {
                evidence.record.entry.incomplete = true;
            }
        }
        _ => closing::learn_effects(agent, host, number, &[effect]),
    }
}

fn report_denial(
    agent: &mut Agent,
    host: &mut HostState,
    (tree, calls): (TreeId, &[CallNumber]),
    effect: &Effect,
    (time, entry): (Timestamp, EffectEntry),
) -> Option<StoryOwner> {
    agent.record.counters.effects_denied += 1;
    agent.record.counters.effects_blocked += u64::from(effect.blocked);
    let (rule, operation) = (effect.ruling.name(), effect.operation.to_string());
    let action =
        format!("{operation} {}", &entry.target[..entry.target.floor_char_boundary(SHOWN_TARGET)]);
    let refusal = format!("{action} ({rule})");
    let (mut tools, mut others, mut first) = (Vec::new(), Vec::new(), None);
    for &number in calls {
        // The store does not keep a call's tree.
        agent
            .calls
            .get_mut(number)
            .into_iter()
            .filter(|it| it.judged.is_none())
            .for_each(|it| it.tree = tree);
        let Some(call) = agent.calls.evidence(number) else { continue };
        if effect.blocked
            && call.refusals.len() < MOST_REFUSALS
            && !call.refusals.contains(&refusal)
        {
            call.refusals.push(refusal.clone());
        }
        tools.push(call.record.entry.tool.clone());
        match first {
            None => {
                first =
                    Some((StoryOwner::Call(number), call.record.turn, Some(call.record.id.clone())))
            }
            Some(_) => others.push(call.record.to_entry()),
        }
        agent.record.count_deviating(&mut call.deviated);
    }
    let (owner, turn, call) = first.unwrap_or_else(|| {
        let (owner, own) = (StoryOwner::Runtime(tree), agent.tree(host, tree));
        let session = own.session.clone();
        if own.draft.last_incident.is_some_and(|last| host.now.duration_since(last) > BURST) {
            stories::finish(agent, host, owner);
        }
        (owner, agent.turn(&session), None)
    });
    tools.sort_unstable();
    tools.dedup();

    let under = if tools.is_empty() { "the runtime".to_owned() } else { tools.join(" or ") };
    let program = effect.process.program.as_deref().unwrap_or("a process");
    let summary = format!("{action} by {program}, under {under}");
    let (parts, outcome) =
        ([rule, &under, &operation, &entry.target, program], Outcome::of(effect.blocked));
    let is_led = match owner {
        StoryOwner::Call(number) => leads::is_led(agent, number, effect),
        StoryOwner::Runtime(tree) => leads::outsiders_host(agent, tree, effect).is_some(),
    };
    let incident = Incident::new(&agent.record.name, outcome, &parts, rule, summary)
        .with_stake(Stake::of_effect(effect), is_led);
    let (story, is_new) = stories::report(agent, host, owner, incident)?;
    host.stories.add_key(story, StoryKey::Pid(effect.process.pid), host.now);
    // A rule must not hold a secret.
    let narrow =
        if entry.target == effect.target.to_string() { narrow_rules(effect) } else { Vec::new() };
    if effect.blocked && !narrow.is_empty() {
        calls.iter().for_each(|&number| note_refusal(agent, number, story, &narrow));
    }
    if !is_new {
        return None;
    }
    let has_profile = agent.layers.profile.is_some();
    host.stories.add_key(story, StoryKey::Target(entry.target.clone()), host.now);
    let draft = stories::draft(agent, owner)?;
    others.retain(|other| !draft.entries.contains(other));
    draft.entries.append(&mut others);
    draft.entries.push(Entry { time, turn, call, detail: Detail::Effect(entry) });
    let tools =
        tools.iter().map(|tool| Some(tool.as_str())).chain(tools.is_empty().then_some(None));
    let approvable = tools.flat_map(|tool| match has_profile {
        true => Vec::from_iter(
            narrow
                .iter()
                .map(|it| Approvable::Rule { tool: tool.map(str::to_owned), rule: it.clone() }),
        ),
        false => Vec::from_iter(Approvable::of_effect(tool, effect)),
    });
    for approvable in approvable {
        let text = approvable.to_string();
        if draft.approvable.iter().all(|listed| listed.to_string() != text) {
            draft.approvable.push(approvable);
        }
    }
    Some(owner)
}

/// Notes what would have let a call's effect succeed, for the user and for a repeat of the call.
fn note_refusal(agent: &mut Agent, number: CallNumber, story: StoryId, rules: &[EffectRule]) {
    let Some(Call { session, evidence: Some(evidence), .. }) = agent.calls.get_mut(number) else {
        return;
    };
    evidence.approvable_in.get_or_insert(story);
    if let Some((session, key)) = agent.sessions.peek_mut(session).zip(evidence.repeat_key.as_ref())
    {
        session.consent.add_refused(key, rules.to_vec());
    }
}
