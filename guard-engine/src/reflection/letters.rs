//! The letters and digits of normalised text, which are all that an echo must keep.

use std::cell::Cell;
use std::ops::Range;

/// A run that goes this far into a neighbouring word, and no further, got there by chance.
const MAX_SPILL: usize = 3;

/// In normalised text, every byte outside ASCII is part of a letter or a digit.
pub fn is_letter(byte: u8) -> bool {
    static TABLE: [bool; 256] = {
        let mut table = [true; 256];
        let mut byte = 0u8;
        while byte.is_ascii() {
            table[byte as usize] = byte.is_ascii_alphanumeric();
            byte += 1;
        }
        table
    };
    TABLE[usize::from(byte)]
}

pub fn append_letters(letters: &mut Vec<u8>, text: &[u8]) {
    let start = letters.len();
    letters.resize(start + text.len(), 0);
    let count = copy_letters(text, &mut letters[start..]);
    letters.truncate(start + count);
}

/// Has no branch on the data, which on prose is several times faster than a filter.
fn copy_letters(text: &[u8], letters: &mut [u8]) -> usize {
    let mut count = 0;
    for &byte in text {
        letters[count] = byte;
        count += usize::from(is_letter(byte));
    }
    count
}

/// The letters of a result, and the way back to its text.
pub struct Letters<'a> {
    text: &'a str,
    pub letters: Vec<u8>,
    /// How many letters come before each block of the text.
    before_block: Vec<u32>,
    /// Where the last look-up ended. When look-ups are many, the next one is close behind it.
    last_block: Cell<usize>,
}

impl<'a> Letters<'a> {
    const BLOCK: usize = 32;

    pub fn of(text: &'a str) -> Self {
        let mut letters = vec![0; text.len()];
        let mut count = 0;
        let before_block = (text.as_bytes().chunks(Self::BLOCK))
            .map(|block| {
                let before = count;
                count += copy_letters(block, &mut letters[before..]);
                before as u32
            })
            .collect();
        letters.truncate(count);
        Self { text, letters, before_block, last_block: Cell::new(0) }
    }

    fn offset(&self, letter: usize) -> usize {
        let reached = |&before: &u32| before as usize <= letter;
        let last = self.last_block.get();
        let block = match self.before_block.get(last..last + 3) {
            Some([here, next, far]) if reached(here) && !reached(far) => {
                last + usize::from(reached(next))
            }
            _ => self.before_block.partition_point(reached) - 1,
        };
        self.last_block.set(block);
        self.skip(block * Self::BLOCK, letter - self.before_block[block] as usize)
    }

    /// The offset of the letter that comes after `count` others, from the offset `from` on.
    fn skip(&self, from: usize, count: usize) -> usize {
        let mut seen = 0;
        let rest = self.text.as_bytes()[from..].iter().take_while(|&&byte| {
            seen += usize::from(is_letter(byte));
            seen <= count
        });
        from + rest.count()
    }

    fn splits_word(&self, at: usize) -> bool {
        let around = self.text.as_bytes().get(at.wrapping_sub(1)..at + 1);
        around.is_some_and(|pair| pair.iter().all(u8::is_ascii_alphanumeric))
    }

    pub fn starts_word(&self, letter: usize) -> bool {
        !self.splits_word(self.offset(letter))
    }

    pub fn whole_words(&self, letters: Range<usize>) -> Option<Range<usize>> {
        let start = self.offset(letters.start);
        let range = start..self.skip(start, letters.len() - 1) + 1;
        (!self.splits_word(range.start) && !self.splits_word(range.end)).then_some(range)
    }

    pub fn trimmed(&self, Range { start, end }: Range<usize>) -> Range<usize> {
        let starts = (start..=start + MAX_SPILL).map(|letter| self.offset(letter));
        let ends = (end - MAX_SPILL..=end).rev().map(|letter| self.offset(letter - 1) + 1);
        self.text.ceil_char_boundary(self.first_boundary(starts))
            ..self.text.floor_char_boundary(self.first_boundary(ends))
    }

    /// The first offset that splits no word or, if all do, the very first.
    fn first_boundary(&self, mut offsets: impl Iterator<Item = usize>) -> usize {
        let first = offsets.next().unwrap_or_default();
        [first].into_iter().chain(offsets).find(|&at| !self.splits_word(at)).unwrap_or(first)
    }
}
