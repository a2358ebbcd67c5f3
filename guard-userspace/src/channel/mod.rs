//! How calls reach the daemon: wire formats in, protocol messages out.

#![forbid(unsafe_code)]

pub mod client;
pub mod connect;
pub mod gateway;
pub mod hook;
pub mod http;
pub mod json;
pub mod mcp;
#[cfg(test)]
mod scripted;
pub mod sse;
pub mod trace;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// For a call that its agent gave no id. Processes do not collide, as the hasher's keys are random.
fn unique_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// A panic in one request must not fail all later ones.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
