//! The administration socket: its requests, their answers and a blocking client.

#![forbid(unsafe_code)]

mod client;
mod request;
mod status;

pub use client::ask;
pub use request::*;
pub use status::*;
