//! How long text that a session has lost still counts: until it has been in use on two later days.
//!
//! Without that, one loss would keep a session that never ends under suspicion for good.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

const DAY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TextAge {
    day_start: Option<Timestamp>,
    /// How many writes of texts the session had made when this day began, and when the one before did.
    writes: [usize; 2],
    /// So many more days must begin before a loss stops counting.
    days_lacking: u8,
}

impl TextAge {
    /// Says whether a day has begun. However far the clock jumps, that is one day.
    pub fn pass(&mut self, now: Timestamp, writes: usize) -> bool {
        let start = self.day_start.get_or_insert(now);
        *start = now.min(*start);
        let has_begun = now.duration_since(*start) >= DAY;
        if has_begun {
            (*start, self.writes) = (now, [writes, self.writes[0]]);
            self.days_lacking = self.days_lacking.saturating_sub(1);
        }
        has_begun
    }

    /// The first so many writes are too old to be missed.
    pub fn old_writes(&self) -> usize {
        self.writes[1]
    }

    /// Notes that any of the first so many writes may be lost.
    pub fn lose(&mut self, writes: usize) {
        (self.days_lacking, self.writes) = (2, [writes; 2]);
    }

    pub fn lacks_text(&self) -> bool {
        self.days_lacking > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_single_jump_of_the_clock_ends_a_loss() {
        let (mut age, mut now) = (TextAge::default(), Timestamp::UNIX_EPOCH);
        age.pass(now, 0);
        age.lose(0);
        let lacking = [100 * DAY, -200 * DAY, DAY / 2, DAY / 2].map(|step| {
            now += step;
            age.pass(now, 0);
            age.lacks_text()
        });
        assert_eq!(lacking, [true, true, true, false]);
    }
}
