//! Tests with real clients and servers from npm and PyPI: `cargo xtask test --clients`.

mod coding_agents;
mod conformance;
mod frameworks;
mod oauth;
mod reflection;
mod sdks;
