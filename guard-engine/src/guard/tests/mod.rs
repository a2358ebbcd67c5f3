//! A guard with no daemon: inputs go in, and a rig carries out the actions in memory.

mod calls;
mod changes;
mod fleet;
mod history;
mod hooks;
mod orders;
mod outbound;
mod questions;
mod restarts;
mod review;
pub mod rig;
mod room;
mod secrets;

use serde_json::json;

use self::rig::Rig;
use super::*;
use crate::Verdict;
use crate::judgement::Policy;
use crate::protocol::Channel;
use crate::tests::{CUSTOMER, DESK, STRANGER, seeded};
