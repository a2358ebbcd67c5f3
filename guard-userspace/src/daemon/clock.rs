//! The wall clock, and how far it has been set since it was last read.

use guard_engine::guard::Input;
use jiff::Timestamp;

use crate::store::clock_file;

/// The state folder must be open, since that reads what the former daemon knew of the clock.
pub struct Clock;

impl Clock {
    pub fn new(_started: Timestamp) -> Self {
        Self
    }

    /// The time, and what the engine must hear first if the clock has been set.
    pub fn read(&mut self) -> (Timestamp, Option<Input>) {
        let (now, step) = clock_file::read();
        if let Some(step) = step {
            tracing::warn!(
                "the clock was set by {} s, and every deadline moves with it",
                step.as_secs()
            );
        }
        (now, step.map(Input::ClockMoved))
    }
}
