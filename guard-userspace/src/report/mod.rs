//! Stories and status, for people and for other systems.

#![forbid(unsafe_code)]

pub mod inert;
pub mod tree;
