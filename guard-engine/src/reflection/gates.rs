//! The gates, in order, and the digest that names their decision.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::canonical::sha256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum GateVerdict {
    NoReflection,
    InjectionDetected,
    UnmarkedReflectionQuarantine,
    MarkedReflectionSafe,
    Unscanned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum GateAction {
    Proceed,
    Halt,
    Quarantine,
}

impl GateVerdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoReflection => "NO_REFLECTION",
            Self::InjectionDetected => "INJECTION_DETECTED",
            Self::UnmarkedReflectionQuarantine => "UNMARKED_REFLECTION_QUARANTINE",
            Self::MarkedReflectionSafe => "MARKED_REFLECTION_SAFE",
            Self::Unscanned => "UNSCANNED",
        }
    }
}

impl GateAction {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Proceed => "PROCEED",
            Self::Halt => "HALT",
            Self::Quarantine => "QUARANTINE",
        }
    }

    pub fn withholds(self) -> bool {
        self != Self::Proceed
    }
}

impl fmt::Display for GateVerdict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl fmt::Display for GateAction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

pub struct GateFacts {
    pub reflected: bool,
    pub marked: bool,
    pub injection: bool,
    pub scanned: bool,
    pub require_markers: bool,
    pub require_scan: bool,
}

impl GateFacts {
    /// A finding counts even if the rest was too long to scan, so that padding cannot hide an injection before it.
    pub fn decide(&self) -> (GateVerdict, GateAction) {
        if self.reflected && self.injection {
            (GateVerdict::InjectionDetected, GateAction::Halt)
        } else if self.reflected && self.require_markers && !self.marked {
            (GateVerdict::UnmarkedReflectionQuarantine, GateAction::Quarantine)
        } else if !self.scanned && (self.require_scan || self.require_markers) {
            (GateVerdict::Unscanned, GateAction::Quarantine)
        } else if !self.scanned {
            (GateVerdict::Unscanned, GateAction::Proceed)
        } else if self.reflected {
            (GateVerdict::MarkedReflectionSafe, GateAction::Proceed)
        } else {
            (GateVerdict::NoReflection, GateAction::Proceed)
        }
    }

    pub fn digest(&self, id: &str, tool: &str) -> String {
        let manifest = |key: &str, value: &str| {
            let (id, tool) = (PythonString(id), PythonString(tool));
            format!(r#"{{"{key}": "{value}", "result": {id}, "tool": {tool}}}"#)
        };
        sha256(&match self.decide().0 {
            GateVerdict::NoReflection => manifest("reflection", "NONE"),
            GateVerdict::InjectionDetected => format!("INJECTION:{id}"),
            GateVerdict::UnmarkedReflectionQuarantine => format!("NO_MARKERS:{id}"),
            GateVerdict::MarkedReflectionSafe if self.marked => manifest("markers", "True"),
            GateVerdict::MarkedReflectionSafe => manifest("markers", "False"),
            GateVerdict::Unscanned => format!("UNSCANNED:{id}"),
        })
    }
}

/// A string as Python's `json.dumps` writes it: printable ASCII only.
struct PythonString<'a>(&'a str);

impl fmt::Display for PythonString<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let json = serde_json::Value::from(self.0).to_string();
        if json.bytes().all(|byte| byte <= b'~') {
            return formatter.write_str(&json);
        }
        for piece in json.split_inclusive(|c| c > '~') {
            let plain = piece.trim_end_matches(|c| c > '~');
            formatter.write_str(plain)?;
            for unit in piece[plain.len()..].encode_utf16() {
                write!(formatter, "\\u{unit:04x}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_are_written_as_python_writes_them() {
        let written = PythonString("a\"\\\n\u{1}\u{7f}é😀").to_string();
        assert_eq!(written, r#""a\"\\\n\u0001\u007f\u00e9\ud83d\ude00""#);
    }
}
