//! Texts that can be searched for a run of words, in bounded time and memory.

use std::collections::VecDeque;
use std::ops::Range;

use super::words::{BOUNDARY, words};

/// The oldest texts are forgotten a segment at a time.
const SEGMENT_BYTES: usize = 2 << 20;
const SEGMENTS: usize = 8;
/// A longer text is kept in overlapping pieces.
const PIECE: usize = 256 << 10;
const OVERLAP: usize = 1 << 10;
/// The most places that one search compares.
const CANDIDATES: usize = 2048;
const NONE: u32 = u32::MAX;

pub struct Index<T> {
    segments: VecDeque<Segment<T>>,
}

pub struct Match<'a, T> {
    pub owner: &'a T,
    pub text: &'a str,
    pub span: Range<usize>,
    /// The text has no other word.
    pub whole: bool,
}

struct Segment<T> {
    text: String,
    owners: Vec<(Range<usize>, T)>,
    slots: Vec<WordSlot>,
    buckets: Vec<Bucket>,
    /// What the owners hold on the heap.
    owned: usize,
}

struct WordSlot {
    hash: u32,
    start: u32,
    /// The slot before this one in its bucket.
    earlier: u32,
}

#[derive(Clone, Copy)]
struct Bucket {
    latest: u32,
    count: u32,
}

const EMPTY: Bucket = Bucket { latest: NONE, count: 0 };

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self { segments: VecDeque::new() }
    }
}

impl<T: Clone> Index<T> {
    /// `owned` is the memory that keeping `owner` costs beyond its size.
    pub fn push(&mut self, mut text: &str, owner: T, owned: usize) {
        while text.len() > PIECE {
            self.open_segment().push(&text[..text.floor_char_boundary(PIECE)], owner.clone(), 0);
            text = &text[text.floor_char_boundary(PIECE - OVERLAP)..];
        }
        self.open_segment().push(text, owner, owned);
    }

    fn open_segment(&mut self) -> &mut Segment<T> {
        if self.segments.front().is_none_or(|newest| newest.bytes() >= SEGMENT_BYTES) {
            self.segments.truncate(SEGMENTS - 1);
            self.segments.push_front(Segment {
                text: String::new(),
                owners: Vec::new(),
                slots: Vec::new(),
                buckets: vec![EMPTY; 256],
                owned: 0,
            });
        }
        &mut self.segments[0]
    }

    /// The places that hold these words in a row, newest first.
    pub fn find<'a>(&'a self, run: &'a [u32]) -> impl Iterator<Item = Match<'a, T>> {
        let candidates = self
            .segments
            .iter()
            .flat_map(move |segment| segment.candidates(run).map(move |first| (segment, first)));
        candidates.take(CANDIDATES).filter_map(move |(segment, first)| segment.matched(first?, run))
    }

    /// Newest first.
    pub fn texts(&self) -> impl Iterator<Item = (&T, &str)> {
        self.segments.iter().flat_map(|segment| {
            segment.owners.iter().rev().map(|(range, owner)| (owner, &segment.text[range.clone()]))
        })
    }

    pub fn bytes(&self) -> usize {
        self.segments.iter().map(Segment::bytes).sum()
    }
}

impl<T> Segment<T> {
    fn bytes(&self) -> usize {
        self.text.len()
            + size_of_val(&*self.owners)
            + size_of_val(&*self.slots)
            + size_of_val(&*self.buckets)
            + self.owned
    }

    fn push(&mut self, text: &str, owner: T, owned: usize) {
        let (base, first) = (self.text.len(), self.slots.len());
        let slot = |hash, at: usize| WordSlot { hash, start: (base + at) as u32, earlier: NONE };
        self.slots.extend(words(text).map(|word| slot(word.hash, word.span.start)));
        self.slots.push(slot(BOUNDARY, text.len()));
        self.text.push_str(text);
        self.owners.push((base..self.text.len(), owner));
        self.owned += owned;
        if self.slots.len() > self.buckets.len() * 4 {
            self.buckets = vec![EMPTY; self.slots.len().next_power_of_two() / 2];
            self.link(0);
        } else {
            self.link(first);
        }
    }

    fn link(&mut self, first: usize) {
        for at in first..self.slots.len() {
            if self.slots[at].hash != BOUNDARY {
                let number = self.bucket_of(self.slots[at].hash);
                let bucket = &mut self.buckets[number];
                self.slots[at].earlier = bucket.latest;
                *bucket = Bucket { latest: at as u32, count: bucket.count + 1 };
            }
        }
    }

    fn bucket_of(&self, hash: u32) -> usize {
        (hash ^ hash >> 16) as usize & (self.buckets.len() - 1)
    }

    /// Where the run would start, for each place that may hold its rarest word.
    fn candidates(&self, run: &[u32]) -> impl Iterator<Item = Option<usize>> {
        let buckets = run.iter().map(|&hash| self.buckets[self.bucket_of(hash)]).enumerate();
        let (offset, rarest) = buckets.min_by_key(|(_, bucket)| bucket.count).unwrap_or((0, EMPTY));
        let linked = |at: u32| (at != NONE).then_some(at as usize);
        std::iter::successors(linked(rarest.latest), move |&at| linked(self.slots[at].earlier))
            .map(move |at| at.checked_sub(offset))
    }

    fn matched(&self, first: usize, run: &[u32]) -> Option<Match<'_, T>> {
        let (next, slots) = self.slots.get(first..=first + run.len())?.split_last()?;
        if !slots.iter().map(|slot| &slot.hash).eq(run) {
            return None;
        }
        let (start, last) = (slots.first()?.start as usize, slots.last()?.start as usize);
        let (range, owner) = &self.owners[self.owners.partition_point(|(at, _)| at.end <= start)];
        let end = last + words(&self.text[last..range.end]).next()?.span.end;
        let opens = first == 0 || self.slots[first - 1].hash == BOUNDARY;
        Some(Match {
            owner,
            text: &self.text[range.clone()],
            span: start - range.start..end - range.start,
            whole: opens && next.hash == BOUNDARY,
        })
    }
}
