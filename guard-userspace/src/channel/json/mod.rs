//! Reads JSON that another program will also read, so that both see the same thing.
//!
//! A message is read and changed in its own text. No tree is built, so any depth passes unharmed, and so does every
//! byte that a change does not concern.

mod outline;
#[cfg(test)]
mod tests;
mod view;

pub use outline::Outline;
pub use view::{JsonText, JsonView, read};

/// For documents that are known to be small.
pub fn parse(text: &[u8]) -> serde_json::Result<serde_json::Value> {
    read(text).map(|view| view.to_json().root().to_value())
}
