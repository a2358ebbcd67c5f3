//! Ed25519 keys and signatures, as text.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use hex::FromHex;
use serde::{Deserialize, Serialize};

/// Keeps a public key from being mistaken for a secret one.
const PUBLIC_PREFIX: &str = "ed25519:";

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("not a secret key, which is 64 hexadecimal digits")]
    Secret,
    #[error("not a public key, which is `{PUBLIC_PREFIX}` and 64 hexadecimal digits")]
    Public,
}

/// What a signature is for. One made for one purpose is void for any other.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Attestation,
    Baseline,
    Marker,
    Receipt,
}

impl Purpose {
    fn message(self, body: &str) -> Vec<u8> {
        let name = match self {
            Self::Attestation => "attestation",
            Self::Baseline => "baseline",
            Self::Marker => "marker",
            Self::Receipt => "receipt",
        };
        format!("turnguard {name} v1\n{body}").into_bytes()
    }
}

#[derive(Clone, Debug)]
pub struct SecretKey(SigningKey);

impl SecretKey {
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(SigningKey::from_bytes(&seed))
    }

    pub fn to_hex(&self) -> String {
        hex::encode(self.0.as_bytes())
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub(crate) fn sign(&self, purpose: Purpose, body: &str) -> String {
        URL_SAFE_NO_PAD.encode(self.0.sign(&purpose.message(body)).to_bytes())
    }
}

impl FromStr for SecretKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        FromHex::from_hex(trimmed(text)).map(Self::from_seed).map_err(|_| KeyError::Secret)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    pub(crate) fn signed(&self, purpose: Purpose, body: &str, signature: &str) -> bool {
        let check = || {
            let signature = Signature::from_slice(&URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
            let key = VerifyingKey::from_bytes(&self.0).ok()?;
            key.verify_strict(&purpose.message(body), &signature).ok()
        };
        check().is_some()
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let text = trimmed(text).to_ascii_lowercase();
        let digits = text.strip_prefix(PUBLIC_PREFIX).ok_or(KeyError::Public)?;
        FromHex::from_hex(digits).map(Self).map_err(|_| KeyError::Public)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{PUBLIC_PREFIX}{}", hex::encode(self.0))
    }
}

impl TryFrom<String> for PublicKey {
    type Error = KeyError;

    fn try_from(text: String) -> Result<Self, KeyError> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}
