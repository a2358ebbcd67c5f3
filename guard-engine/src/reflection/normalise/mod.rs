//! Text as a model reads it: escapes decoded, invisible characters dropped, look-alikes and case folded.

mod edits;
mod escapes;
mod unicode;

use std::ops::Range;

use edits::Edits;
pub use unicode::fold;

/// How many layers of escaping are removed, as in a URL inside HTML inside JSON inside JSON.
const MAX_LAYERS: usize = 16;
const ROOM_PER_BYTE: usize = 2;
const BASE_ROOM: usize = 1 << 20;

pub struct Normalised {
    text: String,
    /// The edits of each pass that made any, oldest pass first.
    passes: Vec<Edits>,
    /// One character can fold to eighteen, so a text can outgrow its room. Its end is then left as it is, and so are
    /// further layers of escapes.
    pub is_whole: bool,
}

impl Normalised {
    pub fn new(original: &str) -> Self {
        let room = ROOM_PER_BYTE * original.len() + BASE_ROOM;
        let mut normalised = Self { text: original.to_owned(), passes: Vec::new(), is_whole: true };
        let has_more = (0..=MAX_LAYERS).all(|_| normalised.rewrite(escapes::decode, room));
        normalised.is_whole &= !has_more;
        if !normalised.text.is_ascii() {
            normalised.rewrite(unicode::fold_all, room);
        }
        normalised.text.make_ascii_lowercase();
        normalised
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + self.passes.iter().map(Edits::bytes).sum::<usize>()
    }

    /// The bytes of the original that became `range`.
    pub fn original(&self, Range { mut start, mut end }: Range<usize>) -> Range<usize> {
        for edits in self.passes.iter().rev() {
            start = match edits.last_before(start + 1) {
                Some(edit) if start < edit.after.end => edit.before.start,
                Some(edit) => edit.before.end + (start - edit.after.end),
                None => start,
            };
            end = match edits.last_before(end) {
                Some(edit) => edit.before.end + end.saturating_sub(edit.after.end),
                None => end,
            };
        }
        start..end
    }

    /// Runs one pass, and says whether it changed anything.
    fn rewrite(&mut self, pass: fn(&mut Rewriter), room: usize) -> bool {
        let (output, edits) = Default::default();
        let mut rewriter = Rewriter { input: &self.text, output, edits, room, is_whole: true };
        pass(&mut rewriter);
        self.is_whole &= rewriter.is_whole;
        let (copied, Rewriter { mut output, edits, .. }) = (rewriter.copied(), rewriter);
        if copied == 0 {
            return false;
        }
        output.push_str(&self.text[copied..]);
        self.text = output;
        self.passes.push(edits);
        true
    }
}

/// A text with its escapes decoded, and nothing else changed.
pub fn unescaped(text: &str) -> String {
    let mut decoded = Normalised { text: text.to_owned(), passes: Vec::new(), is_whole: true };
    for _ in 0..MAX_LAYERS {
        if !decoded.rewrite(escapes::decode, usize::MAX) {
            break;
        }
        decoded.passes.clear();
    }
    decoded.text
}

struct Rewriter<'a> {
    input: &'a str,
    output: String,
    edits: Edits,
    room: usize,
    is_whole: bool,
}

impl Rewriter<'_> {
    /// How much of the input is accounted for in the output.
    fn copied(&self) -> usize {
        self.edits.end()
    }

    fn replace(&mut self, range: Range<usize>, with: &str) {
        let rest = self.input.len() - self.copied() - range.len();
        self.is_whole &= self.output.len() + with.len() + rest <= self.room;
        if !self.is_whole {
            return;
        }
        if self.copied() == 0 {
            self.output.reserve(self.input.len());
        }
        self.output.push_str(&self.input[self.copied()..range.start]);
        self.output.push_str(with);
        self.edits.push(range, with.len());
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
    fn a_text_with_too_many_layers_says_so() {
        let layered = |layers: usize| Normalised::new(&format!("%{}41", "25".repeat(layers - 1)));
        assert_eq!((layered(MAX_LAYERS).as_str(), layered(MAX_LAYERS).is_whole), ("a", true));
        assert!(!layered(MAX_LAYERS + 1).is_whole);
    }

    #[test]
    fn a_place_is_found_behind_any_gap_and_any_number_of_edits() {
        let original = format!("{}{}%41b", "%41".repeat(100), " ".repeat(200_000));
        let end = Normalised::new(&original).as_str().len();
        assert_eq!(&original[Normalised::new(&original).original(end - 2..end)], "%41b");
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
