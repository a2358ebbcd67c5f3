//! How the probes lead an agent's web traffic to the egress proxy.

use crate::label::Actor;

/// On 127.0.0.1. Only root can listen below 1024, so no user takes the proxy's place.
pub const PROXY_PORT: u16 = 894;
/// The daemon listens here, for when the proxy is down.
pub const STAND_IN_PORT: u16 = 895;

/// The bits of a web port's permit: on which addresses it is led to the proxy.
pub const ELSEWHERE: u64 = 1;
pub const ON_LOCALHOST: u64 = 1 << 1;

/// Who connected a socket that was led to the proxy, and to where.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProxiedSocket {
    pub actor: Actor,
    pub holder: u64,
    pub address: [u64; 2],
    pub port: u64,
}
