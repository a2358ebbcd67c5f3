//! The fixed rules: what they cover, and how that reaches the probes.

mod built_in;
mod marking;
mod pattern;
mod table;

pub use built_in::{RUNTIME, is_shell};
pub use marking::{InodeMarker, MarkScope};
pub use pattern::validate;
pub use table::FixedRules;
