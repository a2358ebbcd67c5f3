//! Tests of the real binary against a private daemon, with the probes off.

mod durability;
mod hooks;
mod mcp_http;
mod mcp_stdio;
mod operating;
mod socket;
mod stories;
mod support;
