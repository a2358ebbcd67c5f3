//! Support code for the black-box tests.

pub mod host;
