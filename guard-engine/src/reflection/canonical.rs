//! The bytes that are hashed and signed.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::json::Json;

pub fn sha256(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

pub fn digest(value: &Json) -> String {
    hex::encode(value.digest())
}

/// JSON with sorted keys and no spaces.
pub fn json(value: &Value) -> String {
    serde_json::to_string(&Canonical(value)).expect("a JSON value serialises")
}

/// Signatures must not depend on whether some crate turns on `serde_json/preserve_order`.
struct Canonical<'a>(&'a Value);

impl Serialize for Canonical<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => serializer.collect_seq(items.iter().map(Canonical)),
            Value::Object(members) => (members.iter().map(|(key, value)| (key, Canonical(value))))
                .collect::<BTreeMap<_, _>>()
                .serialize(serializer),
            leaf => leaf.serialize(serializer),
        }
    }
}
