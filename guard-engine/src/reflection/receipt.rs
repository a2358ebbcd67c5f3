//! The four records of one result, under the host's signature.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::keys::{PublicKey, Purpose, SecretKey};
use super::{
    AttestationRecord, Finding, GateAction, GateVerdict, Inspection, MarkerRecord, Span, Subject,
    canonical,
};

use crate::json::Json;

const VERSION: u32 = 1;
/// How many echoes a receipt lists. It counts them all.
const MAX_ECHOES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub v: u32,
    pub time: Timestamp,
    pub verdict: GateVerdict,
    pub action: GateAction,
    pub manifest_digest: String,
    #[serde(rename = "tool_result_provenance_receipt")]
    pub provenance: Provenance,
    #[serde(rename = "reflection_marker_signature")]
    pub markers: Markers,
    #[serde(rename = "tool_reflection_safety_attestation")]
    pub attestation: Option<AttestationRecord>,
    #[serde(rename = "injection_scan_receipt")]
    pub scan: Scan,
    pub key: PublicKey,
    pub signature: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    pub agent: String,
    pub session: String,
    pub call: String,
    pub tool: String,
    pub arguments_sha256: String,
    pub content_sha256: String,
    pub echo_count: usize,
    pub echoes: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Markers {
    pub by_tool: Vec<MarkerRecord>,
    /// The content as the guard marked it. The host's signature stands for the markers in it.
    pub marked_content_sha256: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scan {
    pub scanned: bool,
    pub rules_version: String,
    pub findings: Vec<Finding>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReceiptError {
    #[error("not a receipt: {0}\n  fix: pass the output of `turnguard receipt show`")]
    Malformed(#[from] serde_json::Error),
    #[error(
        "the receipt has version {0}\n  fix: check it with a turnguard that knows that version"
    )]
    Version(Value),
    #[error("the receipt names another key, {0}\n  fix: use the key of the host that made it")]
    OtherKey(PublicKey),
    #[error("the signature does not match: the receipt was changed after it was signed")]
    Signature,
}

impl Receipt {
    pub fn sign(
        key: &SecretKey,
        agent: &str,
        session: &str,
        subject: &Subject,
        inspection: &Inspection,
        now: Timestamp,
    ) -> Self {
        let marked =
            if inspection.action.withholds() { None } else { inspection.replacement.as_ref() };
        let mut receipt = Self {
            v: VERSION,
            time: now,
            verdict: inspection.verdict,
            action: inspection.action,
            manifest_digest: inspection.manifest_digest.clone(),
            provenance: Provenance {
                agent: agent.to_owned(),
                session: session.to_owned(),
                call: subject.id.to_owned(),
                tool: subject.tool.to_owned(),
                arguments_sha256: canonical::digest(subject.arguments),
                content_sha256: canonical::digest(subject.content),
                echo_count: inspection.echo_count,
                echoes: inspection.echoes.iter().take(MAX_ECHOES).cloned().collect(),
            },
            markers: Markers {
                by_tool: inspection.markers.clone(),
                marked_content_sha256: marked.map(canonical::digest),
            },
            attestation: inspection.attestation.clone(),
            scan: Scan {
                scanned: inspection.scanned,
                rules_version: inspection.rules_version.clone(),
                findings: inspection.findings.clone(),
            },
            key: key.public(),
            signature: String::new(),
        };
        receipt.signature = key.sign(Purpose::Receipt, &body(json!(receipt)));
        receipt
    }

    /// Reads a receipt that `key` signed. The signature is checked on the JSON as it is spelled.
    pub fn verify(text: &str, key: PublicKey) -> Result<Self, ReceiptError> {
        let document: Value = serde_json::from_str(text)?;
        if let Some(version) = document.get("v").filter(|&version| *version != VERSION) {
            return Err(ReceiptError::Version(version.clone()));
        }
        let receipt: Self = serde_json::from_str(text)?;
        if receipt.key != key {
            return Err(ReceiptError::OtherKey(receipt.key));
        }
        let signed = key.signed(Purpose::Receipt, &body(document), &receipt.signature);
        signed.then_some(receipt).ok_or(ReceiptError::Signature)
    }

    pub fn covers_content(&self, content: &Json) -> bool {
        self.provenance.content_sha256 == canonical::digest(content)
    }

    pub fn covers_arguments(&self, arguments: &Json) -> bool {
        self.provenance.arguments_sha256 == canonical::digest(arguments)
    }
}

fn body(mut document: Value) -> String {
    document.as_object_mut().map(|members| members.remove("signature"));
    canonical::json(&document)
}
