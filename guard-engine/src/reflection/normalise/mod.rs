//! Text as a model reads it: escapes decoded, invisible characters dropped, look-alikes and case folded.

mod escapes;
mod unicode;

use std::ops::Range;

pub use unicode::fold;

/// How many layers of escaping are removed, as in a URL inside HTML inside JSON inside JSON.
const MAX_LAYERS: usize = 4;

pub struct Normalised {
    text: String,
    /// The edits of each pass that made any, oldest pass first.
    passes: Vec<Vec<Rewrite>>,
}

struct Rewrite {
    before: Range<u32>,
    after: Range<u32>,
}

impl Normalised {
    /// `original` is at most [`super::MAX_TEXT`] long, so offsets fit in 32 bits.
    pub fn new(original: &str) -> Self {
        let mut normalised = Self { text: original.to_owned(), passes: Vec::new() };
        for _ in 0..MAX_LAYERS {
            if !normalised.rewrite(escapes::decode) {
                break;
            }
        }
        if !normalised.text.is_ascii() {
            normalised.rewrite(unicode::fold_all);
        }
        normalised.text.make_ascii_lowercase();
        normalised
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The bytes of the original that became `range`.
    pub fn original(&self, range: Range<usize>) -> Range<usize> {
        let (mut start, mut end) = (range.start as u32, range.end as u32);
        for edits in self.passes.iter().rev() {
            start = match edits[..edits.partition_point(|edit| edit.after.start <= start)].last() {
                Some(edit) if start < edit.after.end => edit.before.start,
                Some(edit) => edit.before.end + (start - edit.after.end),
                None => start,
            };
            end = match edits[..edits.partition_point(|edit| edit.after.start < end)].last() {
                Some(edit) => edit.before.end + end.saturating_sub(edit.after.end),
                None => end,
            };
        }
        start as usize..end as usize
    }

    /// Runs one pass, and says whether it changed anything.
    fn rewrite(&mut self, pass: fn(&mut Rewriter)) -> bool {
        let mut rewriter = Rewriter { input: &self.text, output: String::new(), edits: Vec::new() };
        pass(&mut rewriter);
        if rewriter.edits.is_empty() {
            return false;
        }
        let (copied, Rewriter { mut output, edits, .. }) = (rewriter.copied(), rewriter);
        output.push_str(&self.text[copied..]);
        self.text = output;
        self.passes.push(edits);
        true
    }
}

struct Rewriter<'a> {
    input: &'a str,
    output: String,
    edits: Vec<Rewrite>,
}

impl Rewriter<'_> {
    /// How much of the input is accounted for in the output.
    fn copied(&self) -> usize {
        self.edits.last().map_or(0, |edit| edit.before.end as usize)
    }

    fn replace(&mut self, range: Range<usize>, with: &str) {
        if self.edits.is_empty() {
            self.output.reserve(self.input.len());
        }
        self.output.push_str(&self.input[self.copied()..range.start]);
        let start = self.output.len() as u32;
        self.output.push_str(with);
        let before = range.start as u32..range.end as u32;
        self.edits.push(Rewrite { before, after: start..self.output.len() as u32 });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_and_disguises_are_undone() {
        for (original, expected) in [
            (r"A\u0042\x43\u{44}\U00000045\n", "abcde\n"),
            (r"\ud835\udc00", "a"),
            ("%41%2542%E6%A4%9C%ff%", "ab検%ff%"),
            ("&lt;&#65;&#x42;&eacute;&amp;lt;&nope;&", "<abe<&nope;&"),
            ("i\u{200b}g\u{ad}n\u{202e}o\u{fe0f}r\u{3164}e", "ignore"),
            ("ＩＧＮＯＲＥ 𝐢𝐠𝐧𝐨𝐫𝐞 ïgnörè", "ignore ignore ignore"),
            ("іgnоrе ІGΝΟRЕ ɪɢɴᴏʀᴇ", "ignore ignore ignore"),
            ("\u{e0001}\u{e0048}\u{e0069}\u{e007f}", "hi"),
        ] {
            assert_eq!(Normalised::new(original).as_str(), expected, "{original}");
        }
    }

    #[test]
    fn other_alphabets_lose_their_case_too() {
        for text in ["привет, мир", "καλημέρα κόσμος", "straße"] {
            let upper = text.to_uppercase();
            assert_eq!(Normalised::new(text).as_str(), Normalised::new(&upper).as_str());
        }
    }

    proptest! {
        #![proptest_config(crate::reflection::tests::seeded())]

        #[test]
        fn every_character_maps_back_to_whole_characters(
            original in r"(\\u[0-9a-f]{4}|%[2-7C-E][0-9A-F]|&amp;|&#[0-9]{2};|\\|[a-z]|\u{200b}|\PC){0,24}"
        ) {
            let text = Normalised::new(&original);
            let mut previous = 0;
            for (at, c) in text.as_str().char_indices() {
                let range = text.original(at..at + c.len_utf8());
                prop_assert!(previous <= range.start);
                previous = range.start;
                prop_assert!(original.get(range).is_some_and(|piece| !piece.is_empty()));
            }
        }
    }
}
