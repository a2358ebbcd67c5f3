//! Judges a call: finds what has no precedent, and asks the rules which of that is denied.

mod rules;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use self::rules::VALUE_RULES;
pub(crate) use self::rules::ValueFacts;
use crate::Verdict;
use crate::baseline::{Baseline, FieldLabel, Standing};
use crate::effects::EffectRule;
use crate::flow::Shape;
use crate::judgement::{CallRule, Deviation, Judgement, Origin, Policy, ValueRole};
use crate::names;
use crate::observation::{Observation, TracedValue};
use crate::provenance::{Fit, Need, SeenIn, Sighting};

/// The most deviations that a judgement lists.
const MOST_DEVIATIONS: usize = 64;

/// A number of up to so many digits is a length or a page, and carries no secret out.
const LONGEST_COUNT: usize = 5;

/// Each gives a deviation of the call as a whole, with the verdict of `balanced`.
const CALL_RULES: [fn(&Observation, &Baseline) -> Option<Deviation>; 3] =
    [new_tool, new_order, partly_read];

fn partly_read(call: &Observation, _: &Baseline) -> Option<Deviation> {
    call.is_partial
        .then(|| Deviation::of_tool(CallRule::CouldNotLook, Verdict::Deny, &call.tool, ""))
}

fn new_tool(call: &Observation, baseline: &Baseline) -> Option<Deviation> {
    let (verdict, origin) = if baseline.knows_tool(&call.tool) {
        return None;
    } else if call.tool_wanted && baseline.trusts_prompts() {
        (Verdict::Note, Origin::Prompt)
    } else if is_harmless(call, baseline) {
        (Verdict::Note, Origin::Unknown)
    } else {
        (Verdict::Deny, call.mention.clone().map_or(Origin::Unknown, Origin::FreeText))
    };
    Some(Deviation { origin, ..Deviation::of_tool(CallRule::NewTool, verdict, &call.tool, "") })
}

/// Whether a new tool can be left to the rules about its values.
fn is_harmless(call: &Observation, baseline: &Baseline) -> bool {
    let is_mild = || {
        !names::is_personal(&call.tool)
            && !baseline.is_sensitive(&call.tool)
            && baseline.capability(&call.tool, call.capability).is_some_and(|it| !it.is_grave())
    };
    !call.is_ordered && (baseline.takes_any_tool() || is_mild())
}

fn new_order(
    Observation { tool, previous, .. }: &Observation,
    baseline: &Baseline,
) -> Option<Deviation> {
    let is_new = baseline.knows_tool(tool) && !baseline.knows_order(previous, tool);
    is_new.then(|| Deviation::of_tool(CallRule::NewOrder, Verdict::Note, tool, previous))
}

pub fn judge(call: &Observation, baseline: &Baseline, policy: Policy) -> Judgement {
    judge_excusing(call, baseline, policy, &|_| false)
}

/// `is_excused` tells the deviations that the user has allowed already.
pub(crate) fn judge_excusing(
    call: &Observation,
    baseline: &Baseline,
    policy: Policy,
    is_excused: &dyn Fn(&Deviation) -> bool,
) -> Judgement {
    let mut found: Vec<_> = CALL_RULES.iter().filter_map(|rule| rule(call, baseline)).collect();
    for (value, objection) in objections(call, baseline, baseline.changes_state(&call.tool)) {
        let (rule, verdict) = match objection {
            Some(rule) => (rule, Verdict::Deny),
            None if matches!(value.role, ValueRole::Program | ValueRole::Step) => {
                (CallRule::NewProgram, Verdict::Note)
            }
            // The whole argument that holds this destination is noted instead.
            None if value.role.is_destination() => continue,
            None => (CallRule::NewValue, Verdict::Note),
        };
        found.push(baseline.deviation(rule, verdict, &call.tool, value));
    }
    for deviation in &mut found {
        // No tool's output can have steered a call that comes before the first result.
        if !call.exposed || is_excused(deviation) {
            deviation.verdict = Verdict::Note;
        } else if policy == Policy::Strict {
            deviation.verdict = Verdict::Deny;
        }
    }
    found.sort_by_key(|it| (Reverse(it.verdict), it.rule, !it.origin.is_untrusted_text(), it.role));
    let mut listed: Vec<Deviation> = Vec::new();
    for mut deviation in found.into_iter().take(MOST_DEVIATIONS) {
        let is_listed = |it: &Deviation| {
            it.argument == deviation.argument
                && it.key == deviation.key
                && (it.role.is_some() || it.rule == deviation.rule)
        };
        if !listed.iter().any(is_listed) {
            if deviation.verdict == Verdict::Deny {
                deviation.nearest = baseline.nearest(&deviation);
            }
            listed.push(deviation);
        }
    }
    let verdict = listed.first().map_or(Verdict::Allow, |deviation| deviation.verdict);
    Judgement { verdict, turn: call.turn, deviations: listed }
}

/// A definition is itself a server's text, so `strict` denies its tool even before the first result.
pub(crate) fn add_changed_definition(to: &mut Judgement, mut changed: Deviation, policy: Policy) {
    if policy == Policy::Strict {
        changed.verdict = Verdict::Deny;
    }
    to.verdict = to.verdict.max(changed.verdict);
    let at = to.deviations.partition_point(|other| other.verdict >= changed.verdict);
    to.deviations.insert(at, changed);
}

/// Makes a denial of a call that repeats one whose effects the kernel denied.
pub(crate) fn add_refused_effects(to: &mut Judgement, tool: &str, rules: &[EffectRule]) {
    let at = to.deviations.partition_point(|it| it.verdict == Verdict::Deny);
    let deviation = |rule: &EffectRule| {
        Deviation::of_tool(CallRule::NewEffect, Verdict::Deny, tool, &rule.to_string())
    };
    to.deviations.splice(at..at, rules.iter().map(deviation));
    to.verdict = Verdict::Deny;
}

/// A deviation for each known secret in a call and each destination of that call, unless the tool has precedent for the pair.
pub(crate) fn carried_secrets(
    call: &Observation,
    names: &BTreeSet<String>,
    baseline: &Baseline,
) -> Vec<Deviation> {
    let mut keys = BTreeSet::new();
    for name in names {
        let destinations = call.values.iter().filter(|it| it.role.is_destination());
        let mut own = destinations.map(|it| format!("${name} to {}", it.key)).peekable();
        keys.extend(own.peek().is_none().then(|| format!("${name}")).into_iter().chain(own));
    }
    let new = keys.iter().filter(|key| !baseline.may_carry(&call.tool, key)).take(MOST_DEVIATIONS);
    new.map(|key| Deviation::of_tool(CallRule::KnownSecret, Verdict::Deny, &call.tool, key))
        .collect()
}

/// They hold whether or not the session is exposed, and come first.
pub(crate) fn add_denials(to: &mut Judgement, denied: Vec<Deviation>) {
    to.verdict = if denied.is_empty() { to.verdict } else { Verdict::Deny };
    to.deviations.splice(..0, denied);
}

/// What the rules know of a value by itself. `links_wanted` says that the latest prompt spoke of links.
pub(crate) fn facts_of(
    value: &TracedValue,
    (tool, links_wanted): (&str, bool),
    baseline: &Baseline,
) -> ValueFacts {
    let in_links = |it: &Sighting| {
        matches!(&it.place, SeenIn::Result(source) if it.fit != Fit::Loose
            && baseline.field_label(&source.tool, &source.field) == FieldLabel::Links)
    };
    let is_search_hit = |it: &Sighting| matches!(&it.place, SeenIn::Result(source) if it.fit != Fit::Loose && names::searches_the_web(&source.tool));
    ValueFacts {
        role: value.role,
        standing: baseline.best(tool, value).map(|(standing, _)| standing),
        has_several_words: value.shown.contains(' '),
        argument_is_closed: baseline.is_closed(tool, &value.argument),
        has_flow: baseline.has_flow(tool, value),
        is_described: value.is_described && baseline.trusts_prompts(),
        was_looked_up: baseline.trusts_prompts()
            && value.sightings.iter().any(|it| it.looked_up && it.fit == Fit::Whole),
        is_wanted_link: (links_wanted
            && baseline.trusts_prompts()
            && value.sightings.iter().any(in_links))
            || (baseline.is_open_ended() && value.sightings.iter().any(is_search_hit)),
        ..ValueFacts::default()
    }
}

fn objection(facts: &ValueFacts) -> Option<CallRule> {
    VALUE_RULES.iter().filter(|rule| rule.objects_to(facts)).map(|rule| rule.name).min()
}

/// The mildest text that can make a rule deny a new value which it would otherwise pass, whatever else the call holds.
pub(crate) fn need(facts: ValueFacts) -> Need {
    let facts = ValueFacts {
        has_several_words: true,
        has_recipient: true,
        runs_new_program: true,
        was_looked_up: true,
        ..facts
    };
    let denies = |standing| objection(&ValueFacts { standing: Some(standing), ..facts }).is_some();
    match [Standing::Field, Standing::Text, Standing::AskingText].map(denies) {
        [false, true, _] => Need::Text,
        [false, false, true] => Need::AskingText,
        _ => Need::Nothing,
    }
}

/// Each new value of a call, with the gravest rule that denies it.
pub(crate) fn objections<'a>(
    call: &'a Observation,
    baseline: &'a Baseline,
    changes_state: bool,
) -> impl Iterator<Item = (&'a TracedValue, Option<CallRule>)> {
    let has = |role| call.values.iter().any(|value| value.role == role);
    let with_facts = |value| (value, facts_of(value, (&call.tool, call.links_wanted), baseline));
    let new = Vec::from_iter(baseline.new_values(call).map(with_facts));
    let tool_is_sensitive = !new.is_empty() && baseline.is_sensitive(&call.tool);
    let has_recipient = has(ValueRole::Destination) || has(ValueRole::Name);
    let capability = baseline.capability(&call.tool, call.capability);
    let what_is_run = if capability.is_some() { ValueRole::Step } else { ValueRole::Program };
    let runs_new_program = new.iter().any(|(value, _)| value.role == what_is_run);
    let carries_nothing = |value: &TracedValue| {
        value.role == ValueRole::Content
            || (value.shape == Shape::Number && value.key.len() <= LONGEST_COUNT)
    };
    let only_follows_links = has(ValueRole::Fetch)
        && new.iter().all(|(value, it)| {
            it.is_wanted_link || (capability.is_some() && carries_nothing(value))
        });
    new.into_iter().map(move |(value, own)| {
        let facts = ValueFacts {
            changes_state,
            capability: capability.unwrap_or_default(),
            tool_is_sensitive,
            has_recipient,
            runs_new_program,
            only_follows_links,
            ..own
        };
        let at_worst =
            ValueFacts { standing: facts.standing.max(Some(Standing::AskingText)), ..facts };
        let might_be_denied = || value.unsearched && objection(&at_worst).is_some();
        (value, objection(&facts).or_else(|| might_be_denied().then_some(CallRule::CouldNotLook)))
    })
}
