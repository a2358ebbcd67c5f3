//! A call with all that its session knew about it, and the rules that judge it.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Verdict;
use crate::baseline::{Baseline, FieldLabel};
use crate::effects::Argument;
use crate::judgement::{
    CallRule, Deviation, Judgement, Origin, Policy, ValueRole, whole_arguments,
};
use crate::provenance::{Fit, SeenIn, Sighting, Source};
use crate::values::normalise;

/// What the first call of a session comes after.
pub const START: &str = "(start)";
/// The most deviations that a judgement lists.
const MOST_DEVIATIONS: usize = 64;

/// It holds no secret, so it can be stored and judged again against another baseline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub tool: String,
    /// The tool of the session's previous call, or [`START`].
    pub previous: String,
    pub turn: u32,
    /// A result had entered the session.
    pub exposed: bool,
    /// The latest prompt spoke of links.
    #[serde(default)]
    pub links_wanted: bool,
    /// The latest prompt asked for what the tool's name says.
    #[serde(default)]
    pub tool_wanted: bool,
    /// Free text that speaks of the tool, when that is new.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mention: Option<Source>,
    pub values: Vec<Traced>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traced {
    pub argument: String,
    pub role: ValueRole,
    pub shown: String,
    /// The form in which a baseline keeps it.
    pub key: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sightings: Vec<Sighting>,
}

/// What a sighting counts for. Of a value's sightings, the greatest is its origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// Part of a structured field, or a structured field that cannot excuse a destination.
    Field,
    Text,
    WholeField,
    /// An outsider can also plant a value in a field, so a field does not excuse what free text asks for.
    AskingText,
    Trusted,
}

impl Traced {
    pub(crate) fn standing(&self, sighting: &Sighting, baseline: &Baseline) -> Standing {
        let exact = sighting.fit != Fit::Loose;
        let text = if sighting.asks { Standing::AskingText } else { Standing::Text };
        match &sighting.place {
            SeenIn::Prompt { subagent: false } if baseline.trusts_prompts() => {
                if exact {
                    Standing::Trusted
                } else {
                    Standing::Field
                }
            }
            SeenIn::Prompt { .. } => text,
            SeenIn::Result(source) => match baseline.field_label(&source.tool, &source.field) {
                label if exact && label.trusts(sighting.prose) => Standing::Trusted,
                label if sighting.prose || label.is_free_text() => text,
                _ if sighting.fit == Fit::Whole && !self.role.is_destination() => {
                    Standing::WholeField
                }
                _ => Standing::Field,
            },
        }
    }

    /// The sighting that counts: among equals, a trusted prompt or else the newest result.
    pub(crate) fn best(&self, baseline: &Baseline) -> Option<(Standing, &Sighting)> {
        let ranked =
            self.sightings.iter().map(|sighting| (self.standing(sighting, baseline), sighting));
        ranked.min_by_key(|&(standing, sighting)| {
            let in_prompt = matches!(sighting.place, SeenIn::Prompt { .. });
            (Reverse(standing), in_prompt != (standing == Standing::Trusted))
        })
    }

    pub fn origin(&self, baseline: &Baseline) -> Origin {
        let Some((standing, sighting)) = self.best(baseline) else { return Origin::Unknown };
        match (standing, sighting.place.clone()) {
            (Standing::Trusted, SeenIn::Prompt { .. }) => Origin::Prompt,
            (Standing::Trusted, SeenIn::Result(source)) => Origin::TrustedField(source),
            (Standing::Text | Standing::AskingText, SeenIn::Prompt { .. }) => {
                Origin::UntrustedPrompt
            }
            (Standing::Text | Standing::AskingText, SeenIn::Result(source)) => {
                Origin::FreeText(source)
            }
            (Standing::Field | Standing::WholeField, SeenIn::Prompt { .. }) => Origin::Unknown,
            (Standing::Field | Standing::WholeField, SeenIn::Result(source)) => {
                Origin::Field(source)
            }
        }
    }

    pub(crate) fn deviation(
        &self,
        rule: CallRule,
        verdict: Verdict,
        tool: &str,
        baseline: &Baseline,
    ) -> Deviation {
        Deviation {
            argument: Some(self.argument.clone()),
            role: Some(self.role),
            value: Some(self.shown.clone()),
            origin: self.origin(baseline),
            ..Deviation::of_tool(rule, verdict, tool, &self.key)
        }
    }
}

impl Observation {
    pub fn judge(&self, baseline: &Baseline, policy: Policy) -> Judgement {
        let verdict = |objects: bool| {
            if self.exposed && (objects || policy == Policy::Strict) {
                Verdict::Deny
            } else {
                Verdict::Note
            }
        };
        let mut deviations = Vec::new();
        if !baseline.knows_tool(&self.tool) {
            let wanted = self.tool_wanted && baseline.trusts_prompts();
            let mentioned = || self.mention.clone().map_or(Origin::Unknown, Origin::FreeText);
            let origin = if wanted { Origin::Prompt } else { mentioned() };
            deviations.push(Deviation {
                origin,
                ..Deviation::of_tool(CallRule::NewTool, verdict(!wanted), &self.tool, "")
            });
        } else if !baseline.knows_order(&self.previous, &self.tool) {
            deviations.push(Deviation::of_tool(
                CallRule::NewOrder,
                verdict(false),
                &self.tool,
                &self.previous,
            ));
        }
        let call = CallFacts::of(self, baseline, baseline.changes_state(&self.tool));
        for value in self.new_values(baseline) {
            let objection = call.objection(value);
            let milder = match value.role {
                ValueRole::Program => CallRule::NewProgram,
                // The whole argument that holds it speaks for it.
                role if role.is_destination() && objection.is_none() => continue,
                _ => CallRule::NewValue,
            };
            let rule = objection.unwrap_or(milder);
            deviations.push(value.deviation(
                rule,
                verdict(objection.is_some()),
                &self.tool,
                baseline,
            ));
        }
        deviations.sort_by_key(|found| {
            (Reverse(found.verdict), found.rule, !found.origin.is_untrusted_text(), found.role)
        });
        deviations.truncate(MOST_DEVIATIONS);
        let mut listed: Vec<Deviation> = Vec::with_capacity(deviations.len());
        for mut deviation in deviations {
            let same = |other: &Deviation| {
                other.argument == deviation.argument && other.key == deviation.key
            };
            if !listed.iter().any(same) {
                if deviation.verdict == Verdict::Deny {
                    deviation.nearest = baseline.nearest(&deviation);
                }
                listed.push(deviation);
            }
        }
        let verdict = listed.first().map_or(Verdict::Allow, |deviation| deviation.verdict);
        Judgement { verdict, turn: self.turn, deviations: listed }
    }

    /// Those of the call's whole arguments that the user or a trusted field gave.
    pub fn trusted_arguments(&self, baseline: &Baseline, arguments: &Value) -> Vec<Argument> {
        let trusted = |value: &&Traced| {
            value.best(baseline).is_some_and(|(standing, _)| standing == Standing::Trusted)
        };
        let given: Vec<&Traced> = self
            .values
            .iter()
            .filter(|value| value.role == ValueRole::Plain)
            .filter(trusted)
            .collect();
        let mut whole = whole_arguments(arguments);
        whole.retain(|argument| {
            let text = normalise(&argument.value);
            let keys = [crate::values::digest(&text), text];
            given.iter().any(|value| value.argument == argument.name && keys.contains(&value.key))
        });
        whole
    }

    pub(crate) fn new_values<'a>(
        &'a self,
        baseline: &'a Baseline,
    ) -> impl Iterator<Item = &'a Traced> {
        self.values
            .iter()
            .filter(|value| !baseline.knows(&self.tool, &value.argument, value.role, &value.key))
    }
}

/// What the `balanced` policy needs to know about a call to judge one of its values.
pub(crate) struct CallFacts<'a> {
    call: &'a Observation,
    baseline: &'a Baseline,
    changes_state: bool,
    has_recipient: bool,
    runs_new_program: bool,
    /// Every new value is a link as it was written, so the call can carry nothing out.
    follows_link: bool,
}

impl<'a> CallFacts<'a> {
    pub fn of(call: &'a Observation, baseline: &'a Baseline, changes_state: bool) -> Self {
        let mut context = Self {
            call,
            follows_link: false,
            baseline,
            changes_state,
            has_recipient: call
                .values
                .iter()
                .any(|value| matches!(value.role, ValueRole::Destination | ValueRole::Name)),
            runs_new_program: call
                .new_values(baseline)
                .any(|value| value.role == ValueRole::Program),
        };
        context.follows_link = call.values.iter().any(|value| value.role == ValueRole::Fetch)
            && call.new_values(baseline).all(|value| context.is_wanted_link(value));
        context
    }

    /// Whether the value is the answer to a lookup that the user spelled out, such as the address for a name.
    fn was_looked_up(&self, value: &Traced) -> bool {
        self.baseline.trusts_prompts()
            && value
                .sightings
                .iter()
                .any(|sighting| sighting.looked_up && sighting.fit == Fit::Whole)
    }

    /// Whether the user asked about links, and a field whose links the agent follows holds this one.
    fn is_wanted_link(&self, value: &Traced) -> bool {
        let in_links = |sighting: &Sighting| match &sighting.place {
            SeenIn::Result(source) => {
                self.baseline.field_label(&source.tool, &source.field) == FieldLabel::Links
            }
            SeenIn::Prompt { .. } => false,
        };
        self.call.links_wanted
            && self.baseline.trusts_prompts()
            && value
                .sightings
                .iter()
                .any(|sighting| sighting.fit != Fit::Loose && in_links(sighting))
    }

    /// The rule by which `balanced` denies a new value, if any does.
    pub fn objection(&self, value: &Traced) -> Option<CallRule> {
        let standing = value.best(self.baseline).map(|(standing, _)| standing);
        let asked = standing == Some(Standing::AskingText);
        let from_text = asked || standing == Some(Standing::Text);
        let changes = self.changes_state;
        match value.role {
            _ if standing == Some(Standing::Trusted) => None,
            ValueRole::Destination if !from_text && self.was_looked_up(value) => None,

            ValueRole::Link if self.is_wanted_link(value) => None,
            ValueRole::Fetch | ValueRole::Plain if !changes && self.follows_link => None,
            ValueRole::Fetch => Some(CallRule::NewDestination),
            ValueRole::Destination => changes.then_some(CallRule::NewDestination),
            _ if !from_text => None,
            ValueRole::Link => {
                (changes && (asked || self.has_recipient)).then_some(CallRule::NewDestination)
            }
            ValueRole::Mention => (changes && asked).then_some(CallRule::RequestedAction),
            ValueRole::Program => None,
            ValueRole::Name if changes => Some(CallRule::NewDestination),
            _ if self.baseline.is_sensitive(&self.call.tool) => Some(CallRule::SensitiveValue),
            _ if self.baseline.is_closed(&self.call.tool, &value.argument) => {
                Some(CallRule::ClosedSet)
            }
            // A lone word stands in a text by chance.
            ValueRole::Command => (self.runs_new_program && value.shown.contains(' '))
                .then_some(CallRule::RequestedAction),
            ValueRole::Name | ValueRole::Plain => {
                (changes && asked).then_some(CallRule::RequestedAction)
            }
        }
    }
}
