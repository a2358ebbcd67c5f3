//! Secrets whose values are known: those in an agent's environment, and those that the egress proxy holds for it.

mod environment;
mod known;
mod scrub;
mod spellings;
#[cfg(test)]
mod tests;

pub use self::environment::{NamedSecret, placeholder, secrets_among};
pub use self::known::KnownSecrets;
pub use self::scrub::{LONGEST_HOLD, Scrubber, StreamScrubber};
