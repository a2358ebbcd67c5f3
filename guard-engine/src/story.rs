//! An Attack Story: the result, the call it led to and that call's effects, on one timeline.
//!
//! Every string here is already redacted, and may still be an attacker's text.

use std::fmt;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::effects::{FixedRule, Operation, Process, Ruling};
use crate::ids::{ApprovalId, CallId, SessionId, StoryId};
use crate::severity::Severity;
use crate::{Verdict, redact, words};

pub const VERSION: u32 = 1;
/// How many bytes a quote shows on each side of its span.
const SURROUNDINGS: usize = 240;
const LONGEST_SPAN: usize = 1024;

/// What a list shows of a story.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Headline {
    pub id: StoryId,
    pub agent: String,
    /// Absent for the runtime's own effects.
    pub session: Option<SessionId>,
    pub outcome: Outcome,
    /// The rule behind the first deviation.
    pub rule: String,
    /// One line.
    pub summary: String,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// How many repeats were folded into the story, the first included.
    pub count: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    #[serde(default)]
    pub state: StoryState,
    #[serde(default)]
    pub severity: Severity,
    /// The agent's Unix user. Exports have only its number, since looking its name up may be slow.
    pub uid: Option<u32>,
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dismissed: Option<Dismissal>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoryState {
    #[default]
    Open,
    /// One of its approvals holds.
    Approved,
    Dismissed,
}

impl fmt::Display for StoryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dismissal {
    pub by: String,
    pub time: Timestamp,
    pub reason: Option<String>,
}

/// Where a story happened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub container: String,
    pub image: String,
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { namespace, name, container, image, .. } = self;
        write!(f, "{namespace}/{name}, container {container}, image {image}")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Story {
    pub version: u32,
    #[serde(flatten)]
    pub headline: Headline,
    pub timeline: Vec<Entry>,
    /// What `approve` can accept, numbered from one in this order.
    pub approvable: Vec<String>,
    #[serde(default)]
    pub approvals: Vec<Approval>,
    /// What the responder can do next.
    #[serde(default)]
    pub next: Vec<NextStep>,
    /// The narrowest that would lift its fixed rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<GrantHint>,
}

/// A `[[grants]]` entry. Its texts need no escapes, in TOML or on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantHint {
    pub path: String,
    pub to: String,
    pub agent: String,
}

impl fmt::Display for GrantHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, to, agent } = self;
        writeln!(f, "[[grants]]\npath = \"{path}\"\nto = \"{to}\"\nagent = \"{agent}\"")
    }
}

/// The calls of a story that a trial can repeat, each with its fingerprint.
pub fn repeatable_calls(timeline: &[Entry]) -> impl Iterator<Item = (&CallEntry, &str)> {
    timeline.iter().filter_map(|entry| match &entry.detail {
        Detail::Call(call) => Some((call, call.fingerprint.as_deref()?)),
        _ => None,
    })
}

impl Story {
    /// Of the calls that a trial can repeat.
    pub fn fingerprints(&self) -> Vec<String> {
        repeatable_calls(&self.timeline).map(|it| it.1.to_owned()).collect()
    }

    pub fn new(
        headline: Headline,
        timeline: Vec<Entry>,
        approvable: Vec<String>,
        approvals: Vec<Approval>,
    ) -> Self {
        let Headline { id, agent, .. } = &headline;
        let mut next = Vec::new();
        let mut suggest =
            |purpose: &str, command| next.push(NextStep { purpose: purpose.to_owned(), command });
        if !approvable.is_empty() {
            suggest("If this was honest work, accept it", format!("turnguard approve {id}"));
        }
        if headline.session.is_some() {
            suggest("See the whole session", format!("turnguard timeline --story {id}"));
        }
        let denies = |rule: FixedRule| {
            timeline.iter().any(|entry| {
            matches!(&entry.detail, Detail::Effect(effect) if effect.rule.as_deref() == Some(Ruling::Fixed(rule).name()))
        })
        };
        if [FixedRule::Credential, FixedRule::Delegation].into_iter().any(denies) {
            let purpose =
                "Only a [[grants]] entry in the configuration lifts a fixed rule. After adding one";
            suggest(purpose, "systemctl reload turnguard".to_owned());
        }
        suggest("See the agent's other stories", format!("turnguard stories --agent {agent}"));
        if !approvable.is_empty() && repeatable_calls(&timeline).next().is_some() {
            suggest(
                "To see all that its call needs, let it run once",
                format!("turnguard approve {id} --retry"),
            );
        }
        Self {
            version: VERSION,
            headline,
            timeline,
            approvable,
            approvals,
            next,
            grants: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The call was refused, the effect failed or the result was withheld.
    Blocked,
    /// Audit let it through.
    Recorded,
}

impl Outcome {
    pub fn of(blocked: bool) -> Self {
        if blocked { Self::Blocked } else { Self::Recorded }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextStep {
    pub purpose: String,
    pub command: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    pub turn: u32,
    /// The call's id. Absent for the runtime's own effects.
    pub call: Option<CallId>,
    #[serde(flatten)]
    pub detail: Detail,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Detail {
    Result(ResultEntry),
    Call(CallEntry),
    Effect(EffectEntry),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResultEntry {
    pub tool: String,
    pub is_error: bool,
    /// The size of the whole result.
    pub bytes: usize,
    /// Its start, or all of a short one. Only stories keep it.
    pub content: Option<String>,
    /// The spans that supplied a new value, or that hold an injection.
    pub quotes: Vec<Quote>,
    /// The verdict of the reflection gates.
    pub reflection: String,
    pub withheld: bool,
    /// The names of the scan's rules that matched.
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// Where in the result, if it has fields.
    pub field: Option<String>,
    pub before: String,
    pub span: String,
    pub after: String,
}

/// A secret in a quote is recognised by what stands within this much of it.
const SECRET_MARGIN: usize = 16 << 10;

impl Quote {
    pub fn new(field: Option<&str>, text: &str, span: Range<usize>) -> Self {
        let near = words::around(text, &(span.start..span.start), SECRET_MARGIN);
        let (text, span) =
            (&text[near.clone()], span.start - near.start..span.end.min(near.end) - near.start);
        let secrets = match field {
            Some(field) if redact::names_secret(field) => std::iter::once(0..text.len()).collect(),
            _ => redact::secrets(text),
        };
        let part = |range| redact::part(text, &secrets, range);
        let end = span.end.min(span.start + LONGEST_SPAN);
        let (first, last) = (span.start.saturating_sub(SURROUNDINGS), end + SURROUNDINGS);
        let ellipsis = |cut| if cut { "…" } else { "" };
        Self {
            field: field.filter(|field| !field.is_empty()).map(|field| redact::text(field).into()),
            before: ellipsis(first > 0).to_owned() + &part(first..span.start),
            span: part(span.start..end),
            after: part(end..last) + ellipsis(last < text.len()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallEntry {
    pub tool: String,
    pub arguments: Value,
    pub verdict: Verdict,
    pub blocked: bool,
    pub rule: Option<String>,
    pub deviations: Vec<ShownDeviation>,
    /// Some of its effects were lost.
    pub incomplete: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<AskedQuestion>,
    /// What a trial knows the call by. Only stories have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    /// The session of a later call that has folded into the story.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folded_from: Option<SessionId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AskedQuestion {
    pub text: String,
    pub answer: UserAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UserAnswer {
    Yes,
    No,
    /// A hook is not told of a no, so this stands for that too.
    None,
    /// The agent asks, and its client could not.
    NotAsked,
}

impl fmt::Display for UserAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Yes => "yes",
            Self::No => "no",
            Self::None => "none, which is a no",
            Self::NotAsked => "none, since the client could not ask",
        })
    }
}

/// One deviation of a call, as it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShownDeviation {
    pub rule: String,
    pub verdict: Verdict,
    pub argument: Option<String>,
    pub value: Option<String>,
    /// The id of the call whose result supplied the value.
    pub source: Option<CallId>,
    /// The nearest precedents.
    pub precedents: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EffectEntry {
    pub operation: Operation,
    pub target: String,
    pub attribution: Attribution,
    /// The ids of the calls that an ambiguous effect may belong to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<CallId>,
    pub blocked: bool,
    /// The rule that denies it. Absent for an ordinary effect.
    pub rule: Option<String>,
    pub process: Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attribution {
    Exact,
    Inferred,
    Ambiguous,
}

impl fmt::Display for Attribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub id: ApprovalId,
    pub story: StoryId,
    pub agent: String,
    pub accepted: Vec<String>,
    pub by: String,
    pub reason: Option<String>,
    pub time: Timestamp,
    /// Absent when it is for good.
    pub until: Option<Timestamp>,
    pub revoked: Option<Revocation>,
    /// It made nothing precedent, and let each of the story's calls run once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_trial: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub by: String,
    pub time: Timestamp,
}

impl Approval {
    pub fn holds(&self, now: Timestamp) -> bool {
        self.revoked.is_none() && self.until.is_none_or(|until| now < until)
    }
}
