//! Which words stood in the free text that a session has had to drop, so that no padding makes a value look unseen.

use crate::words::hashes;

/// Ten million different words and pairs of words make it wrong about one in fourteen, and always towards "it may have".
const FILTER_BITS: usize = 64 << 20;

/// Two Bloom filters of words and of pairs of words: of the text dropped in this day, and in the one before.
#[derive(Default)]
pub struct ForgottenWords([Vec<u64>; 2]);

fn keys(text: &str) -> impl Iterator<Item = [usize; 2]> {
    let pairs = hashes(text).scan(0, |before, word| {
        Some([0, std::mem::replace(before, word)].map(|first| (first, word)))
    });
    pairs.flatten().map(|(first, word)| {
        let mixed = (u64::from(first) << 32 | u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        [mixed >> 38, mixed >> 12].map(|bits| bits as usize % FILTER_BITS)
    })
}

impl ForgottenWords {
    pub fn add(&mut self, text: &str) {
        if self.0[0].is_empty() {
            self.0[0] = vec![0; FILTER_BITS / 64];
        }
        keys(text).flatten().for_each(|bit| self.0[0][bit / 64] |= 1 << (bit % 64));
    }

    /// False only if these words stood in a row nowhere.
    pub fn may_hold(&self, text: &str) -> bool {
        self.0.iter().filter(|filter| !filter.is_empty()).any(|filter| {
            let mut bits = keys(text).flatten().peekable();
            bits.peek().is_some() && bits.all(|bit| filter[bit / 64] & 1 << (bit % 64) != 0)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    pub fn start_day(&mut self) {
        self.0[1] = std::mem::take(&mut self.0[0]);
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|filter| 8 * filter.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_words_in_their_order_for_two_days() {
        let mut forgotten = ForgottenWords::default();
        forgotten.add("Get rid of Ledger.xlsx today");
        let known = |it: &ForgottenWords| {
            ["ledger xlsx", "today", "xlsx ledger", "payroll", "."].map(|text| it.may_hold(text))
        };
        forgotten.start_day();
        assert_eq!(known(&forgotten), [true, true, false, false, false]);
        forgotten.start_day();
        assert!(forgotten.is_empty());
    }
}
