//! What approving one deviation adds to a baseline.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::baseline::Baseline;
use crate::effects::{Effect, EffectRule, Footprint};
use crate::judgement::Deviation;
use crate::redact;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approvable {
    Call(Deviation),
    /// Of a tool or, without one, of the runtime.
    Effect {
        tool: Option<String>,
        effect: Effect,
    },
    /// The same, with nothing generalised. Under a profile, a wider rule would open what that has closed.
    Rule {
        tool: Option<String>,
        rule: EffectRule,
    },
}

impl Approvable {
    /// `None` under a fixed rule, and for a target that no rule can name or that holds a secret.
    pub fn of_effect(tool: Option<&str>, effect: &Effect) -> Option<Self> {
        let target = effect.target.to_string();
        let possible = redact::name(&target) == target && !rules(effect).is_empty();
        possible.then(|| Self::Effect { tool: tool.map(str::to_owned), effect: effect.clone() })
    }

    pub fn apply(&self, baseline: &mut Baseline) {
        match self {
            Self::Call(deviation) => baseline.approve(deviation),
            Self::Rule { tool, rule } => {
                _ = baseline.footprint_mut(tool.as_deref()).insert(rule.clone())
            }
            Self::Effect { tool, effect } => {
                _ = baseline.approve_effect(tool.as_deref(), effect, &[])
            }
        }
    }
}

fn rules(effect: &Effect) -> Footprint {
    let mut rules = Footprint::default();
    rules.approve(effect, &[]);
    rules
}

impl fmt::Display for Approvable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(deviation) => deviation.fmt(f),
            Self::Rule { tool, rule } => {
                write!(f, "new_effect: {} may {rule}", tool.as_deref().unwrap_or("the runtime"))
            }
            Self::Effect { tool, effect } => {
                let rules: Vec<_> = rules(effect).rules().map(String::from).collect();
                let owner = tool.as_deref().unwrap_or("the runtime");
                write!(f, "{}: {owner} may {}", effect.ruling.name(), rules.join(" and "))
            }
        }
    }
}
