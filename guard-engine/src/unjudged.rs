//! What audit has let pass that enforce would refuse without a verdict. It makes no story, so `status` tells of it.

use std::collections::VecDeque;

use jiff::{SignedDuration, Timestamp};

use crate::redact;

/// The latest so many different causes are kept, each for so long after it last occurred.
const MOST_CAUSES: usize = 8;
const CAUSE_KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
const LONGEST_CAUSE: usize = 240;
/// More than any secret takes, so that none is cut in half before it is redacted.
const LONGEST_REDACTED: usize = 16 << 10;

#[derive(Default)]
pub struct UnjudgedLog(VecDeque<UnjudgedCause>);

struct UnjudgedCause {
    text: String,
    count: u64,
    last: Timestamp,
}

impl UnjudgedLog {
    pub fn add(&mut self, cause: &str, now: Timestamp) {
        let redacted = redact::text(&cause[..cause.floor_char_boundary(LONGEST_REDACTED)]);
        let mut text = Vec::from_iter(redacted.split_whitespace()).join(" ");
        text.retain(|letter| !letter.is_control());
        text.truncate(text.floor_char_boundary(LONGEST_CAUSE));
        // Causes that differ only in a position or a size are one.
        let letters = |text: &str| text.replace(|letter: char| letter.is_ascii_digit(), "");
        let known = self.0.iter().position(|it| letters(&it.text) == letters(&text));
        let count = known.and_then(|at| self.0.remove(at)).map_or(0, |it| it.count) + 1;
        self.0.truncate(MOST_CAUSES - 1);
        self.0.push_front(UnjudgedCause { text, count, last: now });
    }

    pub fn warnings(&self, now: Timestamp) -> impl Iterator<Item = String> {
        let recent = self.0.iter().filter(move |it| now.duration_since(it.last) < CAUSE_KEPT_FOR);
        recent.map(|UnjudgedCause { text, count, last }| {
            let times = if *count == 1 { "once".into() } else { format!("{count} times") };
            format!(
                "audit let this pass, and enforce would not ({times}, last at {last:.0}): {text}"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_causes_are_counted_together_as_one_inert_line_until_they_are_old() {
        let (mut log, now) = (UnjudgedLog::default(), Timestamp::UNIX_EPOCH);
        log.add("no JSON at column 7\n\u{1b}[2J", now);
        log.add("no JSON at column 19\n\u{1b}[2J", now);
        let [warning] = &Vec::from_iter(log.warnings(now))[..] else { panic!() };
        assert!(warning.contains("2 times") && warning.ends_with("column 19 [2J"), "{warning}");
        assert_eq!(log.warnings(now + CAUSE_KEPT_FOR).count(), 0);
    }

    #[test]
    fn a_flood_of_causes_keeps_the_latest_and_no_secret() {
        let (mut log, now) = (UnjudgedLog::default(), Timestamp::UNIX_EPOCH);
        (1..100).for_each(|length| log.add(&"x".repeat(length), now));
        log.add(&format!("password=hunter2hunter2 {}", "y".repeat(1 << 20)), now);
        let warnings = Vec::from_iter(log.warnings(now));
        assert_eq!(warnings.len(), MOST_CAUSES);
        assert!(!warnings[0].contains("hunter2") && warnings[0].len() < 2 * LONGEST_CAUSE);
    }
}
