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

#[derive(Default)]
pub struct TextLog {
    /// Newest first.
    segments: VecDeque<Segment>,
}

#[derive(Default)]
pub struct Segment {
    pub texts: PackedTexts,
    /// It holds the result of a call that free text steered.
    pub has_steered: bool,
    blocks: Vec<Block>,
    words_in_last_block: usize,
}

struct Block {
    /// Where its first word starts, and in which text.
    start: u32,
    text: u32,
    /// A Bloom filter of its words.
    filter: [u64; 32],
}

/// A word of a segment or, with the hash [`BOUNDARY`], the end of a text.
pub struct PlacedWord {
    pub hash: u32,
    /// The number of its text, and its place in that.
    pub text: usize,
    pub span: Range<usize>,
}

fn filter_bits(hash: u32) -> (usize, u64) {
    let mixed = hash.wrapping_mul(0x9e37_79b1);
    ((mixed >> 27) as usize, 1 << (mixed >> 21 & 63) | 1 << (mixed >> 15 & 63))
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

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(Segment::bytes).sum()
    }
}

impl Segment {
    fn push(&mut self, text: &str, owner: &Arc<TextOwner>) {
        let (base, number) = (self.texts.text.len(), self.texts.len() as u32);
        self.texts.push(text, owner);
        self.has_steered |= owner.query().is_some();
        for Word { hash, span } in words(text) {
            let start = base + span.start;
            let is_full = |block: &Block| {
                start - block.start as usize >= BLOCK_BYTES
                    && self.words_in_last_block >= FIRST_WORDS
            };
            if self.blocks.last().is_none_or(is_full) {
                self.blocks.push(Block { start: start as u32, text: number, filter: [0; 32] });
                self.words_in_last_block = 0;
            }
            let ((at, bits), last) = (filter_bits(hash), self.blocks.len() - 1);
            self.blocks[last].filter[at] |= bits;
            self.words_in_last_block += 1;
        }
    }

    fn shrink(&mut self) {
        self.texts.shrink();
        self.blocks.shrink_to_fit();
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.texts.bytes() + self.blocks.capacity() * size_of::<Block>()
    }

    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// False only if the word starts in none of these blocks.
    pub fn may_hold(&self, blocks: Range<usize>, hash: u32) -> bool {
        let (at, bits) = filter_bits(hash);
        let blocks = &self.blocks[blocks.start..blocks.end.min(self.blocks.len())];
        blocks.iter().any(|block| block.filter[at] & bits == bits)
    }

    /// Fills `found` with a block's words and up to `ahead` more of its last text. Returns how many are its own, and
    /// how many bytes were read.
    pub fn read(&self, block: usize, ahead: usize, found: &mut Vec<PlacedWord>) -> (usize, usize) {
        let Block { start, text: first, .. } = self.blocks[block];
        let end = self.blocks.get(block + 1).map_or(usize::MAX, |next| next.start as usize);
        let (mut own, mut reached) = (0, start as usize);
        found.clear();
        'texts: for text in first as usize..self.texts.len() {
            let range = self.texts.range(text);
            if range.start >= end {
                break;
            }
            let skipped = (start as usize).saturating_sub(range.start);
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
        (own, reached - start as usize)
    }
}
