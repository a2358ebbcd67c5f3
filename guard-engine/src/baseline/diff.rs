//! How two sets of baselines differ, and which differences let an agent do more.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Baseline, Baselines, FieldLabel, Tool, Values};
use crate::capability::Capability;
use crate::effects::Footprint;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub agent: String,
    /// Such as `destination` or `tool send_mail argument to`.
    pub subject: String,
    pub old: Option<String>,
    pub new: Option<String>,
    /// Something that was denied may now be allowed.
    pub widens: bool,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, what) = match (&self.old, &self.new) {
            (Some(old), Some(new)) => ('~', format!("{old} → {new}")),
            (Some(old), None) => ('-', format!("{old:?}")),
            (None, new) => ('+', format!("{:?}", new.as_deref().unwrap_or_default())),
        };
        write!(f, "{sign} {}: {} {what}", self.agent.escape_debug(), self.subject.escape_debug())?;
        f.write_str(if self.widens { "  (widens)" } else { "" })
    }
}

pub fn diff(old: &Baselines, new: &Baselines) -> Vec<Difference> {
    let mut changes = Vec::new();
    for (agent, before, after) in pairs(old, new, &Baseline::without_precedent()) {
        let mut diff = Diff { agent, changes: &mut changes };
        diff.items(
            "agent",
            old.get_key_value(agent).map(|(name, _)| name),
            new.get_key_value(agent).map(|(name, _)| name),
        );
        diff.baseline(before, after);
    }
    changes
}

/// Every key of either map, with `absent` where one lacks it.
fn pairs<'a, T>(
    old: &'a BTreeMap<String, T>,
    new: &'a BTreeMap<String, T>,
    absent: &'a T,
) -> impl Iterator<Item = (&'a String, &'a T, &'a T)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter()
        .map(move |key| (key, old.get(key).unwrap_or(absent), new.get(key).unwrap_or(absent)))
}

struct Diff<'a> {
    agent: &'a str,
    changes: &'a mut Vec<Difference>,
}

impl Diff<'_> {
    fn baseline(&mut self, old: &Baseline, new: &Baseline) {
        let baselines = [old, new];
        let (old, new) = (&old.precedent, &new.precedent);
        self.label("trust_prompts", old.trust_prompts, new.trust_prompts, new.trust_prompts);
        self.label("open_ended", old.open_ended, new.open_ended, true);
        self.label("any_tool", old.any_tool, new.any_tool, new.any_tool);
        self.items("destination", &old.destinations, &new.destinations);
        self.items("tool", old.tools.keys(), new.tools.keys());
        for (name, before, after) in pairs(&old.tools, &new.tools, &Tool::default()) {
            if new.tools.contains_key(name) {
                self.tool(name, before, after, baselines);
            }
        }
        for (name, before, after) in pairs(&old.definitions, &new.definitions, &BTreeSet::new()) {
            let subject = format!("tool {name} definition");
            // Without a pin, any definition passes.
            after
                .difference(before)
                .for_each(|pin| self.push(&subject, None, Some(pin), !before.is_empty()));
            before
                .difference(after)
                .for_each(|pin| self.push(&subject, Some(pin), None, after.is_empty()));
        }
        for (name, before, after) in pairs(&old.secrets, &new.secrets, &BTreeSet::new()) {
            self.items(&format!("tool {name} secret"), before, after);
        }
        self.effects("runtime effect", &old.runtime_effects, &new.runtime_effects);
        for (name, before, after) in pairs(&old.effects, &new.effects, &Footprint::default()) {
            self.effects(&format!("tool {name} effect"), before, after);
        }
    }

    /// Labels are compared as they apply, so that one which is left to its default hides no change.
    fn tool(&mut self, name: &str, old: &Tool, new: &Tool, baselines: [&Baseline; 2]) {
        let subject = |part: &str| format!("tool {name} {part}");
        self.guard(&subject("changes_state"), baselines.map(|it| it.changes_state(name)));
        self.guard(&subject("sensitive"), baselines.map(|it| it.is_sensitive(name)));
        if let [Some(before), Some(after)] =
            baselines.map(|it| it.capability(name, Capability::of_name(name)))
            && old.can != new.can
        {
            self.label(&subject("can"), before, after, after < before);
        }
        let [before, after] = [old, new].map(|it| it.lists_tools == Some(true));
        self.label(&subject("lists_tools"), before, after, after);
        self.items(&subject("target"), &old.targets, &new.targets);
        self.items(&subject("after"), &old.after, &new.after);
        self.items(&subject("program"), &old.programs, &new.programs);
        for (argument, before, after) in pairs(&old.arguments, &new.arguments, &Values::default()) {
            let closed = baselines.map(|it| it.is_closed(name, argument));
            self.guard(&subject(&format!("argument {argument} closed")), closed);
            self.items(&subject(&format!("argument {argument}")), &before.values, &after.values);
            let [before, after] =
                [before, after].map(|it| Vec::from_iter(it.flows.iter().map(ToString::to_string)));
            self.items(&subject(&format!("argument {argument} flow")), &before, &after);
        }
        let trust = |label| match label {
            FieldLabel::FreeText => 0,
            FieldLabel::Structured => 1,
            FieldLabel::Links => 2,
            FieldLabel::TrustedValue => 3,
            FieldLabel::Trusted => 4,
        };
        for (field, ..) in pairs(&old.fields, &new.fields, &FieldLabel::default()) {
            let [before, after] = baselines.map(|it| it.field_label(name, field));
            let feeds = subject(&format!("field {field} feeds"));
            match baselines.map(|it| it.fed_by(name, field)) {
                [Some(old), Some(new)] => self.items(&feeds, old, new),
                [old, new] if before == after => {
                    let reach = |fed: Option<_>| {
                        if fed.is_some() { "some arguments" } else { "any argument" }
                    };
                    self.label(&feeds, reach(old), reach(new), new.is_none());
                }
                _ => {}
            }
            self.label(
                &subject(&format!("field {field}")),
                before,
                after,
                trust(after) > trust(before) || after == FieldLabel::Links,
            );
        }
    }

    fn effects(&mut self, subject: &str, old: &Footprint, new: &Footprint) {
        let [before, after] =
            [old, new].map(|footprint| footprint.rules().collect::<BTreeSet<_>>());
        before.difference(&after).for_each(|rule| self.push(subject, Some(rule), None, false));
        after
            .difference(&before)
            .for_each(|rule| self.push(subject, None, Some(rule), !old.covers(rule)));
    }

    fn items<'i, I: IntoIterator<Item = &'i String>>(&mut self, subject: &str, old: I, new: I) {
        let [old, new] = [old, new].map(BTreeSet::from_iter);
        old.difference(&new).for_each(|item| self.push(subject, Some(item), None, false));
        new.difference(&old).for_each(|item| self.push(subject, None, Some(item), true));
    }

    /// A label that makes the policy stricter when it is true.
    fn guard(&mut self, subject: &str, [old, new]: [bool; 2]) {
        self.label(subject, old, new, !new);
    }

    fn label<T: PartialEq + ToString>(&mut self, subject: &str, old: T, new: T, widens: bool) {
        if old != new {
            self.push(subject, Some(&old), Some(&new), widens);
        }
    }

    fn push<T: ToString>(&mut self, subject: &str, old: Option<&T>, new: Option<&T>, widens: bool) {
        let (old, new) = (old.map(T::to_string), new.map(T::to_string));
        self.changes.push(Difference {
            agent: self.agent.to_owned(),
            subject: subject.to_owned(),
            old,
            new,
            widens,
        });
    }
}
