//! The MCP proxy. `relay` decides what becomes of each message; `stdio` and `http` carry them.

mod call;
mod clients;
pub(super) mod content;
mod exchange;
pub mod http;
#[cfg(test)]
mod modes;
mod oauth;
mod pending;
mod questions;
mod relay;
mod resumption;
mod session;
pub mod stdio;
mod tasks;
#[cfg(test)]
mod tests;
mod upstream;
mod wire;

pub use clients::HttpClients;
pub use relay::Relay;
pub use wire::{Inbound, Outgoing};

/// The largest message, in bytes, that the proxy relays in either mode.
pub const MAX_MESSAGE: usize = 64 << 20;

fn too_large() -> String {
    format!("it is larger than the {} MiB that turnguard relays", MAX_MESSAGE >> 20)
}

fn answer_not_relayed(cause: &str) -> String {
    format!("turnguard did not relay the server's answer: {cause}")
}
