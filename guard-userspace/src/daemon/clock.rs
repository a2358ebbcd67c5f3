//! The wall clock, and how far it has been set since it was last read.

use guard_engine::guard::Input;
use jiff::{SignedDuration, Timestamp};
use rustix::time::{ClockId, clock_gettime};

/// A smaller step is the time between reading the two clocks.
const NOISE: SignedDuration = SignedDuration::from_secs(1);

pub struct Clock {
    /// When the boot clock began, by the wall clock.
    boot: Timestamp,
}

fn boot(now: Timestamp) -> Timestamp {
    let since = clock_gettime(ClockId::Boottime);
    now - SignedDuration::new(since.tv_sec, since.tv_nsec as i32)
}

impl Clock {
    pub fn new(now: Timestamp) -> Self {
        Self { boot: boot(now) }
    }

    /// The time, and what the engine must hear first if the clock has been set.
    pub fn read(&mut self) -> (Timestamp, Option<Input>) {
        let now = Timestamp::now();
        let step = boot(now).duration_since(self.boot);
        if step.abs() < NOISE {
            return (now, None);
        }
        self.boot += step;
        (now, Some(Input::ClockMoved(step)))
    }
}
