//! What must still hold after the gateway has forgotten a session's records.

use std::sync::Mutex;

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::channel::lock;

/// With a million hashes in the set, about 4 lookups in a million are wrong.
const BYTES: usize = 4 << 20;

pub type JsonHash = [u8; 32];

pub fn json_hash(value: &impl Serialize) -> JsonHash {
    Sha256::digest(serde_json::to_vec(value).expect("it has only string keys")).into()
}

#[derive(Serialize)]
pub enum StrictFact<'a> {
    WithheldResult(JsonHash),
    ModelWrote(JsonHash),
    /// A call with this id awaited its result, which cannot be judged without the call's arguments.
    LostCall(&'a str),
}

/// A Bloom filter: its size is fixed, and it never loses a fact. It can report one that was not added, but each fact
/// only makes the gateway stricter.
#[derive(Default)]
pub struct Forgotten(Mutex<Vec<u8>>);

impl Forgotten {
    pub fn add(&self, agent: &str, fact: &StrictFact) {
        let mut bytes = lock(&self.0);
        bytes.resize(BYTES, 0);
        bits(agent, fact).into_iter().for_each(|(at, bit)| bytes[at] |= bit);
    }

    pub fn holds(&self, agent: &str, fact: &StrictFact) -> bool {
        let bytes = lock(&self.0);
        !bytes.is_empty() && bits(agent, fact).into_iter().all(|(at, bit)| bytes[at] & bit != 0)
    }
}

fn bits(agent: &str, fact: &StrictFact) -> [(usize, u8); 8] {
    let hash = json_hash(&(agent, fact));
    std::array::from_fn(|word| {
        let at = u32::from_le_bytes(hash.as_chunks().0[word]) as usize;
        (at / 8 % BYTES, 1 << (at % 8))
    })
}
