//! Whether an agent's deviation rate has settled, so that enforcing would not get in its way.

use std::fmt;

use serde::{Deserialize, Serialize};

/// With none of so many calls deviating, the true rate is below 1% with 95% confidence.
pub const WINDOW: u64 = 300;
/// The highest rate that counts as settled.
pub const SETTLED_RATE: f64 = 0.01;
const WINDOWS_SHOWN: usize = 8;

/// The calls of one stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    /// Seconds since the Unix epoch.
    pub start: i64,
    pub calls: u64,
    /// The calls that enforce would deny, or that had an effect which it would deny.
    pub deviating: u64,
}

impl Period {
    pub fn rate(&self) -> f64 {
        self.deviating as f64 / self.calls.max(1) as f64
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Readiness {
    pub settled: bool,
    /// The rate of the latest window.
    pub rate: f64,
    /// Oldest first. Each but the first has at least [`WINDOW`] calls.
    pub windows: Vec<Period>,
}

/// Groups periods, oldest first, by their number of calls, so that idle time settles nothing.
pub fn assess(periods: &[Period]) -> Readiness {
    let mut windows: Vec<Period> = Vec::new();
    for period in periods.iter().rev().filter(|period| period.calls > 0) {
        match windows.last_mut().filter(|window| window.calls < WINDOW) {
            Some(window) => {
                window.start = period.start;
                window.calls += period.calls;
                window.deviating += period.deviating;
            }
            None => windows.push(*period),
        }
    }
    windows.truncate(WINDOWS_SHOWN);
    let latest = windows.first().copied().unwrap_or_default();
    windows.reverse();
    Readiness {
        settled: latest.calls >= WINDOW && latest.rate() <= SETTLED_RATE,
        rate: latest.rate(),
        windows,
    }
}

impl fmt::Display for Readiness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(latest) = self.windows.last() else { return f.write_str("no calls yet") };
        let rates: Vec<_> =
            self.windows.iter().map(|window| format!("{:.1}%", window.rate() * 100.0)).collect();
        write!(f, "deviation rate {}, ", rates.join(" → "))?;
        match (self.settled, latest.calls) {
            (true, _) => f.write_str("settled"),
            (false, calls @ ..WINDOW) => write!(f, "not settled: {calls} of {WINDOW} calls seen"),
            (false, _) => f.write_str("not settled"),
        }
    }
}
