//! The administration socket: its requests, their answers and a blocking client.

#![forbid(unsafe_code)]

mod client;
mod request;

pub use client::ask;
pub use guard_engine::status::*;
pub use request::*;
