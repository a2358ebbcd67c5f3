//! The parts of the `turnguard` binary. Dependencies point inward, to `guard_engine`.

pub mod admin;
pub mod channel;
pub mod cli;
pub mod clients;
pub mod config;
pub mod containers;
pub mod daemon;
pub mod egress;
pub mod egress_settings;
pub mod files;
pub mod helper;
pub mod kernel;
pub mod last_valid;
mod locks;
pub mod paths;
pub mod report;
pub mod store;
pub mod survey;
pub mod users;
