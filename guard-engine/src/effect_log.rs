//! Effects, packed as they arrive and unpacked only when someone reads them.
//!
//! Each is its time (8 bytes), pid and parent (4 each), attribution and whether it was blocked (1 each), and then
//! five strings, each after a 2-byte length: operation, target, program, rule, candidates. Numbers are little-endian.
//!
//! Two in the place of "blocked" starts a run of reads, and is no effect itself. Their count (4 bytes) follows the strings. Each
//! read is its microseconds after the run's time (4), how much of the last read's path it shares (1), and the rest as a string.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use crate::effects::{Effect, Operation, Process, Target};
use crate::ids::CallId;
use crate::redact;
use crate::story::{Attribution, Detail, EffectEntry, Entry};
use bytes::{Buf, BufMut};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

const ATTRIBUTIONS: [Attribution; 3] =
    [Attribution::Exact, Attribution::Inferred, Attribution::Ambiguous];
/// Parts the candidates' ids, which never hold it.
const SEPARATOR: &str = "\0";
const RUN: u8 = 2;

#[derive(Default)]
pub struct EffectLog {
    bytes: Vec<u8>,
    /// How many of the bytes have been handed to the store.
    stored: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LoggedEffect {
    pub time: Timestamp,
    pub entry: EffectEntry,
}

impl EffectLog {
    /// Only the first so many bytes stay in memory once stored, for a story to show.
    const KEPT: usize = 32 << 10;

    /// Redacts the effect's names.
    pub fn push(
        &mut self,
        micros: i64,
        effect: &Effect,
        attribution: Attribution,
        candidates: &[CallId],
    ) {
        let target = match &effect.target {
            Target::Path { path, .. } => redact::name(path),
            other => redact::name(&other.to_string()).into_owned().into(),
        };
        let rule = if effect.ruling.denies() { effect.ruling.name() } else { "" };
        let what = (effect.blocked.into(), effect.operation, &*target, rule);
        self.put_entry(micros, (&effect.process, attribution, candidates), what);
    }

    /// The paths are redacted already.
    pub fn push_reads<'a>(
        &mut self,
        micros: i64,
        actor: (&Process, Attribution, &[CallId]),
        reads: impl ExactSizeIterator<Item = (u32, Cow<'a, str>)>,
    ) {
        self.put_entry(micros, actor, (RUN, Operation::Read, "", ""));
        self.bytes.put_u32_le(reads.len() as u32);
        let mut last = Cow::Borrowed("");
        for (after, path) in reads {
            let shared = shared_start(&last, &path);
            let [a, b, c, d] = after.to_le_bytes();
            self.bytes.extend_from_slice(&[a, b, c, d, shared as u8]);
            put(&mut self.bytes, &path[shared..]);
            last = path;
        }
    }

    fn put_entry(
        &mut self,
        micros: i64,
        (process, attribution, candidates): (&Process, Attribution, &[CallId]),
        (kind, operation, target, rule): (u8, Operation, &str, &str),
    ) {
        let bytes = &mut self.bytes;
        bytes.put_i64_le(micros);
        bytes.put_u32_le(process.pid);
        bytes.put_u32_le(process.parent);
        bytes.extend([attribution as u8, kind]);
        put_short(bytes, operation);
        put(bytes, target);
        put(bytes, process.program.as_deref().unwrap_or_default());
        put(bytes, rule);
        put(bytes, &candidates.join(SEPARATOR));
    }

    pub fn unstored(&self) -> usize {
        self.bytes.len() - self.stored
    }

    pub fn move_to(&mut self, batch: &mut Vec<u8>) {
        batch.extend_from_slice(&self.bytes[self.stored..]);
        if self.bytes.len() > Self::KEPT {
            self.bytes.truncate(self.stored);
            self.bytes.shrink_to_fit();
        }
        self.stored = self.bytes.len();
    }

    pub fn effects(&self) -> impl Iterator<Item = LoggedEffect> {
        unpack(&self.bytes)
    }
}

/// In whole characters, up to 255 bytes.
fn shared_start(one: &str, other: &str) -> usize {
    let pairs = one.as_bytes().as_chunks::<4>().0.iter().zip(other.as_bytes().as_chunks::<4>().0);
    other.floor_char_boundary(4 * pairs.take(63).take_while(|(one, other)| one == other).count())
}

fn put(bytes: &mut Vec<u8>, text: &str) {
    let length = text.floor_char_boundary(u16::MAX.into());
    bytes.put_u16_le(length as u16);
    bytes.extend_from_slice(&text.as_bytes()[..length]);
}

/// For a word of under 256 bytes, with no allocation.
fn put_short(bytes: &mut Vec<u8>, word: impl Display) {
    let at = bytes.len();
    bytes.put_u16_le(0);
    let _ = write!(bytes, "{word}");
    bytes[at] = (bytes.len() - at - 2) as u8;
}

fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    let length = bytes.try_get_u16_le().ok()?;
    str::from_utf8(bytes.split_off(..usize::from(length))?).ok()
}

/// Also returns whether it starts a run.
fn take_entry(bytes: &mut &[u8]) -> Option<(LoggedEffect, bool)> {
    let time = Timestamp::from_microsecond(bytes.try_get_i64_le().ok()?).ok()?;
    let (pid, parent) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
    let attribution = *ATTRIBUTIONS.get(usize::from(bytes.try_get_u8().ok()?))?;
    let kind = bytes.try_get_u8().ok()?;
    let operation = Operation::deserialize(StrDeserializer::<Error>::new(take(bytes)?)).ok()?;
    let target = take(bytes)?.to_owned();
    let program = Some(take(bytes)?).filter(|text| !text.is_empty()).map(Into::into);
    let rule = Some(take(bytes)?).filter(|text| !text.is_empty()).map(Into::into);
    let candidates = take(bytes)?.split_terminator(SEPARATOR).map(Into::into).collect();
    let (process, blocked) = (Process { pid, parent, program, is_runtime: false }, kind == 1);
    let entry = EffectEntry { operation, target, attribution, candidates, blocked, rule, process };
    Some((LoggedEffect { time, entry }, kind == RUN))
}

/// `run` is the run's own entry, with the last read's path.
fn take_read(bytes: &mut &[u8], run: &mut LoggedEffect) -> Option<LoggedEffect> {
    let (after, shared) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u8().ok()?);
    run.entry.target = [run.entry.target.get(..shared.into())?, take(bytes)?].concat();
    let time = run.time.checked_add(SignedDuration::from_micros(after.into())).ok()?;
    Some(LoggedEffect { time, entry: run.entry.clone() })
}

pub(crate) fn unpack(mut bytes: &[u8]) -> impl Iterator<Item = LoggedEffect> {
    let mut run: Option<(LoggedEffect, u32)> = None;
    std::iter::from_fn(move || {
        loop {
            if let Some((own, left @ 1..)) = &mut run {
                *left -= 1;
                return take_read(&mut bytes, own);
            }
            match take_entry(&mut bytes)? {
                (effect, false) => return Some(effect),
                (own, true) => run = Some((own, bytes.try_get_u32_le().ok()?)),
            }
        }
    })
}

impl LoggedEffect {
    pub fn into_entry(self, turn: u32, call: Option<CallId>) -> Entry {
        Entry { time: self.time, turn, call, detail: Detail::Effect(self.entry) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::effects::{Place, ReadPath, Ruling};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), cases: 32, ..ProptestConfig::default() })]

        #[test]
        fn a_run_reads_back_as_its_reads_would_one_by_one(
            paths in prop::collection::vec("(/aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa){0,8}/[éèa/]{0,9}(/AKIA[A-Z]{16})?", 0..20),
        ) {
            let process = Process { pid: 7, parent: 6, program: Some("/bin/cat".into()), is_runtime: false };
            let (calls, attribution) = (["a", "b"].map(CallId::from), Attribution::Ambiguous);
            let read = |path: &String| Effect {
                operation: Operation::Read,
                target: Target::Path { path: path.clone(), place: Place::Filesystem, below: 0 },
                process: process.clone(),
                ruling: Ruling::Precedent,
                blocked: false,
                attempt: false,
            };
            let (mut single, mut run) = (EffectLog::default(), EffectLog::default());
            paths.iter().zip(100..).for_each(|(it, time)| single.push(time, &read(it), attribution, &calls));
            let shared = Vec::from_iter(paths.iter().cloned().map(ReadPath::new));
            let reads = shared.iter().enumerate().map(|(after, it)| (after as u32, it.redacted().into()));
            run.push_reads(100, (&process, attribution, &calls), reads);
            for log in [&mut single, &mut run] {
                log.push(500, &Effect { blocked: true, ..read(&"/last".into()) }, Attribution::Exact, &[]);
            }
            prop_assert_eq!(run.effects().count(), paths.len() + 1);
            prop_assert!(run.effects().eq(single.effects()));
        }
    }
}
