//! The fixed rules: what they cover, and how that reaches the probes.

mod built_in;
mod marking;
mod table;

pub use built_in::{
    is_shell, {CREDENTIAL_ADDRESSES, credential_names},
};
pub use marking::{InodeMarker, MarkScope};
pub use table::FixedRules;
