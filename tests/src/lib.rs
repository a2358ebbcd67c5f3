//! Support code for the black-box tests.

pub mod desk;
pub mod gateway;
pub mod guest;
pub mod host;
