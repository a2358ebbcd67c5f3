//! Kubernetes, Docker and Podman. These tests run on the host, and their node is a guest: `cargo xtask cluster`.

mod containers;
mod control_plane;
mod kubernetes;
mod node;
