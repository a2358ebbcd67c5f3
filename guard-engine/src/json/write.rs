//! A [`Json`] as text, and its digest.

use std::fmt;
use std::io::BufWriter;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{Json, Node, SlotKind};

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.root().serialize(serializer)
    }
}

impl Serialize for Node<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.slot().tag() {
            SlotKind::Null => serializer.serialize_unit(),
            SlotKind::True | SlotKind::False => {
                serializer.serialize_bool(self.as_bool() == Some(true))
            }
            // As it was written, so that no digit of a long one is lost. One that no float can hold becomes text.
            SlotKind::Number => match self.own_text() {
                text if text.parse().is_ok_and(f64::is_finite) => {
                    serde_json::from_str::<&RawValue>(text)
                        .map_err(serde::ser::Error::custom)?
                        .serialize(serializer)
                }
                text => serializer.serialize_str(text),
            },
            SlotKind::String => serializer.serialize_str(self.own_text()),
            SlotKind::Array => serializer.collect_seq(self.items()),
            SlotKind::Object => serializer.collect_map(self.members()),
        }
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

impl Node<'_> {
    pub(super) fn digest(self) -> [u8; 32] {
        match self.as_str() {
            Some(text) => Sha256::digest(text).into(),
            None => self.digest_without(None),
        }
    }

    /// The SHA-256 of its text with sorted keys and no spaces, leaving out one of its own members.
    pub fn digest_without(self, member: Option<&str>) -> [u8; 32] {
        let mut digest = Sha256::new();
        let _ = serde_json::to_writer(BufWriter::new(&mut digest), &Sorted(self, member));
        digest.finalize().into()
    }
}

/// Written as a `serde_json::Value` is, since signatures and pinned definitions were made from that.
struct Sorted<'a>(Node<'a>, Option<&'a str>);

impl Serialize for Sorted<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(node, left_out) = *self;
        match node.slot().tag() {
            SlotKind::Array => serializer.collect_seq(node.items().map(|item| Sorted(item, None))),
            SlotKind::Object => {
                let value = |at: u32| Node { at: at as usize, ..node };
                let key = |at: u32| value(at - 1).own_text();
                let members = node.members().filter(|(key, _)| Some(*key) != left_out);
                let mut places = Vec::from_iter(members.map(|(_, value)| value.at as u32));
                // Of a repeated key, the last stands.
                places.sort_unstable_by_key(|&at| (key(at), !at));
                places.dedup_by_key(|at| key(*at));
                serializer.collect_map(places.iter().map(|&at| (key(at), Sorted(value(at), None))))
            }
            SlotKind::Number => match node.own_text().parse::<serde_json::Number>() {
                Ok(number) => number.serialize(serializer),
                Err(_) => node.serialize(serializer),
            },
            _ => node.serialize(serializer),
        }
    }
}
