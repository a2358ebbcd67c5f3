//! Effects, packed as they arrive and unpacked only when someone reads them.
//!
//! Each is its time (8 bytes), pid and parent (4 each), attribution and whether it was blocked (1 each), and then
//! five strings, each after a 2-byte length: operation, target, program, rule, candidates. Numbers are little-endian.

use std::fmt::Display;
use std::io::Write;

use crate::effects::{Effect, Operation, Process, Target};
use crate::ids::CallId;
use crate::redact;
use crate::story::{Attribution, Detail, EffectEntry, Entry};
use bytes::{Buf, BufMut};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

const ATTRIBUTIONS: [Attribution; 3] =
    [Attribution::Exact, Attribution::Inferred, Attribution::Ambiguous];
/// Parts the candidates' ids, which never hold it.
const SEPARATOR: &str = "\0";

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
        let bytes = &mut self.bytes;
        bytes.put_i64_le(micros);
        bytes.put_u32_le(effect.process.pid);
        bytes.put_u32_le(effect.process.parent);
        bytes.extend([attribution as u8, effect.blocked.into()]);
        put_short(bytes, effect.operation);
        match &effect.target {
            Target::Path { path, .. } => put(bytes, &redact::name(path)),
            other => put(bytes, &redact::name(&other.to_string())),
        }
        put(bytes, effect.process.program.as_deref().unwrap_or_default());
        put(bytes, if effect.ruling.denies() { effect.ruling.name() } else { "" });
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

pub(crate) fn unpack(mut bytes: &[u8]) -> impl Iterator<Item = LoggedEffect> {
    std::iter::from_fn(move || {
        let bytes = &mut bytes;
        let time = Timestamp::from_microsecond(bytes.try_get_i64_le().ok()?).ok()?;
        let (pid, parent) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
        let attribution = *ATTRIBUTIONS.get(usize::from(bytes.try_get_u8().ok()?))?;
        let blocked = bytes.try_get_u8().ok()? != 0;
        let operation = Operation::deserialize(StrDeserializer::<Error>::new(take(bytes)?)).ok()?;
        let target = take(bytes)?.to_owned();
        let program = Some(take(bytes)?).filter(|text| !text.is_empty()).map(Into::into);
        let rule = Some(take(bytes)?).filter(|text| !text.is_empty()).map(Into::into);
        let candidates = take(bytes)?.split_terminator(SEPARATOR).map(Into::into).collect();
        let process = Process { pid, parent, program, is_runtime: false };
        let entry =
            EffectEntry { operation, target, attribution, candidates, blocked, rule, process };
        Some(LoggedEffect { time, entry })
    })
}

impl LoggedEffect {
    pub fn into_entry(self, turn: u32, call: Option<CallId>) -> Entry {
        Entry { time: self.time, turn, call, detail: Detail::Effect(self.entry) }
    }
}
