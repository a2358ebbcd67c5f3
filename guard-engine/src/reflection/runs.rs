//! An index of every run of so many bytes in a text, to find the stretches that another text shares.

use std::hash::{BuildHasher, Hasher};
use std::iter::successors;
use std::mem::replace;
use std::ops::Range;

use hashbrown::DefaultHashBuilder;

const PIECE: usize = size_of::<u64>();
const END: u32 = u32::MAX;

/// A hash table with chains. It keeps equal runs too, so that filling it never waits for memory
/// to decide a branch, which is several times faster on a text that outgrows the caches.
#[derive(Clone, Debug, Default)]
pub struct Runs<const RUN: usize> {
    /// Where a run of each bucket starts.
    first: Vec<u32>,
    /// By the start of a run, the start of the next one in its bucket.
    next: Vec<u32>,
    /// Seeded for each table, so no input can be made to collide.
    hasher: DefaultHashBuilder,
    pieces: Pieces,
}

impl<const RUN: usize> Runs<RUN> {
    /// Takes in what was appended to `text`, which is shorter than 4 GiB.
    pub fn extend(&mut self, text: &[u8]) {
        let mut known = self.next.len();
        let count = (text.len() + 1).saturating_sub(RUN);
        let buckets = (count / 4).next_power_of_two();
        if self.first.len() < buckets {
            (self.first, self.pieces, known) = (vec![END; buckets], Pieces::new(buckets), 0);
        }
        self.pieces.extend(&text[known..]);
        self.next.resize(count, END);
        // Backwards, so that of equal runs the earliest is found, from which a match goes furthest.
        for at in (known..count).rev() {
            let bucket = self.bucket(&text[at..at + RUN]);
            self.next[at] = replace(&mut self.first[bucket], at as u32);
        }
    }

    /// The parts of `other` that runs of the indexed `text` cover. They are sorted and disjoint.
    pub fn shared(&self, text: &[u8], other: &[u8]) -> Vec<Range<usize>> {
        let mut covered: Vec<Range<usize>> = Vec::new();
        if self.next.is_empty() {
            return covered;
        }
        let mut at = 0;
        while let Some(run) = other.get(at..at + RUN) {
            // Every run that holds an unknown piece is unknown, which skips most of a text.
            if !self.pieces.may_hold(&run[RUN - PIECE..]) {
                at += RUN - PIECE + 1;
                continue;
            }
            if let Some(source) = self.find(text, run) {
                let pairs = other[at..].iter().zip(&text[source..]);
                let end = at + pairs.take_while(|(ours, theirs)| ours == theirs).count();
                match covered.last_mut() {
                    Some(last) if last.end >= at => last.end = end,
                    _ => covered.push(at..end),
                }
                at = end - RUN;
            }
            at += 1;
        }
        covered
    }

    /// Like [`shared`](Self::shared), but the parts are those of the indexed `text`.
    pub fn shared_with(mut self, text: &[u8], other: &[u8]) -> Vec<Range<usize>> {
        let mut is_shared = vec![false; self.next.len()];
        let mut at = 0;
        while let Some(run) = other.get(at..at + RUN).filter(|_| !self.next.is_empty()) {
            if !self.pieces.may_hold(&run[RUN - PIECE..]) {
                at += RUN - PIECE + 1;
                continue;
            }
            // A run that is found leaves its chain, so that none is found twice.
            let bucket = self.bucket(run);
            let (mut before, mut start) = (END, self.first[bucket]);
            while start != END {
                let next = self.next[start as usize];
                if &text[start as usize..][..RUN] == run {
                    is_shared[start as usize] = true;
                    *self.next.get_mut(before as usize).unwrap_or(&mut self.first[bucket]) = next;
                } else {
                    before = start;
                }
                start = next;
            }
            at += 1;
        }
        let mut covered: Vec<Range<usize>> = Vec::new();
        for at in (0..is_shared.len()).filter(|&at| is_shared[at]) {
            match covered.last_mut() {
                Some(last) if last.end >= at => last.end = at + RUN,
                _ => covered.push(at..at + RUN),
            }
        }
        covered
    }

    pub fn bytes(&self) -> usize {
        4 * (self.first.len() + self.next.capacity()) + 8 * self.pieces.0.len()
    }

    fn find(&self, text: &[u8], run: &[u8]) -> Option<usize> {
        let link = |start: u32| (start != END).then_some(start as usize);
        successors(link(self.first[self.bucket(run)]), |&start| link(self.next[start]))
            .find(|&start| &text[start..start + RUN] == run)
    }

    fn bucket(&self, run: &[u8]) -> usize {
        let mut state = self.hasher.build_hasher();
        state.write(run);
        state.finish() as usize & (self.first.len() - 1)
    }
}

/// A Bloom filter of every [`PIECE`] bytes in a row.
#[derive(Clone, Debug, Default)]
struct Pieces(Vec<u64>);

impl Pieces {
    /// `words` is a power of two.
    fn new(words: usize) -> Self {
        Self(vec![0; words])
    }

    fn extend(&mut self, text: &[u8]) {
        for piece in text.windows(PIECE) {
            let (word, bit) = self.slot(piece);
            self.0[word] |= bit;
        }
    }

    fn may_hold(&self, piece: &[u8]) -> bool {
        let (word, bit) = self.slot(piece);
        self.0[word] & bit != 0
    }

    fn slot(&self, piece: &[u8]) -> (usize, u64) {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = piece.try_into().map_or(0, u64::from_le_bytes).wrapping_mul(GOLDEN_RATIO);
        ((hash >> 36) as usize & (self.0.len() - 1), 1 << (hash >> 58))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::reflection::tests::seeded())]

        #[test]
        fn the_index_covers_what_a_plain_search_does(
            parts in prop::collection::vec("[ab]{0,80}", 1..6),
            other in "[ab]{0,200}",
        ) {
            const RUN: usize = 10;
            let (mut text, mut runs) = (String::new(), Runs::<RUN>::default());
            for part in parts {
                text += &part;
                runs.extend(text.as_bytes());
            }
            let starts = (0..other.len())
                .filter(|&at| other.get(at..at + RUN).is_some_and(|run| text.contains(run)));
            let mut expected: Vec<_> = starts.flat_map(|at| at..at + RUN).collect();
            expected.sort_unstable();
            expected.dedup();
            let shared = runs.shared(text.as_bytes(), other.as_bytes());
            let mut reversed = Runs::<RUN>::default();
            reversed.extend(other.as_bytes());
            prop_assert_eq!(&reversed.shared_with(other.as_bytes(), text.as_bytes()), &shared);
            prop_assert_eq!(shared.into_iter().flatten().collect::<Vec<_>>(), expected);
        }
    }
}
