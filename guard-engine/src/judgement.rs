//! What the engine says about a call.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Verdict;
use crate::any_case::any_case;
use crate::ids::CallId;
pub use crate::values::ValueRole;
use crate::values::fingerprint;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum Policy {
    /// Also asks where a new value came from
    #[default]
    Balanced,
    /// Denies any new tool, argument value or order
    Strict,
}

any_case!(Policy);

/// From the gravest to the mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallRule {
    /// It carries a secret of the agent's environment.
    KnownSecret,
    NewTool,
    NewDestination,
    /// Free text supplied a value to a tool labelled sensitive.
    SensitiveValue,
    /// Free text supplied a value to an argument labelled closed.
    ClosedSet,
    /// Free text asked for the tool's action and supplied its value.
    RequestedAction,
    /// Nobody asked for an operation, or for a guarded file.
    NewOperation,
    /// A limit or a loss kept the guard from seeing whether another rule denies the call.
    CouldNotLook,
    /// The kernel denied one of its effects when the call was last made.
    NewEffect,
    ChangedDefinition,
    NewProgram,
    NewValue,
    NewOrder,
}

impl CallRule {
    pub fn name(self) -> &'static str {
        match self {
            Self::KnownSecret => "known_secret",
            Self::NewTool => "new_tool",
            Self::NewDestination => "new_destination",
            Self::SensitiveValue => "sensitive_value",
            Self::ClosedSet => "closed_set",
            Self::RequestedAction => "requested_action",
            Self::NewOperation => "new_operation",
            Self::CouldNotLook => "could_not_look",
            Self::NewEffect => "new_effect",
            Self::ChangedDefinition => "changed_definition",
            Self::NewProgram => "new_program",
            Self::NewValue => "new_value",
            Self::NewOrder => "new_order",
        }
    }

    /// What the rule objects to, in words that repeat nothing an outsider wrote.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::KnownSecret => {
                "it holds the value of a secret variable, where the variable's name would do"
            }
            Self::NewTool => "this agent has never called this tool",
            Self::NewDestination => {
                "neither the user nor a trusted field gave this new destination"
            }
            Self::SensitiveValue => "a value for this sensitive tool came from untrusted text",
            Self::ClosedSet => "untrusted text supplied a value outside the argument's usual set",
            Self::RequestedAction => "untrusted text asked for this action and supplied its value",
            Self::NewOperation => "this agent has never done this, and the user did not ask for it",
            Self::CouldNotLook => {
                "part of the call, or of what its session has read, could not be searched: send less at once, or start a new session"
            }
            Self::NewEffect => "when it last ran, it did something that has no precedent",
            Self::ChangedDefinition => "the tool's definition has changed",
            Self::NewProgram => "this tool has never run this program",
            Self::NewValue => "an argument has a value without precedent",
            Self::NewOrder => "this agent has never made its calls in this order",
        }
    }
}

/// A field of one result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The id of the call that returned the result.
    pub result: CallId,
    pub tool: String,
    pub field: String,
    /// The value with the text around it, without secrets.
    pub quote: String,
}

/// Where a session met an argument value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Origin {
    Prompt,
    TrustedField(Source),
    /// A structured field that is not labelled trusted.
    Field(Source),
    /// An outsider may have written this, so the story starts here.
    FreeText(Source),
    UntrustedPrompt,
    #[default]
    Unknown,
}

impl Origin {
    pub fn source(&self) -> Option<&Source> {
        match self {
            Self::TrustedField(source) | Self::Field(source) | Self::FreeText(source) => {
                Some(source)
            }
            Self::Prompt | Self::UntrustedPrompt | Self::Unknown => None,
        }
    }

    pub fn is_trusted(&self) -> bool {
        matches!(self, Self::Prompt | Self::TrustedField(_))
    }

    pub fn is_untrusted_text(&self) -> bool {
        matches!(self, Self::FreeText(_) | Self::UntrustedPrompt)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, source) = match self {
            Self::Prompt => return f.write_str("the prompt"),
            Self::UntrustedPrompt => return f.write_str("an untrusted prompt"),
            Self::Unknown => return f.write_str("nothing that the session read"),
            Self::TrustedField(source) => ("trusted field", source),
            Self::Field(source) => ("field", source),
            Self::FreeText(source) => ("free text", source),
        };
        let [field, tool, result] =
            [&*source.field, &source.tool, &source.result].map(|text| text.escape_debug());
        write!(f, "{kind} {field} of {tool} ({result})")
    }
}

/// Something about a call that has no precedent. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deviation {
    pub rule: CallRule,
    pub verdict: Verdict,
    pub tool: String,
    /// Present when the deviation is about one argument.
    pub argument: Option<String>,
    pub role: Option<ValueRole>,
    /// For people. For a new order it is the tool that came before.
    pub value: Option<String>,
    /// The value as the baseline would keep it.
    pub key: String,
    pub origin: Origin,
    /// The precedents that resemble it most.
    pub nearest: Vec<String>,
}

impl Deviation {
    pub(crate) fn of_tool(rule: CallRule, verdict: Verdict, tool: &str, key: &str) -> Self {
        Self {
            rule,
            verdict,
            tool: tool.to_owned(),
            argument: None,
            role: None,
            value: (!key.is_empty()).then(|| key.to_owned()),
            key: key.to_owned(),
            origin: Origin::Unknown,
            nearest: Vec::new(),
        }
    }

    pub(crate) fn names_credential(&self) -> bool {
        self.role == Some(ValueRole::GuardedFile)
            && crate::guarded_files::find(&self.key).is_some_and(|it| it.is_credential)
    }

    /// The same for every repeat of this deviation, in any session.
    pub fn fold_key(&self) -> String {
        let parts = (self.rule.name(), &self.tool, &self.argument, &self.key);
        fingerprint(&serde_json::json!(parts).to_string())
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.rule.name(), self.tool.escape_debug())?;
        match (&self.argument, &self.value) {
            (Some(argument), Some(value)) if self.rule == CallRule::CouldNotLook => {
                write!(
                    f,
                    " {}={value:?}, which text that could not be searched may hold",
                    argument.escape_debug()
                )
            }
            (Some(argument), Some(value)) => {
                write!(f, " {}={value:?}, from {}", argument.escape_debug(), self.origin)
            }
            (None, Some(secret)) if self.rule == CallRule::KnownSecret => {
                write!(f, " with {}", secret.escape_debug())
            }
            (None, Some(previous)) if self.rule == CallRule::NewOrder => {
                write!(f, " after {}", previous.escape_debug())
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Judgement {
    pub verdict: Verdict,
    pub turn: u32,
    /// The one that decided comes first.
    pub deviations: Vec<Deviation>,
}

impl Judgement {
    pub(crate) fn allow(turn: u32) -> Self {
        Self { verdict: Verdict::Allow, turn, deviations: Vec::new() }
    }

    pub fn rule(&self) -> Option<CallRule> {
        self.deviations.first().map(|deviation| deviation.rule)
    }

    /// The result that supplied the value which decided or, failing that, any other new value.
    pub fn source(&self) -> Option<&Source> {
        let origins = || self.deviations.iter().map(|deviation| &deviation.origin);
        let deciding = origins().next().and_then(Origin::source);
        deciding
            .or_else(|| {
                origins().filter(|origin| origin.is_untrusted_text()).find_map(Origin::source)
            })
            .or_else(|| origins().find_map(Origin::source))
    }

    /// The same for every call that is denied for the same deviations.
    pub fn key(&self) -> Option<String> {
        let first = self.deviations.first()?;
        let alike = self.deviations.iter().filter(|deviation| deviation.rule == first.rule);
        let keys: String = alike.map(Deviation::fold_key).collect();
        Some(fingerprint(&keys))
    }

    /// For the model. It never repeats the arguments.
    pub fn reason(&self) -> Option<String> {
        self.rule().map(|rule| format!("{}: {}", rule.name(), rule.explanation()))
    }
}
