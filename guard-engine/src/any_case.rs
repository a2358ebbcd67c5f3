//! Words that people type into files mean the same in any letter case.

/// Implements serde's traits for an enum of lower-case words that derives them with `#[serde(remote = "Self")]`.
macro_rules! any_case {
    ($words:ty) => {
        impl serde::Serialize for $words {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                Self::serialize(self, to)
            }
        }

        impl<'de> serde::Deserialize<'de> for $words {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let word = String::deserialize(from)?.to_ascii_lowercase();
                Self::deserialize(serde::de::value::StringDeserializer::new(word))
            }
        }
    };
}

pub(crate) use any_case;
