//! The bodies of the fuzz targets. Each takes any bytes, and panics if they break a property of a parser.

mod channels;
mod engine;
mod kernel;
mod models;

// The channels' own test daemon, in which `K_DENY` gets a call denied and `K_HOLD` a result withheld.
#[path = "../../guard-userspace/src/channel/scripted.rs"]
#[expect(dead_code, clippy::unwrap_used, reason = "it is written for unit tests")]
mod scripted;

use turnguard::channel::client;

pub use self::channels::{hook, json, mcp, sse, trace};
pub use self::engine::{fields, redaction, shell, socket};
pub use self::kernel::{records, rules};
pub use self::models::{model_message, model_stream};

/// The input, in pieces whose size it chooses itself.
fn pieces(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    data.chunks(1 + data.len() % 7)
}
