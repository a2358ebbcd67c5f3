//! The record of how the wall clock has been set. Like the clock, there is one for the whole process.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use guard_engine::stored::{ClockReading, ClockRecord};
use jiff::{SignedDuration, Timestamp};
use rustix::time::{ClockId, clock_gettime};

use super::copies::{read_versioned, versioned};
use crate::{files, paths};

static RECORD: LazyLock<Mutex<ClockRecord>> = LazyLock::new(Mutex::default);
static WAS_UNREADABLE: AtomicBool = AtomicBool::new(false);

fn record() -> MutexGuard<'static, ClockRecord> {
    RECORD.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn path() -> PathBuf {
    paths::state_folder().join("clock.json")
}

/// The boot clock is read on both sides, so that a pause between the readings is not taken for a step.
fn reading() -> ClockReading {
    let since_boot = || {
        let time = clock_gettime(ClockId::Boottime);
        SignedDuration::new(time.tv_sec, time.tv_nsec as i32)
    };
    loop {
        let (before, now) = (since_boot(), Timestamp::now());
        if since_boot() - before < SignedDuration::from_millis(100) {
            return ClockReading { now, since_boot: before };
        }
    }
}

/// Within one boot, the next start derives from the former record what a failed write has left out.
fn save() {
    let text = versioned(&*record());
    if let Err(error) = files::replace_private(&path(), &text, true) {
        tracing::warn!("cannot write {}: {error}", path().display());
    }
}

/// `last_seen` is the former daemon's last sign of life. Returns how far the clock was set since.
pub fn start(last_seen: Option<Timestamp>) -> SignedDuration {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let stored = read_versioned(&path());
    WAS_UNREADABLE.store(stored.is_none(), Ordering::Relaxed);
    let mut record = record();
    *record = stored.unwrap_or_default();
    record.start(boot.trim(), reading(), last_seen)
}

/// Whether this start found no record, so that nothing tells what a stored deadline means.
pub(super) fn was_unreadable() -> bool {
    WAS_UNREADABLE.load(Ordering::Relaxed)
}

/// Where this daemon starts to number calls and contexts.
pub fn first_number(last_stored: u64, now: Timestamp) -> u64 {
    let number = record().first_number(last_stored, now);
    save();
    number
}

/// The time, and how far the clock was set since it was last read.
pub fn read() -> (Timestamp, Option<SignedDuration>) {
    let reading = reading();
    let step = record().read(reading);
    (reading.now, step.inspect(|_| save()))
}

/// How far the wall clock is ahead of the steady time in which deadlines are stored.
pub fn skew() -> SignedDuration {
    record().skew()
}

/// The time by a clock that was not set since it was last read.
pub(super) fn expected() -> Timestamp {
    record().expected(reading().since_boot)
}

/// Whatever bears an earlier time than this is surely older than `age`.
pub(super) fn older_than(age: SignedDuration) -> Timestamp {
    let now = expected();
    record().older_than(age, now)
}
