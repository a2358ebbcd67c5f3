//! What the kernel saw, and the rules that are learned from it.

mod effect;
mod escape;
mod footprint;
mod request;
mod rule;
mod rule_set;
#[cfg(test)]
mod tests;
mod widen;

pub use effect::{Effect, FixedRule, Operation, Process, ReadPath, Ruling, Target};
pub(crate) use escape::numbered;
pub use escape::{escape, unescape};
pub use footprint::{Argument, Footprint};
pub(crate) use footprint::{address_name, exact_path, exact_rule, host_rule, narrow_rules};
pub use request::{HttpRequest, RequestPattern};
pub use rule::{ANY_PROGRAM, Access, EffectRule, Leaf, MAX_DEPTH, Pattern, Place, RuleError};
pub use widen::is_done_once;
