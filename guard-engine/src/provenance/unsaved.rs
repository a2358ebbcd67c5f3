//! What a session has read since its last write, in parts that are each small enough to mask and store at once.

use std::sync::Arc;

use hashbrown::HashSet;

use super::packed::PackedTexts;
use super::{FieldLabels, TextOwner};
use crate::words::words;

const PART_BYTES: usize = 128 << 10;
/// A field costs about this much more once it is masked.
const FIELD_BYTES: usize = 32;

#[derive(Default)]
pub struct UnsavedText {
    /// Which of its session's writes this is.
    pub(crate) number: usize,
    pub(super) texts: PackedTexts,
    /// Its first text goes on from the last of the part before.
    pub(super) continues: bool,
    /// A field's name is part of the result's text, so it is stored only if a verdict needs its label.
    labelled: HashSet<usize>,
}

impl UnsavedText {
    pub fn bytes(&self) -> usize {
        self.texts.bytes()
    }

    pub(super) fn has_label(&self, owner: &TextOwner) -> bool {
        self.labelled.contains(&std::ptr::from_ref(owner).addr())
    }

    fn room(&self) -> usize {
        PART_BYTES.saturating_sub(self.texts.text.len() + FIELD_BYTES * self.texts.len())
    }
}

#[derive(Default)]
pub struct UnsavedTexts(Vec<UnsavedText>);

impl UnsavedTexts {
    pub fn push(&mut self, mut text: &str, owner: &Arc<TextOwner>) {
        if self.0.last().is_none_or(|last| last.room() < text.len()) {
            self.start_part(false);
        }
        // A cut inside a word would change its digest.
        while text.len() > PART_BYTES
            && let Some(next) = words(text).find(|word| word.span.start >= PART_BYTES)
        {
            let (start, rest) = text.split_at(next.span.start);
            self.0.last_mut().into_iter().for_each(|last| last.texts.push(start, owner));
            self.start_part(true);
            text = rest;
        }
        self.0.last_mut().into_iter().for_each(|last| last.texts.push(text, owner));
    }

    fn start_part(&mut self, continues: bool) {
        self.0.last_mut().into_iter().for_each(|last| last.texts.shrink());
        self.0.push(UnsavedText { continues, ..UnsavedText::default() });
    }

    pub fn take(&mut self, labels: &impl FieldLabels) -> Vec<UnsavedText> {
        for UnsavedText { texts, labelled, .. } in &mut self.0 {
            let has_label = |owner: &&TextOwner| matches!(owner, TextOwner::Field { call, path, .. } if labels.has_label(&call.tool, path));
            labelled
                .extend(texts.owners().filter(has_label).map(|it| std::ptr::from_ref(it).addr()));
        }
        std::mem::take(&mut self.0)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(UnsavedText::bytes).sum()
    }
}
