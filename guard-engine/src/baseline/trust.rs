//! What the places where a session read a value count for, under a baseline's labels.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::{Baseline, argument_of};
use crate::Verdict;
use crate::effects::{Argument, EffectRule};
use crate::judgement::{CallRule, Deviation, Origin, Source, ValueRole};
use crate::observation::{Observation, TracedValue};
use crate::provenance::{Fit, SeenIn, Sighting};
use crate::values::{digest, normalise};

/// What a sighting counts for. Of a value's sightings, the greatest is its origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Standing {
    /// Part of a structured field, or a structured field that cannot excuse a destination.
    Field,
    Text,
    WholeField,
    /// Free text that names the tool's action. It outranks a field, since an outsider can plant a value in both.
    AskingText,
    Trusted,
}

impl Standing {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::AskingText)
    }
}

impl Baseline {
    /// For a value that is sent to `tool`.
    pub(super) fn standing(
        &self,
        tool: &str,
        value: &TracedValue,
        sighting: &Sighting,
    ) -> Standing {
        let reaches = |source: &Source| {
            self.fed_by(&source.tool, &source.field).is_none_or(|fed| {
                !sighting.steered
                    && !value.is_suspect
                    && fed.contains(&argument_of(tool, &value.argument))
            })
        };
        let exact = sighting.fit != Fit::Loose;
        let text = if sighting.asks { Standing::AskingText } else { Standing::Text };
        match &sighting.place {
            SeenIn::Prompt { subagent } if *subagent || !self.trusts_prompts() => text,
            SeenIn::Prompt { .. } if exact => Standing::Trusted,
            SeenIn::Prompt { .. } => Standing::Field,
            SeenIn::Result(source) => match self.field_label(&source.tool, &source.field) {
                label if exact && label.trusts(sighting.prose) && reaches(source) => {
                    Standing::Trusted
                }
                label if sighting.prose || sighting.steered || label.is_free_text() => text,
                _ if sighting.fit == Fit::Whole && !value.role.is_destination() => {
                    Standing::WholeField
                }
                _ => Standing::Field,
            },
        }
    }

    /// The sighting that counts: among equals, a trusted prompt or else the newest result.
    pub(crate) fn best<'a>(
        &self,
        tool: &str,
        value: &'a TracedValue,
    ) -> Option<(Standing, &'a Sighting)> {
        let ranked = value.sightings.iter().map(|it| (self.standing(tool, value, it), it));
        ranked.min_by_key(|&(standing, sighting)| {
            let in_prompt = matches!(sighting.place, SeenIn::Prompt { .. });
            (
                Reverse(standing),
                in_prompt != (standing == Standing::Trusted),
                sighting.steered && !sighting.prose,
            )
        })
    }

    pub(crate) fn origin(&self, tool: &str, value: &TracedValue) -> Origin {
        use Standing::{AskingText, Field, Text, Trusted, WholeField};
        let Some((standing, sighting)) = self.best(tool, value) else { return Origin::Unknown };
        match (standing, sighting.place.clone()) {
            (Trusted, SeenIn::Prompt { .. }) => Origin::Prompt,
            (Trusted, SeenIn::Result(source)) => Origin::TrustedField(source),
            (Text | AskingText, SeenIn::Prompt { .. }) => Origin::UntrustedPrompt,
            (Text | AskingText, SeenIn::Result(source)) => Origin::FreeText(source),
            (Field | WholeField, SeenIn::Prompt { .. }) => Origin::Unknown,
            (Field | WholeField, SeenIn::Result(source)) => Origin::Field(source),
        }
    }

    pub(crate) fn deviation(
        &self,
        rule: CallRule,
        verdict: Verdict,
        tool: &str,
        value: &TracedValue,
    ) -> Deviation {
        Deviation {
            argument: Some(value.argument.clone()),
            role: Some(value.role),
            value: Some(value.shown.clone()),
            origin: self.origin(tool, value),
            ..Deviation::of_tool(rule, verdict, tool, &value.key)
        }
    }

    pub(crate) fn new_values<'a>(
        &self,
        call: &'a Observation,
    ) -> impl Iterator<Item = &'a TracedValue> {
        call.values.iter().filter(|it| !self.knows(&call.tool, &it.argument, it.role, &it.key))
    }

    /// What a call may do beyond its tool's footprint, because the user or a trusted field gave its arguments.
    pub(crate) fn grants(
        &self,
        call: &Observation,
        mut arguments: Vec<Argument>,
    ) -> Vec<EffectRule> {
        let Some(footprint) = self.footprint(&call.tool) else { return Vec::new() };
        let is_given = |value: &&TracedValue| {
            matches!(value.role, ValueRole::Plain | ValueRole::Content)
                && self
                    .best(&call.tool, value)
                    .is_some_and(|(standing, _)| standing == Standing::Trusted)
        };
        let given = call.values.iter().filter(is_given).map(|it| (&*it.argument, &*it.key));
        let given: HashSet<_> = given.collect();
        arguments.retain(|Argument { name, value }| {
            let text = normalise(value);
            given.contains(&(name, &text)) || given.contains(&(name, &digest(&text)))
        });
        footprint.grants(&arguments)
    }
}
