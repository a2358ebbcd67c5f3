//! The parts of the `turnguard` binary. Dependencies point inward, to `engine`.

pub mod admin;
pub mod channel;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod engine;
pub mod kernel;
pub mod paths;
pub mod report;
pub mod store;
pub mod users;
