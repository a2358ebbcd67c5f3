//! What one pass has replaced, in four bytes an edit, since a text can be edits alone.

use std::ops::Range;

/// Every so many edits, one is kept in full.
const GROUP: usize = 32;

#[derive(Clone, Default)]
pub struct Rewrite {
    pub before: Range<usize>,
    pub after: Range<usize>,
}

/// An edit, counted from the end of the one before it.
#[derive(Clone, Copy)]
struct PackedEdit {
    gap: u16,
    before: u8,
    after: u8,
}

#[derive(Default)]
pub struct Edits {
    packed: Vec<PackedEdit>,
    firsts: Vec<Rewrite>,
    last: Rewrite,
}

impl Rewrite {
    fn then(&self, edit: PackedEdit) -> Self {
        let range = |end: usize, length: u8| {
            let start = end + usize::from(edit.gap);
            start..start + usize::from(length)
        };
        Self {
            before: range(self.before.end, edit.before),
            after: range(self.after.end, edit.after),
        }
    }
}

impl Edits {
    /// Neither side is longer than an entity, or than what one character folds to.
    pub fn push(&mut self, before: Range<usize>, after: usize) {
        loop {
            match u16::try_from(before.start - self.end()) {
                Ok(gap) => {
                    return self.add(PackedEdit {
                        gap,
                        before: before.len() as u8,
                        after: after as u8,
                    });
                }
                Err(_) => self.add(PackedEdit { gap: u16::MAX, before: 0, after: 0 }),
            }
        }
    }

    fn add(&mut self, edit: PackedEdit) {
        self.last = self.last.then(edit);
        if self.packed.len().is_multiple_of(GROUP) {
            self.firsts.push(self.last.clone());
        }
        self.packed.push(edit);
    }

    /// Where the last one ends in the input.
    pub fn end(&self) -> usize {
        self.last.before.end
    }

    /// The last one whose output starts before `offset`.
    pub fn last_before(&self, offset: usize) -> Option<Rewrite> {
        let group = self.firsts.partition_point(|it| it.after.start < offset).checked_sub(1)?;
        let mut found = self.firsts[group].clone();
        for &edit in self.packed[group * GROUP + 1..].iter() {
            match found.then(edit) {
                next if next.after.start < offset => found = next,
                _ => break,
            }
        }
        Some(found)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.packed) + size_of_val(&*self.firsts)
    }
}
