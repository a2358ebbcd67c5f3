//! The history: every call, result and effect, in one batch for each session and write.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::baseline::Baseline;
use crate::effect_log::{EffectLog, unpack};
use crate::ids::{CallId, CallNumber};
use crate::json::Node;
use crate::judgement::Judgement;
use crate::observation::Observation;
use crate::provenance::SeenIn;
use crate::reflection::Receipt;
use crate::story::{CallEntry, Detail, EffectEntry, Entry, ResultEntry};
use crate::values::fingerprint;
use crate::{excerpt, redact};

/// How much of a call's arguments is kept.
pub(crate) const KEPT_ARGUMENTS: usize = 8 << 10;
/// Starts the digest that stands for a value or name which is not among the kept arguments.
const DIGEST: &str = "unkept:";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Call(Box<(CallRecord, Observation)>),
    Result {
        time: Timestamp,
        turn: u32,
        call: CallId,
        entry: ResultEntry,
        kept: Box<KeptResult>,
    },
    /// Owns the next so many bytes of the batch's effects.
    Effects {
        turn: u32,
        call: Option<CallId>,
        bytes: usize,
    },
    /// Events were lost while this call was open.
    Incomplete(CallNumber),
}

/// What stories and the history tell of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    #[serde(rename = "serial")]
    pub number: CallNumber,
    pub time: Timestamp,
    pub turn: u32,
    pub id: CallId,
    pub entry: CallEntry,
    #[serde(rename = "lesson")]
    pub learned_as: LearnedAs,
}

/// What a call's effects become.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LearnedAs {
    None,
    Precedent,
    /// They stay pending with the call, under this id.
    Pending(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptResult {
    pub receipt: Receipt,
    /// A withheld result, redacted.
    pub content: Option<Value>,
}

pub(crate) fn kept_arguments(arguments: Node) -> Value {
    excerpt::kept(arguments, KEPT_ARGUMENTS)
}

impl CallEntry {
    /// `arguments` come from [`kept_arguments`].
    pub(crate) fn new(tool: &str, arguments: Value, judgement: &Judgement, blocked: bool) -> Self {
        Self {
            tool: tool.to_owned(),
            arguments,
            verdict: judgement.verdict,
            blocked,
            rule: judgement.rule().map(|rule| rule.name().to_owned()),
            deviations: judgement.deviations.iter().map(Into::into).collect(),
            incomplete: false,
            question: None,
            fingerprint: None,
            folded_from: None,
        }
    }
}

impl CallRecord {
    pub fn to_entry(&self) -> Entry {
        let detail = Detail::Call(self.entry.clone());
        Entry { time: self.time, turn: self.turn, call: Some(self.id.clone()), detail }
    }
}

impl Record {
    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        512 + match self {
            Self::Result { kept, .. } => {
                let echoes = kept.receipt.provenance.echoes.iter().map(|it| 64 + it.pointer.len());
                echoes.sum::<usize>() + kept.content.as_ref().map_or(0, excerpt::memory)
            }
            Self::Call(call) => {
                let values = call.1.values.iter().map(|it| 256 * (1 + it.sightings.len()));
                values.sum::<usize>() + excerpt::memory(&call.0.entry.arguments)
            }
            _ => 0,
        }
    }

    /// The history holds no text of a result, and no text of a call beyond its entry's arguments.
    pub(crate) fn of_call(mut record: CallRecord, mut observation: Observation) -> Self {
        let letters = |text: &str| {
            let letters = text.chars().filter(|c| c.is_alphanumeric());
            letters.flat_map(char::to_lowercase).collect::<String>()
        };
        let mut kept = String::new();
        excerpt::visit_texts(&record.entry.arguments, &mut |text| kept += &letters(text));
        let is_kept = |text: &str| kept.contains(&letters(text));
        let is_kept_name = |path: &str| path.split('.').all(is_kept);
        for deviation in record.entry.deviations.iter_mut().filter(|it| it.argument.is_some()) {
            let (argument, value) = (&mut deviation.argument, &mut deviation.value);
            for text in argument.iter_mut().filter(|it| !is_kept_name(it)) {
                *text = redact::NOT_KEPT.to_owned();
            }
            for text in value.iter_mut().filter(|it| !is_kept(it)) {
                *text = redact::NOT_KEPT.to_owned();
            }
        }
        for value in &mut observation.values {
            if !is_kept_name(&value.argument) {
                value.argument = digest(&value.argument);
            }
            if !is_kept(&value.shown) {
                // A rule asks whether the value has several words.
                let space = if value.shown.contains(' ') { " " } else { "-" };
                value.shown = redact::NOT_KEPT.replace(' ', space);
                value.key = digest(&value.key);
            }
            for sighting in &mut value.sightings {
                if let SeenIn::Result(source) = &mut sighting.place {
                    source.quote.clear();
                }
            }
        }
        observation.mention.iter_mut().for_each(|source| source.quote.clear());
        Self::Call(Box::new((record, observation)))
    }
}

fn digest(text: &str) -> String {
    format!("{DIGEST}{}", fingerprint(text))
}

/// Readies a stored call to be judged again: puts back the names and values whose digests are the baseline's.
pub fn recognise(call: &mut Observation, baseline: &Baseline) {
    let known = std::cell::LazyCell::new(|| {
        baseline.words_of(&call.tool).map(|word| (digest(word), word)).collect::<HashMap<_, _>>()
    });
    for text in call.values.iter_mut().flat_map(|value| [&mut value.argument, &mut value.key]) {
        if text.starts_with(DIGEST)
            && let Some(word) = known.get(text)
        {
            text.clone_from(word);
        }
    }
}

/// What one session did since its last write.
#[derive(Default)]
pub struct Batch {
    pub records: Vec<Record>,
    pub effects: Vec<u8>,
}

impl Batch {
    pub(crate) fn add_effects(&mut self, turn: u32, call: Option<CallId>, log: &mut EffectLog) {
        self.records.push(Record::Effects { turn, call, bytes: log.unstored() });
        log.move_to(&mut self.effects);
    }

    pub fn bytes(&self) -> usize {
        self.records.iter().map(Record::bytes).sum::<usize>() + self.effects.len()
    }

    /// About how much its effects take once they are written out.
    pub fn unpacked_bytes(&self) -> usize {
        let own = |it: EffectEntry| {
            50 + it.target.len() + it.candidates.iter().map(|it| it.len()).sum::<usize>()
        };
        unpack(&self.effects).map(|it| own(it.entry)).sum::<usize>().max(self.effects.len())
    }

    pub fn calls(&self) -> impl Iterator<Item = &(CallRecord, Observation)> {
        self.records.iter().filter_map(|record| match record {
            Record::Call(call) => Some(&**call),
            _ => None,
        })
    }
}

/// The entries of batches, in the order of time.
pub fn timeline(batches: Vec<Batch>) -> Vec<Entry> {
    let (mut entries, mut calls, mut incomplete) = (Vec::new(), Vec::new(), HashSet::new());
    for Batch { records, effects } in batches {
        let mut effects = &effects[..];
        for record in records {
            match record {
                Record::Call(call) => {
                    calls.push((entries.len(), call.0.number));
                    entries.push(call.0.to_entry());
                }
                Record::Result { time, turn, call, entry, .. } => {
                    let detail = Detail::Result(entry);
                    entries.push(Entry { time, turn, call: Some(call), detail });
                }
                Record::Effects { turn, call, bytes } => {
                    let own = unpack(effects.split_off(..bytes).unwrap_or_default());
                    entries.extend(own.map(|effect| effect.into_entry(turn, call.clone())));
                }
                Record::Incomplete(number) => _ = incomplete.insert(number),
            }
        }
    }
    for (at, number) in calls {
        if let Detail::Call(call) = &mut entries[at].detail {
            call.incomplete = incomplete.contains(&number);
        }
    }
    entries.sort_by_key(|entry| entry.time);
    entries
}
