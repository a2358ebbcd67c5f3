//! How the wall clock has been set, so that no deadline and no age depends on that.
//!
//! Steady time is the wall clock without those steps. The store keeps deadlines in it, so a step rewrites none.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// Between two boots only the wall clock tells the time. A longer gap may be a wrong clock, so it ages nothing.
pub const BELIEVED_DOWNTIME: SignedDuration = SignedDuration::from_hours(3 * 24);
/// A smaller step is the time between reading the two clocks.
const NOISE: SignedDuration = SignedDuration::from_secs(1);
const KEPT_STEPS: usize = 1024;
/// More than a daemon can use of the numbers for calls and contexts without storing any.
const UNSTORED_NUMBERS: u64 = 1 << 36;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockRecord {
    boot: String,
    /// When that boot began, by the wall clock as it is set now.
    boot_time: Timestamp,
    /// How far the wall clock is ahead of steady time.
    skew: SignedDuration,
    /// By how much the clock was behind at this boot. What a correction adds beyond that is the time the host was off.
    behind: SignedDuration,
    /// When each was made, by the wall clock as it is set now, and its length. Oldest first.
    steps: Vec<(Timestamp, SignedDuration)>,
    first_number: u64,
}

/// The wall clock, and the time since the boot, read together.
#[derive(Clone, Copy)]
pub struct ClockReading {
    pub now: Timestamp,
    pub since_boot: SignedDuration,
}

/// Stops at the ends of the calendar.
pub fn shifted(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(if by.is_negative() { Timestamp::MIN } else { Timestamp::MAX })
}

impl ClockRecord {
    /// `last_seen` is the former daemon's last sign of life. Returns how far the clock was set since.
    pub fn start(
        &mut self,
        boot: &str,
        reading: ClockReading,
        last_seen: Option<Timestamp>,
    ) -> SignedDuration {
        if !boot.is_empty() && boot == self.boot {
            return self.read(reading).unwrap_or_default();
        }
        let gap = last_seen.map(|it| reading.now.duration_since(it)).unwrap_or_default();
        let step = if gap < -NOISE { gap } else { SignedDuration::ZERO };
        (self.boot, self.behind) = (boot.to_owned(), -step);
        self.add_step(reading, step, gap - step);
        step
    }

    /// How far the clock was set since it was last read, if at all.
    pub fn read(&mut self, reading: ClockReading) -> Option<SignedDuration> {
        let jump = reading.now.duration_since(self.expected(reading.since_boot));
        if jump.abs() < NOISE {
            return None;
        }
        let mut step = jump;
        if jump.is_positive() && self.behind.is_positive() {
            step = jump.min(self.behind);
            self.behind -= step;
        }
        self.add_step(reading, step, jump - step);
        Some(step)
    }

    fn add_step(&mut self, reading: ClockReading, step: SignedDuration, downtime: SignedDuration) {
        self.boot_time = shifted(reading.now, -reading.since_boot);
        self.skew += step;
        let unproven = if downtime > BELIEVED_DOWNTIME { step + downtime } else { step };
        if !unproven.is_zero() {
            self.steps.iter_mut().for_each(|(time, _)| *time = shifted(*time, unproven));
            self.steps.push((reading.now, unproven));
            self.steps.drain(..self.steps.len().saturating_sub(KEPT_STEPS));
        }
    }

    /// What the wall clock shows, unless it was set since it was last read.
    pub fn expected(&self, since_boot: SignedDuration) -> Timestamp {
        shifted(self.boot_time, since_boot)
    }

    pub fn skew(&self) -> SignedDuration {
        self.skew
    }

    /// Whatever bears an earlier time than this is surely older than `age`.
    pub fn older_than(&self, age: SignedDuration, now: Timestamp) -> Timestamp {
        let since = self.steps.iter().rev().take_while(|it| now.duration_since(it.0) < age);
        let gains = since.scan(SignedDuration::ZERO, |sum, (_, step)| {
            *sum += *step;
            Some(*sum)
        });
        shifted(now, -(age + gains.fold(SignedDuration::ZERO, Ord::max)))
    }

    /// Where this daemon starts to number calls and contexts: past all that an earlier one used, stored or not.
    pub fn first_number(&mut self, last_stored: u64, now: Timestamp) -> u64 {
        let by_clock = now.as_nanosecond().try_into().unwrap_or(0);
        let by_count = self.first_number.max(last_stored).saturating_add(UNSTORED_NUMBERS);
        self.first_number = by_count.max(by_clock);
        self.first_number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn days(count: i64) -> SignedDuration {
        SignedDuration::from_hours(24 * count)
    }

    fn day(number: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + days(20_000 + number)
    }

    fn at(wall: i64, since_boot: i64) -> ClockReading {
        ClockReading { now: day(wall), since_boot: days(since_boot) }
    }

    fn started() -> ClockRecord {
        let mut record = ClockRecord::default();
        record.start("first", at(0, 0), None);
        record
    }

    #[test]
    fn within_a_boot_a_step_is_measured_whether_or_not_a_daemon_ran() {
        let mut record = started();
        assert_eq!(record.read(at(5, 5)), None);
        assert_eq!(record.read(at(4, 6)), Some(days(-2)));
        assert_eq!(record.start("first", at(128, 30), Some(day(4))), days(100));
        assert_eq!(record.skew(), days(98));
    }

    #[test]
    fn a_step_forward_ages_nothing() {
        let mut record = started();
        record.read(at(101, 1));
        assert_eq!(record.older_than(days(90), day(101)), day(-89));
        assert_eq!(record.older_than(days(90), day(190)), day(0));
        assert_eq!(record.older_than(days(90), day(191)), day(101));
        record.read(at(2, 2));
        assert_eq!(record.older_than(days(90), day(2)), day(-88));
    }

    #[test]
    fn what_was_stamped_while_the_clock_was_behind_is_kept_for_its_time() {
        let mut record = started();
        record.read(at(-999, 1));
        record.read(at(2, 2));
        assert_eq!(record.older_than(days(90), day(2)), day(-1088));
        assert_eq!(record.older_than(days(90), day(92)), day(2));
    }

    #[test]
    fn a_long_gap_between_boots_ends_relief_and_ages_nothing() {
        for (gap, aged) in [(3, 3), (100, 0)] {
            let mut record = started();
            assert_eq!(record.start("second", at(gap, 0), Some(day(0))), days(0));
            assert_eq!(record.older_than(days(90), day(gap)), day(aged - 90));
        }
    }

    #[test]
    fn a_boot_with_the_clock_behind_lengthens_nothing_once_that_is_corrected() {
        let mut record = started();
        assert_eq!(record.start("second", at(-5000, 0), Some(day(0))), days(-5000));
        assert_eq!(record.read(at(2, 0)), Some(days(5000)));
        assert_eq!(record.skew(), days(0));
    }

    #[test]
    fn numbers_grow_at_each_start_whatever_the_clock_shows() {
        let mut record = started();
        let firsts = [100, 0, 0].map(|wall| record.first_number(0, day(wall)));
        assert!(firsts.windows(2).all(|pair| pair[1] - pair[0] == UNSTORED_NUMBERS));
    }
}
