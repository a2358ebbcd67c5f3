//! What all agents share: the configuration, the kernel and the store.

use std::path::PathBuf;

use guard_engine::reflection::{Gates, SecretKey};
use jiff::Timestamp;

use super::shelf::Shelf;
use crate::config::Config;
use crate::kernel::Tracker;
use crate::store::{ContextRecord, Store, WriteKind, Writer};

pub struct Host {
    pub config: Config,
    pub guard: Gates,
    pub key: SecretKey,
    pub tracker: Box<dyn Tracker>,
    pub writer: Writer,
    /// For the few look-ups that a decision needs. It may lag behind the writer.
    pub reader: Store,
    pub shelf: Shelf,
    pub enforce_flag: PathBuf,
    /// Tells this boot's process trees from an earlier one's.
    pub boot: String,
    /// Numbers calls and contexts. It starts past every number that an earlier daemon used.
    pub last_serial: u64,
    pub unstored_contexts: Vec<ContextRecord>,
}

impl Host {
    /// A flag that cannot be looked up counts as set.
    pub fn enforcing(&self) -> bool {
        self.enforce_flag.try_exists().unwrap_or(true)
    }

    pub fn serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn store_contexts(&mut self, now: Timestamp) {
        let contexts = std::mem::take(&mut self.unstored_contexts);
        if !contexts.is_empty() {
            let bytes = contexts.iter().map(|context| 64 * context.calls.len()).sum();
            self.writer
                .write(WriteKind::Routine, bytes, move |store| store.add_contexts(now, &contexts));
        }
    }
}
