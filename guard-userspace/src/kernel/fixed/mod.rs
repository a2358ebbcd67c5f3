//! The fixed rules: what they cover, and how that reaches the probes.

mod built_in;
mod marking;
mod pattern;
mod table;

pub use marking::{Marker, Search};
pub use pattern::validate;
pub use table::{RUNTIME, Table};
