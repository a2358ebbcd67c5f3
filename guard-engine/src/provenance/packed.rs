//! Many texts in one string, each with its owner, so that a field costs eight bytes besides its text.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::TextOwner;

#[derive(Default)]
pub struct PackedTexts {
    pub text: String,
    /// Where each text ends, and the number of its owner.
    ends: Vec<(u32, u32)>,
    owners: Vec<Arc<TextOwner>>,
    /// The numbers of the owners of the latest prompt or result, by their addresses.
    numbers: HashMap<usize, u32>,
    owned: usize,
}

impl PackedTexts {
    pub fn push(&mut self, text: &str, owner: &Arc<TextOwner>) {
        if self.owners.last().is_none_or(|last| !last.has_the_call_of(owner)) {
            self.numbers = HashMap::new();
            self.owned += owner.call().map_or(0, |call| call.bytes());
        }
        let number = *self.numbers.entry(Arc::as_ptr(owner).addr()).or_insert_with(|| {
            self.owned += owner.bytes();
            self.owners.push(Arc::clone(owner));
            self.owners.len() as u32 - 1
        });
        self.text.push_str(text);
        self.ends.push((self.text.len() as u32, number));
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn range(&self, number: usize) -> Range<usize> {
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before].0);
        start as usize..self.ends[number].0 as usize
    }

    pub fn get(&self, number: usize) -> (&TextOwner, &str) {
        (&self.owners[self.ends[number].1 as usize], &self.text[self.range(number)])
    }

    /// Oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&TextOwner, &str)> {
        (0..self.len()).map(|number| self.get(number))
    }

    pub fn owners(&self) -> impl Iterator<Item = &TextOwner> {
        self.owners.iter().map(Arc::as_ref)
    }

    pub fn shrink(&mut self) {
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
        self.numbers = HashMap::new();
    }

    pub fn bytes(&self) -> usize {
        self.text.capacity() + 8 * (self.ends.capacity() + self.owners.capacity()) + self.owned
    }
}
