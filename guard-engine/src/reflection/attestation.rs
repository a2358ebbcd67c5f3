//! A tool's signed promise about its echoes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::canonical;
use super::keys::{PublicKey, Purpose, SecretKey};

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Promise {
    MarksEchoes,
    NeverEchoes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attestation {
    pub v: u32,
    pub tool: String,
    pub promise: Promise,
    pub expires: Timestamp,
    pub key: PublicKey,
    pub signature: String,
}

impl Attestation {
    pub fn sign(key: &SecretKey, tool: &str, promise: Promise, expires: Timestamp) -> Self {
        let mut attestation = Self {
            v: VERSION,
            tool: tool.to_owned(),
            promise,
            expires,
            key: key.public(),
            signature: String::new(),
        };
        attestation.signature = key.sign(Purpose::Attestation, &attestation.body());
        attestation
    }

    fn body(&self) -> String {
        canonical::json(&json!([self.v, self.tool, self.promise, self.expires]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Validity {
    Valid,
    UnknownVersion,
    UnpinnedKey,
    BadSignature,
    OtherTool,
    Expired,
}

impl Validity {
    pub fn problem(self) -> Option<&'static str> {
        Some(match self {
            Self::Valid => return None,
            Self::UnknownVersion => "its version is unknown\n  fix: upgrade turnguard",
            Self::UnpinnedKey => {
                "its key is not pinned\n  fix: set the tool's `key` to its author's public key"
            }
            Self::BadSignature => "its signature is wrong\n  fix: copy it again from its author",
            Self::OtherTool => {
                "it names another tool\n  fix: ask its author for one with this name"
            }
            Self::Expired => "it has expired\n  fix: ask its author for a new one",
        })
    }
}

/// An attestation, and whether it counts for the tool that it is configured for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttestationRecord {
    pub attestation: Attestation,
    pub standing: Validity,
}

impl AttestationRecord {
    /// Checks everything but the expiry, which [`Self::at`] adds.
    pub(super) fn check(attestation: &Attestation, tool: &str, pinned: Option<PublicKey>) -> Self {
        let Attestation { key, signature, .. } = attestation;
        let standing = if attestation.v != VERSION {
            Validity::UnknownVersion
        } else if pinned != Some(*key) {
            Validity::UnpinnedKey
        } else if !key.signed(Purpose::Attestation, &attestation.body(), signature) {
            Validity::BadSignature
        } else if attestation.tool != tool {
            Validity::OtherTool
        } else {
            Validity::Valid
        };
        Self { attestation: attestation.clone(), standing }
    }

    pub(super) fn at(&self, now: Timestamp) -> Self {
        let expired = self.standing == Validity::Valid && now >= self.attestation.expires;
        Self { standing: if expired { Validity::Expired } else { self.standing }, ..self.clone() }
    }

    /// The key that stands behind this promise, if one does.
    pub(super) fn key_for(&self, promise: Promise) -> Option<PublicKey> {
        (self.standing == Validity::Valid && self.attestation.promise == promise)
            .then_some(self.attestation.key)
    }
}
