//! Tests of the real binary against a private daemon, with the probes off.

mod hooks;
mod mcp_http;
mod mcp_stdio;
