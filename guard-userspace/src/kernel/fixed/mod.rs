//! The fixed rules: what they cover, and how that reaches the probes.

mod built_in;
mod marking;
mod table;

pub use built_in::{credential_names, is_shell};
pub use marking::{InodeMarker, MarkScope};
pub use table::FixedRules;
