//! The texts that a session has read, in blocks that each know roughly which words they hold.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::TextOwner;
use super::packed::PackedTexts;
use crate::words::{BOUNDARY, Word, words};

/// Past this much memory the oldest texts are forgotten, a segment at a time.
pub const MOST_LOGGED: usize = 32 << 20;
const SEGMENT_BYTES: usize = 1 << 20;
const BLOCK_BYTES: usize = 2 << 10;
/// A value is found by its first so many words. No block but the last has fewer, so they end in the next at the latest.
pub const FIRST_WORDS: usize = 32;

const FILTER_BITS: usize = 2048;
const SAMPLED_PAIRS: usize = 5;
/// So many blocks in a row are a shelf.
pub const SHELF: usize = BlockSet::BITS as usize;

/// A bit for each block of a shelf.
pub type BlockSet = u16;

#[derive(Default)]
pub struct TextLog {
    /// Newest first.
    segments: VecDeque<Segment>,
}

#[derive(Default)]
pub struct Segment {
    pub texts: PackedTexts,
    blocks: Vec<Block>,
    /// For each block, a Bloom filter of its words and one of its pairs of neighbours. Those of a shelf lie side by side, so
    /// one look asks them all.
    filters: Vec<[BlockSet; 2 * FILTER_BITS]>,
    /// Every word's [`print`], with a zero after each text. Comparing these is far quicker than splitting the text again.
    prints: Vec<u16>,
    words_in_last_block: usize,
}

struct Block {
    /// Where its first word starts, and in which text.
    start: u32,
    text: u32,
    first_print: u32,
}

/// A word of a segment or, with the hash [`BOUNDARY`], the end of a text.
pub struct PlacedWord {
    pub hash: u32,
    /// The number of its text, and its place in that.
    pub text: usize,
    pub span: Range<usize>,
}

/// A text in which some words may stand.
pub struct Candidate<'a> {
    pub text: usize,
    /// The words before the first such place, those from there to the end of the last, and those after. The outer two run on
    /// into other texts.
    pub parts: [&'a [u16]; 3],
}

/// A shorter hash of a word, which is never zero.
pub fn print(hash: u32) -> u16 {
    ((hash >> 16 ^ hash) as u16).max(1)
}

/// Where a word, or a pair of neighbouring words, is noted in a block's filters.
#[derive(Clone, Copy)]
struct FilterBits([u16; 2]);

impl FilterBits {
    fn of_word(hash: u32) -> Self {
        let mixed = hash.wrapping_mul(0x9e37_79b1);
        Self([mixed >> 21, mixed >> 10].map(|it| (it % FILTER_BITS as u32) as u16))
    }

    fn of_pair(first: u32, second: u32) -> Self {
        Self(Self::of_word(first.rotate_left(13) ^ second).0.map(|it| it + FILTER_BITS as u16))
    }
}

/// A run's first word and some of its pairs, to rule out blocks. A date or a path has words that stand nearly everywhere.
pub struct RunSample([FilterBits; 1 + SAMPLED_PAIRS]);

impl RunSample {
    pub fn of(run: &[u32]) -> Self {
        Self(std::array::from_fn(|number| {
            match (number * (run.len() - 1)).div_ceil(SAMPLED_PAIRS) {
                0 => FilterBits::of_word(run[0]),
                at => FilterBits::of_pair(run[at - 1], run[at]),
            }
        }))
    }
}

impl TextLog {
    /// Returns the texts that this pushes out, if any.
    pub fn push(&mut self, text: &str, owner: &Arc<TextOwner>) -> Vec<PackedTexts> {
        let mut dropped = Vec::new();
        let is_full = |newest: &Segment| newest.bytes() + text.len() > SEGMENT_BYTES;
        if self.segments.front().is_none_or(is_full) {
            self.segments.front_mut().into_iter().for_each(Segment::shrink);
            while self.bytes() + text.len() > MOST_LOGGED
                && let Some(oldest) = self.segments.pop_back()
            {
                dropped.push(oldest.texts);
            }
            self.segments.push_front(Segment::default());
        }
        self.segments[0].push(text, owner);
        dropped
    }

    /// Newest first.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter()
    }

    /// Newest first.
    pub fn shelves(&self) -> impl Iterator<Item = (&Segment, usize)> {
        self.segments().flat_map(|it| (0..it.filters.len()).rev().map(move |shelf| (it, shelf)))
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(Segment::bytes).sum()
    }
}

impl Segment {
    fn push(&mut self, text: &str, owner: &Arc<TextOwner>) {
        let (base, number) = (self.texts.text.len(), self.texts.len() as u32);
        self.texts.push(text, owner);
        let mut previous = None;
        for Word { hash, span } in words(text) {
            let start = base + span.start;
            let is_full = |block: &Block| {
                start - block.start as usize >= BLOCK_BYTES
                    && self.words_in_last_block >= FIRST_WORDS
            };
            if self.blocks.last().is_none_or(is_full) {
                let (start, first_print) = (start as u32, self.prints.len() as u32);
                self.blocks.push(Block { start, text: number, first_print });
                self.filters.resize(self.blocks.len().div_ceil(SHELF), [0; 2 * FILTER_BITS]);
                self.words_in_last_block = 0;
            }
            let last = self.blocks.len() - 1;
            let filters = &mut self.filters[last / SHELF];
            let mut note = |bits: FilterBits| {
                bits.0.into_iter().for_each(|bit| filters[usize::from(bit)] |= 1 << (last % SHELF));
            };
            note(FilterBits::of_word(hash));
            if let Some(previous) = previous.replace(hash) {
                note(FilterBits::of_pair(previous, hash));
            }
            self.prints.push(print(hash));
            self.words_in_last_block += 1;
        }
        self.prints.push(0);
    }

    fn shrink(&mut self) {
        self.texts.shrink();
        self.blocks.shrink_to_fit();
        self.filters.shrink_to_fit();
        self.prints.shrink_to_fit();
    }

    fn bytes(&self) -> usize {
        let index = self.blocks.capacity() * size_of::<Block>() + 2 * self.prints.capacity();
        size_of::<Self>() + self.texts.bytes() + index + size_of_val(&*self.filters)
    }

    pub fn blocks_on(&self, shelf: usize) -> BlockSet {
        BlockSet::MAX >> (SHELF * (shelf + 1)).saturating_sub(self.blocks.len())
    }

    /// The blocks in which the word, or the second of the pair, may start.
    fn may_hold(&self, shelf: usize, bits: FilterBits) -> BlockSet {
        let [one, other] = bits.0.map(usize::from);
        self.filters.get(shelf).map_or(0, |filters| filters[one] & filters[other])
    }

    /// The blocks in which the run may start, with the rest of it there or in the next.
    pub fn may_start(&self, shelf: usize, RunSample([first, pairs @ ..]): &RunSample) -> BlockSet {
        let near = |blocks: BlockSet, &pair: &FilterBits| {
            if blocks == 0 {
                return 0;
            }
            let (own, next) = (self.may_hold(shelf, pair), self.may_hold(shelf + 1, pair));
            blocks & (own | own >> 1 | next << (SHELF - 1))
        };
        pairs.iter().fold(self.may_hold(shelf, *first), near)
    }

    /// How many words and ends of texts a block has.
    pub fn block_length(&self, block: usize) -> usize {
        self.prints_of(block).len()
    }

    fn prints_of(&self, block: usize) -> Range<usize> {
        let end =
            self.blocks.get(block + 1).map_or(self.prints.len(), |it| it.first_print as usize);
        self.blocks[block].first_print as usize..end
    }

    /// Every text in which this run of prints starts within the block, oldest first.
    pub fn candidates<'a>(
        &'a self,
        block: usize,
        run: &[u16],
    ) -> impl Iterator<Item = Candidate<'a>> {
        let (Range { start: mut at, end }, prints) = (self.prints_of(block), &self.prints[..]);
        let (mut text, mut counted) = (self.blocks[block].text as usize, at);
        let starts_run = move |&it: &usize| prints[it] == run[0] && prints[it..].starts_with(run);
        std::iter::from_fn(move || {
            // Unlike `find`, `contains` compares many at once.
            let first = (at..end).step_by(32).find_map(|from| {
                let part = from..end.min(from + 32);
                prints[part.clone()].contains(&run[0]).then(|| part.into_iter().find(starts_run))?
            })?;
            text += prints[counted..first].iter().filter(|&&it| it == 0).count();
            at = (first..end).find(|&it| prints[it] == 0).unwrap_or(end);
            let last = (first..at).rev().find(starts_run).unwrap_or(first) + run.len();
            counted = first;
            Some(Candidate {
                text,
                parts: [&prints[..first], &prints[first..last], &prints[last..]],
            })
        })
    }

    /// Fills `found` with a block's words, or with those of only one text, and up to `ahead` more of the last text. Returns
    /// how many are the block's own, and how many bytes were read.
    pub fn read(
        &self,
        (block, only): (usize, Option<usize>),
        ahead: usize,
        found: &mut Vec<PlacedWord>,
    ) -> (usize, usize) {
        let Block { start, text: first, .. } = self.blocks[block];
        let end = self.blocks.get(block + 1).map_or(usize::MAX, |next| next.start as usize);
        let texts = only.map_or(first as usize..self.texts.len(), |it| it..it + 1);
        let start = self.texts.range(texts.start).start.max(start as usize);
        let (mut own, mut reached) = (0, start);
        found.clear();
        'texts: for text in texts {
            let range = self.texts.range(text);
            if range.start >= end {
                break;
            }
            let skipped = start.saturating_sub(range.start);
            for Word { hash, span } in words(&self.texts.text[range.start + skipped..range.end]) {
                let span = skipped + span.start..skipped + span.end;
                reached = range.start + span.end;
                if range.start + span.start < end {
                    own = found.len() + 1;
                } else if found.len() >= own + ahead {
                    break 'texts;
                }
                found.push(PlacedWord { hash, text, span });
            }
            reached = range.end;
            found.push(PlacedWord { hash: BOUNDARY, text, span: 0..0 });
        }
        (own, reached - start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::words::hashes;

    fn segment_of(text: &str) -> Segment {
        let mut segment = Segment::default();
        segment.push(text, &Arc::new(TextOwner::Prompt { subagent: false }));
        segment
    }

    #[test]
    fn no_run_is_ruled_out_of_the_block_in_which_it_starts() {
        let text = String::from_iter((0..12_000_u64).map(|it| format!("w{} ", it * it % 9973)));
        let (segment, run) = (segment_of(&text), Vec::from_iter(hashes(&text)));
        assert!(segment.filters.len() > 1);
        for block in 0..segment.blocks.len() {
            for first in segment.prints_of(block) {
                let runs = [1, 2, 3, 7, FIRST_WORDS].map(|words| run.get(first..first + words));
                for sample in runs.into_iter().flatten().map(RunSample::of) {
                    assert_ne!(segment.may_start(block / SHELF, &sample) & 1 << (block % SHELF), 0);
                }
            }
        }
    }

    #[test]
    fn a_block_with_the_same_words_in_another_order_is_ruled_out() {
        let segment = segment_of("From 2031-05-20 to 2031-06-11");
        let blocks = |date| segment.may_start(0, &RunSample::of(&Vec::from_iter(hashes(date))));
        assert_eq!([blocks("2031-05-20"), blocks("2031-05-11")], [1, 0]);
    }
}
